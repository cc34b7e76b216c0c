"""Registering devices, keeping track of them, and quarantining bad ones."""

import logging
import time
from collections import Counter, defaultdict
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from opmatrix_core.answers import in_order
from opmatrix_core.errors import Conflict, NotFound
from opmatrix_core.nouns import Target, digest
from opmatrix_core.protocol import (
    CANNOT_START,
    Backlog,
    Fleet,
    Heartbeat,
    Quarantine,
    Registration,
    Standing,
    Worker,
    WorkerRef,
)
from opmatrix_core.tasks import Offer
from opmatrix_service.db import locks
from opmatrix_service.db.engines import insert_missing, upsert
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.fleet import catalogs, offers, workers
from opmatrix_service.db.tables.queue import shards
from opmatrix_service.db.times import moment
from opmatrix_service.queue import capacity, leases, planning, requeue, wakeups
from opmatrix_service.results import cells, ingest

log = logging.getLogger(__name__)

_SET_WORKER = update(workers).where(workers.c.id == bindparam("worker"))
# Locked in the same order as by a delivery.
_HELD = (
    select(shards.c.lease)
    .where(shards.c.worker == bindparam("worker"), shards.c.state == "held")
    .order_by(shards.c.id)
    .with_for_update()
)
_RENEW = update(shards).where(shards.c.lease.in_(bindparam("leases", expanding=True)))


def register(store: Store, device: Registration, token: str) -> Standing:
    now = time.time()
    with store.write() as db:
        locks.schedule(db)
        before = db.execute(select(workers).where(workers.c.id == device.id)).first()
        taken = select(workers.c.id).where(workers.c.id == device.id, capacity.online(store))
        if before and before.token != token and db.execute(taken).first():
            raise Conflict(
                f"{device.device} on {device.host} is online under another token. Stop that"
                f" worker or, if it has died, try again in {store.settings.lease_seconds:g} s."
            )
        if before and before.boot != device.boot:
            requeue.lose(db, shards.c.worker == device.id)
        quarantine = before.quarantine if before else ""
        row = device.model_dump(include={"host", "device", "boot", "slots"}) | {
            "id": device.id,
            "token": token,
            "seen": now,
            "stopped": False,
            "checked": before.checked if before and device.fault else now,
            "quarantine": "" if quarantine.startswith(CANNOT_START) else quarantine,
        }
        upsert(db, workers, [row])
        _set_offers(db, device.id, device.offers)
        if device.fault:
            _quarantine(db, leases.own_worker(db, device.id, token), device.fault)
        planning.plan_waiting(db, store)
        return _standing(db, store, device.id, token)


def heartbeat(store: Store, worker_id: str, token: str, beat: Heartbeat) -> Standing:
    now, seconds = time.time(), store.settings.lease_seconds
    with store.write() as db:
        locks.routine(db)
        worker = leases.own_worker(db, worker_id, token)
        if beat.boot and beat.boot != worker.boot:
            if worker.stopped or worker.seen < now - seconds:  # as in a restored database
                raise NotFound("That start of the worker is not registered. Register again.")
            raise Conflict(
                f"Another worker has registered as {worker.device} on {worker.host}."
                " Give each its own --name."
            )
        news = {"seen": now, "stopped": worker.stopped or beat.leaving}
        if beat.checked:
            news["checked"] = now
        db.execute(_SET_WORKER, {"worker": worker.id, **news})
        held = set(db.scalars(_HELD, {"worker": worker.id}))
        if kept := held.intersection(beat.leases) if not beat.leaving else set():
            db.execute(_RENEW, {"leases": list(kept), "expires": now + seconds})
        if beat.leaving:
            requeue.hand_back(db, shards.c.worker == worker.id)
        standing = _standing(db, store, worker_id, token)
    if worker.seen < now - seconds:
        with store.write() as db:  # jobs that came while it was silent have not been planned on it
            locks.schedule(db)
            planning.plan_waiting(db, store)
    return standing.model_copy(update={"gone": [name for name in beat.leases if name not in kept]})


def has_work(store: Store, worker_id: str) -> bool:
    with store.read() as db:
        worker = db.execute(select(workers).where(workers.c.id == worker_id)).first()
        return bool(worker and not worker.quarantine and leases.has_work(db, worker))


def quarantine(store: Store, worker_id: str, token: str, report: Quarantine) -> Standing:
    with store.write() as db:
        locks.schedule(db)
        _quarantine(db, leases.own_worker(db, worker_id, token), report.reason)
        return _standing(db, store, worker_id, token)


def readmit(store: Store, ref: WorkerRef) -> Fleet:
    """End a quarantine. The results that it marked stay marked."""
    with store.write() as db:
        locks.schedule(db)
        if not db.execute(update(workers).filter_by(id=ref.id).values(quarantine="")).rowcount:
            raise NotFound(f'No worker is called "{ref.id}". `opmatrix workers` lists them.')
        planning.plan_waiting(db, store)
        wakeups.announce(db, db.scalars(select(offers.c.target).filter_by(worker=ref.id)).all())
    return fleet(store)


def fleet(store: Store) -> Fleet:
    with store.read() as db:
        offered = db.execute(select(*offers.c["worker", "target", "judge"])).all()
        live = db.execute(
            select(shards.c.target, shards.c.state, shards.c.worker, func.count())
            .where(shards.c.state.in_(("queued", "held")))
            .group_by(shards.c.target, shards.c.state, shards.c.worker)
        ).all()
        targets = cells.described(db, (row.target for row in (*offered, *live)))
        capacities = capacity.by_target(db, store)
        listed = select(workers, capacity.online(store).label("online"))
        registered = db.execute(listed.order_by(workers.c.host, workers.c.device)).all()
    theirs: dict[str, list[Target]] = defaultdict(list)
    judges = {offer.worker: offer.judge for offer in offered}
    for worker, key, _ in offered:
        theirs[worker].append(targets[key])
    load: Counter[tuple[str, str]] = Counter()
    held: Counter[str] = Counter()
    for key, state, worker, count in live:
        load[key, state] += count
        held[worker] += count
    return Fleet(
        workers=[
            Worker(
                id=row.id,
                host=row.host,
                device=row.device,
                slots=row.slots,
                targets=sorted(theirs[row.id], key=in_order),
                online=row.online,
                seen=moment(row.seen),
                leases=held[row.id],
                quarantine=row.quarantine,
                judge=judges.get(row.id, ""),
            )
            for row in registered
        ],
        queue=[
            Backlog(
                target=target,
                queued=load[target.key, "queued"],
                running=load[target.key, "held"],
                workers=len(capacities[target.key].workers) if target.key in capacities else 0,
            )
            for target in sorted({targets[key] for key, _ in load}, key=in_order)
        ],
    )


def _standing(db: Connection, store: Store, worker_id: str, token: str) -> Standing:
    worker = leases.own_worker(db, worker_id, token)
    return Standing(
        id=worker.id,
        lease_seconds=store.settings.lease_seconds,
        waiting=not worker.quarantine and leases.has_work(db, worker),
        quarantine=worker.quarantine,
    )


def _set_offers(db: Connection, worker: str, offered: list[Offer]) -> None:
    ingest.remember(db, ((offer.target, offer.ops) for offer in offered))
    db.execute(delete(offers).where(offers.c.worker == worker))
    for offer in {offer.target.key: offer for offer in offered}.values():
        ops = sorted(set(offer.ops))
        catalog = digest("\n".join(ops))
        if not db.execute(select(catalogs).where(catalogs.c.id == catalog).limit(1)).first():
            insert_missing(db, catalogs, [{"id": catalog, "op": op} for op in ops])
        terms = {
            "target": offer.target.key,
            "catalog": catalog,
            "build": offer.build,
            # Without a judge, the results of a worker of release 0.1 would not be marked as old.
            "judge": offer.judge or offer.definitions,
            "installed": offer.installed.timestamp() if offer.installed else 0,
        }
        db.execute(insert(offers), {"worker": worker, **terms})


def _quarantine(db: Connection, worker: Row[Any], reason: str) -> None:
    """Stops giving a worker work. After a wrong answer, all since its last check is suspect."""
    reason = reason.replace("\0", " ")[:2000] or "It failed its known-answer kernels."
    unstarted = reason.startswith(CANNOT_START)
    if unstarted and worker.quarantine:
        return  # one for wrong answers must last until an operator ends it
    db.execute(update(workers).where(workers.c.id == worker.id).values(quarantine=reason))
    requeue.hand_back(db, shards.c.worker == worker.id)
    suspect = [] if unstarted else ingest.mark_suspect(db, worker.id, since=worker.checked)
    requeue.run_again(db, suspect)
    facts = {"host": worker.host, "device": worker.device, "marked": len(suspect)}
    log.warning("worker quarantined", extra={"facts": facts | {"reason": reason}})
