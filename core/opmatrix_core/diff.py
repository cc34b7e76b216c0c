"""What changed between two sets of results.

A regression, or an improvement, rests on one case that one judge measured on both sides. So another
seed, another depth or another allowance never looks like either.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum, StrEnum

from opmatrix_core import answers, lineage, same_case
from opmatrix_core.cells import Cell, Where
from opmatrix_core.lazy_cells import LazyCells, few_at_a_time
from opmatrix_core.nouns import Direction, Dtype, Evidence, Model, Target, Verdict
from opmatrix_core.outcomes import ORDINARY
from opmatrix_core.policy import DEFAULT, Judgement, Policy
from opmatrix_core.requests import Line
from opmatrix_core.same_case import Run

# As a side: the main line as it stood before the other side ran.
BASELINE = "baseline"
# Two honest kernels differ by less than this factor in their worst error.
GREW = 2.0

Families = dict[str, Run]


class DiffQuery(Where):
    """A side is a job, a commit, an arch, a version, a target's key, `main` or `baseline`."""

    a: Line
    b: Line
    shipped: bool = True  # whether shipped results stand in for cells that a side lacks
    like_for_like: bool = False  # never pair results of different archs or backends
    policy: Line = DEFAULT.name


class Kind(StrEnum):
    """Listed worst first."""

    REGRESSION = "regression"  # a case that A did better
    FOUND = "found"  # a fault that no case shows to be new
    GREW = "grew"  # the verdict held, and the error grew
    CHANGED = "changed"  # another verdict, and neither better nor worse
    UNCHECKED = "unchecked"  # a fault of A's that B did not try again
    IMPROVED = "improved"


class Reading(Model):
    target: Target
    verdict: Verdict
    job: str
    commit: str = ""
    judge: str = ""
    no_gradient: bool = False
    shipped: bool = False
    current: bool = False  # it is a current cell, which may rest on earlier jobs too


class Change(Model):
    kind: Kind
    op: str
    dtype: Dtype
    direction: Direction
    before: Reading | None
    after: Reading
    detail: str
    growth: float = 1  # of the worst error, where it grew
    repro: str = ""  # the id that `opmatrix repro` takes


class Diff(Model):
    a: str
    b: str
    policy: str
    changes: list[Change]  # worst first
    counts: dict[Kind, int]
    compared: int
    only_in_a: int
    only_in_b: int
    other_judge: int = 0  # cells that both sides have, but from different judges
    reused: int = 0  # cells that B took from earlier jobs, and did not run
    shipped: bool = False


class _State(IntEnum):
    """How one family fared, worst first. To refuse is better than to be silently wrong."""

    CRASHES = 0
    FAILS = 1
    REFUSES = 2
    RUNS = 3
    PASSES = 4


def compare(
    a: str,
    b: str,
    before: LazyCells,
    after: LazyCells,
    policy: Policy = DEFAULT,
    like_for_like: bool = False,
    across_backends: bool = True,
) -> Diff:
    """Each side holds at most one cell for an op, dtype, direction and target.

    Unless `like_for_like`, sides with no arch (or backend) in common are compared across them.
    """
    kind_of = _kind_of_target(before, after, like_for_like, across_backends)
    kinds = {(target.arch, kind_of(target)) for target in before.targets}
    changes: list[Change] = []
    counts: Counter[str] = Counter()
    for ops in few_at_a_time({*before.ops, *after.ops}):
        old, new = before.open(ops), after.open(ops)
        earlier: dict[tuple[object, ...], list[Cell]] = defaultdict(list)
        for cell in old:
            earlier[cell.op, cell.dtype, cell.direction, kind_of(cell.target)].append(cell)
        paired: list[Cell] = []
        for cell in new:
            kind, other = kind_of(cell.target), None
            if candidates := earlier.get((cell.op, cell.dtype, cell.direction, kind)):
                paired.append(other := _nearest(candidates, cell))
                counts["compared" if _alike(other, cell) else "other_judge"] += 1
            elif cell.provenance.shipped:
                continue  # it only fills a gap, and says nothing of how the two sides differ
            elif not (like_for_like or (cell.target.arch, kind) in kinds):
                continue  # nor does what another arch never ran
            if found := change(other, cell, policy, (before.current, after.current)):
                changes.append(found)
        counts["only_in_a"] += len(old) - len({id(cell) for cell in paired})
        counts["only_in_b"] += len(new) - len(paired)
        counts["reused"] += sum(bool(cell.provenance.reused_from) for cell in new)
        counts["shipped"] += sum(cell.provenance.shipped for cell in (*old, *new))
    changes.sort(key=_worst_first)
    return Diff(
        a=a,
        b=b,
        policy=policy.name,
        changes=changes,
        counts=dict(Counter(each.kind for each in changes)),
        compared=counts["compared"],
        only_in_a=counts["only_in_a"],
        only_in_b=counts["only_in_b"],
        other_judge=counts["other_judge"],
        reused=counts["reused"],
        shipped=bool(counts["shipped"]),
    )


def change(
    before: Cell | None,
    after: Cell,
    policy: Policy = DEFAULT,
    current: tuple[bool, bool] = (False, False),
) -> Change | None:
    """How one cell differs from an earlier one, if it does."""
    was, now = before.judge(policy) if before else None, after.judge(policy)
    growth, families = 1.0, now.failing
    if before and was and not _alike(before, after):
        kind = None if was.verdict is now.verdict else Kind.CHANGED
        sides = f"{before.provenance.judge} and {after.provenance.judge}"
        detail = f"Different judges ({sides}), so the library may be the same. {now.summary}"
    else:
        old, new = _families(before), _families(after)
        if was and was.verdict is now.verdict is Verdict.WRONG:
            old, new = _telling(old, new), _telling(new, old)
        kind, families = _classify(old, new, policy)
        if was and was.verdict is Verdict.VALID and now.no_gradient:
            kind, families = Kind.REGRESSION, []
        no_better = kind is Kind.IMPROVED and now.verdict is Verdict.INCONCLUSIVE
        if was and was.verdict != now.verdict and (not kind or (no_better and was.verdict.faulty)):
            kind = Kind.CHANGED
        detail = _detail(kind, families, after, was, policy) if kind else ""
        if kind in (None, Kind.UNCHECKED) and (grown := _grown(old, new, policy)):
            kind, (growth, detail) = Kind.GREW, grown
    if kind is None:
        return None
    shown = [name for name in now.failing if name in families and kind is not Kind.IMPROVED]
    return Change(
        kind=kind,
        op=after.op,
        dtype=after.dtype,
        direction=after.direction,
        before=_reading(before, was, current[0]) if before and was else None,
        after=_reading(after, now, current[1]),
        detail=detail,
        growth=growth,
        repro=after.witness_id(shown[0]) if shown else "",
    )


def _alike(before: Cell, after: Cell) -> bool:
    return before.provenance.judge == after.provenance.judge


def _families(cell: Cell | None) -> Families:
    return {o.family: Run(o, cell.provenance.seed) for o in cell.outcomes} if cell else {}


def _telling(side: Families, other: Families) -> Families:
    """Which other families show a fault that ordinary inputs already show is largely chance."""
    crashing = {name for one in (side, other) for name, run in one.items() if run.outcome.crashed}
    return {name: run for name, run in side.items() if name == ORDINARY or name in crashing}


def _classify(before: Families, after: Families, policy: Policy) -> tuple[Kind | None, list[str]]:
    """The kind of change, and the families that make it so."""
    old, new = _states(before, policy), _states(after, policy)
    if old == new and min(new.values(), default=_State.PASSES) > _State.FAILS:
        return None, []  # as most cells are
    found: dict[Kind | None, list[str]] = defaultdict(list)
    for name in {**new, **old}:
        was, now = old.get(name), new.get(name)
        if now is not None and now <= _State.FAILS:
            # Values that nobody could judge before may have been wrong all along.
            seen = was is not None and (was, now) != (_State.RUNS, _State.FAILS)
            if seen and same_case.got_worse(before[name], after[name]):
                found[Kind.REGRESSION].append(name)
            elif was is None or was > now:
                found[Kind.FOUND].append(name)
        elif was is not None and was <= _State.FAILS:
            if new.get(ORDINARY) is not _State.REFUSES:  # or nothing more could be tried
                found[_after_a_fault(before[name], after.get(name), now)].append(name)
        elif now is _State.REFUSES and was is not None and was > now:
            found[Kind.REGRESSION].append(name)
        elif was is _State.REFUSES and now is not None and now > was:
            found[Kind.IMPROVED].append(name)
    kinds = (Kind.REGRESSION, Kind.FOUND, Kind.UNCHECKED, Kind.IMPROVED)
    return next(((kind, found[kind]) for kind in kinds if found[kind]), (None, []))


def _after_a_fault(fault: Run, later: Run | None, state: _State | None) -> Kind | None:
    if later is None or not same_case.retried(fault, later):
        return Kind.UNCHECKED
    smaller = state is _State.PASSES and same_case.got_worse(later, fault)
    return Kind.IMPROVED if smaller else None


def _states(families: Families, policy: Policy) -> dict[str, _State]:
    states = {}
    for family, (outcome, _) in families.items():
        if outcome.crashed:
            states[family] = _State.CRASHES
        elif policy.fails(outcome):
            states[family] = _State.FAILS
        elif outcome.refused and family == ORDINARY:
            states[family] = _State.REFUSES
        elif outcome.judged:
            states[family] = _State.PASSES
        elif outcome.unjudged:
            states[family] = _State.RUNS
    return states


def _detail(
    kind: Kind, families: Iterable[str], after: Cell, was: Judgement | None, policy: Policy
) -> str:
    now, names = answers.finding(after, policy), ", ".join(families)
    if kind is Kind.UNCHECKED:
        return f"Not tried again: the cases that failed in {names}."
    if kind is Kind.FOUND and was:
        return f"{now.account} No case that both sides ran has got worse."
    if kind is Kind.REGRESSION and was and was.verdict == now.verdict:
        return f"Worse in: {names}. {now.summary}"
    return now.account


def _grown(old: Families, new: Families, policy: Policy) -> tuple[float, str] | None:
    """The largest growth of one case's error, where that is more than rounding explains."""
    grown = [
        (*same_case.growth(old[name], now), name)
        for name, now in new.items()
        if name in old and old[name].outcome.judged and now.outcome.excess >= 1
    ]
    growth, was, now, family = max(grown, default=(1, 0, 0, ""))
    if growth <= GREW:
        return None
    used = new[family].outcome.excess / policy.margin
    return growth, (
        f"On one case of {family} inputs, the error grew from {was:.2g} to {now:.2g} ULP."
        f" The family's worst is at most {used:.0%} of the allowed error."
    )


def _kind_of_target(
    before: LazyCells, after: LazyCells, like_for_like: bool, across_backends: bool
) -> Callable[[Target], tuple[str, ...]]:
    """What two targets must have in common to be compared."""

    def shared(field: str) -> bool:
        old, new = ({getattr(t, field) for t in side.targets} for side in (before, after))
        return like_for_like or not old.isdisjoint(new)

    fields = [field for field in ("arch", "backend", "evidence") if shared(field)]
    fields += [] if across_backends else ["backend"]

    def kind(target: Target) -> tuple[str, ...]:
        # A run is never compared with a compiler's word or a report's.
        how = Evidence.RAN if target.evidence is Evidence.PTX else target.evidence
        return how, *(getattr(target, field) for field in fields)

    return kind


def _nearest(candidates: Sequence[Cell], cell: Cell) -> Cell:
    """Picks what to compare with: the same judge first, then the most alike, then the newest."""

    def likeness(candidate: Cell) -> tuple[object, ...]:
        other, target = candidate.target, cell.target
        same = (getattr(other, name) == getattr(target, name) for name in ("card", "cuda"))
        series = lineage.series(other) == lineage.series(target)
        settings = other.settings == target.settings
        return _alike(candidate, cell), series, *same, settings, lineage.order(candidate)

    return max(candidates, key=likeness)


def _reading(cell: Cell, judgement: Judgement, current: bool) -> Reading:
    origin = cell.provenance
    return Reading(
        target=cell.target,
        verdict=judgement.verdict,
        job=origin.job,
        commit=origin.labels.commit,
        judge=origin.judge,
        no_gradient=judgement.no_gradient,
        shipped=origin.shipped,
        current=current,
    )


def _worst_first(each: Change) -> tuple[object, ...]:
    gravity = -each.growth if each.kind is Kind.GREW else each.after.verdict.rank
    subject = each.op, each.dtype, each.direction != "forward"
    return list(Kind).index(each.kind), gravity, subject, answers.in_order(each.after.target)
