"""A page of the matrix."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from opmatrix_core import judges, searching, spelling
from opmatrix_core.anonymity import anonymous
from opmatrix_core.answers import in_order, word
from opmatrix_core.cells import Cell
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.formats import FORMATS
from opmatrix_core.matrix import (
    NO_GRADIENT,
    Brief,
    Mark,
    Matrix,
    MatrixQuery,
    Row,
    brief,
    is_extreme,
)
from opmatrix_core.nouns import DIRECTIONS, DTYPES, Dtype, Target, Verdict
from opmatrix_core.policy import DEFAULT, Policy
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables import results as tables
from opmatrix_service.results import cells, judgements, precedence
from opmatrix_service.results.garbage import collected_rarely
from opmatrix_service.results.names import Names
from opmatrix_service.results.selection import Selection

Marked = tuple[str, Dtype, Mark]
_FEW_ROWS = 20


class Tally(NamedTuple):
    """How many of a row's cells have a verdict, or no gradient."""

    op: str
    dtype: Dtype
    verdict: str
    concern: int
    cells: int


class Source(NamedTuple):
    tallies: list[Tally]
    targets: list[Target]
    marks: Callable[[list[str]], Iterable[Marked]]  # of the ops on a page
    shipped: bool = False  # some of its cells are

    def __or__(self, other: "Source") -> "Source":
        return Source(
            self.tallies + other.tallies,
            self.targets + other.targets,
            lambda ops: (*self.marks(ops), *other.marks(ops)),
            self.shipped or other.shipped,
        )


@collected_rarely()
def matrix(store: Store, query: MatrixQuery) -> Matrix:
    policy = spelling.policy(query.policy)
    with judgements.reading(store) as db:
        selection = _selection(db, query)
        return _page(_source(db, selection, query, policy), selection, query, policy)


def each_cell(store: Store, query: MatrixQuery) -> Iterator[Cell]:
    """The whole cells behind that page of the matrix."""
    page = matrix(store, query.model_copy(update={"anonymous": False}))
    with store.read() as db:
        yield from _cells(db, _selection(db, query).with_ops(row.op for row in page.rows), query)


def matrix_cells(store: Store, query: MatrixQuery) -> list[Cell]:
    return list(each_cell(store, query))


def _selection(db: Connection, query: MatrixQuery) -> Selection:
    selection, names = Selection.of(db, query), Names(db)
    meant = [names.ops(text) for text in query.op]
    if query.search:
        known = names.ops("*")
        found = searching.holding(query.search, known) or set(spelling.near(query.search, known))
        selection = selection.with_ops(found if selection.ops is None else found & selection.ops)
        meant = meant or [_named(names, query.search) or sorted(found)]
    if query.backend or query.job or query.target:
        return selection
    backends = {backend for ops in meant for backend in names.home_of(ops)}
    return selection.with_targets(backends=sorted(backends) or [spelling.DEFAULT_BACKEND])


def _named(names: Names, text: str) -> list[str]:
    """The ops that a search names outright, if any. They choose the backend."""
    try:
        return names.ops(text, [spelling.DEFAULT_BACKEND])
    except OpmatrixError:
        return []


def _cells(db: Connection, selection: Selection, query: MatrixQuery) -> Iterable[Cell]:
    if query.job:
        found = cells.of_job(db, selection, query.job)
    else:
        found = precedence.standing(db, selection, query.shipped)
    return map(anonymous, found) if query.anonymous else found


def _source(db: Connection, selection: Selection, query: MatrixQuery, policy: Policy) -> Source:
    if query.job or query.anonymous:
        return _judged([brief(cell, policy) for cell in _cells(db, selection, query)])
    shipped = _judged(precedence.shipped_briefs(db, selection, query.shipped, policy))
    if query.shipped:
        return shipped
    if policy == DEFAULT and not cells.singles_out_builds(db, selection):
        return shipped | _kept(db, selection)
    return shipped | _judged([brief(cell, policy) for cell in cells.own(db, selection)])


def _judged(found: list[Brief]) -> Source:
    marks: dict[str, list[Marked]] = defaultdict(list)
    for each in found:
        marks[each.op].append((each.op, each.dtype, each.mark))
    return Source(
        [Tally(each.op, each.dtype, word(each.mark), each.mark.concern, 1) for each in found],
        list({each.mark.target: each.target for each in found}.values()),
        lambda ops: (marked for op in ops for marked in marks[op]),
        shipped=any(each.mark.shipped for each in found),
    )


def _kept(db: Connection, selection: Selection) -> Source:
    """Reads the judgements that are kept beside the current cells, and opens no cell."""
    table = tables.cells
    where = selection.condition(db, table)

    def marks(ops: list[str]) -> Iterable[Marked]:
        fields = ("target", "direction", "verdict", "summary", "concern", "no_gradient")
        listed = select(*table.c[("op", "dtype", "judge", *fields)])
        for op, dtype, judge, *values in db.execute(listed.where(where, table.c.op.in_(ops))):
            said = dict(zip(fields, values, strict=True))
            yield op, dtype, Mark(**said, old_judge=judges.is_old(judge))

    kinds = table.c["op", "dtype", "verdict", "concern"]
    counts = db.execute(select(*kinds, func.count().label("cells")).where(where).group_by(*kinds))
    tallies = [_tally(row.op, row.dtype, row.verdict, row.concern, row.cells) for row in counts]
    used = db.scalars(select(table.c.target).where(where).distinct())
    return Source(tallies, list(cells.described(db, used).values()), marks)


def _tally(op: str, dtype: Dtype, verdict: str, its_concern: int, count: int) -> Tally:
    # Only a cell with no gradient is of less concern than its verdict, and the index has that.
    shown = NO_GRADIENT if its_concern > Verdict(verdict).rank else verdict
    return Tally(op, dtype, shown, its_concern, count)


def _without_kernel(tallies: list[Tally], query: MatrixQuery) -> set[tuple[str, Dtype]]:
    """The rows to leave out. Most ops refuse fp8 everywhere, and would bury those that run."""
    coded = [t for t in tallies if FORMATS[t.dtype].quantised]
    running = {
        (t.op, t.dtype) for t in coded if t.verdict not in (Verdict.UNSUPPORTED, NO_GRADIENT)
    }
    rows = {(t.op, t.dtype) for t in coded} - running
    return rows if len(rows) > _FEW_ROWS and Verdict.UNSUPPORTED not in query.verdict else set()


def _worst(tallies: list[Tally], query: MatrixQuery) -> dict[str, int]:
    """The greatest concern of each op that has a cell with one of the query's verdicts."""
    wanted = {t.op for t in tallies if not query.verdict or t.verdict in query.verdict}
    worst: dict[str, int] = {}
    for tally in tallies:
        if tally.op in wanted:
            worst[tally.op] = min(tally.concern, worst.get(tally.op, tally.concern))
    return worst


def _rows(op: str, marks: dict[tuple[str, Dtype], list[Mark]]) -> list[Row]:
    """Returns a row for each dtype of the op, with the most harmful faults first."""
    rows = (Row(op=op, dtype=one, cells=marks[op, one]) for one in DTYPES if (op, one) in marks)
    return sorted(rows, key=lambda row: min(0, row.worst.concern))


def _page(source: Source, selection: Selection, query: MatrixQuery, policy: Policy) -> Matrix:
    left_out = _without_kernel(source.tallies, query)
    tallies = [tally for tally in source.tallies if (tally.op, tally.dtype) not in left_out]
    every = _worst(tallies, query)
    worst = {op: n for op, n in every.items() if not (query.hide_extreme and is_extreme(n))}
    counts: Counter[str] = Counter()
    for tally in tallies:
        if tally.op in worst:
            counts[tally.verdict] += tally.cells
    # With no op at all, as after a search for nothing, no arch is to blame.
    archs = selection.selector.archs if selection.ops != frozenset() else ()
    ops = sorted(worst, key=lambda op: (worst[op], op))[query.offset : query.offset + query.limit]

    targets = {target.key: target for target in sorted(source.targets, key=in_order)}
    places = {key: place for place, key in enumerate(targets)}
    marks: dict[tuple[str, Dtype], list[Mark]] = defaultdict(list)
    for op, dtype, mark in source.marks(ops):
        if mark.target in places and (op, dtype) not in left_out:
            marks[op, dtype].append(mark)
    for row in marks.values():
        row.sort(key=lambda mark: (places[mark.target], DIRECTIONS.index(mark.direction)))
    return Matrix(
        targets=targets,
        rows=[row for op in ops for row in _rows(op, marks)],
        total=len(worst),
        offset=query.offset,
        limit=query.limit,
        counts={verdict: counts[verdict] for verdict in Verdict if counts[verdict]},
        no_gradient=counts[NO_GRADIENT],
        hidden=len(every) - len(worst),
        without_kernel=len(left_out),
        untested=[a for a in dict.fromkeys(archs) if all(t.arch != a for t in source.targets)],
        near=bool(query.search and every and not searching.holding(query.search, every)),
        policy=policy.name,
        shipped=source.shipped,
    )
