"""Dossiers for the cells that workers have measured.

Opening a cell is what costs, so they are chosen by their stored verdicts, one target at a time.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache

from sqlalchemy import Connection, Select, exists, func, select

from opmatrix_core import current, lineage
from opmatrix_core.cells import Cell
from opmatrix_core.nouns import DEPTHS, Evidence, Target
from opmatrix_core.selectors import Selector
from opmatrix_core.timeline import BAD
from opmatrix_core.triage import sightings
from opmatrix_core.triage.sightings import Dossier, Finding, Place, Sighting, Turn
from opmatrix_service.db.tables import results as tables
from opmatrix_service.db.tables.triage import triage_jobs
from opmatrix_service.results import cells, standing
from opmatrix_service.results.baselines import Baselines
from opmatrix_service.results.selection import Condition, Selection
from opmatrix_service.triage.runs import Runs, of_commit

_RERUNS = select(triage_jobs).filter_by(kind="rerun")


class _Source:
    """Some jobs' results or, with no jobs, the current cells."""

    def __init__(self, db: Connection, jobs: Collection[str], targets: Iterable[Target]) -> None:
        self._db = db
        self.c = (tables.results if jobs else tables.cells).c
        self._where: Condition = self.c.target.in_([target.key for target in targets])
        if jobs:
            self._where &= self.c.job.in_(sorted(jobs)) & ~self.c.suspect

    def counts(self) -> dict[str, int]:
        by_target = select(self.c.target, func.count()).where(self._where).group_by(self.c.target)
        return dict(self._db.execute(by_target).all())

    def read(self, *conditions: Condition, **equal: str) -> Iterator[Cell]:
        """One at a time, since a fleet's peers would fill the memory."""
        bodies: Select[str] = select(self.c.body).where(self._where, *conditions).filter_by(**equal)
        for body in self._db.scalars(bodies).all():
            if not (cell := Cell.model_validate_json(body)).provenance.replay:
                yield cell


class Measured:
    def __init__(self, db: Connection, tested: Runs, against: Runs) -> None:
        self._db, self._tested, self._against = db, tested, against
        # Reported results are triaged as tests.
        self._targets = [t for t in cells.targets(db) if t.evidence != Evidence.REPORTED]
        self._baselines = Baselines(db)
        self._repeats = cache(self._find_repeats)
        self._reruns: dict[str, set[str]] = defaultdict(set)  # the jobs that each ran again
        for rerun in db.execute(_RERUNS):
            self._reruns[rerun.job].add(rerun.origin)
        self._counts = _Source(db, tested.jobs, self._targets).counts()

    def count(self) -> int:
        return sum(self._counts.values())

    def dossiers(self) -> list[Dossier]:
        found: list[Dossier] = []
        peers: dict[str, list[Sighting]] = defaultdict(list)
        commits = set()
        for target in (target for target in self._targets if target.key in self._counts):
            seen = [(cell, _sighting(cell)) for cell in self._troubled(target)]
            for _, sighting in seen:
                peers[sighting.place.subject].append(sighting)
                commits.add(sighting.place.commit)
            found += self._news(target, seen)
        failing = [dossier for dossier in found if dossier.now.finding.failing]
        for cell in self._other_peers([dossier.now.place for dossier in failing], commits):
            peers[_subject(cell)].append(_sighting(cell))
        for dossier in failing:
            dossier.peers = peers[dossier.now.place.subject]
        return found

    def _alike(self, target: Target) -> list[Target]:
        return [other for other in self._targets if lineage.line(other) == lineage.line(target)]

    def _troubled(self, target: Target) -> Iterator[Cell]:
        """A valid cell matters only if it may have been fixed."""
        source, old = _Source(self._db, self._tested.jobs, [target]), tables.results.alias().c
        failed_once = exists().where(
            old.verdict.in_(BAD),
            *(old[name] == source.c[name] for name in ("op", "dtype", "direction")),
            # Joined to nothing, so that SQLite goes by the verdict's index.
            old.target.concat("").in_([other.key for other in self._alike(target)]),
        )
        for cell in source.read((source.c.verdict != "valid") | failed_once):
            yield _attributed(self._db, cell)
            if not self._tested.jobs and (jobs := self._reruns.get(cell.provenance.job)):
                # A rerun that passes on the same build has mended nothing.
                place = {"op": cell.op, "dtype": cell.dtype, "direction": cell.direction}
                first = _Source(self._db, jobs, [target]).read(**place)
                yield from (c for c in first if c.provenance.build == cell.provenance.build)

    def _news(self, target: Target, seen: Sequence[tuple[Cell, Sighting]]) -> Iterator[Dossier]:
        ranked = sorted(seen, key=lambda pair: self._rank(*pair))
        batches = defaultdict(list)
        for cell, now in {now.place.subject: (cell, now) for cell, now in ranked}.values():
            batches[cell.provenance.job, cell.dtype, cell.direction].append((cell, now))
        for batch in batches.values():
            earlier = self._earlier(target, [cell for cell, _ in batch])
            series = lineage.series(target)
            earlier.sort(key=lambda c: (lineage.series(c.target) == series, lineage.order(c)))
            nearest = {cell.op: cell for cell in earlier}
            for cell, now in batch:
                old = nearest.get(cell.op)
                before = _sighting(_as_deep_as_it_went(self._db, old)) if old else None
                if _is_news(now.finding, before.finding if before else Finding()):
                    yield Dossier(now, before)

    def _rank(self, cell: Cell, sighting: Sighting) -> tuple[object, ...]:
        """Where the same code ran twice, a pass does not take the place of a failure."""
        unlabelled = bool(self._tested.jobs) and not cell.provenance.labels.commit
        code = lineage.order(cell)[1] if unlabelled else None
        return unlabelled, code, _gravity(sighting.finding), sighting.place.at

    def _earlier(self, target: Target, batch: Sequence[Cell]) -> list[Cell]:
        """The baseline's cells for some of one job, dtype and direction, on like targets."""
        first, alike = batch[0], self._alike(target)
        if self._against.jobs:
            source = _Source(self._db, self._against.jobs, alike)
            ops = source.c.op.in_([cell.op for cell in batch])
            found = source.read(ops, dtype=first.dtype, direction=first.direction)
            return current.as_run(found, first.provenance.judge, baseline=True)
        selector = Selector(keys=[other.key for other in alike])
        selection = Selection(None, (first.dtype,), (first.direction,), selector)
        repeats = self._repeats(first.provenance.job, first.provenance.labels.commit)
        return self._baselines.before(batch, selection, repeats)

    def _find_repeats(self, job: str, commit: str) -> set[str]:
        """Running a failure again must not make it its own baseline."""
        same = of_commit(self._db, commit)
        return self._reruns.get(job, set()).union(same.jobs if same else ())

    def _other_peers(self, places: Sequence[Place], commits: Collection[str]) -> Iterator[Cell]:
        """The same subjects where they are valid, and in other runs of what may be this code."""
        db, tested = self._db, self._tested.jobs
        sources = [(_Source(db, tested, self._targets), {"verdict": "valid"})]
        if tested and places:
            jobs = {job for job, origins in self._reruns.items() if origins & tested}
            if same := of_commit(db, max(commits)):
                jobs |= same.jobs
            else:
                elsewhere = (target for target in self._targets if target.key not in self._counts)
                sources.append((_Source(db, (), elsewhere), {}))
            if others := jobs - tested:
                sources.append((_Source(db, others, self._targets), {}))
        ops = defaultdict(set)
        for place in places:
            ops[str(place.dtype), str(place.direction)].add(place.op)
        for source, only in sources:
            for (dtype, direction), names in ops.items():
                wanted = source.c.op.in_(sorted(names))
                yield from source.read(wanted, dtype=dtype, direction=direction, **only)


def turns(db: Connection, now: Sighting, since: datetime) -> Iterator[Turn]:
    """Each run since then that settled whether a cell's failing families fail."""
    place, faults = now.place, now.finding.families
    key = place.op, str(place.dtype), str(place.direction), lineage.series(place.target)
    recent = tables.results.c.at.between(since.timestamp(), place.at.timestamp())
    for cell in standing.runs(db, [key], recent, ~tables.results.c.suspect)[key].values():
        origin, (there, finding) = cell.provenance, _sighting(cell)
        if not (origin.replay or origin.workload or origin.reused_from):
            passed = faults <= finding.passing
            if passed or faults & finding.families:
                yield Turn(there, passed)


def _attributed(db: Connection, cell: Cell) -> Cell:
    """A fault belongs to the run that found it, and not to a later one that looked less far."""
    failing = cell.judge().failing if cell.sources else []
    if failing and all(family in cell.sources for family in failing):
        found = cells.by_id(db, cell.sources[failing[0]])
        return cell.model_copy(update={"provenance": found.provenance, "target": found.target})
    return cell


def _as_deep_as_it_went(db: Connection, cell: Cell) -> Cell:
    """A quick run on top of a deep one leaves the deep one's outcomes standing."""
    if not cell.sources:
        return cell
    runs = [cell, *(cells.by_id(db, id) for id in set(cell.sources.values()))]
    depth = max((run.provenance.depth for run in runs), key=DEPTHS.index)
    origin = cell.provenance.model_copy(update={"depth": depth})
    return cell.model_copy(update={"provenance": origin})


def _gravity(finding: Finding) -> int:
    if finding.no_result or finding.infrastructure:
        return 0
    return 2 if finding.failing else 1


def _is_news(now: Finding, old: Finding) -> bool:
    """To refuse a dtype, or to go unjudged, is no failure unless the op used to do better."""
    if not now.failing:
        return bool(old.failing)
    if (now.no_result or now.refuses) and not now.infrastructure:
        return bool(old.passing)
    return True


def _subject(cell: Cell) -> str:
    return f"{cell.op} {cell.dtype} {cell.direction}"


def _sighting(cell: Cell) -> Sighting:
    origin = cell.provenance
    place = Place(
        subject=_subject(cell),
        target=cell.target,
        job=origin.job,
        at=origin.at,
        host=origin.host,
        commit=origin.labels.commit,
        branch=lineage.branch(origin.labels),
        since=lineage.order(cell)[1],
        result=cell.id,
        op=cell.op,
        dtype=cell.dtype,
        direction=cell.direction,
        depth=origin.depth,
        judge=origin.judge,
    )
    return Sighting(place, sightings.of_cell(cell))
