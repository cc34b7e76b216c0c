"""What a person can do about a group: link, note, mute, replay and rerun.

Given the same `once` again, as from a form that arrives twice, each does nothing more.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import islice

from sqlalchemy import Connection, insert, select

from opmatrix_core.cells import Cell, Provenance
from opmatrix_core.errors import Conflict, OpmatrixError
from opmatrix_core.jobs import Job, JobRef, JobRequest
from opmatrix_core.triage.groups import Action, Group, as_it_stands
from opmatrix_core.triage.requests import ActionRequest, GroupRef, ReplayRequest
from opmatrix_core.triage.sightings import Place
from opmatrix_service.db import locks
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables import queue
from opmatrix_service.db.tables.fleet import offers, workers
from opmatrix_service.db.tables.triage import triage_actions, triage_jobs
from opmatrix_service.queue import capacity, jobs
from opmatrix_service.results import cells
from opmatrix_service.triage import groups

# A replay takes this many of a group's failing cases, those with the fewest runs first.
REPLAYED = 8

_NOT_OURS = "Only what a worker ran can be run again here: rerun an imported test in its own CI."


def act(store: Store, request: ActionRequest, author: str = "", once: str = "") -> Group:
    now = datetime.now(UTC)
    text = request.text.strip()
    if request.kind in ("link", "note") and not text:
        raise OpmatrixError(f"The {'issue' if request.kind == 'link' else 'note'} is empty.")
    if request.kind == "mute" and (request.until is None or request.until < now.date()):
        raise OpmatrixError(f"A mute needs its last day, which is {now:%Y-%m-%d} or later.")
    members = groups.members(store, request)
    action = Action(
        group=request.id, kind=request.kind, text=text, until=request.until, author=author, at=now
    )
    action = action.model_copy(update={"once": once})
    if request.kind in ("link", "mute"):
        action = as_it_stands(action, members)
    with store.write() as db:
        locks.schedule(db)
        earlier = select(triage_actions.c.serial).where(triage_actions.c.body.contains(once))
        if not (once and db.scalar(earlier)):
            db.execute(insert(triage_actions).values(body=action.model_dump_json()))
        return groups.regroup(db, members)


def replay(store: Store, request: ReplayRequest, once: str = "") -> list[Job]:
    """Run failing cases again, on their own host and on one other that has the target."""
    cases = [
        (one, case) for one in groups.members(store, request) for case in one.now.finding.cases
    ]
    if not cases:
        raise OpmatrixError(f"This group has no single failing case to replay. {_NOT_OURS}")
    cases.sort(key=lambda pair: (pair[0].replaying, len(pair[0].trials.get(pair[1].family, ()))))
    started: list[str] = []
    with store.write() as db:
        if earlier := _started_by(db, once):
            return _described(store, earlier)
        failed = ((cells.by_id(db, one.now.place.result), one, case) for one, case in cases)
        placed = ((*each, hosts) for each in failed if (hosts := _hosts(db, store, each[0])))
        for cell, dossier, case, hosts in islice(placed, REPLAYED):
            for host in hosts * request.times:
                fields = {"only": case, "host": host, **_keyed(once, started)}
                again = _again([dossier.now.place], cell.provenance).model_copy(update=fields)
                started.append(_start(db, store, again, "replay", [cell.id]))
        if not started:
            raise Conflict(
                "No worker here has that target with the same build and judge,"
                " so none can run the same case. Rerun it instead."
            )
    return _described(store, started)


def rerun(store: Store, ref: GroupRef, once: str = "") -> list[Job]:
    """Run the group's ops again in full, with the labels of the job that they failed in."""
    by_job = defaultdict(list)
    for place in (dossier.now.place for dossier in groups.members(store, ref)):
        if place.op:
            by_job[place.job].append(place)
    if not by_job:
        raise OpmatrixError(f"This group has no op to rerun. {_NOT_OURS}")
    started: list[str] = []
    with store.write() as db:
        if again := _started_by(db, once):
            return _described(store, again)
        for job, places in by_job.items():
            origin = _asked(db, job) or cells.by_id(db, places[0].result).provenance
            fields = {"labels": origin.labels, **_keyed(once, started)}
            request = _again(places, origin).model_copy(update=fields)
            earlier = select(triage_jobs.c.origin).filter_by(job=job, kind="rerun")
            started.append(_start(db, store, request, "rerun", [job, *db.scalars(earlier)]))
    return _described(store, started)


def _keyed(once: str, started: Sequence[str]) -> dict[str, str]:
    return {"idempotency_key": once and f"{once}-{len(started)}"}


def _started_by(db: Connection, once: str) -> list[str]:
    locks.schedule(db)
    keyed = queue.jobs.c.idempotency_key.startswith(f"{once}-")
    return list(db.scalars(select(queue.jobs.c.id).where(keyed))) if once else []


def _asked(db: Connection, job: str) -> JobRequest | None:
    """Returns the job's request, or None if its results came in an export."""
    request = db.scalar(select(queue.jobs.c.request).filter_by(id=job))
    return JobRequest.model_validate_json(request) if request else None


def _again(places: Sequence[Place], origin: JobRequest | Provenance) -> JobRequest:
    return JobRequest(
        ops=sorted({place.op for place in places}),
        dtypes=sorted({place.dtype for place in places if place.dtype}),
        backends=sorted({place.target.backend for place in places}),
        targets=sorted({place.target.key for place in places}),
        depth=origin.depth,
        seed=origin.seed,
    )


def _hosts(db: Connection, store: Store, cell: Cell) -> list[str]:
    """Returns the cell's own host, for which a job will wait, and one other that is online."""
    origin = cell.provenance
    able = (
        select(workers.c.host)
        .join(offers)
        .filter_by(target=cell.target.key, build=origin.build, judge=origin.judge)
    )
    own = able.where(workers.c.host == origin.host)
    other = able.where(workers.c.host != origin.host, capacity.available(store))
    return [host for query in (own, other) for host in db.scalars(query.order_by("host").limit(1))]


def _start(
    db: Connection, store: Store, request: JobRequest, kind: str, origins: Iterable[str]
) -> str:
    job = jobs.create(db, store, request)
    db.execute(insert(triage_jobs), [{"job": job, "kind": kind, "origin": one} for one in origins])
    return job


def _described(store: Store, started: Iterable[str]) -> list[Job]:
    return [jobs.get(store, JobRef(id=job)) for job in started]
