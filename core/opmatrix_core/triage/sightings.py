"""What triage works from: one cell or one test, as one run saw it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from opmatrix_core import harm, reasons, same_case
from opmatrix_core.cells import Cell
from opmatrix_core.nouns import Depth, Direction, Dtype, Model, Target, Verdict
from opmatrix_core.outcomes import ORDINARY, Case, Outcome
from opmatrix_core.policy import DEFAULT
from opmatrix_core.reported import ReportedTest
from opmatrix_core.same_case import GROWTH, Run
from opmatrix_core.triage import assertions
from opmatrix_core.triage.causes import headline, infrastructure, signature, title

# A reported test is checked as a whole, where a cell is checked family by family.
WHOLE = "test"


class Place(Model):
    """What was checked, where, and in which run."""

    subject: str  # "index_select bf16 backward", or a test's name
    target: Target
    job: str
    at: datetime
    host: str = ""
    commit: str = ""
    branch: str = ""  # or pull request. Empty for the main line.
    since: datetime | None = None  # when its commit, or its build, was first run
    result: str = ""  # a cell's id
    op: str = ""
    dtype: Dtype | None = None
    direction: Direction | None = None
    depth: Depth = "standard"
    judge: str = ""

    @property
    def order(self) -> tuple[datetime, datetime]:
        """Sorts older code first."""
        return self.since or self.at, self.at


class Turn(NamedTuple):
    """A run in which a failure showed, or had gone."""

    place: Place
    passed: bool


class Trial(NamedTuple):
    """Runs of the same inputs on one host."""

    host: str
    passed: int
    failed: int


class Replay(Model):
    """One run of one failing case."""

    job: str
    family: str
    host: str
    result: Literal["under way", "passed", "failed", "not counted"]


class Fault(NamedTuple):
    """How one family fails."""

    symptom: str
    size: float = 0  # a cell's excess, or the difference that a test reports; 0 if unknown
    case: Case | None = None  # fails by itself, so it can be replayed
    site: str = ""  # stands for a test's failing assertion, where its traceback shows that
    allowed: float = DEFAULT.margin

    def outgrew(self, size: float) -> bool:
        return self.size > GROWTH * max(size, self.allowed) > 0

    def moved(self, site: str) -> bool:
        return assertions.elsewhere(self.site, site)


@dataclass(frozen=True, slots=True)
class Finding:
    """What one run showed."""

    passing: frozenset[str] = frozenset()  # the families that were judged, and were right
    failing: Mapping[str, Fault] = field(default_factory=dict)  # by family, the worst first
    unseen: Mapping[str, int] = field(default_factory=dict)  # cases with no values to judge
    cause: str = ""
    title: str = ""
    message: str = ""
    detail: str = ""
    repro: str = ""
    infrastructure: str = ""
    attempts: Trial | None = None  # the retries that a CI made itself
    no_result: bool = False
    refuses: bool = False  # the op does not run at all
    runs: Mapping[str, Run] = field(default_factory=dict)  # a cell's outcomes, by family
    harm: float = 0

    @property
    def families(self) -> frozenset[str]:
        return frozenset(self.failing)

    @property
    def cases(self) -> list[Case]:
        return [fault.case for fault in self.failing.values() if fault.case]

    @property
    def replayable(self) -> list[Case]:
        """`cases`, and those that an earlier run may have shown in their place."""
        faults = (self.runs[name].outcome for name in self.failing if name in self.runs)
        return self.cases + [case for fault in faults for case in same_case.to_retry(fault)]

    @property
    def passed_once(self) -> bool:
        return bool(self.attempts and self.attempts.passed)


class Sighting(NamedTuple):
    place: Place
    finding: Finding


@dataclass
class Dossier:
    """A sighting, with all that bears on it."""

    now: Sighting
    baseline: Sighting | None = None
    peers: Sequence[Sighting] = ()  # the same subject elsewhere
    trials: dict[str, list[Trial]] = field(default_factory=dict)  # replays, by family
    replays: list[Replay] = field(default_factory=list)  # oldest first
    uncounted: int = 0  # replays that showed neither a pass nor a failure of the same inputs
    turns: list[Turn] = field(default_factory=list)  # since its group was linked or muted

    @property
    def replaying(self) -> bool:
        return any(replay.result == "under way" for replay in self.replays)


def of_cell(cell: Cell) -> Finding:
    op, outcomes, judgement = cell.op, cell.outcomes, cell.judge()
    refuses = judgement.verdict is Verdict.UNSUPPORTED
    # As in the verdict, to decline a stressful input is no fault.
    faulty = [
        o
        for o in outcomes
        if DEFAULT.is_fault(o) or (o.refused and (refuses or o.family == ORDINARY))
    ]
    passing = frozenset(o.family for o in outcomes if o.judged) - {o.family for o in faulty}
    unseen = {o.family: o.unjudged + o.refused for o in outcomes}
    runs = {o.family: Run(o, cell.provenance.seed) for o in outcomes}
    if not faulty:
        reason = next((o.reason for o in outcomes if o.unjudged), "")
        reason = "the op has no gradient" if judgement.no_gradient else reason
        if reason and not passing:
            return of_mishap(f"Not judged: {reason}", op)
        return Finding(passing, unseen=unseen, runs=runs)
    faulty.sort(key=lambda outcome: outcome.family not in judgement.failing[:1])
    worst = faulty[0]
    message = worst.crash or ("" if DEFAULT.fails(worst) else worst.refusal)
    # Two ops that give wrong values share nothing that proves one cause; two messages can.
    cause = signature(message, op) if message else op
    return Finding(
        passing,
        {o.family: Fault(_symptom(o), o.excess, _failing_case(o)) for o in faulty},
        unseen,
        cause=f"{cell.target.backend}\n{cause}",
        title=title(message, op) if message else f"{op} gives wrong values",
        message=reasons.of_cell(cell, judgement),
        refuses=refuses,
        runs=runs,
        harm=harm.weight(judgement.harm),
        repro=cell.witness_id(worst.family) if cell.has_scripts else "",
        # A full disk in one family does not excuse wrong values in another.
        infrastructure=infrastructure(message) if all(map(_mishap, faulty)) else "",
    )


def of_test(test: ReportedTest, op: str = "") -> Finding:
    if not test.failures:
        return Finding(frozenset({WHOLE} if test.status == "passed" else ()))
    owner = op or re.sub(r"(\[.*\]| \(.*\))$", "", test.title)
    cause = signature(test.message, owner)
    passes = test.attempts - test.failures
    silent = "passed on a retry" if passes else "failed with no message"
    size = assertions.size(test.message, test.detail)
    site = assertions.site(test.message, test.detail)
    return Finding(
        failing={WHOLE: Fault(cause, size, site=site, allowed=0)},
        cause=cause,
        title=title(test.message, owner) if headline(test.message) else f"{owner} {silent}",
        message=test.message,
        detail=test.detail,
        infrastructure=infrastructure(test.message),
        attempts=Trial(test.host, passes, test.failures),
    )


def of_mishap(message: str, op: str = "", proof: str = "") -> Finding:
    """Work that gave no result. `proof` is the service's own, that the machine was to blame."""
    cause = signature(message, op)
    return Finding(
        failing={WHOLE: Fault(cause)},
        cause=cause,
        title=title(message, op),
        message=message,
        infrastructure=proof or infrastructure(message),
        no_result=True,
    )


def trial(host: str, outcome: Outcome) -> Trial:
    """One replay. A run that could not be judged is neither a pass nor a failure."""
    if _symptom(outcome):
        return Trial(host, 0, int(not _mishap(outcome)))
    if outcome.repeatable and DEFAULT.barely_passes(outcome):  # the kernel did not vary
        return Trial(host, 0, 0)
    return Trial(host, int(outcome.judged > 0), 0)


def _symptom(outcome: Outcome) -> str:
    if outcome.crashed:
        return f"crash: {signature(outcome.crash, '')}"
    if DEFAULT.fails(outcome):
        return "mismatch" if outcome.mismatched else "error"
    return f"refusal: {signature(outcome.refusal, '')}" if outcome.refused else ""


def _mishap(outcome: Outcome) -> bool:
    return not DEFAULT.fails(outcome) and bool(infrastructure(outcome.crash or outcome.refusal))


def _failing_case(outcome: Outcome) -> Case | None:
    if outcome.crashed or not DEFAULT.fails(outcome):
        return outcome.stopped
    # Biased rounding need not show in the witness, whose pass would then prove nothing.
    if not outcome.witness or not (outcome.mismatched or outcome.excess > DEFAULT.margin):
        return None
    # A witness is shrunk until it barely fails. That it sometimes passes would say nothing of the
    # full size, which is the far end of the curve.
    case, onset, curve = outcome.witness.case, outcome.onset, outcome.curve
    if curve and onset:
        far = curve[-1] if onset.size > onset.passes else curve[0]
    elif curve and not outcome.mismatched:
        far = max(curve, key=lambda point: point.excess)
    else:
        return case
    return case.model_copy(update={"size": far.size})
