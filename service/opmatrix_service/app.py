"""The HTTP application: the API under /api/v1, and the dashboard at the root."""

import warnings
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import PydanticSerializationError
from sqlalchemy.exc import DataError

from opmatrix_core.errors import NotFound, OpmatrixError, explain
from opmatrix_service.db.store import Store
from opmatrix_service.http.guard import Guard, refusal
from opmatrix_service.http.metrics import Measured, Metrics
from opmatrix_service.http.routes import (
    answers,
    decisions,
    health,
    jobs,
    tokens,
    transfers,
    triage,
    workers,
)
from opmatrix_service.pages import dashboard
from opmatrix_service.queue.broker import Broker
from opmatrix_service.queue.wakeups import Bell

API = "/api/v1"
# The last two come of a lone surrogate, which JSON allows and UTF-8 does not.
_UNSTORABLE = (DataError, PydanticSerializationError, UnicodeEncodeError)


def create_app(store: Store, *, loopback: bool = True, broker: Broker | None = None) -> FastAPI:
    # FastAPI silences this one of its own making, but not for models that are built on first use.
    warnings.filterwarnings("ignore", "The 'alias' attribute")
    app = FastAPI(
        title="opmatrix",
        version=version("opmatrix"),
        summary="Is bf16 backward valid for op X on arch Y?",
        docs_url=None,  # the dashboard has that page
        redoc_url=None,
    )
    app.state.store = store
    checks = {"database": store.revision, "broker": (broker or Broker(store.settings)).check}
    app.state.probes = {part: health.Probe(check) for part, check in checks.items()}
    app.state.bell = Bell()
    app.state.batches = workers.Batches(store)
    app.state.metrics = Metrics(store)
    for routes in (answers, decisions, jobs, tokens, transfers, triage, workers):
        app.include_router(routes.router, prefix=API)
    for at_root in (dashboard.router, health.pages, tokens.pages):
        app.include_router(at_root, include_in_schema=False)
    limits = (
        decisions.BODY_LIMITS | transfers.BODY_LIMITS | triage.BODY_LIMITS | workers.BODY_LIMITS
    )
    for kind in (OpmatrixError, RequestValidationError, *_UNSTORABLE, NotFound.status):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, store=store, loopback=loopback, limits=limits | dashboard.BODY_LIMITS)
    app.add_middleware(Measured, metrics=app.state.metrics)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    problem = _explained(error)
    wants_page = "text/html" in request.headers.get("accept", "")
    if wants_page and not request.url.path.startswith(API):
        return await dashboard.refuse(request, problem)
    return refusal(problem)


def _explained(error: Exception) -> OpmatrixError:
    if isinstance(error, OpmatrixError):
        return error
    if isinstance(error, RequestValidationError):
        return OpmatrixError(explain(error.errors()))
    if isinstance(error, _UNSTORABLE):
        return OpmatrixError("The request holds a value that the database cannot store.")
    return NotFound("There is nothing at that address. /docs lists the API.")
