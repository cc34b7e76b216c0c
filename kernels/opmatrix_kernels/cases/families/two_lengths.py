"""A long axis that becomes another long one: a position times a length wraps in 32 bits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, designs
from opmatrix_kernels.cases.search.budgets import Budget
from opmatrix_kernels.cases.search.designs import largest, lean
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space
from opmatrix_kernels.ops.aten import Kind

DEPTH = "standard"
# An input's length and an output's. A loop that starts at a wrapped index can run for minutes, so
# the first pair only just passes 2^31, and few positions wrap. The second passes 2^32.
_NEAR, _FAR = (50_021, 43_003), (100_003, 65_539)
# These work out their positions in floating point, which rounds at such lengths but cannot wrap.
_ROUNDING = {Kind.INTERPOLATES, Kind.LOCATES, Kind.RESAMPLES}


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    for lengths in (_FAR,) if maker.only else (_NEAR, _FAR):  # a replay states its own sizes
        for plan in budgets.planned(maker, Budget(cases=4, work=1), partial(_points, lengths)):
            yield replace(plan, host_decides=True)


def _points(lengths: tuple[int, int], maker: CaseMaker, space: Space) -> Iterator[Point]:
    assert space.trace
    # A product's lengths multiply its work too.
    if space.products or space.trace.traits.kinds & _ROUNDING:
        return
    for before, after in designs.resizings(space):
        # With one dial for both, the op has a ratio of its own, which might land anywhere.
        if before != after or lengths == _FAR:
            choice = {after: lengths[1]} | {before: lengths[0]}
            for sizes in largest(maker, space, lean(maker, space, 1), [choice], 1.5):
                yield Point(space, sizes)
