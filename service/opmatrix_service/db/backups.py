"""Backups. One is itself a SQLite store, so the migrations open it in every later release."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, Table, func, insert, select

from opmatrix_core.errors import Conflict, OpmatrixError
from opmatrix_service.db import locks, tables
from opmatrix_service.db.store import SQLITE, Store
from opmatrix_service.db.tables.results import facts

PAGE = 500


def back_up(store: Store, file: Path) -> dict[str, int]:
    """One moment's view. The file appears only once it is whole. Counts rows by table."""
    if file.exists():
        raise Conflict(f"{file} exists already. Choose a new name.")
    try:
        with TemporaryDirectory(dir=file.parent, prefix=".backup-") as folder:
            draft = Path(folder) / "draft.db"
            draft.touch(mode=0o600)
            with closing(_at(store, draft)) as copy, store.read() as source, copy.write() as db:
                counts = _copy(source, db)
            with closing(sqlite3.connect(draft)) as single:
                single.execute("PRAGMA journal_mode = DELETE")
            draft.rename(file)
    except OSError as error:
        raise OpmatrixError(f"Cannot write {file}: {error.strerror}.") from error
    return counts


def restore(store: Store, file: Path) -> dict[str, int]:
    """Restores all of a backup or none of it. An older backup is first upgraded in a copy."""
    store.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with TemporaryDirectory(dir=store.settings.home, prefix=".restore-") as folder:
        draft = Path(shutil.copyfile(file, Path(folder) / file.name))
        _verify(draft, file)
        with closing(_at(store, draft)) as backup, backup.read() as source, store.write() as db:
            locks.schedule(db)
            db.execute(facts.delete())
            for table in tables.complete().sorted_tables:
                if db.execute(select(table).limit(1)).first():
                    raise Conflict(
                        f"The database already holds {table.name}. Restore into a new"
                        " OPMATRIX_HOME or an empty database, before starting a service on it."
                    )
            return _copy(source, db)


def _at(store: Store, file: Path) -> Store:
    return Store(replace(store.settings, database_url=f"{SQLITE}{file}"))


def _verify(draft: Path, file: Path) -> None:
    damaged = OpmatrixError(f"{file} is damaged, or is not from `opmatrix backup`.")
    try:
        with closing(sqlite3.connect(draft)) as db:
            sound = db.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
            db.execute("SELECT version_num, name FROM alembic_version, facts")
    except sqlite3.DatabaseError:
        raise damaged from None
    if not sound:
        raise damaged


def _copy(source: Connection, db: Connection) -> dict[str, int]:
    counts = {}
    for table in tables.complete().sorted_tables:
        counts[table.name] = 0
        found = source.execute(select(table).execution_options(yield_per=PAGE))
        for page in found.mappings().partitions():
            db.execute(insert(table), [dict(row) for row in page])
            counts[table.name] += len(page)
        _resume_counting(db, table)
    return counts


def _resume_counting(db: Connection, table: Table) -> None:
    """Postgres does not advance a sequence for rows that bring their own numbers."""
    column = table.autoincrement_column
    if db.dialect.name == "postgresql" and column is not None:
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        db.execute(select(func.setval(sequence, func.max(column))))
