"""What becomes of work that a worker did not finish.

When a worker is lost, nothing says which of its tasks was to blame. So each unfinished task is
queued again in a shard of its own. A task that is lost a second time runs with nothing beside it,
and is given up only if it is lost then too.
"""

import secrets
import time
from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, insert, select, update

from opmatrix_core.cells import Cell
from opmatrix_service.db import locks
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.fleet import workers
from opmatrix_service.db.tables.queue import jobs, shards, tasks
from opmatrix_service.queue import planning, wakeups

ALONE = 2  # losses after which a shard runs alone
ATTEMPTS = 3


def hand_back(db: Connection, which: ColumnElement[bool]) -> None:
    """Queue held shards again, counting no attempt."""
    returned = db.scalars(
        update(shards)
        .where(which, shards.c.state == "held")
        .values(state="queued", lease=None, worker=None, expires=None)
        .returning(shards.c.target)
    )
    wakeups.announce(db, returned.all())


def lose(db: Connection, which: ColumnElement[bool]) -> int:
    """Count an attempt against held shards. Hold `locks.schedule`."""
    lost = db.execute(
        update(shards).where(which, shards.c.state == "held").values(state="lost").returning(shards)
    ).all()
    for shard in lost:
        todo = (tasks.c.shard == shard.id, tasks.c.state == "todo")
        if shard.losses + 1 >= ATTEMPTS:
            host = db.scalar(select(workers.c.host).where(workers.c.id == shard.worker))
            reason = (
                f"Its worker was lost in each of {ATTEMPTS} attempts, the last time on {host}"
                " with nothing else running."
            )
            db.execute(update(tasks).where(*todo).values(state="abandoned", reason=reason))
        else:
            for task in db.scalars(select(tasks.c.id).where(*todo)).all():
                _queue_alone(db, task, shard, shard.losses + 1)
    for job in sorted({shard.job for shard in lost}):
        planning.finish_if_done(db, job)
    wakeups.announce(db, (shard.target for shard in lost))
    return len(lost)


def sweep(store: Store) -> int:
    """Take back expired leases, and count them. Move on the jobs whose build has gone."""
    expired = shards.c.expires < time.time()
    with store.read() as db:
        lapsed = db.execute(select(shards.c.id).where(shards.c.state == "held", expired)).first()
        if not (lapsed or planning.outdated(db, store)):
            return 0
    with store.write() as db:
        locks.schedule(db)
        lost = lose(db, expired)
        planning.plan_waiting(db, store)
        return lost


def extend_all(store: Store) -> None:
    """Extends every lease after an outage, during which no worker could renew."""
    with store.write() as db:
        locks.schedule(db)
        expires = time.time() + store.settings.lease_seconds
        db.execute(update(shards).where(shards.c.state == "held").values(expires=expires))


def run_again(db: Connection, suspect: Collection[Cell]) -> None:
    """Queue the tasks behind these results, in jobs that are still open."""
    origins = {cell.provenance.job for cell in suspect}
    unfinished = set(
        db.scalars(select(jobs.c.id).where(jobs.c.id.in_(origins), jobs.c.state == "open"))
    )
    for job, target, op, dtype in {
        (c.provenance.job, c.target.key, c.op, c.dtype) for c in suspect
    }:
        if job not in unfinished:
            continue
        done = select(tasks.c.id.label("task"), shards).join(shards, shards.c.id == tasks.c.shard)
        same = (tasks.c.job == job, tasks.c.target == target, tasks.c.op == op)
        if row := db.execute(done.where(*same, tasks.c.dtype == dtype)).first():
            _queue_alone(db, row.task, row, losses=0)
    wakeups.announce(db, (cell.target.key for cell in suspect))


def _queue_alone(db: Connection, task: int, origin: Row[Any], losses: int) -> None:
    """Give a task a shard of its own, at its old place in the queue."""
    kept = ("job", "target", "host", "patience", "submitted", "position", "build", "judge")
    name = secrets.token_hex(8)
    place = {column: getattr(origin, column) for column in kept}
    db.execute(insert(shards).values(id=name, state="queued", losses=losses, **place))
    db.execute(update(tasks).where(tasks.c.id == task).values(shard=name, state="todo"))
