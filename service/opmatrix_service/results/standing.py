"""The upkeep of the current cells, and of the marks on the results that they rest on."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sqlalchemy import Connection, bindparam, delete, select, update

from opmatrix_core import current, lineage, reasons
from opmatrix_core.cells import Cell
from opmatrix_core.current import Key
from opmatrix_core.matrix import concern
from opmatrix_service.db.engines import upsert
from opmatrix_service.db.tables.results import cells, results
from opmatrix_service.results.encoding import as_text
from opmatrix_service.results.selection import Condition, known_targets

PLACE = ("op", "dtype", "direction", "target")

# Built once: building a statement costs more than running it.
_AMONG = [results.c[name].in_(bindparam(name, expanding=True)) for name in PLACE]
_RUNS = select(*results.c[PLACE], results.c.id, results.c.body).where(*_AMONG)
_MARK = update(results).where(results.c.id.in_(bindparam("ids", expanding=True)))
_DROP = delete(cells).where(*(cells.c[name] == bindparam(name) for name in PLACE))

Histories = dict[Key, dict[str, Cell]]  # results by their ids


def row(cell: Cell) -> dict[str, Any]:
    """Returns the row that this result would have in `cells` if it were current."""
    judgement = cell.judge()
    return _place(cell) | {
        "verdict": judgement.verdict.value,
        "concern": concern(judgement),
        "no_gradient": judgement.no_gradient,
        "summary": reasons.of_cell(cell, judgement).replace("\0", " "),
        "judge": cell.provenance.judge,
        "body": as_text(cell),
    }


def advance(
    db: Connection, new: Mapping[str, Cell], rows: Mapping[str, dict[str, Any]]
) -> set[str]:
    """Take in results that are about to be stored, and return the ids of those that stand.

    `rows` has the `row` of each.
    """
    arrivals: Histories = defaultdict(dict)
    for name, cell in new.items():
        if current.counts(cell.provenance):
            arrivals[current.key(cell)][name] = cell
    before = runs(db, arrivals, results.c.standing)
    # What stands is enough to go on from, but not to slip an earlier run into.
    disordered = [
        key
        for key, stood in before.items()
        if stood
        and min(map(lineage.when, arrivals[key].values())) < max(map(lineage.when, stood.values()))
    ]
    histories = before | runs(db, disordered)
    histories = {key: history | arrivals[key] for key, history in histories.items()}
    return _settle(db, before, histories, {id(new[name]): its for name, its in rows.items()}, new)


def rebuild(db: Connection, keys: Collection[Key], *among: Condition) -> None:
    """Derive these current cells again, from all their results or from those `among` some."""
    _settle(db, runs(db, keys, results.c.standing), runs(db, keys, *among), {}, ())


def runs(db: Connection, keys: Collection[Key], *conditions: Condition) -> Histories:
    """The stored results of each of these current cells."""
    found: Histories = {key: {} for key in keys}
    if keys:
        series = {key: lineage.series(target) for key, target in known_targets(db).items()}
        among = {name: list({key[place] for key in keys}) for place, name in enumerate(PLACE)}
        among["target"] = [key for key, its in series.items() if its in among["target"]]
        for one in db.execute(_RUNS.where(*conditions), among):
            if (key := (one.op, one.dtype, one.direction, series[one.target])) in found:
                found[key][one.id] = Cell.model_validate_json(one.body)
    return found


def _settle(
    db: Connection,
    before: Histories,
    histories: Histories,
    rows: Mapping[int, dict[str, Any]],
    unstored: Iterable[str],
) -> set[str]:
    standing: set[str] = set()
    merged: list[dict[str, Any]] = []
    outgrown: list[dict[str, Any]] = []
    for key, history in histories.items():
        kept = current.standing(history.values())
        standing.update(name for name, cell in history.items() if any(cell is one for one in kept))
        if now := current.merge(kept):
            merged.append(rows.get(id(now)) or row(now))
        # A current cell is filed under its newest build's target.
        others = (cell for cell in before[key].values() if not now or cell.target != now.target)
        outgrown += map(_place, others)
    stood = {name for history in before.values() for name in history}
    for names, stands in ((stood - standing, False), (standing - stood - set(unstored), True)):
        if names:
            db.execute(_MARK, {"ids": list(names), "standing": stands})
    if outgrown:
        db.execute(_DROP, outgrown)
    upsert(db, cells, merged)
    return standing


def _place(cell: Cell) -> dict[str, Any]:
    return dict(zip(PLACE, (cell.op, cell.dtype, cell.direction, cell.target.key), strict=True))
