"""Whose result speaks for each cell: one's own run, and failing that a shipped one.

A report is a target of its own, so it stands beside them and replaces neither.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection, select

from opmatrix_core.cells import Cell
from opmatrix_core.lazy_cells import LazyCells
from opmatrix_core.matrix import Brief
from opmatrix_core.nouns import Evidence, Target
from opmatrix_core.policy import Policy
from opmatrix_service.db.tables import results as tables
from opmatrix_service.results import cells, shipped
from opmatrix_service.results.selection import Selection, known_targets

T = TypeVar("T", Cell, Brief)
Question = tuple[str, str, str, tuple[str, ...]]


def standing(db: Connection, selection: Selection, with_shipped: bool | None = None) -> LazyCells:
    """The cells that stand. `with_shipped` can leave shipped ones out, or ask for those alone."""
    theirs = shipped_cells(db, selection, with_shipped)
    return theirs if with_shipped else cells.own(db, selection) | theirs


def every(db: Connection, selection: Selection, with_shipped: bool | None = None) -> list[Cell]:
    """Like `standing`, but opens a few ops' cells at once and in fewer queries."""
    own = [] if with_shipped else cells.all_own(db, selection)
    gaps = _Gaps(selection, with_shipped, lambda _: map(_question, own))
    return own + gaps.fill(gaps.ops, shipped.cells)


def shipped_cells(db: Connection, selection: Selection, with_shipped: bool | None) -> LazyCells:
    """Returns only the shipped cells among those that stand."""
    gaps = _Gaps(selection, with_shipped, partial(_answered, db, selection))
    return LazyCells(gaps.ops, gaps.targets, lambda ops: gaps.fill(ops, shipped.cells), True)


def shipped_briefs(
    db: Connection, selection: Selection, with_shipped: bool | None, policy: Policy
) -> list[Brief]:
    gaps = _Gaps(selection, with_shipped, partial(_answered, db, selection))
    return gaps.fill(gaps.ops, lambda op, files: shipped.briefs(op, files, policy))


class _Gaps:
    """The shipped cells of a selection whose questions no result of one's own has `answered`."""

    def __init__(
        self,
        selection: Selection,
        with_shipped: bool | None,
        answered: Callable[[set[Target]], Iterable[Question]],
    ) -> None:
        self._selection = selection
        admits = selection.selector.admits
        self._files = () if with_shipped is False else shipped.holding(admits)
        self.targets = {t for file in self._files for t in file.manifest.targets if admits(t)}
        held = [file.manifest.parts for file in self._files]
        named = set().union(*held) if selection.ops is None else selection.ops
        self.ops = {op for op in named if any(op in ops for ops in held)}
        self._answered = set(answered(self.targets) if self.ops and not with_shipped else ())

    def fill(self, ops: Iterable[str], read: Callable[[str, shipped.Archives], list[T]]) -> list[T]:
        found = (cell for op in ops if op in self.ops for cell in read(op, self._files))
        return [
            c for c in found if _question(c) not in self._answered and self._selection.admits(c)
        ]


def _question(cell: Cell | Brief) -> Question:
    """One's own cell replaces a shipped one if they share this key."""
    return cell.op, cell.dtype, cell.direction, _place(cell.target)


def _place(target: Target) -> tuple[str, ...]:
    toolkit = "" if target.evidence is Evidence.RAN else target.cuda
    return target.arch, target.backend, target.evidence, toolkit


def _answered(db: Connection, selection: Selection, targets: set[Target]) -> Iterable[Question]:
    """Returns the questions about these shipped targets that one's own cells have answered."""
    if cells.singles_out_builds(db, selection):
        return map(_question, cells.own(db, selection))
    asked, table = set(map(_place, targets)), tables.cells
    places = {key: _place(target) for key, target in known_targets(db).items()}
    found = select(*table.c["op", "dtype", "direction", "target"]).where(
        selection.condition(db, table),
        table.c.target.in_([key for key, place in places.items() if place in asked]),
    )
    return [(op, dtype, way, places[key]) for op, dtype, way, key in db.execute(found).all()]
