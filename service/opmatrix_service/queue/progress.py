"""How far a job has come, and what it waits for."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select

from opmatrix_core import spelling
from opmatrix_core.answers import in_order
from opmatrix_core.jobs import Abandoned, Job, JobRequest
from opmatrix_core.nouns import Evidence, Target
from opmatrix_core.phrases import first_few
from opmatrix_core.selectors import Selector
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.fleet import catalogs, offers
from opmatrix_service.db.tables.queue import shards, tasks
from opmatrix_service.db.times import moment
from opmatrix_service.queue import capacity
from opmatrix_service.results import cells

LISTED = 5

# Clients poll for progress, and building a statement costs more than running it.
_OWN = tasks.c.job == bindparam("job")
_TALLIES = (
    select(tasks.c.target, tasks.c.state, func.count(), func.sum(tasks.c.cost))
    .where(_OWN)
    .group_by(tasks.c.target, tasks.c.state)
)
_STARTED = select(func.min(shards.c.leased)).where(shards.c.job == bindparam("job"))
_GIVEN_UP = select(tasks).where(_OWN, tasks.c.state == "abandoned").order_by(tasks.c.id)
_ONLINE = (
    select(offers.c.target, offers.c.catalog)
    .where(
        offers.c.worker.in_(bindparam("workers", expanding=True)),
        offers.c.target.in_(bindparam("targets", expanding=True)),
    )
    .distinct()
    .subquery()
)
_OFFERED = select(catalogs.c.op).where(
    catalogs.c.id == _ONLINE.c.catalog, catalogs.c.op == tasks.c.op
)
_RUNNABLE = select(tasks.c.id).where(
    _OWN,
    tasks.c.target == _ONLINE.c.target,
    tasks.c.state == "todo",
    _OFFERED.correlate(_ONLINE, tasks).scalar_subquery().is_not(None),
)
# The first task that is on offer settles it, where a join would go through them all.
_ABLE = select(_ONLINE.c.target).where(_RUNNABLE.limit(1).scalar_subquery().is_not(None))


def describe(db: Connection, store: Store, job: Row[Any]) -> Job:
    request = JobRequest.model_validate_json(job.request)
    own = {"job": job.id}
    tallies = db.execute(_TALLIES, own).all()
    counts: Counter[str] = Counter()
    cost = {"todo": 0.0, "done": 0.0}
    for _, state, count, seconds in tallies:
        counts[state] += count
        cost[state] = cost.get(state, 0) + seconds
    targets = cells.described(db, (tally.target for tally in tallies))
    started = db.scalar(_STARTED, own)

    state, waiting, left = job.state, "", None
    notes = _notes(db, job.id, request, counts)
    busy = {tally.target for tally in tallies if tally.state == "todo"}
    if state == "cancelled":
        begun = {tally.target for tally in tallies if tally.state != "todo"}
        never = Selector.of(request).unmet(list(targets.values()))
        unrun = [*map(str, never), *(str(targets[key]) for key in sorted(busy - begun))]
        notes += [f"Cancelled before anything ran on {first_few(unrun, LISTED)}."] if unrun else []
    if state == "open":
        capacities = capacity.by_target(db, store, request.host)
        stranded = _stranded(db, job.id, busy, capacities)
        waiting = _waiting(request, targets, stranded, capacities)
        state = "waiting" if busy <= stranded else "running" if started else "queued"
        if state == "running" and cost["done"]:
            left = (time.time() - started) * cost["todo"] / cost["done"]

    return Job(
        id=job.id,
        state=state,
        request=request,
        priority=job.priority,
        created=moment(job.created),
        started=started and moment(started),
        ended=job.ended and moment(job.ended),
        targets=sorted(targets.values(), key=in_order),
        total=counts.total(),
        done=counts.total() - counts["todo"],
        reused=counts["reused"],
        abandoned=[
            Abandoned(target=targets[task.target], op=task.op, dtype=task.dtype, reason=task.reason)
            for task in (db.execute(_GIVEN_UP, own) if counts["abandoned"] else ())
        ],
        seconds_left=left,
        waiting=waiting,
        notes=notes,
    )


def _stranded(
    db: Connection, job: str, busy: Collection[str], capacities: Mapping[str, capacity.Capacity]
) -> set[str]:
    """The targets with work left, none of which an online worker can take."""
    online = {worker for key in busy if key in capacities for worker in capacities[key].workers}
    able = db.scalars(_ABLE, {"job": job, "workers": list(online), "targets": list(busy)})
    return set(busy) - set(able)


def _waiting(
    request: JobRequest,
    targets: Mapping[str, Target],
    stranded: Collection[str],
    capacities: Mapping[str, capacity.Capacity],
) -> str:
    def named(want: Selector) -> str:
        present = any(want.admits(offered.target) for offered in capacities.values())
        return f"these ops on {want}" if present else str(want)

    missing = [named(want) for want in Selector.of(request).unmet(list(targets.values()))]
    missing += [
        f"the remaining ops on {targets[key]}" if key in capacities else str(targets[key])
        for key in sorted(stranded)
    ]
    if not missing:
        return ""
    on_host = f" on host {request.host}" if request.host else ""
    workers: dict[str, set[str]] = {}
    for offered in capacities.values():
        if offered.target.evidence is Evidence.RAN:
            workers.setdefault(offered.target.arch, set()).update(offered.workers)
    online = ", ".join(f"{arch} ({len(ids)})" for arch, ids in sorted(workers.items()))
    now = f"online now: {online}" if capacities else "none is online. Start one with `opmatrix up`"
    return f"No worker{on_host} has {first_few(missing, LISTED)}. The job waits for one; {now}."


def _notes(db: Connection, job: str, request: JobRequest, counts: Counter[str]) -> list[str]:
    notes = []
    if counts["reused"]:
        notes.append(f"Reused earlier results for {counts['reused']} of {counts.total()} tasks.")
    if counts and request.ops != ["*"]:
        planned = set(db.scalars(select(tasks.c.op).where(tasks.c.job == job).distinct()))
        if absent := [name for name in request.ops if not spelling.matching([name], planned)]:
            notes.append(
                f"Left out, since none of the job's targets has it: {first_few(absent, LISTED)}."
            )
    return notes
