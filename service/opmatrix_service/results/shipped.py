"""Results that come with the package: the exports in its `shipped` folder.

They never enter a store, so they cannot count in anyone's triage, history or baselines.
Judging them all takes seconds, so beside each export lie its marks under the default policy.
`benchmarks/ship.py` writes both.
"""

import gzip
import json
import os
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from opmatrix_core import current, judges
from opmatrix_core.cells import Cell
from opmatrix_core.matrix import Brief, Mark, brief
from opmatrix_core.nouns import Dtype, Target
from opmatrix_core.policy import DEFAULT, Policy
from opmatrix_service.results.archive import Archive
from opmatrix_service.results.encoding import without_programs

Archives = tuple[Archive, ...]

FOLDER = Path(__file__).parents[1] / "shipped"
MARKS = ".marks.gz"


def holding(wanted: Callable[[Target], bool]) -> Archives:
    """The files that have any such target. Others stay unread."""
    return tuple(each for each in _archives() if any(map(wanted, each.manifest.targets)))


@lru_cache(maxsize=64)
def cells(op: str, archives: Archives) -> list[Cell]:
    """An op's current cells, without their programs."""
    return current.cells(map(without_programs, _runs(op, archives)))


@cache
def briefs(op: str, archives: Archives, policy: Policy) -> list[Brief]:
    """Returns what a matrix needs of an op's cells, from the kept marks where there are any."""
    kept = {archive: _kept_marks(archive) for archive in archives} if policy == DEFAULT else {}
    if not (kept and all(kept.values())):
        return [brief(cell, policy) for cell in cells(op, archives)]
    return [_restored(op, one, *row) for one, rows in kept.items() for row in rows.get(op, [])]


def marks(archive: Archive) -> dict[str, Any]:
    """What the file beside an export should hold. The seal says which export it is for."""
    ops = archive.manifest.parts
    return {archive.seal: {op: [_row(archive, c) for c in cells(op, (archive,))] for op in ops}}


def with_id(start: str) -> list[Cell]:
    """The results of single runs whose `Cell.id` starts so, with their programs."""
    names = {op for archive in _archives() for op in archive.ops_with_id(start)}
    runs = (cell for op in names for cell in _runs(op, _archives()))
    return list({cell.id: cell for cell in runs if cell.id.startswith(start)}.values())


def ops(backend: str = "") -> list[str]:
    listed = (each for archive in _archives() for each in archive.manifest.backends.items())
    return sorted({op for name, its_ops in listed if backend in ("", name) for op in its_ops})


def targets() -> list[Target]:
    return list(dict.fromkeys(t for archive in _archives() for t in archive.manifest.targets))


def _row(archive: Archive, cell: Cell) -> list[Any]:
    """Whether its judge is old is left open, since that changes with any edit of the judge."""
    mark = brief(cell, DEFAULT).mark.model_dump(mode="json", exclude={"old_judge"})
    return [cell.dtype, archive.manifest.targets.index(cell.target), cell.provenance.judge, mark]


def _restored(
    op: str, archive: Archive, dtype: Dtype, target: int, judge: str, fields: dict[str, Any]
) -> Brief:
    mark = Mark(**fields, old_judge=judges.is_old(judge))
    return Brief(op, dtype, mark.direction, archive.manifest.targets[target], mark)


@cache
def _kept_marks(archive: Archive) -> Any:
    file = Path(archive.name).with_suffix(MARKS)
    return file.exists() and json.loads(gzip.decompress(file.read_bytes())).get(archive.seal)


def _runs(op: str, archives: Archives) -> Iterable[Cell]:
    for archive in archives:
        for cell in archive.cells(op):
            origin = cell.provenance.model_copy(update={"shipped": True})
            yield cell.model_copy(update={"provenance": origin})


def _archives() -> Archives:
    return _open(Path(os.environ.get("OPMATRIX_SHIPPED") or FOLDER))


@cache
def _open(folder: Path) -> Archives:
    return tuple(map(Archive, sorted(folder.glob("*.opmatrix"))))
