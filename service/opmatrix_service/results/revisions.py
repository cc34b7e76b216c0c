"""When each build and each commit was first run. That is their order, however often they run."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from opmatrix_core import lineage
from opmatrix_core.cells import Provenance
from opmatrix_core.jobs import Labels
from opmatrix_service.db.engines import upsert
from opmatrix_service.db.tables.results import revisions
from opmatrix_service.db.times import moment

_COMMIT = "commit "
_KNOWN = select(revisions).where(revisions.c.name.in_(bindparam("names", expanding=True)))


class _Revision(NamedTuple):
    name: str
    branch: str  # a pull request's build is new to the main line on the day that it is merged
    installed: float = 0


def note_commit(db: Connection, labels: Labels, at: datetime) -> None:
    """Commits are in the order of their jobs, whichever of those finishes first."""
    if labels.commit:
        _first_runs(db, {_commit(labels): at.timestamp()})


def ordered(
    db: Connection, origins: Iterable[Provenance], now: datetime
) -> dict[Provenance, Provenance]:
    """Maps each provenance to a copy that says when its build and its commit first ran."""
    revisions_of = {origin: _revisions(origin) for origin in set(origins)}
    seen: dict[_Revision, float] = {}
    for origin, its in revisions_of.items():
        for field, revision in its.items():
            at = getattr(origin, field) or (now if origin.reused_from else origin.at)
            seen[revision] = min(at.timestamp(), seen.get(revision, now.timestamp()))
    first = _first_runs(db, seen)
    return {
        origin: origin.model_copy(update={field: moment(first[one]) for field, one in its.items()})
        for origin, its in revisions_of.items()
    }


def latest_commit(db: Connection, labels: Labels) -> tuple[str, float] | None:
    """The newest on that branch or pull request, and when it was first run."""
    own = revisions.c.branch == lineage.branch(labels), revisions.c.name.startswith(_COMMIT)
    found = db.execute(select(revisions).where(*own).order_by(revisions.c.since.desc())).first()
    return (found.name.removeprefix(_COMMIT), found.since) if found else None


def commit_order(db: Connection) -> dict[tuple[str, str], float]:
    """When each commit was first run, by the commit and its branch."""
    found = db.execute(select(revisions).where(revisions.c.name.startswith(_COMMIT)))
    return {(row.name.removeprefix(_COMMIT), row.branch): row.since for row in found}


def _commit(labels: Labels) -> _Revision:
    return _Revision(_COMMIT + labels.commit, lineage.branch(labels))


def _revisions(origin: Provenance) -> dict[str, _Revision]:
    """Returns its commit and its build, each under the field that holds its first run."""
    found = {"commit_since": _commit(origin.labels)} if origin.labels.commit else {}
    if origin.build and not origin.replay:
        installed = origin.installed.timestamp() if origin.installed else 0
        found["build_since"] = _Revision(origin.build, lineage.branch(origin.labels), installed)
    return found


def _first_runs(db: Connection, seen: dict[_Revision, float]) -> dict[_Revision, float]:
    """Records these runs, and returns the first of each revision."""
    names = {"names": list({revision.name for revision in seen})}
    rows = db.execute(_KNOWN, names) if seen else ()
    known = {_Revision(row.name, row.branch, row.installed): row.since for row in rows}
    first = {}
    for revision, at in seen.items():
        # Another host's copy of a build is no newer. But code that has been put back since, as
        # when an edit is undone, is the newest again.
        copies = (since for other, since in known.items() if other[:2] == revision[:2])
        earlier = [since for since in copies if since >= revision.installed]
        first[revision] = min([known.get(revision, at), at, *earlier])
    changed = sorted((one, since) for one, since in first.items() if known.get(one) != since)
    upsert(db, revisions, [one._asdict() | {"since": since} for one, since in changed])
    return first
