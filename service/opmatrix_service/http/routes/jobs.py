"""Jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, Query

from opmatrix_core.jobs import Job, JobQuery, JobRef, JobRequest
from opmatrix_core.requests import Line
from opmatrix_service.http.access import READ, SUBMIT, Stored
from opmatrix_service.queue import jobs

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.post("", status_code=201, dependencies=[SUBMIT])
def submit(
    request: JobRequest, store: Stored, idempotency_key: Annotated[Line, Header()] = ""
) -> Job:
    """Queue a job. Sent again with its idempotency key, in body or header, it gives the same."""
    if idempotency_key and not request.idempotency_key:
        request = request.model_copy(update={"idempotency_key": idempotency_key})
    return jobs.submit(store, request)


@router.get("", dependencies=[READ])
def list_jobs(query: Annotated[JobQuery, Query()], store: Stored) -> list[Job]:
    """Jobs, newest first."""
    return jobs.listing(store, query)


@router.get("/{id}", dependencies=[READ])
def job(id: Line, store: Stored) -> Job:
    """A job's progress, by any unambiguous start of its id."""
    return jobs.get(store, JobRef(id=id))


@router.post("/{id}/cancel", dependencies=[SUBMIT])
def cancel(id: Line, store: Stored) -> Job:
    """Stop a job, and keep the results that it has so far."""
    return jobs.cancel(store, JobRef(id=id))
