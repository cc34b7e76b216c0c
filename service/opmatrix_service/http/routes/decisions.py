"""Gates, audits and diffs."""

from typing import Annotated

from fastapi import APIRouter, Query

from opmatrix_core.audit.findings import Audit, AuditQuery, TableAudit
from opmatrix_core.diff import Diff, DiffQuery
from opmatrix_core.gates.inference import Gate, GateQuery
from opmatrix_core.timeline import Timeline, TimelineQuery
from opmatrix_service.http.access import READ, Stored
from opmatrix_service.queries import audits, diffs, gates
from opmatrix_service.queries.timelines import history

router = APIRouter(dependencies=[READ], tags=["decisions"])

BODY_LIMITS = {"/api/v1/audit": 16 * 2**20}


@router.get("/gates")
def gate(query: Annotated[GateQuery, Query()], store: Stored) -> Gate:
    """The simplest condition on SM and versions that fits every result."""
    return gates.gate(store, query)


@router.get("/audit")
def audit(query: Annotated[AuditQuery, Query()], store: Stored) -> Audit:
    """OpInfo's claims against the results."""
    return audits.audit(store, query)


@router.post("/audit")
def audit_table(query: TableAudit, store: Stored) -> Audit:
    """Your own claims against the results. Nothing is stored."""
    return audits.audit(store, query)


@router.get("/diff")
def diff(query: Annotated[DiffQuery, Query()], store: Stored) -> Diff:
    """What changed from `a` to `b`, worst first."""
    return diffs.diff(store, query)


@router.get("/timelines")
def timelines(query: Annotated[TimelineQuery, Query()], store: Stored) -> list[Timeline]:
    """Each cell's runs, and the one in which it went bad."""
    return history(store, query)
