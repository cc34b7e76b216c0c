"""Triage, and the JUnit reports that feed it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool

from opmatrix_core.errors import OpmatrixError, explain
from opmatrix_core.jobs import Job
from opmatrix_core.reported import MAX_FILES, MAX_UPLOAD, Imported, Upload
from opmatrix_core.requests import Line
from opmatrix_core.triage.groups import Group, Triage
from opmatrix_core.triage.markdown import markdown
from opmatrix_core.triage.requests import ActionRequest, GroupRef, ReplayRequest, Scope
from opmatrix_service.http.access import READ, SUBMIT, Calling, Stored
from opmatrix_service.results.junit.store import import_junit
from opmatrix_service.triage import actions, groups

router = APIRouter(tags=["triage"])

BODY_LIMITS = {"/api/v1/reports/junit": MAX_UPLOAD}

_FILE = {"schema": {"type": "string", "format": "binary"}}
_FORM = {"schema": {"type": "object", "properties": {"file": _FILE["schema"]}}}
_BODIES = {"application/xml": _FILE, "application/zip": _FILE, "multipart/form-data": _FORM}


class TriageQuery(Scope):
    format: Literal["json", "markdown"] = "json"


class UploadQuery(Upload):
    arch: Line = ""  # a form may give it instead


@router.post(
    "/reports/junit", dependencies=[SUBMIT], openapi_extra={"requestBody": {"content": _BODIES}}
)
async def upload_junit(
    query: Annotated[UploadQuery, Query()], request: Request, store: Stored
) -> Imported:
    """The body is a report or a zip archive of reports, or a form with any number of either.

    `arch` is required. A form may hold it, and the other parameters, as fields.
    """
    fields, parts = query.model_dump(), []
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        async with request.form(max_files=MAX_FILES) as form:
            for name, value in form.multi_items():
                if isinstance(value, str):
                    fields[name[:80]] = value
                else:
                    parts.append((value.filename or name, await value.read()))
    else:
        parts.append(("The report", await request.body()))
    try:
        upload = Upload.model_validate(fields)
    except ValidationError as error:
        raise OpmatrixError(explain(error.errors())) from None
    return await run_in_threadpool(import_junit, store, upload, parts)


@router.get("/triage", dependencies=[READ], response_model=Triage)
def triage(query: Annotated[TriageQuery, Query()], store: Stored) -> Triage | PlainTextResponse:
    """Failures grouped by cause, the most urgent first."""
    found = groups.triage(store, query)
    if query.format == "markdown":
        return PlainTextResponse(markdown(found), media_type="text/markdown")
    return found


@router.get("/triage/group", dependencies=[READ])
def group(ref: Annotated[GroupRef, Query()], store: Stored) -> Group:
    return groups.group(store, ref)


@router.post("/triage/actions", dependencies=[SUBMIT])
def act(request: ActionRequest, caller: Calling, store: Stored) -> Group:
    """Link an issue, add a note or mute; or undo a link or a mute."""
    return actions.act(store, request, caller.identity.name if caller.identity else "")


@router.post("/triage/replays", status_code=201, dependencies=[SUBMIT])
def replay(request: ReplayRequest, store: Stored) -> list[Job]:
    """Run a group's failing cases again, with the same inputs."""
    return actions.replay(store, request)


@router.post("/triage/reruns", status_code=201, dependencies=[SUBMIT])
def rerun(ref: GroupRef, store: Stored) -> list[Job]:
    """Run a group's ops again in full."""
    return actions.rerun(store, ref)
