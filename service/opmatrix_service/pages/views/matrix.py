"""The matrix."""

from fastapi import APIRouter, Response

from opmatrix_core.matrix import MatrixQuery
from opmatrix_service.http.access import READ, Stored
from opmatrix_service.pages.grid import Grid
from opmatrix_service.pages.links import Served
from opmatrix_service.pages.views.filters import Filters
from opmatrix_service.pages.visit import Visiting, takes
from opmatrix_service.queries import matrix

router = APIRouter(dependencies=[READ])

OPS_BY_TARGETS = 1000
FEWEST_OPS = 20


@router.get("/", dependencies=takes(MatrixQuery))
def matrix_page(visit: Visiting, store: Stored) -> Response:
    query = visit.read(MatrixQuery)
    filters = Filters(store, query)

    def sized(asked: MatrixQuery, columns: int) -> MatrixQuery:
        """Fewer ops where there are many columns, since a browser's time goes with the cells."""
        most = max(FEWEST_OPS, min(asked.limit, OPS_BY_TARGETS // (columns or 1)))
        return asked if "limit" in visit.fields else asked.model_copy(update={"limit": most})

    found = matrix.matrix(store, shown := sized(query, filters.columns))
    untested, elsewhere = found.untested, bool(found.untested and not found.targets)
    if elsewhere:
        shown = sized(query.elsewhere(), Filters(store, query.elsewhere()).columns)
        found = matrix.matrix(store, shown)
    any_verdict = shown.model_copy(update={"verdict": [], "limit": 1})
    return visit.page(
        "matrix",
        site=Served.of(query, back=visit.here()),
        query=query,
        filters=filters,
        matrix=found,
        grid=Grid(found, untested),
        unfiltered=matrix.matrix(store, any_verdict) if query.verdict else found,
        untested=untested,
        elsewhere=elsewhere and bool(found.targets),
    )
