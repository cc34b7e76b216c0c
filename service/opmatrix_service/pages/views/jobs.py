"""Jobs: the list, the form, and one job's progress."""

from fastapi import APIRouter, Response

from opmatrix_core import spelling
from opmatrix_core.answers import in_order
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.jobs import JobQuery, JobRef, JobRequest, Labels
from opmatrix_core.matrix import MatrixQuery
from opmatrix_core.requests import Line
from opmatrix_core.selectors import Selector
from opmatrix_service.db.store import Store
from opmatrix_service.http.access import READ, SUBMIT, Stored
from opmatrix_service.pages.grid import Grid
from opmatrix_service.pages.links import Served
from opmatrix_service.pages.visit import Visit, Visiting, see, takes
from opmatrix_service.queries import matrix
from opmatrix_service.queue import jobs, workers

router = APIRouter(prefix="/jobs", dependencies=[READ])

RESULTS = 15  # ops on a job's own page
# Of a request, those that the form has.
FIELDS = JobRequest.model_fields.keys() - {"labels", "idempotency_key", "only", "reuse", "workload"}


@router.get("", dependencies=takes(JobQuery))
def jobs_page(visit: Visiting, store: Stored) -> Response:
    query = visit.read(JobQuery)
    found = jobs.listing(store, query.model_copy(update={"limit": query.limit + 1}))
    return visit.page("jobs", query=query, jobs=found[: query.limit], more=found[query.limit :])


@router.get("/new", dependencies=takes(Labels, also=FIELDS))
def form_page(visit: Visiting, store: Stored) -> Response:
    return _form(visit, store)


@router.post("/new", dependencies=[SUBMIT])
def submit(visit: Visiting, store: Stored) -> Response:
    try:
        # A blank field must not start a sweep of everything.
        blank: dict[str, list[str]] = {k: [] for k in ("ops", "dtypes") if k not in visit.fields}
        request = visit.read(JobRequest, labels=visit.read(Labels), **blank)
        return _start(visit, store, request)
    except OpmatrixError as problem:
        return _form(visit, store, problem)


@router.get("/{id}")
def job_page(id: Line, visit: Visiting, store: Stored) -> Response:
    job = jobs.get(store, JobRef(id=id))
    # Judging a large job anew at each refresh would slow the service while it is busiest.
    results = matrix.matrix(store, MatrixQuery(job=job.id, limit=RESULTS)) if job.over else None
    return visit.page(
        "job",
        site=Served(job.id, back=visit.here()),
        job=job,
        wanted=str(Selector.of(job.request)).replace(" or ", ", "),
        matrix=results,
        grid=results and Grid(results),
    )


@router.post("/{id}/cancel", dependencies=[SUBMIT])
def cancel(id: Line, store: Stored) -> Response:
    return see(f"/jobs/{jobs.cancel(store, JobRef(id=id)).id}")


@router.post("/{id}/rerun", dependencies=[SUBMIT])
def rerun(id: Line, visit: Visiting, store: Stored) -> Response:
    request = jobs.get(store, JobRef(id=id)).request
    return _start(visit, store, request.model_copy(update={"reuse": False}))


def _start(visit: Visit, store: Store, request: JobRequest) -> Response:
    job = jobs.submit(store, request.model_copy(update={"idempotency_key": visit.once}))
    return see(f"/jobs/{job.id}")


def _form(visit: Visit, store: Store, problem: OpmatrixError | None = None) -> Response:
    online = [w for w in workers.fleet(store).workers if w.online and not w.quarantine]
    offered = sorted({target for worker in online for target in worker.targets}, key=in_order)
    return visit.page(
        "submit",
        problem,
        dtypes=[spelling.dtype(text) for text in visit.names("dtypes")],
        offered=offered,
        backends=dict.fromkeys([*spelling.BACKENDS, *(target.backend for target in offered)]),
    )
