"""The calls of real training steps, at their own shapes and strides: a model's own kernels."""

from collections.abc import Iterator
from math import inf

from opmatrix_kernels.cases.maker import BUDGET, CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, called, chance, designs, exploring
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space

DEPTH = "standard"
_CUT = 3  # calls that a CPU gets, cut down to its budget
_LARGEST = 1 << 30


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    if maker.only:
        yield from budgets.replayed(maker, maker.only)
    elif maker.calls:  # `ordinary` has tried them on normal values
        for space in map(maker.space_of, maker.calls):
            yield from (point.plan(maker, thorough=inf) for point in _stressed(space))
    elif maker.ledger.sees_kernels:
        yield from exploring.lost(maker)
        spaces = called.shipped(maker) if exploring.allowed(maker) else []
        points = (Point(x) for x in spaces if x.trace and x.trace.cost.elements <= _LARGEST)
        reached = exploring.explore(maker, points)
        products = any(space.is_product for space in spaces)
        yield from exploring.picked(maker, reached, 128, (4000 if products else 6) * BUDGET)
    elif spaces := called.shipped(maker):
        limit = budgets.most(maker, spaces[0], 1 / 3)
        for space in spaces[:: -(-len(spaces) // _CUT)]:
            if space.dials and (sizes := chance.fitted(maker, space, list(space.start), limit)):
                yield Point(space, () if sizes == space.start else sizes).plan(maker)


def _stressed(space: Space) -> Iterator[Point]:
    if space.op.arity != 1 and space.trace and designs.summed(space):
        yield Point(space, values="whole halves" if space.is_product else "same sign")
