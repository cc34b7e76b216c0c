"""The matrix: a query, a page of it, and the mark that stands for each cell."""

from typing import NamedTuple

from pydantic import Field

from opmatrix_core import harm, judges, reasons
from opmatrix_core.cells import Cell, CellQuery
from opmatrix_core.nouns import Direction, Dtype, Model, Target, Verdict
from opmatrix_core.policy import DEFAULT, Judgement, Policy
from opmatrix_core.requests import Line

LARGEST_PAGE = 5000  # ops
NO_GRADIENT = "no gradient"
_STEPS = 10**8  # of harm that `concern` tells apart


class MatrixQuery(CellQuery):
    """Pages count ops. With no backend, job or target given, it shows eager torch."""

    search: Line = ""  # part of an op's name, a glob, or what `ask` takes or suggests
    verdict: list[Verdict] = []  # ops that have a cell with one of these
    hide_extreme: bool = False  # leave out ops whose faults all need extreme inputs
    policy: Line = DEFAULT.name
    shipped: bool | None = None  # by default, a shipped cell wherever one has none of one's own
    anonymous: bool = False  # leave out hosts, paths and labels, for a copy to be published
    limit: int = Field(default=100, ge=1, le=LARGEST_PAGE)
    offset: int = Field(default=0, ge=0, lt=2**31)

    def elsewhere(self) -> "MatrixQuery":
        """Returns this query for every target of its backends, for when its arch has no result."""
        return self.model_copy(update={"arch": [], "cuda": [], "backend_version": [], "target": []})


class Mark(Model):
    """A cell in brief."""

    target: str  # a key of `Matrix.targets`
    direction: Direction
    verdict: Verdict
    summary: str  # it leads with the fault, if there is one
    concern: int = 0  # the lower, the more it matters
    no_gradient: bool = False
    shipped: bool = False
    old_judge: bool = False

    @property
    def extreme(self) -> bool:
        return is_extreme(self.concern)


class Brief(NamedTuple):
    """What a matrix needs of a cell."""

    op: str
    dtype: Dtype
    direction: Direction
    target: Target
    mark: Mark


class Row(Model):
    op: str
    dtype: Dtype
    cells: list[Mark]

    @property
    def worst(self) -> Mark:
        return min(self.cells, key=lambda mark: mark.concern)


class Matrix(Model):
    """The most harmful faults come first, then other problems, then ops by name."""

    targets: dict[str, Target]
    rows: list[Row]
    total: int  # ops on all pages
    offset: int
    limit: int
    counts: dict[Verdict, int]  # cells on all pages
    no_gradient: int = 0  # backward cells of ops that have none, which `counts` leaves out
    hidden: int = 0  # ops that `hide_extreme` left out
    without_kernel: int = 0  # fp8 rows that are unsupported throughout, left out as they are many
    untested: list[str] = []  # archs that were asked for, and have no such result
    near: bool = False  # no op holds what was searched for, and these are spelt nearly so
    policy: str
    shipped: bool = False  # some of its cells shipped with opmatrix


def concern(judgement: Judgement) -> int:
    """Sorts faults by their harm, then faults that need extreme inputs, then other problems.

    It is one number so that a database can keep it. To have no gradient is no problem.
    """
    if not judgement.verdict.faulty:
        return (Verdict.VALID if judgement.no_gradient else judgement.verdict).rank
    band = _STEPS if judgement.extreme else 2 * _STEPS
    return -band - round(harm.weight(judgement.harm) * (_STEPS - 1))


def is_extreme(its_concern: int) -> bool:
    return -2 * _STEPS < its_concern < 0


def brief(cell: Cell, policy: Policy) -> Brief:
    said = cell.judge(policy)
    mark = Mark(
        target=cell.target.key,
        direction=cell.direction,
        verdict=said.verdict,
        summary=reasons.of_cell(cell, said, policy),
        concern=concern(said),
        no_gradient=said.no_gradient,
        shipped=cell.provenance.shipped,
        old_judge=judges.is_old(cell.provenance.judge),
    )
    return Brief(cell.op, cell.dtype, cell.direction, cell.target, mark)
