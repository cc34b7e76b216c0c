"""What changed between two sets of results.

Only families that both sides ran are compared. So a shallow run never looks like a fix, and a
deep one never looks like a regression.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum, StrEnum

from opmatrix_core import answers
from opmatrix_core.cells import Cell, Where
from opmatrix_core.jobs import Line
from opmatrix_core.nouns import Direction, Dtype, Model, Target, Verdict
from opmatrix_core.outcomes import ORDINARY, Outcome
from opmatrix_core.policy import DEFAULT, Judgement, Policy
from opmatrix_core.shelves import Shelf, handfuls

# As a side: the main line as it stood before the other side ran.
BASELINE = "baseline"
# Two honest kernels differ by less than this factor in their worst error.
GROWTH = 2.0


class DiffQuery(Where):
    """A side is a job, a commit, an arch, a version, a target's key, `main` or `baseline`."""

    a: Line
    b: Line
    shipped: bool = True  # whether shipped results stand in for a side that has none
    like_for_like: bool = False  # never pair results of different archs or backends
    policy: Line = DEFAULT.name


class Kind(StrEnum):
    """Listed worst first."""

    REGRESSION = "regression"  # something that A did better
    FOUND = "found"  # a fault in what A did not try
    GREW = "grew"  # the verdict held, and the error grew
    CHANGED = "changed"  # another verdict, and neither better nor worse
    UNCHECKED = "unchecked"  # a fault of A's that B did not try again
    IMPROVED = "improved"


class Reading(Model):
    target: Target
    verdict: Verdict
    job: str
    commit: str = ""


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
    before: Shelf,
    after: Shelf,
    policy: Policy = DEFAULT,
    like_for_like: bool = False,
) -> Diff:
    """Each side holds at most one cell for an op, dtype, direction and target.

    Unless `like_for_like`, sides with no arch (or backend) in common are compared across them.
    """
    kind_of = _kind_of_target(before, after, like_for_like)
    kinds = {(target.arch, kind_of(target)) for target in before.targets}
    changes: list[Change | None] = []
    compared = only_in_a = only_in_b = 0
    shipped = False
    for ops in handfuls({*before.ops, *after.ops}):
        old, new = before.open(ops), after.open(ops)
        earlier: dict[tuple[object, ...], list[Cell]] = defaultdict(list)
        for cell in old:
            earlier[cell.op, cell.dtype, cell.direction, kind_of(cell.target)].append(cell)
        paired: list[Cell] = []
        for cell in new:
            kind = kind_of(cell.target)
            if candidates := earlier.get((cell.op, cell.dtype, cell.direction, kind)):
                paired.append(_nearest(candidates, cell.target))
                changes.append(change(paired[-1], cell, policy))
            elif like_for_like or (cell.target.arch, kind) in kinds:
                # What another arch never ran says nothing of how the two differ.
                changes.append(change(None, cell, policy))
        compared += len(paired)
        only_in_a += len(old) - len({id(cell) for cell in paired})
        only_in_b += len(new) - len(paired)
        shipped |= any(cell.provenance.shipped for cell in (*old, *new))
    found = sorted(filter(None, changes), key=_worst_first)
    return Diff(
        a=a,
        b=b,
        policy=policy.name,
        changes=found,
        counts=dict(Counter(each.kind for each in found)),
        compared=compared,
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        shipped=shipped,
    )


def change(before: Cell | None, after: Cell, policy: Policy = DEFAULT) -> Change | None:
    """How one cell differs from an earlier one, if it does."""
    was, now = before.judge(policy) if before else None, after.judge(policy)
    old = {o.family: o for o in before.outcomes} if before else {}
    new = {o.family: o for o in after.outcomes}
    if was and was.verdict is now.verdict is Verdict.WRONG:
        # Which other families show a fault that ordinary inputs already show is largely chance.
        telling = {ORDINARY, *(o.family for o in (*old.values(), *new.values()) if o.crashed)}
        old, new = ({name: o for name, o in side.items() if name in telling} for side in (old, new))
    kind, families = _classify(old, new, policy)
    if was and was.verdict is Verdict.VALID and now.no_gradient:
        kind, families = Kind.REGRESSION, []
    growth, detail = 1.0, answers.finding(after, policy).account if kind else now.summary
    if kind is Kind.UNCHECKED:
        detail = f"Not tried again: {', '.join(families)}, where it failed before."
    elif kind is Kind.REGRESSION and was and was.verdict == now.verdict:
        detail = f"Newly fails in: {', '.join(families)}. {now.summary}"
    elif kind is None and was and was.verdict != now.verdict:
        kind = Kind.CHANGED
    if kind in (None, Kind.UNCHECKED) and (grown := _grown(old, new)):
        kind, (growth, family) = Kind.GREW, grown
        errors = f"from {old[family].abs_error:.3g} to {new[family].abs_error:.3g}"
        detail = f"The worst error on {family} inputs grew {errors}."
    if kind is None:
        return None
    shown = [name for name in now.failing if name in families and kind is not Kind.IMPROVED]
    return Change(
        kind=kind,
        op=after.op,
        dtype=after.dtype,
        direction=after.direction,
        before=_reading(before, was) if before and was else None,
        after=_reading(after, now),
        detail=detail,
        growth=growth,
        repro=after.witness_id(shown[0]) if shown else "",
    )


def _classify(
    before: dict[str, Outcome], after: dict[str, Outcome], policy: Policy
) -> tuple[Kind | None, list[str]]:
    """The kind of change, and the families that make it so."""
    old, new = _states(before.values(), policy), _states(after.values(), policy)
    if old == new and min(new.values(), default=_State.PASSES) > _State.FAILS:
        return None, []  # as most cells are
    both = [name for name in new if name in old]
    # Values that nobody could judge before may have been wrong all along.
    unseen = [name for name in new if name not in old or old[name] is _State.RUNS]
    found = [name for name in unseen if new[name] <= _State.FAILS]
    worse = [
        name
        for name in both
        if new[name] < min(old[name], _State.RUNS)
        and (old[name], new[name]) != (_State.RUNS, _State.FAILS)
    ]
    better = [name for name in both if old[name] < _State.RUNS and new[name] is _State.PASSES]
    if old.get(ORDINARY) is _State.REFUSES and new.get(ORDINARY) is _State.RUNS:
        better.append(ORDINARY)
    failed = [name for name in old if old[name] <= _State.FAILS]
    # Running out of memory on the large cases is no evidence that they were fixed.
    unchecked = [
        name
        for name in failed
        if name not in new
        or (new[name] >= _State.RUNS and after[name].unjudged > before[name].unjudged)
    ]
    if new.get(ORDINARY) is _State.REFUSES:
        unchecked = []  # nothing more could be tried
    for kind, families in (
        (Kind.REGRESSION, worse),
        (Kind.FOUND, found),
        (Kind.UNCHECKED, unchecked),
        (Kind.IMPROVED, better),
    ):
        if families:
            return kind, families
    return None, []


def _states(outcomes: Iterable[Outcome], policy: Policy) -> dict[str, _State]:
    states = {}
    for outcome in outcomes:
        family = outcome.family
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


def _grown(old: dict[str, Outcome], new: dict[str, Outcome]) -> tuple[float, str] | None:
    """The largest growth in error, and its family.

    ULPs alone soar wherever a result cancels to almost zero, so the absolute error must grow too.
    """
    grown = []
    for name, now in new.items():
        if (was := old.get(name)) and was.judged and now.judged:
            absolute = now.abs_error / was.abs_error if was.abs_error else math.inf
            growth = min(now.ulp / max(was.ulp, 0.5), absolute)
            if growth > GROWTH and now.abs_error:
                grown.append((growth, name))
    return max(grown, default=None)


def _kind_of_target(
    before: Shelf, after: Shelf, like_for_like: bool
) -> Callable[[Target], tuple[str, ...]]:
    """What two targets must have in common to be compared."""
    sides = (before.targets, after.targets)
    fields = [
        field
        for field in ("arch", "backend", "evidence")
        if like_for_like or set.intersection(*({getattr(t, field) for t in s} for s in sides))
    ]
    return lambda target: tuple(getattr(target, field) for field in fields)


def _nearest(candidates: Sequence[Cell], target: Target) -> Cell:
    """The same target, or else the most alike. Of equals, the one that ran last."""

    def likeness(cell: Cell) -> tuple[object, ...]:
        other = cell.target
        same = (other == target, other.card == target.card, other.cuda == target.cuda)
        return (*same, cell.provenance.at)

    return max(candidates, key=likeness)


def _reading(cell: Cell, judgement: Judgement) -> Reading:
    origin = cell.provenance
    return Reading(
        target=cell.target, verdict=judgement.verdict, job=origin.job, commit=origin.labels.commit
    )


def _worst_first(each: Change) -> tuple[object, ...]:
    gravity = -each.growth if each.kind is Kind.GREW else each.after.verdict.rank
    subject = each.op, each.dtype, each.direction != "forward"
    return list(Kind).index(each.kind), gravity, subject, answers.in_order(each.after.target)
