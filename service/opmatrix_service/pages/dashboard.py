"""The dashboard's pages, and the one that stands in for any that is refused."""

from fastapi import APIRouter, Request, Response

from opmatrix_core.errors import OpmatrixError, Unauthorized
from opmatrix_service.http.guard import COOKIE, NEEDS_TOKEN
from opmatrix_service.pages.views import (
    cell,
    decisions,
    faults,
    fleet,
    jobs,
    matrix,
    public,
    triage,
    workloads,
)
from opmatrix_service.pages.visit import visit_of

BODY_LIMITS = workloads.BODY_LIMITS

router = APIRouter()
for view in (matrix, cell, faults, workloads, triage, jobs, fleet, decisions, public):
    router.include_router(view.router)


async def refuse(request: Request, problem: OpmatrixError) -> Response:
    visit = await visit_of(request)
    if str(problem) == NEEDS_TOKEN:  # which is worded for a terminal
        ended = COOKIE in request.cookies or request.method == "POST"
        problem = Unauthorized(
            "This browser is no longer signed in: its session ended, or its token was revoked."
            if ended
            else "This page needs you to sign in."
        )
    return visit.page("access" if problem.status in (401, 403) else "refusal", problem)
