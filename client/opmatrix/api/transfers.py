"""Carrying results between stores, in an export file."""

import os
from pathlib import Path
from typing import IO

from opmatrix.api.base import Base, File, build, opened
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.transfers import Exported, ExportQuery, Imported


class Transfers(Base):
    def export(self, file: File, **filters: object) -> Exported:
        """`ExportQuery`. The file appears whole or not at all, and replaces only an export."""
        from opmatrix_service.results import archive

        query, path = build(ExportQuery, **filters), Path(file)
        draft = path.parent / f".{path.name}.{os.getpid()}.part"
        try:
            if path.exists() and not (path.is_file() and _replaceable(path)):
                raise OpmatrixError(f"{path} exists, and is no export. Choose another name.")
            with draft.open("w+b") as out:
                self._write_export(query, out)
                manifest = archive.Archive(out).manifest
            draft.replace(path)
        except OSError as error:
            raise OpmatrixError(f"Cannot write {path}: {error.strerror}.") from None
        finally:
            if draft.exists():
                draft.unlink()
        size = path.stat().st_size
        return Exported(results=manifest.results, targets=manifest.targets, bytes=size)

    def import_(self, file: File) -> Imported:
        """Store an export's results: all of them or, if the file is refused, none."""
        from opmatrix_service.results import archive

        with opened(Path(file)) as source:
            if not self.url:
                from opmatrix_service.results import transfers

                return transfers.import_(self.store, source)
            archive.verify(source)  # before the upload, which may be slow
            source.seek(0)
            return Imported.model_validate_json(self.http("POST", "import", content=source).content)

    def _write_export(self, query: ExportQuery, out: IO[bytes]) -> None:
        from opmatrix_service.results import archive

        if self.url:
            out.write(
                self.http("GET", "export", params=query.model_dump(exclude_defaults=True)).content
            )
            archive.verify(out)
        else:
            from opmatrix_service.results import transfers

            transfers.export(self.store, query, out)


def _replaceable(path: Path) -> bool:
    from opmatrix_service.results import archive

    with path.open("rb") as old:
        return not old.read(1) or archive.is_sealed(old)
