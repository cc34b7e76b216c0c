"""How much each family may spend on an op. It is counted in work, so that runs repeat."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from opmatrix_core.outcomes import Case
from opmatrix_core.workloads import Call
from opmatrix_kernels.cases.maker import BUDGET, CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import excerpts
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space

T = TypeVar("T")

_OWN = 4  # times as much for a user's kernel, which is one op and not one of 700
_SIMPLE = 4  # times less for an op that only moves values, or maps them one by one
_COMPILING = 8  # times fewer cases for a library that compiles each shape
_PLANNING = 3  # and for an op that cuDNN plans for each shape


@dataclass(frozen=True)
class Budget:
    """For an ordinary op of PyTorch. A card gets no more: it is the allowances that take time."""

    cases: int
    work: float  # in units of `BUDGET`


def most(maker: CaseMaker, space: Space, share: float = 1) -> float:
    """The work that one case may take."""
    own = space.trace.cost.work(maker.device) if space.trace and not space.call else 0
    return max(share * BUDGET / (_SIMPLE if maker.op.arity else 1), 2 * own)


def planned(
    maker: CaseMaker, budget: Budget, choose: Callable[[CaseMaker, Space], Iterable[Point]]
) -> Iterator[CasePlan]:
    """A family's plans: the spaces take turns with their points, until the budget is spent."""
    if maker.only:
        return replayed(maker, maker.only)
    spaces = [space for space in maker.spaces.values() if space.dials]
    simple = maker.op.arity or all(x.trace and x.trace.traits.exact for x in spaces)
    cases = budget.cases // (_COMPILING if maker.borrowed else 2 if simple else 1)
    cases //= _PLANNING if is_planned(maker, spaces) and not maker.own else 1
    work = budget.work * BUDGET * (_OWN if maker.own else 1 / _SIMPLE if maker.op.arity else 1)
    points = in_turn(choose(maker, space) for space in spaces)
    return (point.plan(maker) for point in afforded(maker, points, max(1, cases), work))


def is_planned(maker: CaseMaker, spaces: Iterable[Space]) -> bool:
    """A convolution or attention on a card, where each new shape takes a good part of a second."""
    steps = (space.products for space in spaces)
    return maker.device == "cuda" and any("convolution" in x or len(x) > 1 for x in steps)


def afforded(maker: CaseMaker, points: Iterable[Point], cases: int, work: float) -> Iterator[Point]:
    """The last case may overdraw, so that the first is never too large."""
    shapes = set()
    for point in unique(points):
        shape = point.space.name, point.sizes, point.layout, point.grad
        paid = maker.borrowed and shape in shapes  # other values take no other compile
        if (cases <= 0 and not paid) or work <= 0:
            maker.ledger.left_out[maker.family] += 1
        elif cost := point.space.cost(point.sizes):
            judged = min(cost.work(maker.device), excerpts.most(maker, point.space))
            cases, work = cases - (not paid), work - judged
            shapes.add(shape)
            yield point


def replayed(maker: CaseMaker, case: Case) -> Iterator[CasePlan]:
    """Nothing where this build has no such space, or finds other dials in it."""
    name = case.variant.partition("|")[0]
    call = case.call and Call.model_validate_json(case.call)
    if space := maker.space_of(call, name) if call else maker.spaces.get(name):
        point = Point.of(space, case.variant)
        if not point.sizes or len(point.sizes) == len(space.dials):
            yield point.plan(maker)


def in_turn(streams: Iterable[Iterable[T]]) -> Iterator[T]:
    rounds = itertools.zip_longest(*streams)
    return (item for item in itertools.chain.from_iterable(rounds) if item is not None)


def unique(points: Iterable[Point]) -> Iterator[Point]:
    seen: set[Point] = set()
    for point in points:
        if point not in seen:
            seen.add(point)
            yield point
