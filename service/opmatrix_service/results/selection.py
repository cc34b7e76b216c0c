"""A `Where` with its names spelt, as a test of cells and as SQL."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, func, select

from opmatrix_core import spelling
from opmatrix_core.cells import Cell, Where
from opmatrix_core.matrix import Brief
from opmatrix_core.nouns import DIRECTIONS, DTYPES, Target
from opmatrix_core.selectors import Selector
from opmatrix_service.db.tables.results import targets
from opmatrix_service.results.names import Names

Condition = ColumnElement[bool]

_TARGETS = select(targets.c.key, targets.c.body)


@dataclass(frozen=True)
class Selection:
    ops: frozenset[str] | None = None  # None for all
    dtypes: tuple[str, ...] = DTYPES
    directions: tuple[str, ...] = DIRECTIONS
    selector: Selector = Selector()  # noqa: RUF009, since it is frozen

    @classmethod
    def of(cls, db: Connection, where: Where) -> "Selection":
        names = Names(db)
        selector = names.selector(where)
        ops = None
        if where.op and "*" not in where.op:
            ops = frozenset(op for text in where.op for op in names.ops(text, selector.backends))
        return cls(
            ops=ops,
            dtypes=tuple(map(spelling.dtype, where.dtype)) or DTYPES,
            directions=(where.direction,) if where.direction else DIRECTIONS,
            selector=selector,
        )

    def with_ops(self, ops: Iterable[str]) -> "Selection":
        return replace(self, ops=frozenset(ops))

    def with_targets(self, **fields: Any) -> "Selection":
        """Takes the fields of a `Selector`."""
        return replace(self, selector=replace(self.selector, **fields))

    def admits(self, cell: Cell | Brief) -> bool:
        return (
            (self.ops is None or cell.op in self.ops)
            and cell.dtype in self.dtypes
            and cell.direction in self.directions
            and self.selector.admits(cell.target)
        )

    def targets(self, db: Connection) -> list[Target]:
        return list(filter(self.selector.admits, known_targets(db).values()))

    def condition(self, db: Connection, table: Table) -> Condition:
        """Returns the selection as SQL, for the table `cells` or `results`."""
        parts = [table.c.dtype.in_(self.dtypes), table.c.direction.in_(self.directions)]
        if self.ops is not None:
            parts.append(table.c.op.in_(sorted(self.ops)))
        if any(astuple(self.selector)):
            parts.append(table.c.target.in_([target.key for target in self.targets(db)]))
        return and_(*parts)


def known_targets(db: Connection) -> dict[str, Target]:
    """Returns, by key, every target that a worker has offered or a result has come from."""
    return {key: _parsed(body) for key, body in db.execute(_TARGETS)}


def starting(column: ColumnElement[str], start: str) -> Condition:
    """Tests a column of hex digits for a prefix. A range lets both databases use an index."""
    return column.between(start, f"{start}z") & (func.substr(column, 1, len(start)) == start)


@lru_cache(maxsize=4096)
def _parsed(body: str) -> Target:
    return Target.model_validate_json(body)
