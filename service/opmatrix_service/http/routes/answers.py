"""Questions about results."""

from collections.abc import Iterable
from typing import IO, Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from opmatrix_core.answers import Answer, Question
from opmatrix_core.cells import Cell, CellQuery, Exhibit, HistoryQuery, WitnessRef
from opmatrix_core.matrix import Matrix, MatrixQuery
from opmatrix_core.requests import Line
from opmatrix_service.http.access import READ, Stored
from opmatrix_service.http.spooling import spooled
from opmatrix_service.queries import answers, matrix
from opmatrix_service.results import cells

JSON = "application/json"

router = APIRouter(tags=["results"], dependencies=[READ])


def _parameters(model: type[BaseModel]) -> list[dict[str, object]]:
    schema = model.model_json_schema()
    return [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": field}
        for name, field in schema["properties"].items()
    ]


@router.get("/support", response_model=Answer, openapi_extra={"parameters": _parameters(Question)})
def support(request: Request, store: Stored) -> Response:
    """Is an op valid in a dtype and direction on an arch?"""
    # FastAPI's own reading of the query, and checking of the reply, cost as much as the answer.
    try:
        question = Question.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    return Response(answers.support(store, question).model_dump_json(), media_type=JSON)


@router.get("/matrix")
def matrix_page(query: Annotated[MatrixQuery, Query()], store: Stored) -> Matrix:
    """A page of verdicts by op and target, problems first."""
    return matrix.matrix(store, query)


@router.get("/matrix/cells", response_model=list[Cell])
def matrix_cells(query: Annotated[MatrixQuery, Query()], store: Stored) -> Response:
    """The whole cells behind a page of the matrix."""
    return _array(matrix.each_cell(store, query))


@router.get("/cells", response_model=list[Cell])
def list_cells(query: Annotated[CellQuery, Query()], store: Stored) -> Response:
    """The current cells, or one job's. Never shipped ones."""
    return _array(cells.each_cell(store, query))


@router.get("/history")
def history(query: Annotated[HistoryQuery, Query()], store: Stored) -> list[Cell]:
    """The cells of every run, newest first."""
    return cells.list_history(store, query)


@router.get("/witnesses/{id}")
def witness(id: Line, store: Stored) -> Exhibit:
    """A worst case with its program, by the id that `opmatrix repro` takes."""
    return cells.witness(store, WitnessRef(id=id))


def _array(found: Iterable[Cell]) -> Response:
    """Sends a JSON array by way of a file, since a whole fleet's cells do not fit in memory."""

    def write(file: IO[bytes]) -> None:
        file.write(b"[")
        for place, cell in enumerate(found):
            file.write(b"," * bool(place) + cell.model_dump_json().encode())
        file.write(b"]")

    return spooled(write, JSON)
