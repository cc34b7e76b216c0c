"""Workloads: the form that sends one, and how its calls fared on each target."""

from collections import Counter
from collections.abc import Iterable

from fastapi import APIRouter, Response

from opmatrix_core import spelling, workloads
from opmatrix_core.answers import in_order
from opmatrix_core.cells import Cell, CellQuery
from opmatrix_core.errors import NotFound, OpmatrixError
from opmatrix_core.jobs import JobQuery, JobRef, JobRequest
from opmatrix_core.matrix import LARGEST_PAGE, MatrixQuery
from opmatrix_core.nouns import Evidence, Target, Verdict
from opmatrix_core.requests import Line
from opmatrix_core.workloads import results
from opmatrix_service.db.store import Store
from opmatrix_service.http.access import READ, SUBMIT, Stored
from opmatrix_service.pages.links import Served
from opmatrix_service.pages.views.paging import Paging
from opmatrix_service.pages.visit import Visit, Visiting, see, takes
from opmatrix_service.queries import matrix
from opmatrix_service.queue import jobs, workers
from opmatrix_service.results import cells

router = APIRouter(prefix="/workloads", dependencies=[READ])

BODY_LIMITS = {"/workloads": workloads.LARGEST_FILE + 2**16}  # with the form's other fields
RECENT = 50  # jobs among which earlier runs are listed
KINDS = [*results.WORST_FIRST, Verdict.UNTESTED]


@router.get("", dependencies=takes(also=["name", "targets"]))
def form_page(visit: Visiting, store: Stored) -> Response:
    return _form(visit, store)


@router.post("", dependencies=[SUBMIT])
def submit(visit: Visiting, store: Stored) -> Response:
    try:
        request = visit.read(JobRequest, workload=_workload(visit), idempotency_key=visit.once)
        if not request.targets:
            raise OpmatrixError("Choose at least one target.")
        return see(f"/workloads/{jobs.submit(store, request).id}")
    except OpmatrixError as problem:
        return _form(visit, store, problem)


@router.get("/shipped/{name}", dependencies=takes(Paging))
def shipped_page(name: Line, visit: Visiting, store: Stored) -> Response:
    """By the current cells, since a `standard` run judges the calls of shipped workloads too."""
    if not (workload := workloads.shipped().get(name)):
        raise NotFound(f'No shipped workload is called "{name}".')
    query = MatrixQuery(op=_ops(workload), limit=LARGEST_PAGE)
    found = matrix.matrix_cells(store, query)
    targets = sorted({cell.target for cell in found if results.of_cell(cell)}, key=in_order)
    found = [cell for cell in found if cell.target in targets]
    return _calls(
        visit, workload, found, targets, job=None, name=name, site=Served(back=visit.here())
    )


@router.get("/{id}", dependencies=takes(Paging))
def job_page(id: Line, visit: Visiting, store: Stored) -> Response:
    job = jobs.get(store, JobRef(id=id))
    if not (workload := job.request.workload):
        raise NotFound(f"Job {job.id} ran no workload.")
    found = cells.each_cell(store, CellQuery(job=job.id))
    site = Served(job.id, back=visit.here())
    return _calls(visit, workload, found, job.targets, job=job, name=workload.name, site=site)


def _calls(
    visit: Visit,
    workload: workloads.Workload,
    found: Iterable[Cell],
    targets: list[Target],
    **shown: object,
) -> Response:
    paging, calls = visit.read(Paging), results.judged(workload, found)
    kinds = {t: [one.on(t.key) or Verdict.UNTESTED for one in calls] for t in targets}
    return visit.page(
        "workload",
        workload=workload,
        ops=_ops(workload),
        counts={target: Counter(sorted(said, key=KINDS.index)) for target, said in kinds.items()},
        calls=[
            one
            for n, one in enumerate(calls)
            if not paging.kind or any(paging.admits(said[n]) for said in kinds.values())
        ],
        paging=paging,
        **shown,
    )


def _ops(workload: workloads.Workload) -> list[str]:
    return list(dict.fromkeys(call.op for call in workload.calls))


def _workload(visit: Visit) -> workloads.Workload:
    name = visit.fields.get("name", "")
    if visit.upload and name:
        raise OpmatrixError("Choose a file or a shipped workload, and not both.")
    if visit.upload:
        found = workloads.parse(visit.upload.data, visit.upload.name)
        return found.model_copy(update={"name": found.name or visit.upload.name})
    if name not in workloads.shipped():
        raise OpmatrixError("Choose a file, or one of the shipped workloads.")
    return workloads.shipped()[name]


def _form(visit: Visit, store: Store, problem: OpmatrixError | None = None) -> Response:
    fleet = workers.fleet(store).workers
    known = {target for worker in fleet for target in worker.targets}
    # A workload's ops are OpInfo's, and only a native run shows their values to be right.
    able = [t for t in known if t.backend in ("torch", "compile") and t.evidence is Evidence.RAN]
    online = {t for w in fleet if w.online and not w.quarantine for t in w.targets}
    usual = [t.key for t in online if t.backend == spelling.DEFAULT_BACKEND and not problem]
    return visit.page(
        "workloads",
        problem,
        targets=sorted(able, key=in_order),
        online=online,
        ticked=visit.names("targets") or usual,
        shipped=workloads.shipped(),
        runs=[job for job in jobs.listing(store, JobQuery(limit=RECENT)) if job.request.workload],
        among=RECENT,
    )
