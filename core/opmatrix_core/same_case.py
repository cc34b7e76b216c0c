"""Comparing two outcomes of one family. Each conclusion rests on a case that both have measured.

Some results have no figures for single cases: old ones, and those of some backends. Then the same
seed stands for the same cases.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from opmatrix_core import figures
from opmatrix_core.figures import Figures, State
from opmatrix_core.outcomes import Case, Outcome
from opmatrix_core.policy import DEFAULT

# How many times larger an error must be to have got worse. Atomic adds come in any order, so an
# error that is not repeatable wanders, and so does one that is far off already.
_WORSE = 1.25
_WORSE_IF_UNSTEADY = 2.0
GROWTH = 4.0
_A_FEW = 8  # elements


class Run(NamedTuple):
    """One family, as one run measured it."""

    outcome: Outcome
    seed: int


def own_cases(outcome: Outcome) -> list[Case]:
    """Returns the cases that a fault stands on. A bias has none, as it shows only over many."""
    if outcome.failing:
        return outcome.failing
    cases = [outcome.stopped] if outcome.crashed and outcome.stopped else []
    if outcome.witness and (outcome.mismatched or outcome.excess > DEFAULT.margin):
        cases.append(outcome.witness.case)
    return cases


def to_retry(outcome: Outcome) -> list[Case]:
    """A fault's own cases, and the smaller one that its reproducer shows."""
    cases = own_cases(outcome)
    shown = [outcome.witness.case] if cases and outcome.witness and DEFAULT.fails(outcome) else []
    return list(dict.fromkeys((*cases, *shown)))


def retried(fault: Run, later: Run) -> bool:
    """Whether the later run has measured all that a fault stands on, with whatever result."""
    cases, again = own_cases(fault.outcome), later.outcome
    if cases and all(state not in (None, State.GONE) for state in _states(cases, again)):
        return True
    if cases and fault.outcome.figures and again.figures:
        return False
    seeds = {case.seed for case in fault.outcome.failing} or {fault.seed}
    only_biased = not (fault.outcome.crashed or _fails_a_case(fault.outcome))
    return (only_biased or seeds == {later.seed}) and as_closely(again, fault.outcome)


def lapsed(fault: Outcome, later: Outcome) -> bool:
    """Whether each of a fault's cases was asked for, though some can no longer be made."""
    cases = own_cases(fault)
    return bool(cases) and None not in _states(cases, later)


def as_closely(later: Outcome, earlier: Outcome) -> bool:
    """Running out of memory on the large cases is no evidence that they are right."""
    seen = later.judged + later.crashed >= earlier.judged + earlier.crashed
    return later.unjudged <= earlier.unjudged or seen


def got_worse(before: Run, after: Run) -> bool:
    """Whether a case that fails now did better before, and not just by a kinder allowance."""
    old, new = before.outcome, after.outcome
    steady = False not in (old.repeatable, new.repeatable)
    pairs = list(_pairs(before, after))
    # A bias, or a stricter policy, fails a family in which no single case has failed.
    if any(now.state.faulty for now in (*figures.unpack(new.figures).values(), _whole(new))):
        pairs = [(was, now) for was, now in pairs if now.state.faulty]
    return any(_is_worse(was, now, steady, DEFAULT.is_fault(old)) for was, now in pairs)


def fixed(fault: Run, later: Run) -> bool:
    """Whether a fault's own cases pass now, because their errors have shrunk."""
    passes = later.outcome.judged > 0 and not DEFAULT.is_fault(later.outcome)
    return passes and retried(fault, later) and got_worse(later, fault)


def growth(before: Run, after: Run) -> tuple[float, float, float]:
    """The most that one case's error grew, and from and to how many ULPs.

    ULPs alone soar wherever a result cancels to almost zero, so the absolute error must grow too.
    """
    if before.outcome.figures == after.outcome.figures != "":  # as between most builds
        return 1, 0, 0
    grown = [
        (min(now.ulp / max(was.ulp, 0.5), now.abs_error / was.abs_error), was.ulp, now.ulp)
        for was, now in _pairs(before, after)
        if was.abs_error and math.isfinite(now.ulp)
    ]
    return max(grown, default=(1, 0, 0))


def _states(cases: list[Case], outcome: Outcome) -> list[State | None]:
    measured = figures.unpack(outcome.figures)
    return [one.state if (one := measured.get(figures.key(case))) else None for case in cases]


def _pairs(before: Run, after: Run) -> Iterator[tuple[Figures, Figures]]:
    old, new = before.outcome, after.outcome
    if old.figures and new.figures:
        earlier = figures.unpack(old.figures)
        for key, now in figures.unpack(new.figures).items():
            if (was := earlier.get(key)) and _same_inputs(was, now):
                yield was, now
    elif before.seed == after.seed:
        # All that fails may have been retried from other seeds.
        failing = [{case.seed for case in one.failing} for one in (old, new) if one.failing]
        if all(after.seed in seeds for seeds in failing):
            yield _whole(old), _whole(new)


def _same_inputs(was: Figures, now: Figures) -> bool:
    known = was.inputs and now.inputs
    return State.GONE not in (was.state, now.state) and (not known or was.inputs == now.inputs)


def _whole(outcome: Outcome) -> Figures:
    """A family as if it were one case."""
    states = {
        State.CRASHED: outcome.crashed,
        State.MISMATCHED: outcome.mismatched,
        State.FAILED: _fails_a_case(outcome),
        State.REFUSED: outcome.refused and not outcome.judged,
    }
    state = next((state for state, holds in states.items() if holds), State.PASSED)
    return Figures(state, 0, outcome.abs_error, outcome.ulp)


def _fails_a_case(outcome: Outcome) -> bool:
    return bool(outcome.mismatched) or outcome.excess > DEFAULT.margin


def _is_worse(was: Figures, now: Figures, steady: bool, faulty_before: bool) -> bool:
    if now.state < State.FAILED or was.state is State.REFUSED:
        return now.state < was.state and now.state.faulty
    if was.state < State.FAILED:
        return False
    if not (was.abs_error or now.abs_error):  # its backend says no more than pass or fail
        return now.state < was.state
    if faulty_before or not steady:
        return now.abs_error > (GROWTH if faulty_before else _WORSE_IF_UNSTEADY) * was.abs_error
    # An honest rounding of a large element can hide a new error from any one of these.
    misrounded = now.inexact > 2 * was.inexact + _A_FEW
    return misrounded or now.abs_error > _WORSE * was.abs_error or now.ulp > _WORSE * was.ulp
