"""The stored JUnit reports, in the order of their commits, and the tests in them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, select

from opmatrix_core import lineage
from opmatrix_core.jobs import Labels
from opmatrix_core.nouns import Target
from opmatrix_core.reported import ReportedTest, Status
from opmatrix_core.triage.sightings import Place, Sighting, Turn
from opmatrix_service.db.tables.triage import reported_failures, reports, uploads
from opmatrix_service.db.times import moment
from opmatrix_service.results import revisions
from opmatrix_service.results.junit import fingerprints
from opmatrix_service.results.selection import known_targets

# How many of a target's runs are searched for a test's last result, so that triage does not slow
# as history grows.
LOOK_BACK = 20

_TEST = TypeAdapter(ReportedTest)
_CLEAN: tuple[Status, ...] = ("passed", "skipped")
_OWN = reported_failures.c.report == bindparam("digest")
_FAILURES = select(*reported_failures.c["title", "status", "mishap"]).where(_OWN)
_BODIES = select(*reported_failures.c["title", "body"]).where(_OWN)
_FINGERPRINTS = select(*reports.c[_CLEAN]).where(reports.c.digest == bindparam("digest"))


@dataclass(frozen=True, eq=False)
class Report:
    digest: str
    job: str
    target: Target
    commit: str
    branch: str  # or pull request. Empty for the main line.
    pull_request: bool
    tests: int
    at: float
    since: float  # when its commit was first heard of

    @property
    def run(self) -> str:
        """The shards of one commit are one run, however they were uploaded."""
        return self.commit or self.job

    @property
    def order(self) -> tuple[float, float]:
        return self.since, self.at

    def place(self, title: str, host: str = "") -> Place:
        return Place(
            subject=title,
            target=self.target,
            job=self.job,
            at=moment(self.at),
            host=host,
            commit=self.commit,
            branch=self.branch,
            since=moment(self.since),
        )


class Row(NamedTuple):
    """One test in one report."""

    report: Report
    title: str
    status: Status
    failed: bool = False  # in any attempt
    mishap: bool = False


class Reports:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self.every = sorted(_stored(db), key=lambda report: (report.order, report.digest))
        self.failures = cache(self._read_failures)
        self._bodies = cache(self._read_bodies)
        self._passed = cache(self._read_passed)

    def uploaded(self, jobs: Collection[str]) -> list[Report]:
        keys = set(self._db.scalars(select(uploads.c.report).where(uploads.c.job.in_(jobs))))
        return [report for report in self.every if report.digest in keys]

    def current(self) -> list[Report]:
        """As with cells, a side branch fills in for a target that the main line has not reached."""
        reached = {report.target for report in self.every if not report.branch}
        line = [r for r in self.every if not (r.branch and (r.pull_request or r.target in reached))]
        # The last commit may still be uploading. A test that neither of the last two has is gone:
        # it was renamed, or stood for an error in collecting. With no commit, each may be a shard.
        last = set(latest(line, 2))
        return [report for report in latest(line, LOOK_BACK) if report in last or not report.commit]

    def needed(self) -> list[Report]:
        """Each target's last run and its baseline, and all since a failure that may still stand."""
        current = self.current()
        kept, failed = set(latest(current, 2)), set()
        for report in current:
            if self.failures(report) or report.target in failed:
                failed.add(report.target)
                kept.add(report)
        return list(kept)

    def rows(self, report: Report, wanted: Mapping[int, str]) -> list[Row]:
        """Returns the report's rows for the `wanted` tests, which maps fingerprints to titles."""
        if not wanted:
            return []
        failures = self.failures(report)
        found = [failures[key] for key in failures.keys() & wanted.keys()]
        clean = self._db.execute(_FINGERPRINTS, {"digest": report.digest}).one()
        for status, data in zip(_CLEAN, clean, strict=True):
            keys = filter(wanted.__contains__, fingerprints.unpacked(data))
            found += [Row(report, wanted[key], status) for key in keys]
        return found

    def test(self, row: Row) -> ReportedTest:
        if row.failed:
            return _TEST.validate_json(self._bodies(row.report)[row.title])
        return ReportedTest("", row.title, row.status)

    def turns(self, now: Sighting, since: datetime) -> Iterator[Turn]:
        """Each run since then in which a test passed outright, or failed."""
        place = now.place
        key, series = fingerprints.fingerprint(place.subject), lineage.series(place.target)
        for report in self.every:
            recent = since.timestamp() < report.at <= place.at.timestamp() + 0.001
            if recent and lineage.series(report.target) == series:
                if (row := self.failures(report).get(key)) and not row.mishap:
                    yield Turn(report.place(place.subject), passed=False)
                elif fingerprints.holds(self._passed(report), place.subject):
                    yield Turn(report.place(place.subject), passed=True)

    def _read_failures(self, report: Report) -> dict[int, Row]:
        return {
            fingerprints.fingerprint(title): Row(report, title, status, True, mishap)
            for title, status, mishap in self._db.execute(_FAILURES, {"digest": report.digest})
        }

    def _read_bodies(self, report: Report) -> dict[str, str]:
        return dict(self._db.execute(_BODIES, {"digest": report.digest}).all())

    def _read_passed(self, report: Report) -> bytes:
        return bytes(self._db.execute(_FINGERPRINTS, {"digest": report.digest}).one().passed)


def latest(found: Sequence[Report], count: int) -> list[Report]:
    """Returns the reports of each target's last few runs."""
    runs: dict[Target, dict[str, list[Report]]] = defaultdict(lambda: defaultdict(list))
    for report in found:
        runs[report.target][report.run].append(report)
    return [r for own in runs.values() for run in list(own.values())[-count:] for r in run]


def _stored(db: Connection) -> Iterator[Report]:
    targets, commits = known_targets(db), revisions.commit_order(db)
    parsed = cache(Labels.model_validate_json)
    for row in db.execute(select(*reports.c["digest", "job", "target", "labels", "tests", "at"])):
        labels, target = parsed(row.labels), targets[row.target]
        code = labels.commit, lineage.branch(labels)
        pull, since = bool(labels.pull_request), commits.get(code, row.at)
        yield Report(row.digest, row.job, target, *code, pull, row.tests, row.at, since)
