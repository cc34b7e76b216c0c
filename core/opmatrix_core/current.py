"""Which of a cell's results stand today.

Results are taken in the order in which they ran. Each family stands on its latest outcome, except:

- A fault stands until its own cases have been tried again, by another build if its results vary.
- A pass stands until a run looks as closely, and speaks only for its own build.
- A run of an older build adds only what no newer one has shown.
- The main line displaces side branches, and today's judge displaces others.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opmatrix_core import judges, lineage, same_case
from opmatrix_core.cells import Cell, Provenance
from opmatrix_core.jobs import Labels
from opmatrix_core.nouns import DEPTHS
from opmatrix_core.outcomes import Outcome
from opmatrix_core.policy import DEFAULT, severity
from opmatrix_core.same_case import Run

Key = tuple[str, str, str, str]


class _Entry(NamedTuple):
    cell: Cell
    outcome: Outcome

    @property
    def run(self) -> Run:
        return Run(self.outcome, self.cell.provenance.seed)


class _State(NamedTuple):
    entries: list[_Entry]  # oldest first
    newest: Cell  # of the newest build
    latest: Cell  # the last run that was not of an older build

    @property
    def identity(self) -> list[int]:
        return [id(part) for entry in self.entries for part in entry] + list(map(id, self[1:]))


def key(cell: Cell) -> Key:
    """Results with the same key are merged into one current cell."""
    return cell.op, cell.dtype, cell.direction, lineage.series(cell.target)


def counts(origin: Provenance) -> bool:
    """Whether a result can ever be current. A pull request's speaks of code that is not merged."""
    partial = origin.replay or origin.workload
    return not (partial or origin.suspect or origin.reused_from or origin.labels.pull_request)


def standing(history: Iterable[Cell], judge: str | None = None) -> list[Cell]:
    """The fewest results that give the same current cell, now and after any later run.

    Beside those that it shows, they are the ones that cleared a fault of those. Oldest first.
    """
    kept: list[Cell] = []
    for cell in _in_order(history):
        kept.append(cell)
        if len(kept) == 1 or not (state := _replay(kept, judge)):
            continue
        shown = {id(entry.cell) for entry in state.entries} | {id(state.newest), id(state.latest)}
        if len(shown) == 1:  # as after most runs
            kept = [state.latest]
        for spare in [one for one in kept if id(one) not in shown]:
            rest = [one for one in kept if one is not spare]
            if (without := _replay(rest, judge)) and without.identity == state.identity:
                kept = rest
    return kept


def merge(history: Iterable[Cell], judge: str | None = None, baseline: bool = False) -> Cell | None:
    """The current cell, from results with one `key`. `judge` is today's, unless given.

    A `baseline` keeps what passed on older builds too, since that can still regress.
    """
    if not (state := _replay(_in_order(history), judge)):
        return None
    latest = state.latest
    if len(state.entries) == len(latest.outcomes) and state.entries[0].cell is latest:
        return latest
    chosen: dict[str, _Entry] = {}
    for entry in state.entries:
        same = entry.cell.provenance.build == latest.provenance.build
        if baseline or same or DEFAULT.is_fault(entry.outcome):
            family = entry.outcome.family
            chosen[family] = max(chosen.get(family, entry), entry, key=_weight)
    sources = {name: entry.cell.id for name, entry in chosen.items() if entry.cell is not latest}
    if not sources:
        return latest
    outcomes = [entry.outcome for entry in chosen.values()]
    return latest.model_copy(update={"outcomes": outcomes, "sources": sources})


def cells(results: Iterable[Cell], judge: str | None = None, baseline: bool = False) -> list[Cell]:
    """The current cells of a heap of results."""
    histories: dict[Key, list[Cell]] = defaultdict(list)
    for cell in results:
        histories[key(cell)].append(cell)
    return [one for each in histories.values() if (one := merge(each, judge, baseline))]


def as_run(results: Iterable[Cell], judge: str | None = None, baseline: bool = False) -> list[Cell]:
    """Like `cells`, but results of a pull request and reused results count too."""
    given = list(results)
    found = cells(map(_counted, given), judge, baseline)
    origins = {(key(cell), lineage.when(cell)): cell.provenance for cell in given}
    own = (origins[key(cell), lineage.when(cell)] for cell in found)
    return [
        cell if origin is cell.provenance else cell.model_copy(update={"provenance": origin})
        for cell, origin in zip(found, own, strict=True)
    ]


def _counted(cell: Cell) -> Cell:
    origin = cell.provenance
    if origin.labels.mainline and not origin.reused_from:
        return cell
    plain = {"labels": Labels(commit=origin.labels.commit), "reused_from": ""}
    return cell.model_copy(update={"provenance": origin.model_copy(update=plain)})


def _in_order(history: Iterable[Cell]) -> list[Cell]:
    return sorted((c for c in history if counts(c.provenance) and c.outcomes), key=lineage.when)


def _replay(history: Sequence[Cell], judge: str | None) -> _State | None:
    state = None
    for cell in history:
        fresh = [_Entry(cell, outcome) for outcome in cell.outcomes]
        if state is None:
            state = _State(fresh, cell, cell)
        elif _source(cell) != _source(state.latest):
            if _authority(fresh, judge) >= _authority(state.entries, judge):
                state = _State(fresh, cell, cell)
        elif lineage.is_older(cell, state.newest):
            state = state._replace(entries=state.entries + [e for e in fresh if _adds(e, state)])
        else:
            tried = {outcome.family: outcome for outcome in cell.outcomes}
            kept = [
                e for e in state.entries if not _supersedes(cell, tried.get(e.outcome.family), e)
            ]
            state = _State(kept + fresh, max(state.newest, cell, key=lineage.order), cell)
    return state


def _source(cell: Cell) -> tuple[bool, str]:
    """Results of two sources are never merged."""
    return cell.provenance.labels.mainline, cell.provenance.judge


def _authority(entries: Sequence[_Entry], judge: str | None) -> tuple[bool, bool, bool]:
    mainline, its_judge = _source(entries[0].cell)
    outcomes = (entry.outcome for entry in entries)
    tells = any(o.judged or o.crashed or o.refused or o.no_gradient for o in outcomes)
    return mainline, tells, its_judge == (judges.installed() if judge is None else judge)


def _adds(late: _Entry, state: _State) -> bool:
    """Whether an outcome of an older build says anything that the newer ones do not."""
    alike = [
        entry.outcome for entry in state.entries if entry.outcome.family == late.outcome.family
    ]
    if not alike:
        return not _never_runs(state.latest)
    same_code = lineage.same_build(late.cell, state.newest)  # under another commit
    return same_code and DEFAULT.is_fault(late.outcome) and not any(map(DEFAULT.is_fault, alike))


def _supersedes(later: Cell, again: Outcome | None, entry: _Entry) -> bool:
    """`again` is the later run's outcome in the entry's family."""
    outcome, as_deep = entry.outcome, _depth(later) >= _depth(entry.cell)
    if not (again and again.judged) and _never_runs(later):
        return as_deep or later.provenance.build != entry.cell.provenance.build
    if again is None:
        return False
    if not DEFAULT.is_fault(outcome):
        return as_deep and same_case.as_closely(again, outcome)
    if not same_case.own_cases(outcome) and DEFAULT.is_fault(again) and as_deep:
        return True  # nothing could tell the two apart
    rebuilt = not lineage.same_build(later, entry.cell)
    racy = outcome.repeatable is False and DEFAULT.fails(outcome)
    if racy and not rebuilt and not DEFAULT.is_fault(again):  # the same code has passed by luck
        return False
    if same_case.retried(entry.run, Run(again, later.provenance.seed)):
        return as_deep or same_case.lapsed(outcome, again)
    return rebuilt and as_deep and same_case.lapsed(outcome, again)


def _never_runs(cell: Cell) -> bool:
    return all(o.refused and not (o.judged or o.unjudged) for o in cell.outcomes)


def _weight(entry: _Entry) -> tuple[object, ...]:
    """Ranks a family's standing outcomes: the worst fault wins, or else the deepest run."""
    cell, outcome = entry
    fault = (outcome.crashed > 0, DEFAULT.fails(outcome), outcome.refused > 0)
    return (*fault, severity(outcome) if fault[1] else (), _depth(cell), lineage.when(cell))


def _depth(cell: Cell) -> int:
    return DEPTHS.index(cell.provenance.depth)
