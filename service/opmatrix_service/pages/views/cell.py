"""One cell of the matrix, and the answer for an arch that may have none."""

import re
from typing import NamedTuple

from fastapi import APIRouter, Response

from opmatrix_core import spelling
from opmatrix_core.answers import Question
from opmatrix_core.cells import Cell, HistoryQuery, WitnessRef
from opmatrix_core.errors import NotFound
from opmatrix_core.gates import report
from opmatrix_core.gates.inference import GateQuery
from opmatrix_core.matrix import MatrixQuery
from opmatrix_core.nouns import Direction, Evidence
from opmatrix_core.policy import DEFAULT, Policy
from opmatrix_core.requests import Line, Request
from opmatrix_core.timeline import Timeline, timelines
from opmatrix_service.db.store import Store
from opmatrix_service.http.access import READ, Stored
from opmatrix_service.pages.evidence import show
from opmatrix_service.pages.links import Served, url
from opmatrix_service.pages.visit import Visit, Visiting, takes
from opmatrix_service.queries import answers, gates, matrix
from opmatrix_service.results import cells

router = APIRouter(dependencies=[READ])

RUNS = 200  # how far back a cell's history looks
# The lists that lead to cells. No other address from a link may become the way back.
_LIST = re.compile(r"/(faults|diff|audit|(?:job|workload)(?=s/\w+))?(?:s/\w+)?(?:\?.*)?")


class CellRef(Request):
    op: Line
    dtype: Line
    target: Line
    direction: Direction = "forward"
    job: Line = ""
    policy: Line = DEFAULT.name
    shipped: bool | None = None


class Back(NamedTuple):
    address: str
    name: str


@router.get("/cell", dependencies=takes(CellRef, also=["back"]))
def cell_page(visit: Visiting, store: Stored) -> Response:
    ref = visit.read(CellRef)
    policy = spelling.policy(ref.policy)
    cell = find(store, ref)
    target = cell.target
    subject = {"op": cell.op, "dtype": cell.dtype, "backend": target.backend, "policy": policy.name}
    asked = subject | {
        "direction": cell.direction,
        "device": target.device,
        "works": "runs" if target.evidence is Evidence.COMPILED else None,
    }
    row = MatrixQuery(
        op=[cell.op],
        dtype=[cell.dtype],
        backend=[target.backend],
        job=ref.job,
        policy=policy.name,
        shipped=ref.shipped,
    )
    backend = "" if target.backend == spelling.DEFAULT_BACKEND else target.backend
    view = Served(ref.job, policy.name, ref.shipped).view
    return visit.page(
        "cell",
        site=Served.of(row, back=visit.fields.get("back", "")),
        back=_back(visit, url("/", backend=backend, **view)),
        ref=ref,
        shown=show(cell, policy, lambda id: cells.witness(store, WitnessRef(id=id))),
        row=matrix.matrix(store, row),
        gate=gates.gate(store, GateQuery.model_validate(asked)),
        report=report,
        timeline=None if cell.provenance.shipped else _timeline(store, cell, policy),
    )


@router.get("/ask", dependencies=takes(Question, also=["back"]))
def answer_page(visit: Visiting, store: Stored) -> Response:
    answer = answers.support(store, visit.read(Question))
    site = Served(policy=answer.policy, back=visit.fields.get("back", ""))
    return visit.page("answer", site=site, back=_back(visit, "/"), answer=answer)


def find(store: Store, ref: CellRef) -> Cell:
    query = MatrixQuery(
        op=[ref.op],
        dtype=[ref.dtype],
        target=[ref.target],
        direction=ref.direction,
        job=ref.job,
        shipped=ref.shipped,
    )
    found = matrix.matrix_cells(store, query)
    if len({cell.op for cell in found}) != 1:
        raise NotFound("That address names no single result. Choose a cell in the matrix.")
    return max(found, key=lambda cell: cell.provenance.at)


def _back(visit: Visit, otherwise: str) -> Back:
    if given := _LIST.fullmatch(visit.fields.get("back", "")):
        return Back(given[0], (given[1] or "matrix").capitalize())
    return Back(otherwise, "Matrix")


def _timeline(store: Store, cell: Cell, policy: Policy) -> Timeline | None:
    query = HistoryQuery(
        op=[cell.op],
        dtype=[cell.dtype],
        direction=cell.direction,
        arch=[cell.target.arch],
        backend=[cell.target.backend],
        limit=RUNS,
    )
    lines = timelines(cells.list_history(store, query), policy)
    return next((one for one in lines if any(r.target == cell.target for r in one.runs)), None)
