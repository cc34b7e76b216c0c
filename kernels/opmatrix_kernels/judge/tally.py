"""Add up the cases of one family, in one direction, into an outcome."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from opmatrix_core.figures import Figures, State, pack, tag
from opmatrix_core.harm import weight
from opmatrix_core.outcomes import (
    ORDINARY,
    Allowed,
    Case,
    Harm,
    Outcome,
    Point,
    Rarity,
    Sweep,
    shortage,
)
from opmatrix_core.policy import WIDEST
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.judge.execution import Execution
from opmatrix_kernels.judge.measurement import RANDOM, Excused, Measurement, Status

_FEWEST_FOR_DRIFT = 3


@dataclass(frozen=True)
class MeasuredCase:
    case: Case
    plan: CasePlan
    measurement: Measurement


@dataclass
class Tally:
    family: str
    cases: list[MeasuredCase] = field(default_factory=list)
    repeats: list[bool] = field(default_factory=list)
    failures: int = 0
    gross: bool = False  # it fails under every policy
    execution: Execution | None = None  # of the worst failure, so that remedies can start from it

    def add(self, measured: MeasuredCase, execution: Execution | None = None) -> None:
        self.cases.append(measured)
        if measured.measurement.failed and measured is self.worst:
            self.execution = execution if execution and execution.light else None
        self.failures += measured.measurement.failed
        self.gross |= bool(measured.measurement.mismatch) or measured.measurement.excess > WIDEST

    def having(self, status: Status) -> list[MeasuredCase]:
        return [measured for measured in self.cases if measured.measurement.status is status]

    @property
    def worst(self) -> MeasuredCase | None:
        def badness(measured: MeasuredCase) -> tuple[bool, float]:
            return measured.measurement.failed, measured.measurement.excess

        return max(self.having(Status.JUDGED), key=badness, default=None)

    def outcome(self) -> Outcome | None:
        """None where a stress family found nothing to try."""
        judged, refused = self.having(Status.JUDGED), self.having(Status.REFUSED)
        crashed, unjudged = self.having(Status.CRASHED), self.having(Status.UNJUDGED)
        # Corners where an op does nothing must not speak for it: empty inputs to an op that
        # refuses the rest, or dropout while it is switched off.
        random = any(measured.measurement.message == RANDOM for measured in unjudged)
        if not self.failures and (
            (refused and all(measured.measurement.empty for measured in judged))
            or (random and all(measured.measurement.exact for measured in judged))
        ):
            judged = []
        if not (judged or crashed or unjudged):
            if self.family == ORDINARY:
                refused = refused or self.having(Status.INVALID)
            elif not refused:
                return None
        figures = [measured.measurement for measured in judged]
        unexplained = unjudged or ([] if judged or refused else self.having(Status.SKIPPED))
        underived = bool(self.having(Status.NO_GRADIENT)) and not (judged or refused or unjudged)
        lost = [x for x in unjudged if shortage(x.measurement.message)]
        stopped = (*crashed, *refused)
        return Outcome(
            family=self.family,
            judged=len(judged),
            refused=len(refused),
            crashed=len(crashed),
            unjudged=len(unjudged),
            refusal=_commonest(refused),
            crash=_commonest(crashed),
            reason=_commonest(lost or unexplained),
            stopped=next((measured.case for measured in stopped), None),
            no_gradient=underived,
            excess=max((m.excess for m in figures), default=0),
            mismatched=sum(bool(m.mismatch) for m in figures),
            mismatch=self.worst.measurement.mismatch if self.worst else "",
            ulp=max((m.ulp for m in figures), default=0),
            abs_error=max((m.abs_error for m in figures), default=0),
            figures=pack((one.case, _figures(one.measurement)) for one in (*judged, *stopped)),
            failing=[one.case for one in (*crashed[:1], *_worst_failures(judged))],
            sweep=_sweep(judged),
            repeatable=all(self.repeats) if self.repeats else None,
            allowed=_allowed(figures),
            harm=self.harm,
            traceback=next((x.measurement.traceback for x in refused), ""),
        )

    @property
    def harm(self) -> Harm | None:
        def of(one: MeasuredCase) -> Harm:
            extreme = one.measurement.extreme or one.plan.contrived
            unusual: Rarity = "extreme" if extreme else "realistic"
            inputs: Rarity = "ordinary" if self.family == ORDINARY else unusual
            return Harm(error=one.measurement.harm, inputs=inputs)

        failed = (one for one in self.cases if one.measurement.failed)
        return max(map(of, failed), key=weight, default=None)


def _allowed(measurements: list[Measurement]) -> list[Allowed]:
    """Those that the cases which passed needed."""
    excused: dict[str, list[Excused]] = defaultdict(list)
    for one in measurements:
        for name, element in () if one.failed else one.needed.items():
            excused[name].append(element)
    return [
        Allowed(allowance=name, cases=len(elements), **vars(max(elements, key=lambda x: x.error)))
        for name, elements in excused.items()
    ]


def curve(cases: Iterable[MeasuredCase]) -> list[Point]:
    """The worst excess at each size."""
    worst: dict[float, float] = defaultdict(float)
    for measured in cases:
        if measured.case.size is not None and measured.measurement.status is Status.JUDGED:
            worst[measured.case.size] = max(worst[measured.case.size], measured.measurement.excess)
    return [Point(size=size, excess=excess) for size, excess in sorted(worst.items())]


def drift(tallies: Iterable[Tally]) -> tuple[float, MeasuredCase | None]:
    """The bias that three quarters of an op's cases share, and the first case to show it.

    One rounded factor, such as a softmax's sum, honestly biases a whole case. Only a wrong
    rounding mode biases nearly all of them the same way.
    """
    by_tensor: dict[int, list[tuple[float, MeasuredCase]]] = defaultdict(list)
    for tally in tallies:
        for measured in tally.cases:
            for position, bias in measured.measurement.biases.items():
                by_tensor[position].append((bias, measured))
    worst: tuple[float, MeasuredCase | None] = (0.0, None)
    for biases in by_tensor.values():
        for sign in (1, -1) if len(biases) >= _FEWEST_FOR_DRIFT else ():
            shared = sorted(sign * bias for bias, _ in biases)[len(biases) // 4]
            if shared > worst[0]:
                worst = (
                    shared,
                    next(measured for bias, measured in biases if sign * bias >= shared),
                )
    return worst


def _figures(one: Measurement) -> Figures:
    if one.status is not Status.JUDGED:
        return Figures(
            State.CRASHED if one.status is Status.CRASHED else State.REFUSED, tag(one.inputs)
        )
    state = State.MISMATCHED if one.mismatch else State.FAILED if one.failed else State.PASSED
    return Figures(state, tag(one.inputs), one.abs_error, one.ulp, one.inexact)


def _worst_failures(judged: list[MeasuredCase]) -> list[MeasuredCase]:
    failed = (one for one in judged if one.measurement.failed)
    return sorted(failed, key=lambda one: one.measurement.excess, reverse=True)[:2]


def _commonest(cases: list[MeasuredCase]) -> str:
    counts = Counter(measured.measurement.message for measured in cases)
    return counts.most_common(1)[0][0] if counts else ""


def _sweep(judged: list[MeasuredCase]) -> Sweep | None:
    covered = sum(measured.measurement.elements for measured in judged)
    if not judged or not 0 < (inputs := judged[0].plan.covers) <= covered:
        return None
    # With several outputs, a miss in any of them counts.
    inexact = sum(measured.measurement.inexact for measured in judged)
    return Sweep(inputs=inputs, correctly_rounded=max(0, inputs - inexact))
