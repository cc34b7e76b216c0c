"""What differs between SQLite and Postgres."""

import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Insert, QueuePool, Table, create_engine, exc, make_url

from opmatrix_core.errors import Unavailable

POOL = 16
BUSY_SECONDS = 60


def sqlite(file: Path, local: bool) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            file, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA foreign_keys = ON")
        if local and connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
            # A power cut may undo the last commits, but whole: their tasks then run again.
            connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    return create_engine(
        "sqlite://", creator=connect, poolclass=QueuePool, max_overflow=-1, hide_parameters=True
    )


def postgres(address: str) -> Engine:
    try:
        url = make_url(address)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise Unavailable(
            "OPMATRIX_DATABASE_URL must look like postgresql://user:password@host/database"
            " or sqlite:///path."
        )
    try:
        return create_engine(
            url.set(drivername="postgresql+psycopg"),
            pool_size=POOL,
            max_overflow=0,
            pool_use_lifo=True,
            hide_parameters=True,
            connect_args={
                "connect_timeout": 10,
                "client_encoding": "utf8",
                "prepare_threshold": None,  # a pooler may give each transaction another session
                "tcp_user_timeout": 30_000,  # or a server that has vanished is awaited for hours
                "keepalives_idle": 15,
            },
        )
    except ImportError as error:
        raise Unavailable("Postgres needs psycopg: install opmatrix's `postgres` extra.") from error


def use_write_ahead_log(db: Connection, wanted: bool) -> None:
    """One lets readers go on during a write. SQLite changes over without waiting for a lock."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.exec_driver_sql(f"PRAGMA journal_mode = {'WAL' if wanted else 'DELETE'}")
            return
        except exc.OperationalError as error:
            busy = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            if not busy or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def snapshot(file: Path, copy: Path) -> None:
    """Copies a SQLite store that lies in a folder where nothing can be written."""
    logged = any(Path(f"{file}-{suffix}").exists() for suffix in ("wal", "journal"))
    address = f"{file.absolute().as_uri()}?{'mode=ro' if logged else 'immutable=1'}"
    with closing(sqlite3.connect(address, uri=True)) as db, closing(sqlite3.connect(copy)) as new:
        db.backup(new)


def insert_missing(db: Connection, table: Table, values: Sequence[Mapping[str, Any]]) -> None:
    if values:
        db.execute(_insert(db.dialect.name, table, replace=False), values)


def upsert(db: Connection, table: Table, values: Sequence[Mapping[str, Any]]) -> None:
    if values:
        db.execute(_insert(db.dialect.name, table, replace=True), values)


@cache
def _insert(dialect: str, table: Table, replace: bool) -> Insert:
    from sqlalchemy.dialects import postgresql, sqlite  # slow to import, and readers need neither

    insert = (sqlite.insert if dialect == "sqlite" else postgresql.insert)(table)
    if not replace:
        return insert.on_conflict_do_nothing()
    others = {c.name: insert.excluded[c.name] for c in table.c if not c.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)
