"""Run a task, and then the cases that let it be compared with earlier runs, whatever its seed."""

from collections.abc import Callable, Iterator

from opmatrix_core import figures
from opmatrix_core.figures import Figures, State
from opmatrix_core.outcomes import MOST_FAILING, ORDINARY, Case, Outcome, Result, shortage
from opmatrix_core.policy import DEFAULT
from opmatrix_core.tasks import Task

_COUNTS = ("judged", "refused", "crashed", "unjudged", "mismatched")
_WORST = ("excess", "ulp", "abs_error")
_REASONS = ("refusal", "reason")
_FAILURE = ("witness", "mismatch", "harm", "onset", "curve", "axis", "remedies")
_CRASH = ("crash", "stopped", "stopped_program")


def run(once: Callable[[Task], list[Result]], task: Task) -> list[Result]:
    """`once` runs a task as it is given."""
    results = once(task.model_copy(update={"witnesses": {}, "seeds": []}))
    if task.only:
        return results
    return [_completed(result, once, task) for result in results]


def _completed(result: Result, once: Callable[[Task], list[Result]], task: Task) -> Result:
    outcomes = {outcome.family: outcome for outcome in result.outcomes}
    # Stress says nothing where ordinary inputs cannot be judged.
    if ORDINARY not in outcomes or not outcomes[ORDINARY].judged:
        return result
    standing = task.witnesses.get(result.direction, [])
    for case in dict.fromkeys((*standing, *_under_other_seeds(result, task))):
        so_far = outcomes.get(case.family, Outcome(family=case.family))
        if not _has_tried(so_far, case, task):
            # A family's first failure is looked into, as it would be in a whole run.
            look_into = {} if DEFAULT.fails(so_far) else {result.direction: [case]}
            alone = once(task.model_copy(update={"only": case, "witnesses": look_into}))
            found = {(r.direction, o.family): o for r in alone for o in r.outcomes}
            so_far = _joined(so_far, found.get((result.direction, case.family)), case)
        if _fails(so_far, case):
            # The oldest come first, so that new seeds cannot crowd them out.
            known = [other for other in so_far.failing if other in standing]
            failing = list(dict.fromkeys((*known, case, *so_far.failing)))[:MOST_FAILING]
            so_far = so_far.model_copy(update={"failing": failing})
        if any(getattr(so_far, name) for name in _COUNTS):
            outcomes[case.family] = so_far
    return result.model_copy(update={"outcomes": list(outcomes.values())})


def _under_other_seeds(result: Result, task: Task) -> Iterator[Case]:
    """A failure is a regression only on a case that the baseline has measured too."""
    for outcome in result.outcomes:
        for seed in task.seeds:
            yield from (case.model_copy(update={"seed": seed}) for case in outcome.failing)


def _has_tried(outcome: Outcome, case: Case, task: Task) -> bool:
    if not outcome.figures:  # a backend that keeps none has tried every case of its seed
        return case.seed == task.seed and bool(outcome.judged or outcome.crashed)
    return _fails(outcome, case) or figures.key(case) in figures.unpack(outcome.figures)


def _fails(outcome: Outcome, case: Case) -> bool:
    if one := figures.unpack(outcome.figures).get(figures.key(case)):
        return one.state.faulty
    return DEFAULT.fails(outcome) and outcome.witness is not None and outcome.witness.case == case


def _joined(outcome: Outcome, alone: Outcome | None, case: Case) -> Outcome:
    """The family's outcome, with one more case."""
    alone = alone or Outcome(family=case.family)
    changes = {name: getattr(outcome, name) + getattr(alone, name) for name in _COUNTS}
    changes |= {name: max(getattr(outcome, name), getattr(alone, name)) for name in _WORST}
    changes |= {name: getattr(outcome, name) or getattr(alone, name) for name in _REASONS}
    if shortage(alone.reason):
        changes["reason"] = alone.reason
    if DEFAULT.fails(alone) and not DEFAULT.fails(outcome):
        changes |= {name: getattr(alone, name) for name in _FAILURE}
    if alone.crashed and not outcome.crashed:
        changes |= {name: getattr(alone, name) for name in _CRASH}
    changes["figures"] = outcome.figures + (alone.figures or figures.pack(_figures(alone, case)))
    return outcome.model_copy(update=changes)


def _figures(alone: Outcome, case: Case) -> Iterator[tuple[Case, Figures]]:
    """Nothing for a case that could not be judged: its fault still stands."""
    if alone.crashed:
        yield case, Figures(State.CRASHED)
    elif alone.judged:
        failed = State.MISMATCHED if alone.mismatched else State.FAILED
        state = failed if DEFAULT.fails(alone) else State.PASSED
        yield case, Figures(state, 0, alone.abs_error, alone.ulp)
    elif not alone.unjudged:
        yield case, Figures(State.REFUSED if alone.refused else State.GONE)
