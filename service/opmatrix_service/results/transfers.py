"""Carrying results between stores in one file."""

from collections.abc import Iterator
from typing import IO

from sqlalchemy import Connection

from opmatrix_core.anonymity import anonymous
from opmatrix_core.cells import Cell
from opmatrix_core.errors import NotFound
from opmatrix_core.transfers import ExportQuery, Imported
from opmatrix_service.db.store import Store
from opmatrix_service.results import archive, cells, judgements
from opmatrix_service.results.garbage import collected_rarely
from opmatrix_service.results.ingest import ingest


def export(store: Store, query: ExportQuery, file: IO[bytes]) -> None:
    with judgements.reading(store) as db:
        manifest = archive.write(file, _selected(db, query))
    if not manifest.results:
        raise NotFound("No result matches, so there is nothing to export. See `opmatrix jobs`.")


@collected_rarely()
def import_(store: Store, file: IO[bytes]) -> Imported:
    """Imports all of the file or, if any of it is refused, none of it."""
    archive.verify(file)
    opened = archive.Archive(file)
    judgements.refresh(store)  # in a new store, the first matrix would judge all of it again
    with store.write() as db:
        new = ingest(db, opened)
    return Imported(results=opened.manifest.results, new=new, targets=opened.manifest.targets)


def _selected(db: Connection, query: ExportQuery) -> Iterator[Cell | archive.Written]:
    targets = {target.key: target for target in cells.targets(db)}
    for job in dict.fromkeys(cells.job_id(db, start) for start in query.job) or [""]:
        for each in cells.every(db, query, job):
            if query.anonymous:
                yield anonymous(each.open())
            elif each.programs:
                yield each.open()
            else:
                yield archive.Written(each.id, each.op, targets[each.target], each.body)
