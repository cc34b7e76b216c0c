"""From a job to its tasks and shards, on the targets that are online. Hold `locks.schedule`."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, exists, func, insert, select, update

from opmatrix_core import judges, lineage, spelling
from opmatrix_core.jobs import JobRequest
from opmatrix_core.nouns import Depth, Target
from opmatrix_core.planning import guess, pack
from opmatrix_core.selectors import Selector
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.fleet import offers
from opmatrix_service.db.tables.queue import costs, jobs, shards, tasks
from opmatrix_service.db.tables.results import targets
from opmatrix_service.queue import capacity, wakeups
from opmatrix_service.results import cells

Work = tuple[str, str]  # an op and a dtype

_TODO = {"state": "todo", "reason": ""}
_PINNED = (
    select(*shards.c["job", "target", "host", "build", "judge"])
    .filter_by(state="queued")
    .distinct()
)
_THE_JOB = jobs.c.id == bindparam("name")
_LOCK_JOB = select(jobs.c.id).where(_THE_JOB).with_for_update(key_share=True)
_FINISH = update(jobs).where(
    _THE_JOB,
    jobs.c.state == "open",
    ~jobs.c.unmet,
    ~exists().where(shards.c.job == bindparam("name"), shards.c.state.in_(("queued", "held"))),
)


def plan(db: Connection, store: Store, job: Row[Any]) -> None:
    """Plan a job on each online target that gives it something that it still lacks."""
    request = JobRequest.model_validate_json(job.request)
    selector = Selector.of(request)
    keys = db.scalars(select(tasks.c.target).where(tasks.c.job == job.id).distinct())
    planned = list(cells.described(db, keys).values())
    lacking = selector.unmet(planned)
    capacities = [
        offered
        for offered in capacity.by_target(db, store, request.host).values()
        if selector.admits(offered.target) and any(want.admits(offered.target) for want in lacking)
    ]
    cost = _costs(db, request.depth)
    planned += [each.target for each in capacities if _plan_target(db, job, request, each, cost)]
    db.execute(update(jobs).where(jobs.c.id == job.id).values(unmet=bool(selector.unmet(planned))))
    finish_if_done(db, job.id)


def plan_waiting(db: Connection, store: Store) -> None:
    """Plans the jobs that wait. Call this after any change to the workers or their offers."""
    for job, key, offered in outdated(db, store):
        _start_over(db, job, key, offered)
        plan(db, store, job)
    for job in db.execute(select(jobs).where(jobs.c.state == "open", jobs.c.unmet)).all():
        plan(db, store, job)


def finish_if_done(db: Connection, job: str) -> None:
    # Of two workers that deliver the last shards at once, the second must see the first's.
    db.execute(_LOCK_JOB, {"name": job})
    db.execute(_FINISH, {"name": job, "ended": time.time(), "state": "finished"})


def outdated(db: Connection, store: Store) -> list[tuple[Row[Any], str, capacity.Capacity]]:
    """The jobs that wait for a build which has gone, its target, and what has taken its place."""
    capacities = cache(lambda host: capacity.by_target(db, store, host))
    found = []
    for name, target, host, *edition in db.execute(_PINNED).all():
        offered = capacities(host).get(target)
        if not (offered and capacity.Edition(*edition) in offered.editions):
            job = db.execute(select(jobs).filter_by(id=name)).one()
            if offered := offered or _successor(db, job, target, capacities(host).values()):
                found.append((job, target, offered))
    return found


def _successor(
    db: Connection, job: Row[Any], key: str, online: Iterable[capacity.Capacity]
) -> capacity.Capacity | None:
    """Finds what a target was upgraded to. A target that is merely offline may come back."""
    if db.execute(select(offers).filter_by(target=key)).first():
        return None
    line = lineage.line(cells.described(db, [key])[key])
    admits = Selector.of(JobRequest.model_validate_json(job.request)).admits
    return next((s for s in online if lineage.line(s.target) == line and admits(s.target)), None)


def _start_over(db: Connection, job: Row[Any], key: str, offered: capacity.Capacity) -> None:
    """A job judges one build on each target, so what it has done on another does not count."""
    for table in (tasks, shards):
        db.execute(delete(table).filter_by(job=job.id, target=key))
    if not db.execute(select(tasks).filter_by(job=job.id, target=offered.target.key)).first():
        request = JobRequest.model_validate_json(job.request)
        _plan_target(db, job, request, offered, _costs(db, request.depth))


def _new_shard(job: Row[Any], target: str, host: str, position: int) -> dict[str, Any]:
    return {
        "id": secrets.token_hex(8),
        "job": job.id,
        "target": target,
        "host": host,
        "state": "queued",
        "patience": -job.priority,
        "submitted": job.created,
        "position": position,
        "losses": 0,
    }


def _plan_target(
    db: Connection,
    job: Row[Any],
    request: JobRequest,
    offered: capacity.Capacity,
    cost: Callable[[Target, Work], float],
) -> bool:
    """Says whether the target has any of the job's ops."""
    target = offered.target
    catalogs = capacity.ops_of(db, (c for its in offered.editions.values() for c in its.catalogs))
    wanted = {name: set(spelling.matching(request.ops, its)) for name, its in catalogs.items()}
    edition = max(offered.editions, key=partial(_preference, offered, wanted))
    ops = {name: wanted.get(name, set()) for name in offered.editions[edition].catalogs}
    work = [(op, dtype) for op in sorted(set().union(*ops.values())) for dtype in request.dtypes]
    if request.workload:
        work = sorted({(call.op, call.dtype) for call in request.workload.calls}.intersection(work))
    # Ops that only some workers have installed get shards of their own.
    groups: dict[frozenset[str], dict[Work, float]] = defaultdict(dict)
    for item in work:
        having = frozenset(name for name, its in ops.items() if item[0] in its)
        groups[having][item] = cost(target, item)

    new_shards, new_tasks = [], []
    for seconds in groups.values():
        for position, items in enumerate(pack(seconds, offered.slots)):
            shard = _new_shard(job, target.key, request.host, position) | edition._asdict()
            place = {"job": job.id, "target": target.key, "shard": shard["id"]}
            new_shards.append(shard)
            new_tasks += [
                place | {"op": op, "dtype": dtype, "cost": seconds[op, dtype], **_TODO}
                for op, dtype in items
            ]
    if new_shards:
        db.execute(insert(tasks), new_tasks)
        db.execute(insert(shards), new_shards)
        wakeups.announce(db, [target.key])
    return any(ops.values())


def _preference(
    offered: capacity.Capacity, wanted: dict[str, set[str]], edition: capacity.Edition
) -> tuple[object, ...]:
    """Where workers differ, prefers today's judge, then the most ops, then the newest build."""
    stock = offered.editions[edition]
    ops = set().union(*(wanted.get(name, ()) for name in stock.catalogs))
    return bool(ops), edition.judge == judges.installed(), len(ops), stock.installed, edition


def _costs(db: Connection, depth: Depth) -> Callable[[Target, Work], float]:
    """A task's last time on its target, or else on a like one, or else a guess."""
    own: dict[str, dict[Work, float]] = {}
    alike: dict[tuple[str, str], dict[str, float]] = {}

    def cost(target: Target, item: Work) -> float:
        if target.key not in own:
            timed = select(costs.c.op, costs.c.dtype, costs.c.seconds).where(
                costs.c.target == target.key, costs.c.depth == depth
            )
            own[target.key] = {(op, dtype): seconds for op, dtype, seconds in db.execute(timed)}
        if item in own[target.key]:
            return own[target.key][item]
        kind = target.backend, target.evidence
        if kind not in alike:
            alike[kind] = dict(_averages(db, target, depth))
        return alike[kind].get(item[0], guess(target, item[0], depth))

    return cost


def _averages(db: Connection, like: Target, depth: Depth) -> Sequence[tuple[str, float]]:
    """Over the targets of one backend that run an op, or that only compile it."""
    same = cells.described(db, db.scalars(select(targets.c.key).filter_by(backend=like.backend)))
    keys = [key for key, target in same.items() if target.evidence is like.evidence]
    query = (
        select(costs.c.op, func.avg(costs.c.seconds))
        .where(costs.c.target.in_(keys), costs.c.depth == depth)
        .group_by(costs.c.op)
    )
    return [(op, seconds) for op, seconds in db.execute(query)]
