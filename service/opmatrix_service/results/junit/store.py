"""Storing an upload. Every file is read before any is stored, so a refusal changes nothing."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

from pydantic_core import to_json
from sqlalchemy import Connection, insert, select

from opmatrix_core import spelling
from opmatrix_core.cells import Provenance
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.jobs import Labels
from opmatrix_core.nouns import Evidence, Target, digest
from opmatrix_core.pytorch_tests import NameMap
from opmatrix_core.reported import MAX_TESTS, Imported, ReportedTest, Upload
from opmatrix_core.triage.causes import infrastructure
from opmatrix_service.db import locks
from opmatrix_service.db.engines import insert_missing
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.results import results
from opmatrix_service.db.tables.triage import reported_failures, reports, uploads
from opmatrix_service.results import cells, ingest, revisions
from opmatrix_service.results.garbage import collected_rarely
from opmatrix_service.results.junit import evidence, fingerprints, retries
from opmatrix_service.results.junit.read import NotJUnit, read
from opmatrix_service.results.junit.unpack import Unpacker
from opmatrix_service.results.names import Names


@collected_rarely()
def import_junit(store: Store, upload: Upload, parts: Iterable[tuple[str, bytes]]) -> Imported:
    """Each part is a name, and the bytes of a report or of a zip archive of reports."""
    with store.read() as db:
        target = _target(Names(db), upload)
        names = evidence.name_map(db)
    labels = Labels(**upload.model_dump(include=set(Labels.model_fields)))
    files, ignored = _read(parts, f"{target.key}\n{_code(labels)}\n")
    # The same files are the same upload, and get the same id.
    origin = Provenance(job=digest("".join(sorted(files))), at=datetime.now(UTC), labels=labels)
    with store.write() as db:
        locks.ops(db)
        stored = set(db.scalars(select(reports.c.digest).where(reports.c.digest.in_(files))))
        fresh = {key: tests for key, tests in files.items() if key not in stored}
        ingest.remember(db, [(target, [])])
        revisions.note_commit(db, labels, origin.at)
        for key, tests in fresh.items():
            _store_report(db, key, tests, target, origin)
        insert_missing(db, uploads, [{"job": origin.job, "report": key} for key in files])
        gained = _store_cells(db, fresh.values(), names, target, origin)
    every = [test for tests in files.values() for test in tests]
    counts = Counter(test.status for test in every)
    return Imported(
        passed=counts["passed"],
        failed=counts["failed"],
        skipped=counts["skipped"],
        flaky=sum(test.status == "passed" for test in every if test.failures),
        cells=gained,
        files=len(files),
        duplicates=len(stored),
        ignored=ignored,
        job=origin.job,
    )


def _code(labels: Labels) -> str:
    """Two uploads share this key if they tested the same code."""
    branch = "" if labels.mainline or labels.pull_request else labels.branch
    return "\n".join((labels.commit, branch, labels.pull_request))


def _target(names: Names, upload: Upload) -> Target:
    if not upload.arch.strip():
        raise OpmatrixError("Give the arch that the tests ran on, such as sm_90, H100 or cpu.")
    return Target(
        arch=names.arch(upload.arch),
        cuda=upload.cuda and spelling.cuda(upload.cuda),
        backend=names.backend(upload.backend),
        backend_version=upload.backend_version.strip(),
        evidence=Evidence.REPORTED,
    )


def _read(
    parts: Iterable[tuple[str, bytes]], where: str
) -> tuple[dict[str, list[ReportedTest]], list[str]]:
    """The tests of each report by its digest, and the XML files that are not reports."""
    unpacker = Unpacker()
    files: dict[str, retries.File] = {}
    others: dict[str, NotJUnit] = {}
    room = MAX_TESTS
    for part in parts:
        for name, data in unpacker.files(*part):
            hasher = hashlib.sha256(where.encode())
            hasher.update(data)
            if (key := hasher.hexdigest()) in files:
                continue
            try:
                files[key] = retries.File.of(name, data, read(name, data, room))
                room -= len(files[key].tests)
            except NotJUnit as error:
                others[name] = error
    if not files:
        raise next(iter(others.values()), OpmatrixError("The upload holds no file."))
    retries.fold(files.values())
    return {key: file.tests for key, file in files.items()}, list(others)


def _store_report(
    db: Connection, key: str, tests: list[ReportedTest], target: Target, origin: Provenance
) -> None:
    labels = origin.labels
    clean = defaultdict(list)
    for test in tests:
        if not test.failures:
            clean[test.status].append(test.title)
    report = {
        "digest": key,
        "job": origin.job,
        "target": target.key,
        "commit_id": labels.commit,
        "pull_request": labels.pull_request,
        "mainline": labels.mainline,
        "labels": labels.model_dump_json(),
        "tests": len(tests),
        "at": origin.at.timestamp(),
        "passed": fingerprints.packed(clean["passed"]),
        "skipped": fingerprints.packed(clean["skipped"]),
    }
    db.execute(insert(reports), report)
    for batch in ingest.batches(test for test in tests if test.failures):
        failures = [
            {
                "report": key,
                "title": test.title,
                "status": test.status,
                "mishap": bool(infrastructure(test.message)),
                "body": to_json(test).decode(),
            }
            for test in batch
        ]
        db.execute(insert(reported_failures), failures)


def _store_cells(
    db: Connection,
    files: Iterable[list[ReportedTest]],
    names: NameMap,
    target: Target,
    origin: Provenance,
) -> int:
    found = evidence.by_cell((test for tests in files for test in tests), names, target)
    if not found:
        return 0
    commit, keys = origin.labels.commit, {its.key for its in {key[3] for key in found}}
    same = cells.RUNS.filter_by(commit_id=commit).where(results.c.target.in_(keys))
    earlier = cells.read(db, same.order_by(results.c.at, results.c.serial)) if commit else []
    earlier = [cell for cell in earlier if _code(cell.provenance.labels) == _code(origin.labels)]
    return ingest.ingest(db, evidence.as_cells(found, earlier, origin))
