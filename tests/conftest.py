"""Shared fixtures. Each test has a home of its own, and no real settings or shipped data."""

import os
from contextlib import closing
from dataclasses import replace

import pytest
from click.testing import CliRunner

from opmatrix_core.settings import Settings
from tests.servers import Postgres, Redis


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in Settings.__dataclass_fields__:
        monkeypatch.delenv(f"OPMATRIX_{name.upper()}", raising=False)
    monkeypatch.setenv("OPMATRIX_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OPMATRIX_SHIPPED", str(tmp_path / "shipped"))
    return tmp_path / "home"


@pytest.fixture
def settings(home):
    """The embedded default."""
    return Settings.from_env(os.environ)


@pytest.fixture
def ship(tmp_path):
    """`ship(*cells)` makes them the shipped results. Call it before the first question."""
    from opmatrix_service.results import archive

    def write(*results):
        (tmp_path / "shipped").mkdir()
        with (tmp_path / "shipped" / "made-up.opmatrix").open("w+b") as file:
            archive.write(file, results)

    return write


@pytest.fixture
def only_families(monkeypatch):
    """`only_families(*names)` leaves the ordinary family and these, which that depth must have."""
    from opmatrix_kernels.cases import families

    def keep(*names, depth="standard"):
        chosen = {name: families.at(depth)[name] for name in ("ordinary", *names)}
        monkeypatch.setattr(families, "at", lambda depth: chosen)

    return keep


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """A new, empty database."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def redis_url():
    with Redis() as server:
        yield server.url


@pytest.fixture
def sqlite_store(settings):
    """The store that `cli`, `server` and `Client()` use."""
    from opmatrix_service.db.store import Store

    with closing(Store(settings)) as store:
        yield store


@pytest.fixture(scope="session")
def _shared_postgres_store(postgres, tmp_path_factory):
    from opmatrix_service.db.store import Store

    settings = Settings(tmp_path_factory.mktemp("home"), database_url=postgres.create_database())
    with closing(Store(settings)) as store:
        yield store


@pytest.fixture
def postgres_store(_shared_postgres_store, settings):
    """Emptied for each test, which is many times quicker than migrating a new database."""
    from opmatrix_service.db import tables

    store = _shared_postgres_store
    store.settings = replace(settings, database_url=store.settings.database_url)
    with store.write() as db:
        for table in reversed(tables.complete().sorted_tables):
            db.execute(table.delete())
    return store


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def server(settings):
    """The URL of a live service on the embedded store. `Client(server)` finds its admin token."""
    from opmatrix_service.server import running

    with running(settings) as url:
        yield url


@pytest.fixture
def cli():
    """`cli("ask", "add", ...)` runs in this process, and gives exit_code, stdout and stderr."""
    from opmatrix.cli import main

    def run(*arguments, **options):
        return CliRunner().invoke(
            main, list(map(str, arguments)), catch_exceptions=False, **options
        )

    return run
