"""Measure one op in one dtype: every family of the task's depth, in both directions."""

import math
import warnings
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch

from opmatrix_core.coverage import CallResult
from opmatrix_core.formats import FORMATS
from opmatrix_core.nouns import DIRECTIONS, Direction
from opmatrix_core.outcomes import ORDINARY, OUT_OF_MEMORY, Case, Outcome, Result
from opmatrix_core.policy import DEFAULT, FLOOR, WIDEST
from opmatrix_core.tasks import Casualty, Task, Watch
from opmatrix_kernels.cases import families
from opmatrix_kernels.cases.families import ordinary
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import exploring
from opmatrix_kernels.devices import tf32
from opmatrix_kernels.diagnose import reproducers, witnesses
from opmatrix_kernels.judge import ahead, borderline, one_case, tally
from opmatrix_kernels.judge.execution import Execution
from opmatrix_kernels.judge.measurement import Measurement, Status
from opmatrix_kernels.judge.tally import MeasuredCase, Tally
from opmatrix_kernels.judge.tensors import Settled
from opmatrix_kernels.op import TORCH_DTYPES, Op

_ENOUGH = 3  # lost runners, after which a family is given up
_FAILURES = 2
_PUSHES = 1  # of a family's cases that pass narrowly
_DUG = 2  # failing families that get an onset and remedies
_GRADIENT_CHECKS = 2


def examine(op: Op, task: Task, device: str, watch: Watch) -> list[Result]:
    """One result for each direction. Torch's random state is left as it was."""
    if (format := FORMATS[task.dtype]).mode:
        op = replace(op, compute=op.compute or format)
    lethal = {casualty.case for casualty in task.casualties}
    maker = CaseMaker(
        op,
        TORCH_DTYPES[task.dtype],
        device,
        task.only.seed if task.only else task.seed,
        watch,
        lethal,
        task.only,
        task.calls,
        task.shuns_host,
    )
    cards = [torch.cuda.current_device()] if device == "cuda" else []
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng(cards),
        torch.enable_grad(),
        tf32.as_named(task.dtype),
        closing(maker.ledger),
    ):
        warnings.simplefilter("ignore")
        examination = _Examination(maker, task)
        tallies = examination.run()
        dig = not task.only or bool(task.witnesses)
        return [
            Result(op=op.name, dtype=task.dtype, direction=direction, outcomes=outcomes)
            for direction in DIRECTIONS
            for outcomes in [_outcomes(maker, direction, tallies[direction], dig, task)]
        ]


@dataclass
class _Examination:
    maker: CaseMaker
    task: Task
    tallies: dict[Direction, list[Tally]] = field(
        default_factory=lambda: {d: [] for d in DIRECTIONS}
    )
    losses: Counter[tuple[str, Direction]] = field(default_factory=Counter)  # by family
    pushes: Counter[tuple[str, Direction]] = field(default_factory=Counter)
    gradients_checked: int = 0
    gradient_suspect: bool = False

    def run(self) -> dict[Direction, list[Tally]]:
        wanted: set[Direction] = {"forward"} if self.maker.op.waives_backward else set(DIRECTIONS)
        for name, family in families.of(self.task).items():
            if "forward" not in wanted:
                break
            self.maker.family = name
            current = {direction: Tally(name) for direction in wanted}
            self.maker.watch(Case(family="growth", variant=name, seed=self.maker.seed), "oracle")
            plans = family.plans(self.maker)
            for plan, case, launched in ahead.cases(self.maker, plans, "backward" in wanted):
                self._try(plan, case, current, launched)
            while self.maker.ledger.starved:
                case, plan, direction = self.maker.ledger.starved.pop()
                if direction in current:
                    lost = Measurement(Status.UNJUDGED, OUT_OF_MEMORY)
                    current[direction].add(MeasuredCase(case, plan, lost))
            for direction, one in current.items():
                self.tallies[direction].append(one)
            if name == ORDINARY:  # stress says nothing where ordinary inputs cannot be judged
                wanted = {d for d, one in current.items() if (o := one.outcome()) and o.judged}
        self._redraw()
        return self.tallies

    def _redraw(self) -> None:
        """An elementwise op may be wrong on one ordinary value in a thousand. Whether it is called
        wrong or limited must not rest on luck, so it meets many draws, the same in every job."""
        if self.maker.own or self.task.only or self.task.calls or self.task.depth == "quick":
            return
        if not any(one.failures for tallies in self.tallies.values() for one in tallies):
            return
        if not (self.maker.op.arity or any(x.traits.elementwise for x in self.maker.growths)):
            return
        self.maker.family = ORDINARY
        for seed, plan in ordinary.redrawn(self.maker):
            doubted = {
                direction: tallies[0]
                for direction, tallies in self.tallies.items()
                if any(one.failures for one in tallies) and not tallies[0].failures
            }
            if not doubted:
                return
            self._try(plan, plan.case(ORDINARY, seed), doubted)

    def _try(
        self,
        plan: CasePlan,
        case: Case,
        tallies: dict[Direction, Tally],
        launched: one_case.Launched | None = None,
    ) -> None:
        settled = dict.fromkeys(DIRECTIONS, math.inf)
        settled |= {d: self._floor(d, one, plan) for d, one in tallies.items()}
        # Every ordinary case runs, though one that is plainly off is then not looked into.
        always = case.family == ORDINARY or plan.thorough
        open_ = {d for d in tallies if always or settled[d] < math.inf}
        found = self._casualty(case)
        execution = None
        if open_ and "forward" not in found:
            backward = "backward" in open_ and not found
            run = self._run(plan, case, backward, settled, launched)
            found, execution = run.found | found, run.execution
        if execution:
            self._check_oracle(execution, case, found)
            # The first case of a family, and any that fails, runs twice.
            fresh = [d for d, m in found.items() if d in open_ and m.status is Status.JUDGED]
            if not plan.heavy and any(not tallies[d].repeats or found[d].failed for d in fresh):
                for direction, same in execution.repeats().items():
                    if direction in fresh:
                        tallies[direction].repeats.append(same)
        for direction, measurement in found.items():
            if direction in open_:
                size = execution.sample.size if execution else 0
                measured = self._decided(direction, MeasuredCase(case, plan, measurement), size)
                tallies[direction].add(measured, execution if measured.case is case else None)
                if execution:
                    result = _result(measured.measurement)
                    self.maker.ledger.note(direction, case, plan, execution.sample, result)

    def _run(
        self,
        plan: CasePlan,
        case: Case,
        backward: bool,
        settled: Settled,
        launched: one_case.Launched | None,
    ) -> one_case.Run:
        """A case that runs out of memory is tried again, when no other large one is running."""
        maker, careful = self.maker, bool(self.task.only)

        def attempt(backward: bool, starved: bool) -> one_case.Run:
            with maker.ledger.measuring(case):
                return one_case.run(maker, plan, case, backward, None, careful, settled, starved)

        run = launched.measured(settled) if launched else attempt(backward, starved=False)
        if run.starved:
            del run  # its tensors take memory too
            run = attempt(backward, starved=True)
        if run.starved == set(DIRECTIONS):  # a gradient that never fits must not hide a fault
            run = replace(run, execution=None)
            alone = attempt(backward=False, starved=True)
            return replace(alone, found=run.found | alone.found)
        return run

    def _decided(self, direction: Direction, measured: MeasuredCase, size: int) -> MeasuredCase:
        """A replay is of its own case, and an op that is always close is not pushed for ever."""
        key = measured.case.family, direction
        if self.task.only or not borderline.is_near(measured.measurement):
            return measured
        failed = any(one.failures for one in self.tallies[direction])
        if failed and measured.case.family != ORDINARY:  # it would change no verdict
            return measured
        if self.pushes[key] >= _PUSHES and not measured.measurement.failed:
            return measured
        self.pushes[key] += 1
        return borderline.decided(self.maker, direction, measured, size)

    def _floor(self, direction: Direction, one: Tally, plan: CasePlan) -> float:
        """The excess that a further case of a family must pass, to tell something new.

        After a few failures, only the widest policy is in doubt. Once that fails too, none is.
        """
        earlier = self.tallies[direction]
        if plan.thorough:  # each call of a workload, and each kernel, has a result of its own
            return FLOOR if one.failures < plan.thorough else math.inf if one.gross else WIDEST
        if one.family == ORDINARY:
            return math.inf if one.gross else WIDEST if one.failures > _FAILURES else FLOOR
        if one.failures < (1 if any(other.failures for other in earlier) else _FAILURES):
            return FLOOR
        return math.inf if any(other.gross for other in (one, *earlier)) else WIDEST

    def _casualty(self, case: Case) -> dict[Direction, Measurement]:
        """What is already known of a case that must not run again."""
        found: dict[Direction, Measurement] = {
            direction: Measurement(Status.UNJUDGED, "skipped after a crash")
            for direction in DIRECTIONS
            if self.losses[case.family, direction] >= _ENOUGH
        }
        for casualty in reversed(self.task.casualties):  # the first says most about its stage
            if casualty.case == case:
                loss = self._loss(casualty)
                # One sure crash says all that a stress family can, and each costs two runners.
                decisive = loss.status is Status.CRASHED and case.family != ORDINARY
                for direction in _lost(casualty):
                    found[direction] = loss
                    self.losses[case.family, direction] += _ENOUGH if decisive else 1
        return found

    def _loss(self, casualty: Casualty) -> Measurement:
        if casualty.stage == "oracle":
            return Measurement(Status.UNJUDGED, f"the oracle failed: {casualty.message}")
        if not casualty.reproduced:
            reason = f"lost its runner, but not twice: {casualty.message}"
            return Measurement(Status.UNJUDGED, reason)
        return Measurement(Status.CRASHED, casualty.message)

    def _check_oracle(
        self, execution: Execution, case: Case, found: dict[Direction, Measurement]
    ) -> None:
        """A few cases vouch for the oracle's gradient. Once one does not, each must."""
        if "backward" not in found or found["backward"].status is not Status.JUDGED:
            return
        if self.maker.op.trusts_gradient:
            return
        due = case.family == ORDINARY and self.gradients_checked < _GRADIENT_CHECKS
        if due or self.gradient_suspect:
            self.gradients_checked += 1
            if execution.oracle_gradient_holds() is False:
                self.gradient_suspect = True
                reason = "the oracle's own gradient disagrees with finite differences"
                found["backward"] = Measurement(Status.UNJUDGED, reason)


def _result(measurement: Measurement) -> CallResult:
    if measurement.status is Status.JUDGED:
        return "wrong" if measurement.failed else "right"
    return "refused" if measurement.status is Status.REFUSED else "unjudged"


def _lost(casualty: Casualty) -> tuple[Direction, ...]:
    return ("backward",) if casualty.stage == "backward" else DIRECTIONS


def _outcomes(
    maker: CaseMaker, direction: Direction, tallies: list[Tally], dig: bool, task: Task
) -> list[Outcome]:
    if direction == "backward" and (reason := maker.op.waives_backward):
        return [Outcome(family=ORDINARY, reason=reason, waived=True)]
    drift, biased = tally.drift(tallies)

    def telling(one: Tally) -> tuple[bool, bool, bool, float]:
        assert one.worst and one.harm
        usual, sized = one.harm.inputs != "extreme", one.worst.case.size is not None
        return one.family == ORDINARY, usual, sized, one.worst.measurement.excess

    failing = sorted((one for one in tallies if one.failures), key=telling, reverse=True)
    dug = {one.family for one in failing[:_DUG]} if dig else set()
    outcomes = []
    for one in tallies:
        if outcome := one.outcome():
            measured = one.worst
            if biased and biased.case.family == one.family:
                outcome = outcome.model_copy(update={"drift": drift})
                if drift > DEFAULT.drift and not one.failures:
                    measured = biased
            outcome = witnesses.diagnosed(
                maker, direction, one, outcome, measured, one.family in dug
            )
            if measured and (witness := outcome.witness) and DEFAULT.fails(outcome):
                kernels = exploring.kernels_of(maker, measured.plan, witness.case, direction)
                witness = witness.model_copy(update={"kernels": kernels})
                outcome = outcome.model_copy(update={"witness": witness})
            if one.family == ORDINARY:
                outcome = outcome.model_copy(update={"coverage": maker.ledger.coverage(direction)})
            outcomes.append(reproducers.with_stop(maker, direction, one, outcome, task))
    return outcomes
