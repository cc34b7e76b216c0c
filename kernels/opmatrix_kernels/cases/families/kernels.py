"""Draws that reach a kernel which no other case has, on a GPU: a fault in one of thousands."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from opmatrix_kernels.cases.maker import BUDGET, CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, called, chance, designs, exploring, products
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space

DEPTH = "standard"
LAST = True  # a crash in another family starts the op again, and this is the dearest to repeat

_WIDTHS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768)
_REAL = 96 * BUDGET  # the work of a draw that is like a model's call
_PARENTS = 32  # shipped calls that draws start from
_FIRST = 16  # draws in the first round
_TWISTS = 8


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    if maker.only:
        yield from budgets.replayed(maker, maker.only)
        return
    yield from exploring.lost(maker)
    if not exploring.allowed(maker):
        return
    spaces = [x for x in maker.spaces.values() if x.dials and x.trusted]
    real = called.shipped(maker)
    effort = _effort(maker, [*spaces, *real], len(real))
    widths = budgets.in_turn(_widths(maker, space) for space in spaces[:3] if not maker.op.arity)
    swept = list(itertools.islice(widths, effort.widths))
    points = itertools.chain(swept, itertools.islice(_draws(maker, spaces, real), effort.draws))
    reached = exploring.until_nothing_is_new(maker, points, len(swept) + _FIRST)
    twists = budgets.afforded(maker, _twists(spaces, reached), _TWISTS, _TWISTS * BUDGET)
    yield from (point.plan(maker, thorough=exploring.FAILURES) for point in twists)
    yield from exploring.picked(maker, reached, effort.cases, effort.work * BUDGET)


class _Effort(NamedTuple):
    widths: int
    draws: int
    cases: int
    work: int  # in units of `BUDGET`


def _effort(maker: CaseMaker, spaces: list[Space], real: int) -> _Effort:
    """`real` counts its shipped calls. A user's kernel may compile for each shape."""
    product = any(space.is_product for space in spaces)
    if maker.own:
        return _Effort(8, 32, 16, 8)
    if budgets.is_planned(maker, spaces):
        return _Effort(0, min(150, 16 + 2 * real), 140, 2800) if product else _Effort(9, 12, 16, 12)
    if product:
        cases = min(750, 28 + 28 * real)
        return _Effort(0, 4 * cases + 40, cases, 20 * cases)
    return _Effort(40, 200, 40, 8) if real else _Effort(13, 60, 16, 2)


def _widths(maker: CaseMaker, space: Space) -> Iterator[Point]:
    """A kernel is most often chosen by the length of the last axis."""
    if (last := designs.innermost(space)) is not None:
        for n in sorted(_WIDTHS, key=lambda n: abs(n.bit_length() - 9)):
            yield from (
                Point(space, x) for x in designs.largest(maker, space, space.start, [{last: n}], 4)
            )


def _draws(maker: CaseMaker, spaces: list[Space], real: list[Space]) -> Iterator[Point]:
    """Where models call the op, most draws are like their calls."""
    parents = (x for x in real[:: len(real) // _PARENTS + 1] if x.dials)
    like_real = budgets.in_turn(chance.nearby(maker, x, _REAL, x.call) for x in parents)
    steered = products.steered(maker, spaces, _REAL)
    # A product is never cut to an excerpt, and an odd one may need the allowances.
    limits = ((x, budgets.most(maker, x, 1 / 2 if x.is_product else 4)) for x in spaces)
    anywhere = budgets.in_turn(chance.anywhere(maker, x, limit) for x, limit in limits)
    return budgets.in_turn([steered, like_real, steered, like_real, like_real, steered, anywhere])


def _twists(spaces: list[Space], reached: exploring.Reached) -> Iterator[Point]:
    """For each kind of kernel, a layout and a tail that its own draw did not have."""
    kinds: dict[tuple[Space, frozenset[str]], Point] = {}
    for point, kernels in reached.items():
        if point.space in spaces and not point.layout and not point.space.is_product:
            kinds.setdefault(
                (point.space, frozenset(exploring.kind(name) for _, name in kernels)), point
            )
    twists = (x for point in kinds.values() for x in designs.shared_with_tails(point))
    return iter(sorted(twists, key=lambda point: (point.grad, spaces.index(point.space))))
