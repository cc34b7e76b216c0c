"""A copy of the matrix that needs no server: an index, and a page for each op and dtype."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from opmatrix_core import spelling
from opmatrix_core.anonymity import anonymous
from opmatrix_core.answers import in_order
from opmatrix_core.cells import Cell, Exhibit
from opmatrix_core.errors import NotFound, OpmatrixError
from opmatrix_core.matrix import Matrix, Row, concern
from opmatrix_core.nouns import DIRECTIONS
from opmatrix_service.pages.evidence import show
from opmatrix_service.pages.grid import Grid
from opmatrix_service.pages.links import ASSETS, Published
from opmatrix_service.pages.render import render

# Lists the files of the last copy, so that only those are ever replaced or removed.
RECORD = ".opmatrix-files"
CELLS_AT_ONCE = 500  # in each direction


class Results(Protocol):
    """What publishing needs of a client."""

    def matrix(self, **filters: object) -> Matrix: ...
    def matrix_cells(self, **filters: object) -> list[Cell]: ...
    def witness(self, id: str) -> Exhibit: ...


def publish(folder: Path, results: Results, filters: dict[str, object]) -> Path:
    """Returns the index. `filters` are the fields of a `MatrixQuery`."""
    filters = filters | {"anonymous": True}
    matrix = results.matrix(**filters)
    if not matrix.rows:
        raise NotFound("No results match, so there is nothing to publish. See `opmatrix run`.")
    site = Published()
    names = {site.home, *map(site.asset, ASSETS), *(site.row(r.op, r.dtype) for r in matrix.rows)}
    try:
        _make_room(folder, names)
        for name, text in _files(matrix, results, filters):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise OpmatrixError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
    return folder / site.home


def _make_room(folder: Path, names: set[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / RECORD
    ours = set(record.read_text(encoding="utf-8").split()) if record.exists() else set()
    if theirs := [name for name in sorted(names - ours) if (folder / name).exists()]:
        raise OpmatrixError(
            f"{folder / theirs[0]} was not written by opmatrix. Move it, or choose another folder."
        )
    for page in folder.glob("ops/*.html"):
        if f"ops/{page.name}" in ours - names:
            page.unlink()
    record.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")


def _files(
    matrix: Matrix, results: Results, filters: dict[str, object]
) -> Iterator[tuple[str, str]]:
    site, policy = Published(), spelling.policy(matrix.policy)
    for name, path in ASSETS.items():
        yield site.asset(name), path.read_text(encoding="utf-8")
    for row, cells in _rows(matrix, results, filters):
        cells.sort(key=lambda cell: (in_order(cell.target), DIRECTIONS.index(cell.direction)))
        shown = [show(cell, policy, lambda id: _anonymous(results.witness(id))) for cell in cells]
        shown.sort(key=lambda one: concern(one.found))
        page = render("published_op", site=Published("../"), row=row, shown=shown)
        yield site.row(row.op, row.dtype), page
    about = {"now": datetime.now(UTC), "made_with": _in_words(filters)}
    yield site.home, render("published", site=site, matrix=matrix, grid=Grid(matrix), **about)


def _anonymous(exhibit: Exhibit) -> Exhibit:
    """A script quotes the message of a crash or a refusal."""
    cell = anonymous(exhibit.cell)
    outcome = next(o for o in cell.outcomes if o.family == exhibit.outcome.family)
    return Exhibit(id=exhibit.id, cell=cell, outcome=outcome)


def _in_words(filters: dict[str, object]) -> dict[str, str]:
    """Describes the filters that choose results. A job's id is private, and is left out."""
    words = {}
    for name, value in filters.items():
        if name == "shipped" and value is not None:
            words["results"] = "shipped" if value else "own"
        elif name == "job" and value:
            words["results"] = "of one job"
        elif value and name not in ("anonymous", "policy", "limit"):
            words[name] = ", ".join(value) if isinstance(value, list) else str(value)
    return words


def _rows(
    matrix: Matrix, results: Results, filters: dict[str, object]
) -> Iterator[tuple[Row, list[Cell]]]:
    """Each row with its whole cells, which are too many to hold at once."""
    same = filters | {"target": list(matrix.targets), "offset": 0}
    step = max(1, CELLS_AT_ONCE // len(matrix.targets))
    for start in range(0, len(matrix.rows), step):
        rows = matrix.rows[start : start + step]
        cells = defaultdict(list)
        for cell in results.matrix_cells(**same | {"op": [row.op for row in rows]}):
            cells[cell.op, cell.dtype].append(cell)
        yield from ((row, cells[row.op, row.dtype]) for row in rows)
