"""Handing shards to workers, and taking their results. One transaction serves many of them."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    BindParameter,
    Connection,
    Integer,
    Row,
    and_,
    bindparam,
    case,
    exists,
    false,
    func,
    or_,
    select,
    tuple_,
    update,
)

from opmatrix_core.cells import Cell, Provenance
from opmatrix_core.errors import Forbidden, NotFound, OpmatrixError
from opmatrix_core.jobs import JobRequest
from opmatrix_core.protocol import Delivery, Finished, Lease, LeaseStatus
from opmatrix_core.tasks import Task
from opmatrix_service.db import locks
from opmatrix_service.db.engines import upsert
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.fleet import catalogs, offers, workers
from opmatrix_service.db.tables.queue import costs, jobs, shards, tasks
from opmatrix_service.db.times import moment
from opmatrix_service.queue import assignments, planning, requeue, wakeups
from opmatrix_service.results.ingest import ingest
from opmatrix_service.results.selection import known_targets

# These run for every op of every job, and building a statement costs more than running it.
_NAMED: BindParameter[list[Any]] = bindparam("named", expanding=True)
_WORKERS = (select(workers).where(workers.c.id.in_(_NAMED)).order_by(workers.c.id)).with_for_update(
    key_share=True
)
_OFFERS = select(*offers.c["worker", "target", "build", "judge", "catalog"]).where(
    offers.c.worker.in_(_NAMED)
)
_LOSSES = (
    select(shards.c.worker, func.max(shards.c.losses))
    .where(shards.c.worker.in_(_NAMED), shards.c.state == "held")
    .group_by(shards.c.worker)
)
_OWN = offers.c.worker == bindparam("worker")
_CATALOG = select(offers.c.catalog).where(_OWN, offers.c.target == shards.c.target)
_OFFERED = select(catalogs.c.op).where(
    catalogs.c.id == _CATALOG.correlate(shards).scalar_subquery(), catalogs.c.op == tasks.c.op
)
_LACKING = exists().where(
    tasks.c.shard == shards.c.id,
    tasks.c.state == "todo",
    _OFFERED.correlate(tasks).scalar_subquery().is_(None),
)
_EDITION = ("target", "build", "judge")
_IN_REACH = and_(
    shards.c.state == "queued",
    or_(shards.c.host == "", shards.c.host.in_(bindparam("hosts", expanding=True))),
    tuple_(*shards.c[_EDITION]).in_(select(*offers.c[_EDITION]).where(_OWN)),
)
# Postgres has no statistics yet on a job that has just been queued. Expecting a few shards, it
# would join and sort them all for each lease. So nothing here can become a join, and a range of
# states makes it expect many: it then walks the index, and stops at the first shard that suits.
_SUITED = case((_IN_REACH, ~_LACKING.correlate(shards)), else_=false())
_REQUEST = (
    select(jobs.c.request).where(jobs.c.id == shards.c.job).scalar_subquery().label("request")
)
_NEXT = (
    select(shards)
    .where(shards.c.state >= "queued", _SUITED)
    .order_by(shards.c.state, shards.c.patience, shards.c.submitted, shards.c.position)
    .limit(bindparam("most", type_=Integer, literal_execute=True))
)
_TAKE = _NEXT.add_columns(_REQUEST).with_for_update(skip_locked=True, of=shards)
_TAKE_OF_JOB = _TAKE.where(shards.c.job == bindparam("job"))
_SET_SHARD = update(shards).where(shards.c.id == bindparam("shard"))
_SET_SHARDS = update(shards).where(shards.c.id.in_(_NAMED))
_SET_TASKS = update(tasks).where(tasks.c.id.in_(_NAMED))
_LEASED = (
    select(shards, workers.c.token, workers.c.host.label("worker_host"), offers.c.installed)
    .add_columns(_REQUEST)
    .join(workers, workers.c.id == shards.c.worker)
    .outerjoin(offers, (offers.c.worker == workers.c.id) & (offers.c.target == shards.c.target))
    .where(shards.c.lease.in_(_NAMED))
    .order_by(shards.c.id)
    .with_for_update(of=shards)
)
_TASKS = select(*tasks.c["id", "shard", "op", "dtype", "state"]).where(tasks.c.shard.in_(_NAMED))


class Ask(NamedTuple):
    """For a lease."""

    worker: str
    token: str
    job: str = ""  # of that job alone


class Report(NamedTuple):
    lease: str
    token: str
    delivery: Delivery


def own_worker(db: Connection, worker: str, token: str) -> Row[Any]:
    """The worker's row, locked, if this token registered it."""
    return _own_workers(db, [Ask(worker, token)])[worker]


def has_work(db: Connection, worker: Row[Any]) -> bool:
    return bool(db.execute(_NEXT, {"worker": worker.id, "hosts": [worker.host], "most": 1}).all())


def grant_all(store: Store, asks: Sequence[Ask]) -> list[Lease | None]:
    """Leases to each asker the most urgent shard that its worker can take."""
    with store.write() as db:
        locks.routine(db)
        granting = _Granting(db, asks, store.settings.lease_seconds)
        for waiting in granting.alike():
            while waiting and granting.serve(waiting):
                pass
    return [granting.leases.get(number) for number in range(len(asks))]


class _Granting:
    """Asks go by their numbers, since one worker may make several."""

    def __init__(self, db: Connection, asks: Sequence[Ask], seconds: float) -> None:
        self.leases: dict[int, Lease] = {}
        self._db, self._asks, self._seconds = db, asks, seconds
        self._workers = _own_workers(db, asks)
        # For each worker that holds shards, the most losses among them.
        self._losses = dict(db.execute(_LOSSES, {"named": [*self._workers]}).all())

    def alike(self) -> list[list[int]]:
        """The asks, in groups that one query can serve."""
        offered = defaultdict(set)
        for worker, *offer in self._db.execute(_OFFERS, {"named": [*self._workers]}):
            offered[worker].add(tuple(offer))
        groups = defaultdict(list)
        for number, ask in enumerate(self._asks):
            if not (self._workers[ask.worker].quarantine or self._workers[ask.worker].stopped):
                groups[frozenset(offered[ask.worker]), ask.job].append(number)
        return list(groups.values())

    def serve(self, waiting: list[int]) -> bool:
        """Grants leases, and removes those asks from `waiting`.

        False if no shard suits the rest.
        """
        first, hosts = self._asks[waiting[0]], {self._worker(number).host for number in waiting}
        asked = {"worker": first.worker, "job": first.job, "hosts": [*hosts], "most": len(waiting)}
        found = self._db.execute(_TAKE_OF_JOB if first.job else _TAKE, asked).all()
        todo, held = assignments.tasks(self._db, found) if found else {}, []
        for shard in (shard for shard in found if todo[shard.id]):
            for number in [n for n in waiting if shard.host in ("", self._worker(n).host)]:
                waiting.remove(number)
                # A shard under suspicion has the worker to itself, so that only it can be blamed.
                others = self._losses.get(self._asks[number].worker)
                if others is None or max(others, shard.losses) < requeue.ALONE:
                    held.append(self._hold(shard, todo[shard.id], number))
                    break
        if held:
            self._db.execute(_SET_SHARD, held)
        return bool(found)

    def _worker(self, number: int) -> Row[Any]:
        return self._workers[self._asks[number].worker]

    def _hold(self, shard: Row[Any], todo: list[Task], number: int) -> dict[str, object]:
        worker, lease, now = self._asks[number].worker, secrets.token_hex(16), time.time()
        self._losses[worker] = max(self._losses.get(worker, 0), shard.losses)
        self.leases[number] = Lease(
            id=lease, job=shard.job, tasks=todo, seconds=self._seconds, attempt=shard.losses + 1
        )
        terms = {"lease": lease, "worker": worker, "leased": now, "expires": now + self._seconds}
        return {"shard": shard.id, "state": "held", **terms}


def deliver_all(store: Store, reports: Sequence[Report]) -> list[LeaseStatus]:
    """Store each task's results once. A lease that has been lost stores nothing."""
    with store.write() as db:
        locks.routine(db)
        leased = _own_shards(db, [(report.lease, report.token) for report in reports])
        held = {shard.id: shard for shard in leased.values() if shard.state == "held"}
        known = {(t.shard, t.op, t.dtype): t for t in db.execute(_TASKS, {"named": [*held]})}
        todo = {task.id: task.shard for task in known.values() if task.state == "todo"}
        fresh = []
        for report in reports:
            if (shard := leased.get(report.lease)) and shard.state == "held":
                for finished in report.delivery.tasks:
                    task = known.get((shard.id, finished.op, finished.dtype))
                    _check(finished, leased=task is not None)
                    if task and todo.pop(task.id, None):
                        fresh.append((shard, task.id, finished))
        if fresh:
            _record(db, fresh)
        if going_on := set(todo.values()):
            expires = time.time() + store.settings.lease_seconds
            db.execute(_SET_SHARDS, {"named": [*going_on], "expires": expires})
        if over := [shard for shard in held.values() if shard.id not in going_on]:
            db.execute(_SET_SHARDS, {"named": [shard.id for shard in over], "state": "finished"})
            for job in sorted({shard.job for shard in over}):
                planning.finish_if_done(db, job)
            # Those kept their workers' other runners idle.
            wakeups.announce(db, (s.target for s in over if s.losses >= requeue.ALONE))
    states = {shard.lease: shard.state for shard in leased.values()}
    states.update((shard.lease, "finished") for shard in over)
    return [LeaseStatus(state=states.get(report.lease, "lost")) for report in reports]


def release(store: Store, lease: str, token: str) -> LeaseStatus:
    with store.write() as db:
        locks.routine(db)
        shard = _own_shards(db, [(lease, token)]).get(lease)
        if shard is None or shard.state != "held":
            return LeaseStatus(state=shard.state if shard else "lost")
        requeue.hand_back(db, shards.c.id == shard.id)
        return LeaseStatus(state="lost")


def _own_workers(db: Connection, asks: Sequence[Ask]) -> dict[str, Row[Any]]:
    found = {row.id: row for row in db.execute(_WORKERS, {"named": [a.worker for a in asks]})}
    for ask in asks:
        if ask.worker not in found:
            raise NotFound("No such worker is registered. Register again.")
        if found[ask.worker].token != ask.token:
            raise Forbidden("Another token registered that worker.")
    return found


def _own_shards(db: Connection, claims: Sequence[tuple[str, str]]) -> dict[str, Row[Any]]:
    """Locks the leased shards and returns them by lease. Each claim is a lease and a token."""
    found = {row.lease: row for row in db.execute(_LEASED, {"named": [c[0] for c in claims]})}
    for lease, token in claims:
        if (shard := found.get(lease)) and shard.state == "held" and shard.token != token:
            raise Forbidden("That lease belongs to another token's worker.")
    return found


def _check(finished: Finished, leased: bool) -> None:
    if not leased:
        raise Forbidden(f"{finished.op} in {finished.dtype} is not part of that lease.")
    if any((r.op, r.dtype) != (finished.op, finished.dtype) for r in finished.results):
        raise Forbidden(f"A result for {finished.op} names another op or dtype.")
    if len({result.direction for result in finished.results}) < len(finished.results):
        raise OpmatrixError(f"{finished.op} has two results for one direction.")


def _record(db: Connection, fresh: Sequence[tuple[Row[Any], int, Finished]]) -> None:
    """Stores finished tasks. Each item is a shard, the id of one of its tasks, and the results."""
    requests = {shard.job: shard.request for shard, _, _ in fresh}
    requests = {job: JobRequest.model_validate_json(text) for job, text in requests.items()}
    targets = known_targets(db)
    new, timed = [], []
    for shard, task, finished in fresh:
        request = requests[shard.job]
        target, origin = targets[shard.target], _origin(shard, request)
        new += [Cell(**one.__dict__, target=target, provenance=origin) for one in finished.results]
        if not finished.results:
            reason = finished.error.replace("\0", " ")[:2000] or "The worker sent no result."
            db.execute(_SET_TASKS, {"named": [task], "state": "abandoned", "reason": reason})
        elif not (request.only or request.workload):
            what = {"op": finished.op, "dtype": finished.dtype, "depth": request.depth}
            timed.append(what | {"target": shard.target, "seconds": max(finished.seconds, 0.001)})
    ingest(db, new, delivered=True)
    ran = [task for _, task, finished in fresh if finished.results]
    db.execute(_SET_TASKS, {"named": ran, "state": "done", "reason": ""})
    upsert(db, costs, timed)


def _origin(shard: Row[Any], request: JobRequest) -> Provenance:
    return Provenance(
        job=shard.job,
        at=datetime.now(UTC),
        host=shard.worker_host,
        worker=shard.worker,
        depth=request.depth,
        seed=request.seed,
        labels=request.labels,
        build=shard.build,
        judge=shard.judge,
        installed=moment(shard.installed) if shard.installed else None,
        replay=request.only is not None,
        workload=request.workload is not None,
    )
