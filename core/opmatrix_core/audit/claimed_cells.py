"""A cell's claim and verdict. Most agree, so an audit need not open the rest of the cell."""

from collections.abc import Callable
from typing import NamedTuple

from opmatrix_core.cells import Cell
from opmatrix_core.nouns import Direction, Dtype, Target, Verdict
from opmatrix_core.outcomes import Claim
from opmatrix_core.policy import Policy


class ClaimedCell(NamedTuple):
    op: str
    dtype: Dtype
    direction: Direction
    target: Target
    claim: Claim | None
    verdict: Verdict
    no_gradient: bool
    open: Callable[[], Cell]
    shipped: bool = False


def claimed_cell(cell: Cell, policy: Policy) -> ClaimedCell:
    said = cell.judge(policy)
    about = cell.op, cell.dtype, cell.direction, cell.target, cell.claim
    return ClaimedCell(
        *about, said.verdict, said.no_gradient, lambda: cell, cell.provenance.shipped
    )
