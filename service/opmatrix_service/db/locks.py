"""Locks that last until a transaction ends. SQLite has one writer, and needs none.

They are taken in this order: the schedule, a worker's row, a shard's, ops, a job's row.
"""

import zlib
from collections.abc import Iterable

from sqlalchemy import Connection, text

_SPACE = 0x6F706D78  # keeps these apart from another program's advisory locks
_SCHEDULE = -1
_BUCKETS = 128

_ALONE = text("SELECT pg_advisory_xact_lock(:space, n) FROM unnest(CAST(:numbers AS int[])) n")
_SHARED = text("SELECT pg_advisory_xact_lock_shared(:space, :number)")


def schedule(db: Connection) -> None:
    """Take this to plan, cancel or requeue. Such changes to many shards run one at a time."""
    _lock(db, [_SCHEDULE])


def routine(db: Connection) -> None:
    """Take this to lease or deliver. Those run side by side, but never during `schedule`."""
    if db.dialect.name == "postgresql":
        db.execute(_SHARED, {"space": _SPACE, "number": _SCHEDULE})


def ops(db: Connection, names: Iterable[str] | None = None) -> None:
    """Take this to change the current cells of these ops, or of all."""
    buckets = range(_BUCKETS) if names is None else {_bucket(name) for name in names}
    _lock(db, sorted(buckets))


def _bucket(name: str) -> int:
    return zlib.crc32(name.encode()) % _BUCKETS


def _lock(db: Connection, numbers: list[int]) -> None:
    if db.dialect.name == "postgresql":
        db.execute(_ALONE, {"space": _SPACE, "numbers": numbers})
