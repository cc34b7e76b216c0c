"""Halves that cancel: a partial sum that was rounded is vast beside the total."""

import itertools
from collections.abc import Iterator

from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, designs
from opmatrix_kernels.cases.search.budgets import Budget
from opmatrix_kernels.cases.search.designs import largest
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    return budgets.planned(maker, Budget(cases=16, work=1), _points)


def _points(maker: CaseMaker, space: Space) -> Iterator[Point]:
    for image, window in list(designs.windows(space))[-1:]:
        # The sum over channels at each place of the window is a partial sum too.
        channels = [i for i in designs.summed(space) if not any(space.output_axes(i))]
        choices = ({image: 64, window: 12} | dict.fromkeys(channels[:1], n) for n in (512, 128))
        for sizes in largest(
            maker, space, designs.lean_with_own_numbers(maker, space), choices, 1 / 3
        ):
            yield Point(space, sizes, "halves", lead=window)
    # Many results, so that the worst of them does not depend on the seed.
    summed = sorted(designs.summed(space), key=space.spreads)  # the result's own sums first
    for few, i in itertools.product(designs.backdrops(maker, space, 5), summed):
        choices = ({i: n} for n in (49_153, 16_386, 4098, 1026))
        for sizes in largest(maker, space, few, choices, 3 / 4 if maker.own else 1 / 3):
            yield Point(space, sizes, "halves", lead=i)
            if space.spreads(i):
                yield Point(space, sizes, "upstream halves", lead=i)
