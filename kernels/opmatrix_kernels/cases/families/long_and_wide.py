"""A long sum beside a wide axis, or a wide window: another kernel runs, and its sums stall."""

import itertools
from collections.abc import Iterator

from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, designs
from opmatrix_kernels.cases.search.budgets import Budget
from opmatrix_kernels.cases.search.designs import largest, lean
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    return budgets.planned(maker, Budget(cases=16, work=1.5), _points)


def _points(maker: CaseMaker, space: Space) -> Iterator[Point]:
    for image, window in itertools.islice(designs.windows(space), 1):
        choices = ({image: 2 * n, window: n} for n in (701, 131))
        for sizes in largest(maker, space, lean(maker, space), choices, 1 / 4):
            yield Point(space, sizes, "same sign", lead=window)
    for i in () if space.is_product else designs.numbers(space):
        choices = (designs.with_number(space, i, n) for n in (4099, 1031, 701, 67, 29))
        for sizes in largest(maker, space, lean(maker, space, 1), choices):
            yield Point(space, sizes, "same sign", lead=i)
    yield from budgets.in_turn(_beside(maker, space, i) for i in designs.summed(space))


def _beside(maker: CaseMaker, space: Space, long: int) -> Iterator[Point]:
    if maker.own and not space.separable(long):  # a sum that is rounded only after each block
        narrow = designs.backdrops(maker, space, 1)[0]
        for sizes in largest(maker, space, narrow, [{long: 16_411}, {long: 8209}], 1 / 2):
            yield Point(space, sizes, "same sign", lead=long)
    for wide in reversed(designs.axes(space)):
        if wide != long:
            choices = (
                {long: m, wide: n} for m, n in ((8209, 256), (4099, 136), (2053, 72), (1543, 40))
            )
            for sizes in largest(maker, space, designs.backdrops(maker, space)[0], choices, 1 / 2):
                yield Point(space, sizes, "same sign", lead=long)
