"""Reading one's own cells. Only `every` and `witness` bring witness programs with them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection, Select, select

from opmatrix_core import current, lineage
from opmatrix_core.cells import Cell, CellQuery, Exhibit, HistoryQuery, Where, WitnessRef
from opmatrix_core.errors import Conflict, NotFound
from opmatrix_core.lazy_cells import LazyCells
from opmatrix_core.nouns import Target
from opmatrix_core.outcomes import Outcome
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.queue import jobs
from opmatrix_service.db.tables.results import cells, results
from opmatrix_service.results import judgements, shipped
from opmatrix_service.results.encoding import from_text
from opmatrix_service.results.selection import Condition, Selection, known_targets, starting

EVERYTHING = Where()
PAGE = 500

CURRENT = select(cells.c.body).order_by(*cells.c["op", "dtype", "target"], cells.c.direction.desc())
RUNS = select(results.c.body)
_IN_ORDER = (*results.c["op", "dtype", "target"], results.c.direction.desc())


class Stored(NamedTuple):
    """A result from the history, not yet opened."""

    id: str
    op: str
    target: str  # its key
    body: str
    programs: str | None

    def open(self) -> Cell:
        return from_text(self.body, self.programs)


def read(db: Connection, bodies: Select[str]) -> list[Cell]:
    return list(map(Cell.model_validate_json, db.scalars(bodies)))


def own(db: Connection, selection: Selection) -> LazyCells:
    """The current cells, as they would be had only the selected builds ever run."""
    if singles_out_builds(db, selection):
        history = of_runs(db, selection.condition(db, results))
        return replace(history.through(current.cells), current=True)
    where = selection.condition(db, cells)
    found = db.execute(select(cells.c.op, cells.c.target).where(where).distinct()).all()
    return LazyCells(
        {row.op for row in found},
        described(db, (row.target for row in found)).values(),
        lambda ops: read(db, CURRENT.where(where, cells.c.op.in_(ops))),
        current=True,
    )


def all_own(db: Connection, selection: Selection) -> list[Cell]:
    """Like `own`, but opens all the cells at once."""
    if singles_out_builds(db, selection):
        return list(own(db, selection))
    return read(db, CURRENT.where(selection.condition(db, cells)))


def singles_out_builds(db: Connection, selection: Selection) -> bool:
    """Whether it names only some of the nightlies or commits that share their current cells."""
    selector = selection.selector
    if not (selector.versions or selector.keys):
        return False
    known = known_targets(db).values()
    named = {lineage.series(target) for target in known if selector.admits(target)}
    return any(lineage.series(t) in named for t in known if not selector.admits(t))


def of_job(db: Connection, selection: Selection, start: str) -> LazyCells:
    """Returns the cells of the job or the report whose id starts with `start`."""
    return of_runs(db, selection.condition(db, results) & (results.c.job == job_id(db, start)))


def of_runs(db: Connection, where: Condition) -> LazyCells:
    """Results from the history, less those of a card that has since been quarantined."""
    listed = select(*results.c["serial", "op", "target", "job", "build", "judge"])
    listed = listed.where(where, ~results.c.suspect).order_by(results.c.at, results.c.serial)
    found, known = db.execute(listed).all(), known_targets(db)
    # A job whose build changed under it has started over.
    last = {(row.job, row.target): (row.build, row.judge) for row in found}
    serials: dict[str, list[int]] = defaultdict(list)
    for row in found:
        if last[row.job, row.target] == (row.build, row.judge):
            serials[row.op].append(row.serial)
    return LazyCells(
        list(serials),
        {known[key] for _, key in last},
        lambda ops: by_serial(db, [serial for op in ops for serial in serials.get(op, [])]),
    )


def by_serial(db: Connection, serials: Sequence[int]) -> list[Cell]:
    pages = (serials[start : start + PAGE] for start in range(0, len(serials), PAGE))
    wanted = (RUNS.where(results.c.serial.in_(page)).order_by(*_IN_ORDER) for page in pages)
    return [cell for page in wanted for cell in read(db, page)]


def by_id(db: Connection, id: str) -> Cell:
    return read(db, RUNS.where(results.c.id == id))[0]


def every(db: Connection, where: Where = EVERYTHING, job: str = "") -> Iterator[Stored]:
    """All history, or one job's, with programs, a page at a time in the order it was stored."""
    query = (
        select(results.c.serial, *results.c[Stored._fields])
        .where(Selection.of(db, where).condition(db, results))
        .order_by(results.c.serial)
        .limit(PAGE)
    )
    query = query.where(results.c.job == job) if job else query
    last = 0
    while page := db.execute(query.where(results.c.serial > last)).all():
        last = page[-1].serial
        yield from (Stored(*row[1:]) for row in page)


def targets(db: Connection) -> list[Target]:
    """Returns every target that a worker has offered or that a result has come from."""
    return list(known_targets(db).values())


def described(db: Connection, keys: Iterable[str]) -> dict[str, Target]:
    wanted = set(keys)
    return {key: target for key, target in known_targets(db).items() if key in wanted}


def job_id(db: Connection, start: str) -> str:
    """The one job, or imported job or report, whose id starts so."""
    found: set[str] = set()
    for column in (jobs.c.id, results.c.job) if start else ():
        names = select(column).where(starting(column, start)).distinct().order_by(column)
        found.update(db.scalars(names.limit(2)))
        if start in found:
            return start
    if not found:
        raise NotFound(f'No job is called "{start}". `opmatrix jobs` lists them.')
    if len(found) > 1:
        raise Conflict(f'Several jobs start with "{start}". Give more of the id.')
    return found.pop()


def each_cell(store: Store, query: CellQuery) -> Iterator[Cell]:
    with judgements.reading(store) as db:
        selection = Selection.of(db, query)
        yield from of_job(db, selection, query.job) if query.job else own(db, selection)


def list_cells(store: Store, query: CellQuery) -> list[Cell]:
    return list(each_cell(store, query))


def list_history(store: Store, query: HistoryQuery) -> list[Cell]:
    """Lists results newest first, including replays, pull requests and suspect ones."""
    newest = RUNS.order_by(results.c.at.desc(), results.c.serial.desc()).limit(query.limit)
    with judgements.reading(store) as db:
        return read(db, newest.where(Selection.of(db, query).condition(db, results)))


def witness(store: Store, ref: WitnessRef) -> Exhibit:
    """Finds an outcome by `Cell.witness_id`. An id with no family gives the cell's worst."""
    start, _, family = ref.id.strip().partition("-")
    missing = NotFound(f'No witness is called "{ref.id}". `opmatrix ask` prints the id of each.')
    if not re.fullmatch(r"[0-9a-f]{4,24}", start):
        raise missing
    whole = select(results.c.body, results.c.programs).limit(2)
    with store.read() as db:
        stored = db.execute(whole.where(starting(results.c.id, start))).all()
        stored = stored or db.execute(whole.where(starting(results.c.fingerprint, start))).all()
    found = [from_text(*row) for row in stored] or shipped.with_id(start)
    if len(found) > 1:
        raise Conflict(f'Several results start with "{start}". Give more of the id.')
    if not found or not (outcome := _outcome(found[0], family)):
        raise missing
    return Exhibit(id=found[0].witness_id(outcome.family), cell=found[0], outcome=outcome)


def _outcome(cell: Cell, family: str) -> Outcome | None:
    wanted = [family] if family else cell.judge().failing or [o.family for o in cell.outcomes]
    return next(iter(cell.outcomes_of(wanted)), None)
