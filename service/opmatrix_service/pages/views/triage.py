"""Triage, one cause, and what a person can do about it."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from fastapi import APIRouter, Response

from opmatrix_core.errors import NotFound, OpmatrixError
from opmatrix_core.requests import Line
from opmatrix_core.triage.markdown import markdown
from opmatrix_core.triage.requests import ActionRequest, GroupRef, ReplayRequest, Scope
from opmatrix_service.db.store import Store
from opmatrix_service.http.access import READ, SUBMIT, Calling, Stored
from opmatrix_service.pages.links import url
from opmatrix_service.pages.views.cell import CellRef, find
from opmatrix_service.pages.views.paging import Paging
from opmatrix_service.pages.visit import Visit, Visiting, see, takes
from opmatrix_service.triage import actions, groups, runs

router = APIRouter(prefix="/triage", dependencies=[READ])

RECENT = 20  # runs to choose from
USUAL_MUTE = timedelta(days=7)


@router.get("", dependencies=takes(Scope, Paging))
def triage_page(visit: Visiting, store: Stored) -> Response:
    scope, paging = visit.read(Scope), visit.read(Paging)
    with store.read() as db:
        choices = {"recent": runs.recent(db, RECENT), "most_recent": RECENT}
    try:
        found = groups.triage(store, scope)
    except OpmatrixError as problem:
        return visit.page("triage", problem, triage=None, **choices)
    chosen = [group for group in found.groups if paging.admits(group.kind)]
    return visit.page(
        "triage",
        triage=found,
        scope=scope.model_dump(),
        comment=markdown(found),
        paging=paging,
        counts=Counter(sorted((group.kind for group in found.groups), key=lambda kind: kind.rank)),
        chosen=sorted(chosen, key=lambda group: not group.open),
        **choices,
    )


@router.get("/cell")
def cause_of_cell(visit: Visiting, store: Stored) -> Response:
    ref = visit.read(CellRef)
    cell = find(store, ref)
    scope = Scope(job=ref.job or ("" if cell.provenance.labels.mainline else cell.provenance.job))
    wanted = (cell.op, cell.dtype, cell.direction, cell.target)
    for group in groups.triage(store, scope).groups:
        places = (member.place for member in group.members)
        if any((p.op, p.dtype, p.direction, p.target) == wanted for p in places):
            return see(url(f"/triage/{group.id}", job=scope.job))
    raise NotFound("Triage has no cause for that cell. It may have been fixed since.")


@router.get("/{id}", dependencies=takes(Scope, Paging))
def cause_page(id: Line, visit: Visiting, store: Stored) -> Response:
    return _cause(visit, store, id)


@router.post("/{id}", dependencies=[SUBMIT])
def act(id: Line, visit: Visiting, caller: Calling, store: Stored) -> Response:
    scope = visit.read(Scope).model_dump()
    try:
        if visit.fields.get("kind") == "replay":
            actions.replay(store, visit.read(ReplayRequest, id=id), visit.once)
        elif visit.fields.get("kind") == "rerun":
            started = actions.rerun(store, visit.read(GroupRef, id=id), visit.once)
            return see(f"/jobs/{started[0].id}" if len(started) == 1 else "/jobs")
        else:
            author = caller.identity.name if caller.identity else ""
            actions.act(store, visit.read(ActionRequest, id=id), author, visit.once)
    except OpmatrixError as problem:
        return _cause(visit, store, id, problem)
    return see(url(f"/triage/{id}", **scope))


def _cause(visit: Visit, store: Store, id: str, problem: OpmatrixError | None = None) -> Response:
    today = datetime.now(UTC).date()
    return visit.page(
        "cause",
        problem,
        group=groups.group(store, visit.read(GroupRef, id=id)),
        scope=visit.read(Scope).model_dump(),
        paging=visit.read(Paging),
        at_once=actions.REPLAYED,
        today=today,
        usual_end=today + USUAL_MUTE,
    )
