"""Audits of OpInfo's claims, or of a user's own table."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from sqlalchemy import Connection

from opmatrix_core import spelling
from opmatrix_core.audit import findings
from opmatrix_core.audit.claimed_cells import ClaimedCell, claimed_cell
from opmatrix_core.audit.findings import Audit, AuditQuery, TableAudit
from opmatrix_core.audit.table import Row
from opmatrix_core.cells import Cell
from opmatrix_core.errors import NotFound, OpmatrixError
from opmatrix_core.lazy_cells import LazyCells, few_at_a_time
from opmatrix_core.nouns import Model, Verdict
from opmatrix_core.opinfo_names import NAMES
from opmatrix_core.outcomes import Claim
from opmatrix_core.policy import DEFAULT
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables import results as tables
from opmatrix_service.results import cells, judgements, precedence
from opmatrix_service.results.garbage import collected_rarely
from opmatrix_service.results.names import Names
from opmatrix_service.results.selection import Selection


class _Claimed(Model):
    """The one field, which is several times quicker to read than the whole cell."""

    claim: Claim | None = None


@collected_rarely()
def audit(store: Store, query: AuditQuery) -> Audit:
    policy = spelling.policy(query.policy)
    table = query.claims if isinstance(query, TableAudit) else []
    with judgements.reading(store) as db:
        _check_names(Names(db), table)
        selection = Selection.of(db, query)
        if not (table or query.backend):  # OpInfo makes no claim about another backend
            selection = selection.with_targets(backends=[spelling.DEFAULT_BACKEND])
        own = cells.of_job(db, selection, query.job) if query.job else cells.own(db, selection)
        theirs = precedence.shipped_cells(db, selection, False if query.job else None)
        kept = policy == DEFAULT and not (query.job or cells.singles_out_builds(db, selection))
        opened = (claimed_cell(cell, policy) for cell in (theirs if kept else own | theirs))
        seen = chain(_kept(db, selection, own) if kept else (), opened)
        result = findings.audit(_meant(seen, query, table), (own | theirs).ops, table, policy)
    if not result.claims:
        raise NotFound("No result bears on any claim. Get some first, with `opmatrix run`.")
    return result


def _kept(db: Connection, selection: Selection, own: LazyCells) -> Iterator[ClaimedCell]:
    """Reads the claims, and takes each verdict from the judgement kept beside its cell."""
    table, targets = tables.cells, {target.key: target for target in own.targets}
    named = table.c["op", "dtype", "direction", "target", "verdict", "no_gradient"]
    listed = cells.CURRENT.add_columns(*named).where(selection.condition(db, table))
    for ops in few_at_a_time(own.ops):
        some = db.execute(listed.where(table.c.op.in_(ops)))
        for body, op, dtype, way, key, verdict, none in some:
            claim = _Claimed.model_validate_json(body).claim
            whole = partial(Cell.model_validate_json, body)
            yield ClaimedCell(
                op, dtype, way, targets[key], claim, Verdict(verdict), bool(none), whole
            )


def _check_names(names: Names, table: Sequence[Row]) -> None:
    """A misspelt op would match no result, and its claim would pass for ever."""
    for text, row in {row.op: row for row in reversed(table)}.items():
        try:
            names.ops(text)
        except OpmatrixError as error:
            raise OpmatrixError(f"{row.place.capitalize() or 'Claims'}: {error}") from error


def _meant(
    found: Iterable[ClaimedCell], query: AuditQuery, table: Sequence[Row]
) -> Iterable[ClaimedCell]:
    """As everywhere, a PyTorch op means eager PyTorch unless a backend is named."""
    named = {spelling.DEFAULT_BACKEND, *(row.backend for row in table)}
    if query.backend:
        return found
    return (cell for cell in found if cell.target.backend in named or cell.op not in NAMES)
