"""All sizes and layouts drawn together: an axis of 0 or 1, a fast path, or two large axes."""

import itertools
from collections.abc import Iterator

from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, chance, designs
from opmatrix_kernels.cases.search.budgets import Budget
from opmatrix_kernels.cases.search.designs import having, largest, lean
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Sizes, Space

DEPTH = "standard"
_SHARE = 1 / 4
_DRAWS = 6


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    yield from budgets.planned(
        maker, Budget(cases=64 if maker.own else 40, work=1.5 if maker.own else 1), _points
    )
    if maker.own and not maker.only:  # PyTorch's own ops get such lengths from `long`
        yield from budgets.planned(maker, Budget(cases=16, work=1.5), _alone)
    if (maker.own or maker.device == "cuda") and not (maker.only or maker.op.arity):
        yield from budgets.planned(maker, Budget(cases=2, work=0.5), _past_the_grid)


def _points(maker: CaseMaker, space: Space) -> Iterator[Point]:
    designed = (_tiny, _aligned, _pairs, _numbers)
    kinds = [(Point(space, sizes) for sizes in kind(maker, space)) for kind in designed]
    drawn = chance.anywhere(maker, space, budgets.most(maker, space, _SHARE))
    streams = [*kinds, itertools.islice(drawn, _DRAWS), designs.shared_with_tails(Point(space))]
    # The budget may end after a few points of each space, so each starts with another kind.
    first = list(maker.spaces).index(space.name) % len(streams)
    return budgets.in_turn(streams[first:] + streams[:first])


def _tiny(maker: CaseMaker, space: Space) -> Iterator[Sizes]:
    for size, i in itertools.product((1, 0), designs.axes(space)):
        if size != space.start[i]:
            yield having(space, space.start, {i: size})


def _aligned(maker: CaseMaker, space: Space) -> Iterator[Sizes]:
    """Whole tiles on every axis, or on the last few."""
    axes = designs.axes(space)
    for chosen in (axes, axes[-2:]):
        choices = (dict.fromkeys(chosen, n) for n in (256, 128, 64, 32, 16))
        yield from largest(maker, space, lean(maker, space), choices, 4 * _SHARE)
    for i in axes:
        yield from largest(maker, space, space.start, ({i: n} for n in (1024, 256, 128)), _SHARE)


def _pairs(maker: CaseMaker, space: Space) -> Iterator[Sizes]:
    for i, j in reversed(list(itertools.combinations(designs.axes(space), 2))):
        # Past a tile of 128 on both, if at all possible.
        choices = [{i: m, j: n} for m, n in ((1027, 515), (515, 259), (259, 131))]
        roomy = largest(maker, space, lean(maker, space), choices, 2 * _SHARE)
        choices = [{i: m, j: n} for m, n in ((135, 131), (71, 67))]
        tight = largest(maker, space, lean(maker, space), choices, 1.5 if maker.own else 2 * _SHARE)
        yield from itertools.islice(itertools.chain(roomy, tight), 1)


def _alone(maker: CaseMaker, space: Space) -> Iterator[Point]:
    """Each axis past the windows and blocks that kernels have."""
    lengths = (8209, 4099, 2053, 1091)
    dear: list[Sizes] = []
    narrow, roomy = designs.backdrops(maker, space, 1)[0], lean(maker, space, 1)
    for i in designs.axes(space):
        if not space.separable(i):
            longest = largest(maker, space, narrow, ({i: n} for n in lengths), 2 * _SHARE)
            fitting = list(largest(maker, space, roomy, [{i: lengths[-1]}]))
            yield from (Point(space, sizes) for sizes in (*longest, *fitting))
            # Where the cost is quadratic, it takes this much to get past 1,024.
            dear += () if fitting else largest(maker, space, roomy, [{i: lengths[-1]}], 24)
    yield from (Point(space, sizes, grad=0) for sizes in dear)


def _past_the_grid(maker: CaseMaker, space: Space) -> Iterator[Point]:
    """Two of a launch grid's three sides end at 65,535."""
    for i in filter(space.separable, designs.axes(space)):
        narrow = designs.backdrops(maker, space, 1)[0]
        yield from (Point(space, x) for x in largest(maker, space, narrow, [{i: 65_539}]))


def _numbers(maker: CaseMaker, space: Space) -> Iterator[Sizes]:
    for i in designs.numbers(space):
        choices = (designs.with_number(space, i, n) for n in (131, 33, 9))
        yield from largest(maker, space, space.start, choices, _SHARE)
