"""What a worker is to run for the shards that it has leased."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, bindparam, select, update

from opmatrix_core import current, lineage, same_case
from opmatrix_core.cells import Cell
from opmatrix_core.jobs import JobRequest, pull_request_spellings
from opmatrix_core.nouns import DIRECTIONS, Direction, Target, Verdict
from opmatrix_core.outcomes import Case
from opmatrix_core.tasks import Task
from opmatrix_service.db.tables import queue
from opmatrix_service.db.tables.results import results
from opmatrix_service.queue import planning
from opmatrix_service.results.encoding import from_text
from opmatrix_service.results.ingest import ingest
from opmatrix_service.results.selection import known_targets

OTHER_SEEDS = 2

_TODO = (
    select(*queue.tasks.c["id", "shard", "op", "dtype"])
    .where(queue.tasks.c.shard.in_(bindparam("shards", expanding=True)))
    .where(queue.tasks.c.state == "todo")
    .order_by(queue.tasks.c.id)
)
_EARLIER = (
    select(*results.c["id", "op", "dtype", "direction", "target", "seed", "build", "judge"])
    .add_columns(results.c.verdict)
    .where(*(results.c[n].in_(bindparam(n, expanding=True)) for n in ("op", "dtype", "target")))
    .where(results.c.direction.in_(DIRECTIONS))
    .order_by(results.c.at.desc())
)
_STANDING = _EARLIER.where(results.c.standing)
_WHOLE = select(results.c.id, results.c.body, results.c.programs).where(
    results.c.id.in_(bindparam("ids", expanding=True))
)

Earlier = list[Row[Any]]  # newest first


def tasks(db: Connection, shards: Sequence[Row[Any]]) -> dict[str, list[Task]]:
    """Returns each shard's tasks, and finishes any that has none. Rows need a `request` column."""
    by_id = {shard.id: shard for shard in shards}
    requests = {shard.job: JobRequest.model_validate_json(shard.request) for shard in shards}
    targets = known_targets(db)
    todo = db.execute(_TODO, {"shards": list(by_id)}).all()
    history = _History(db, targets, todo, [shard.target for shard in shards], requests)
    found: dict[str, list[Task]] = {name: [] for name in by_id}
    reused = []
    for task in todo:
        shard = by_id[task.shard]
        request, target = requests[shard.job], targets[shard.target]
        whole = not (request.only or request.workload)
        earlier = history.of(shard.job, target, task) if whole else []
        if request.reuse and (copies := _reusable(history, earlier, shard, request)):
            ingest(db, copies)
            reused.append(task.id)
            continue
        seeds = dict.fromkeys(row.seed for row in earlier if row.seed != request.seed)
        found[shard.id].append(
            Task(
                target=target,
                op=task.op,
                dtype=task.dtype,
                depth=request.depth,
                seed=request.seed,
                only=request.only,
                calls=request.workload.of(task.op, task.dtype) if request.workload else [],
                witnesses=_witnesses(history.faults(earlier)),
                seeds=list(seeds)[:OTHER_SEEDS],
            )
        )
    if reused:
        db.execute(update(queue.tasks).where(queue.tasks.c.id.in_(reused)).values(state="reused"))
    for name in (name for name, left in found.items() if not left):
        db.execute(update(queue.shards).filter_by(id=name).values(state="finished"))
        planning.finish_if_done(db, by_id[name].job)
    return found


class _History:
    """The results that bear on some tasks, on their targets and on other versions of those."""

    def __init__(
        self,
        db: Connection,
        targets: dict[str, Target],
        todo: Sequence[Row[Any]],
        keys: Sequence[str],
        requests: dict[str, JobRequest],
    ) -> None:
        self._db = db
        self._lines = {key: lineage.line(target) for key, target in targets.items()}
        lines = {self._lines[key] for key in keys}
        among = {
            "op": list({task.op for task in todo}),
            "dtype": list({task.dtype for task in todo}),
            "target": [key for key, line in self._lines.items() if line in lines],
        }
        self._rows: dict[tuple[object, ...], Earlier] = defaultdict(list)
        self._add("", db.execute(_STANDING, among).all())
        # What a branch or a pull request has found never stands, but it is not forgotten either.
        for job, request in requests.items():
            if not request.labels.mainline:
                found = db.execute(_EARLIER.where(results.c.job.in_(_beside(request))), among)
                self._add(job, list({row[1:5]: row for row in reversed(found.all())}.values()))
        self._cells: dict[str, Cell] = {}
        self.open([row for rows in self._rows.values() for row in rows if _is_faulty(row)])

    def of(self, job: str, target: Target, task: Row[Any]) -> Earlier:
        place = lineage.line(target), task.op, task.dtype
        return self._rows.get(("", *place), []) + self._rows.get((job, *place), [])

    def faults(self, rows: Earlier) -> list[Cell]:
        return self.open(list(filter(_is_faulty, rows)))

    def open(self, rows: Earlier) -> list[Cell]:
        if unread := [row.id for row in rows if row.id not in self._cells]:
            found = self._db.execute(_WHOLE, {"ids": unread})
            self._cells |= {name: from_text(body, programs) for name, body, programs in found}
        return [self._cells[row.id] for row in rows]

    def _add(self, job: str, rows: Sequence[Row[Any]]) -> None:
        for row in rows:
            self._rows[job, self._lines[row.target], row.op, row.dtype].append(row)


def _is_faulty(row: Row[Any]) -> bool:
    return Verdict(row.verdict).faulty


def _beside(request: JobRequest) -> Select[str]:
    """The jobs of the same pull request or branch."""
    labels, jobs = request.labels, queue.jobs
    if labels.pull_request:
        spellings = pull_request_spellings(labels.pull_request)
        return select(jobs.c.id).where(jobs.c.pull_request.in_(spellings))
    return select(jobs.c.id).filter_by(branch=labels.branch, pull_request="")


def _witnesses(faults: Sequence[Cell]) -> dict[Direction, list[Case]]:
    found: dict[Direction, dict[Case, None]] = defaultdict(dict)
    for cell in reversed(faults):
        for outcome in cell.outcomes:
            found[cell.direction] |= dict.fromkeys(same_case.to_retry(outcome))
    return {direction: list(cases) for direction, cases in found.items() if cases}


def _reusable(
    history: _History, earlier: Earlier, shard: Row[Any], request: JobRequest
) -> list[Cell]:
    """Copies of the last results, if running again would try the same cases on the same build."""
    own = [row for row in earlier if row.target == shard.target]
    latest = list({row.direction: row for row in reversed(own)}.values())
    same = all((row.build, row.judge) == (shard.build, shard.judge) for row in latest)
    untried = any(_is_faulty(row) and row not in latest for row in own)
    if not (shard.build and same and len(latest) == len(DIRECTIONS)) or untried:
        return []
    copies = []
    for cell in history.open(latest):
        origin = cell.provenance
        asked = (origin.depth, origin.seed) == (request.depth, request.seed)
        if not (asked and request.host in ("", origin.host) and current.counts(origin)):
            return []
        changes = {"job": shard.job, "labels": request.labels, "reused_from": origin.job}
        changes |= {"commit_since": None, "build_since": None}
        copies.append(cell.model_copy(update={"provenance": origin.model_copy(update=changes)}))
    return copies
