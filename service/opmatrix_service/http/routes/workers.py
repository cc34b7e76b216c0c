"""The fleet, and the protocol of `opmatrix_core.protocol`."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from opmatrix_core.protocol import (
    Delivery,
    Fleet,
    Heartbeat,
    Lease,
    LeaseStatus,
    Quarantine,
    Registration,
    Standing,
    WorkerRef,
)
from opmatrix_core.requests import Line
from opmatrix_service.db.store import Store
from opmatrix_service.http.access import ADMIN, READ, Stored, WorkerToken
from opmatrix_service.http.batching import Batched
from opmatrix_service.queue import leases, workers
from opmatrix_service.queue.wakeups import Bell

router = APIRouter(tags=["fleet"])

Wait = Annotated[float, Query(ge=0, le=30, description="Seconds.")]

BODY_LIMITS = {"/api/v1/workers": 8 * 2**20, "/api/v1/leases/*/results": 32 * 2**20}


class Batches:
    def __init__(self, store: Store) -> None:
        self.lease = Batched(partial(leases.grant_all, store))
        self.deliver = Batched(partial(leases.deliver_all, store))
        self.register: Batched[tuple[Registration, str], Standing] = Batched(
            lambda batch: [workers.register(store, *one) for one in batch], most=1
        )


def _batches(request: Request) -> Batches:
    batches: Batches = request.app.state.batches
    return batches


@router.get("/workers", dependencies=[READ])
def fleet(store: Stored) -> Fleet:
    """The registered devices, and the work that waits for them."""
    return workers.fleet(store)


@router.post("/workers")
async def register(device: Registration, token: WorkerToken, request: Request) -> Standing:
    """Register a device with the targets that it offers."""
    return await _batches(request).register((device, token))


@router.post("/workers/{id}/heartbeat")
async def heartbeat(
    id: Line, beat: Heartbeat, token: WorkerToken, store: Stored, request: Request, wait: Wait = 0
) -> Standing:
    """Renew a worker's leases, and learn which to stop. With `wait`, answer once there is work."""
    bell: Bell = request.app.state.bell
    with bell.listening() as rung:
        standing = await run_in_threadpool(workers.heartbeat, store, id, token, beat)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait or None):
                while wait and not (standing.waiting or standing.gone or bell.closed):
                    await rung.wait()
                    rung.clear()
                    waiting = await run_in_threadpool(workers.has_work, store, id)
                    standing = standing.model_copy(update={"waiting": waiting})
    return standing


@router.post("/workers/{id}/quarantine")
def quarantine(id: Line, report: Quarantine, token: WorkerToken, store: Stored) -> Standing:
    """Report that a device failed its known-answer kernels, or that its runners cannot start."""
    return workers.quarantine(store, id, token, report)


@router.post("/workers/{id}/readmit", dependencies=[ADMIN])
def readmit(id: Line, store: Stored) -> Fleet:
    """End a quarantine."""
    return workers.readmit(store, WorkerRef(id=id))


@router.post("/workers/{id}/leases")
async def lease(id: Line, token: WorkerToken, request: Request, job: Line = "") -> Lease | None:
    """Take the next shard, or get null."""
    return await _batches(request).lease(leases.Ask(id, token, job))


@router.post("/leases/{id}/results")
async def deliver(
    id: Line, delivery: Delivery, token: WorkerToken, request: Request
) -> LeaseStatus:
    """Store finished tasks, each once however often it is sent."""
    return await _batches(request).deliver(leases.Report(id, token, delivery))


@router.post("/leases/{id}/release")
def release(id: Line, token: WorkerToken, store: Stored) -> LeaseStatus:
    """Hand a shard back, which counts as no attempt."""
    return leases.release(store, id, token)
