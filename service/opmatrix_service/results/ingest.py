"""The one way that results enter the database."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from opmatrix_core import current
from opmatrix_core.cells import Cell, Provenance
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import Target
from opmatrix_service.db import locks
from opmatrix_service.db.engines import insert_missing
from opmatrix_service.db.tables.results import ops, results, targets
from opmatrix_service.results import revisions, standing
from opmatrix_service.results.encoding import as_text, packed, without_programs

T = TypeVar("T")

BATCH = 500

_INSERT = insert(results)  # built once: building a statement costs more than running it


def ingest(db: Connection, new: Iterable[Cell], delivered: bool = False) -> int:
    """Store results, and count those that were not there yet. Their order does not matter.

    What a worker has `delivered` is new, and its targets and ops are on record already.
    """
    stored, now = 0, datetime.now(UTC)
    for batch in batches(new):
        # Locking batch by batch could deadlock with a worker's delivery.
        locks.ops(db, None if len(batch) == BATCH else (cell.op for cell in batch))
        # Of a result and its anonymous copy, the one that says more.
        fresh = {c.fingerprint: c for c in sorted(batch, key=lambda c: bool(c.provenance.host))}
        named: list[Cell] = []
        if not delivered:
            remember(db, ((cell.target, [cell.op]) for cell in batch))
            fresh, named = _unknown(db, fresh)
        if fresh:
            _store(db, fresh, now)
        standing.rebuild(db, set(map(current.key, named)))
        stored += len(fresh) - len(named)
    return stored


def remember(db: Connection, offered: Iterable[tuple[Target, Iterable[str]]]) -> None:
    """Record targets and the names of their ops."""
    seen: set[Target] = set()
    names: set[tuple[str, str]] = set()
    for target, its_ops in offered:
        seen.add(target)
        names.update((name, target.backend) for name in its_ops)
    described = [
        {"key": t.key, "arch": t.arch, "backend": t.backend, "body": t.model_dump_json()}
        for t in sorted(seen, key=lambda target: target.key)
    ]
    if any("\0" in text for t in seen for text in (t.arch, t.backend)) or any(
        "\0" in name for name, _ in names
    ):
        raise OpmatrixError("A name holds a NUL character, which cannot be stored.")
    insert_missing(db, targets, described)
    # Each worker brings hundreds of names, and after the first worker none of them is new.
    names -= set(map(tuple, db.execute(select(ops.c.name, ops.c.backend))))
    insert_missing(db, ops, [{"name": name, "backend": of} for name, of in sorted(names)])


def mark_suspect(db: Connection, worker: str, since: float) -> list[Cell]:
    """Take a worker's recent results out of the current cells. They stay in the history."""
    locks.ops(db)
    return _mark(db, (results.c.worker == worker) & (results.c.at >= since))


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, BATCH)):
        yield batch


def _unknown(db: Connection, batch: Mapping[str, Cell]) -> tuple[dict[str, Cell], list[Cell]]:
    """Returns the new cells by fingerprint, and those of them that replace an anonymous copy."""
    stored = select(*results.c["fingerprint", "id", "suspect"])
    known = db.execute(stored.where(results.c.fingerprint.in_(batch))).all()
    # A host's later export says which of its earlier results came from a card that went bad.
    if doubted := [row.id for row in known if batch[row.fingerprint].provenance.suspect]:
        _mark(db, results.c.id.in_(doubted))
    ids = {row.id for row in known}
    named = {
        row.id: cell
        for row in known
        if row.id == row.fingerprint and not row.suspect
        if (cell := batch[row.fingerprint]).id not in ids
    }
    if named:
        db.execute(delete(results).where(results.c.id.in_(named)))
    kept = {row.fingerprint for row in known} - named.keys()
    return {name: cell for name, cell in batch.items() if name not in kept}, list(named.values())


def _store(db: Connection, fresh: Mapping[str, Cell], now: datetime) -> None:
    origins = {cell.provenance: cell.provenance.no_later_than(now) for cell in fresh.values()}
    ordered = revisions.ordered(db, origins.values(), now)
    new: dict[str, Cell] = {}
    alone: dict[str, dict[str, Any]] = {}  # each one's row, were the current cell that result alone
    rows = []
    for fingerprint, whole in fresh.items():
        if len({outcome.family for outcome in whole.outcomes}) < len(whole.outcomes):
            raise OpmatrixError(f"A result for {whole.op} has two outcomes for one family.")
        origin, name = ordered[origins[whole.provenance]], whole.id
        new[name] = without_programs(whole).model_copy(update={"provenance": origin})
        alone[name] = standing.row(new[name])
        own = {"id": name, "fingerprint": fingerprint, "programs": packed(whole)}
        rows.append(_row(origin, alone[name]) | own)
    stand = standing.advance(db, new, alone)
    db.execute(_INSERT, [row | {"standing": row["id"] in stand} for row in rows])


def _mark(db: Connection, which: ColumnElement[bool]) -> list[Cell]:
    """Marks results as suspect, and returns their cells without the outcomes."""
    marked = []
    for body in db.scalars(select(results.c.body).where(which, ~results.c.suspect)).all():
        cell = Cell.model_validate_json(body)
        origin = cell.provenance.model_copy(update={"suspect": True})
        cell = cell.model_copy(update={"provenance": origin})
        db.execute(update(results).filter_by(id=cell.id).values(suspect=True, body=as_text(cell)))
        marked.append(cell.model_copy(update={"outcomes": []}))
    for keys in batches(set(map(current.key, marked))):
        standing.rebuild(db, keys)
    return marked


def _row(origin: Provenance, as_current: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_current[name] for name in (*standing.PLACE, "verdict", "judge", "body")} | {
        "job": origin.job,
        "commit_id": origin.labels.commit,
        "worker": origin.worker,
        "at": origin.at.timestamp(),
        "suspect": origin.suspect,
        "build": origin.build,
        "seed": origin.seed,
    }
