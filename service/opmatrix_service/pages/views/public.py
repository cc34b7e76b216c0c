"""What needs no token: the assets, how to sign in, and the API's reference."""

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from opmatrix_core.errors import NotFound
from opmatrix_service.pages.links import ASSETS
from opmatrix_service.pages.visit import Visiting

router = APIRouter()

# An asset's address holds a digest of it.
FOREVER = {"Cache-Control": "public, max-age=31536000, immutable"}


@router.get("/assets/{name}")
def asset(name: str) -> Response:
    if name not in ASSETS:
        raise NotFound("There is no such file.")
    return FileResponse(ASSETS[name], headers=FOREVER)


@router.get("/access")
def access_page(visit: Visiting) -> Response:
    return visit.page("access")


@router.get("/docs")
def reference_page(visit: Visiting) -> Response:
    """FastAPI's own page loads Swagger UI from a CDN, which a closed network cannot reach."""
    api = visit.request.app.openapi()
    subjects: dict[str, list[tuple[str, str, object]]] = {}
    for path, methods in api["paths"].items():
        for method, call in methods.items():
            subjects.setdefault(call.get("tags", ["service"])[0], []).append((method, path, call))
    return visit.page("reference", api=api, subjects=subjects)
