"""The results database: SQLite by default, Postgres for a fleet."""

import errno
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, Engine, column, exc, func, inspect, select, table

import opmatrix_migrations
from opmatrix_core.errors import OpmatrixError, Unavailable
from opmatrix_core.settings import Settings
from opmatrix_service.db import engines, locks, mounts

SQLITE = "sqlite:///"

_VERSION = table("alembic_version", column("version_num"))
_UNTRANSLATABLE = "22P05"
_NEEDS_UTF8 = (
    "Make one with `createdb --encoding UTF8 --locale C --template template0`. `opmatrix backup`"
    " and `restore` move what is stored."
)


class Store:
    def __init__(self, settings: Settings, *, migrate: bool = False) -> None:
        """Opens or creates it. An older Postgres database is upgraded only if `migrate` is set."""
        self.settings = settings
        url = settings.database
        self.file = Path(url.removeprefix(SQLITE)) if url.startswith(SQLITE) else None
        self.read_only = ""  # why nothing can be stored. Questions are then put to a copy.
        self._scratch = ExitStack()
        self._local = False
        self.engine = self._sqlite(self.file) if self.file else engines.postgres(url)
        self.woken = threading.Event()  # set when a commit has queued a wake-up
        # SQLite's own wait for a writer is a sleep that grows, where a lock hands over at once.
        self._writing = threading.Lock() if self.file else nullcontext()
        self._check_revision(migrate)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent view, however many queries it takes."""
        with self._transaction("BEGIN", "REPEATABLE READ") as db:
            yield db

    @contextmanager
    def write(self, upkeep: bool = False) -> Iterator[Connection]:
        """Commits at the end, unless the block raises. Never nest it, in a read or in a write.

        `upkeep` writes only what can be worked out again, so a read-only store allows it.
        """
        if self.read_only and not upkeep:
            raise Unavailable(self.read_only)
        with self._writing, self._transaction("BEGIN IMMEDIATE", None) as db:
            yield db
            woken = db.info.pop("woken", False)
        if woken:
            self.woken.set()

    def revision(self) -> str:
        """Returns the schema's revision, or an empty string if there are no tables yet."""
        with self.read() as db:
            if not inspect(db).has_table(_VERSION.name):
                return ""
            return db.scalar(select(func.max(_VERSION.c.version_num))) or ""

    def close(self) -> None:
        self.engine.dispose()
        self._scratch.close()

    def _sqlite(self, file: Path) -> Engine:
        try:
            self.read_only = _why_read_only(file)
            if self.read_only:
                copy = Path(self._scratch.enter_context(TemporaryDirectory())) / file.name
                if file.exists():
                    engines.snapshot(file, copy)
                file = copy
        except (OSError, sqlite3.Error) as error:
            raise self._unavailable(error) from error
        self._local = mounts.under(file).local
        return engines.sqlite(file, self._local)

    @contextmanager
    def _transaction(self, begin: str, isolation: str | None) -> Iterator[Connection]:
        with self._connection() as db:
            if self.file:
                db.exec_driver_sql(begin)
            elif isolation:
                db.execution_options(isolation_level=isolation)
            yield db
            db.commit()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self.engine.connect() as db:
                yield db
        except exc.DataError as error:
            if getattr(error.orig, "sqlstate", "") == _UNTRANSLATABLE:
                raise OpmatrixError(f"The database cannot hold that text. {_NEEDS_UTF8}") from error
            raise
        except (exc.IntegrityError, exc.ProgrammingError):
            raise  # the request's fault or ours, and not the database's
        except (exc.DatabaseError, exc.InterfaceError, exc.TimeoutError) as error:
            raise self._unavailable(getattr(error, "orig", error)) from error

    def _unavailable(self, error: BaseException) -> Unavailable:
        cause = str(error).strip().partition("\n")[0]
        if self.file:
            return Unavailable(
                f"Cannot use {self.file}: {cause}. Check OPMATRIX_HOME and its disk."
            )
        return Unavailable(f"Cannot use the database: {cause}. Check OPMATRIX_DATABASE_URL.")

    def _check_revision(self, migrate: bool) -> None:
        known = opmatrix_migrations.revisions()
        if self.file and not self._local:
            with self._connection() as db:  # an earlier release, or another host, may have set one
                engines.use_write_ahead_log(db, False)
        found = self.revision()
        if found == known[-1]:
            return
        if found and found not in known:
            raise Unavailable(
                f"The database is at revision {found}, and this opmatrix knows only up to"
                f" {known[-1]}. A newer release wrote it: upgrade opmatrix. Nothing was changed."
            )
        if found and not (migrate or self.file):
            raise Unavailable(
                f"The database is at revision {found}, and this opmatrix needs {known[-1]}."
                " Stop older services, then run `opmatrix migrate`."
            )
        if self._local and not found:
            with self._connection() as db:
                engines.use_write_ahead_log(db, True)
        with self.write(upkeep=True) as db:
            if not (self.file or found):
                encoding = db.scalar(select(func.current_setting("server_encoding")))
                if encoding not in ("UTF8", "SQL_ASCII"):  # the second stores any bytes
                    raise Unavailable(f"The database's encoding is {encoding}. {_NEEDS_UTF8}")
            locks.schedule(db)
            opmatrix_migrations.upgrade(db)


def _why_read_only(file: Path) -> str:
    """Makes the file's folder, and says why it cannot be written safely. Empty if it can."""
    if option := (mount := mounts.under(file)).unsafe_option:
        return (
            f"{file.parent} is on {mount.kind} with {option}, where other hosts cannot see a lock"
            " and could corrupt a store. Set OPMATRIX_HOME to a local disk, or use Postgres."
        )
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
    if os.access(file.parent, os.W_OK) and (not file.exists() or os.access(file, os.W_OK)):
        return ""
    return f"Cannot write to {file.parent}. Set OPMATRIX_HOME to a folder of your own."
