"""The op's own samples: a fault here shows in everyday use."""

from collections.abc import Iterator
from functools import partial
from math import inf

from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.op import Sample

DEPTH = "quick"
_FIRST_SEED, _REDRAWN = 1000, 300  # cases


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    if maker.only and maker.only.call:
        return budgets.replayed(maker, maker.only)
    if maker.calls:
        return (Point(maker.space_of(call)).plan(maker, thorough=inf) for call in maker.calls)
    return (_given(maker, number, maker.seed) for number in range(len(maker.samples)))


def redrawn(maker: CaseMaker) -> Iterator[tuple[int, CasePlan]]:
    """The same samples under other seeds, each with its seed."""
    count = len(maker.samples)
    for seed in range(_FIRST_SEED, _FIRST_SEED + _REDRAWN // max(1, count)):
        yield from ((seed, _given(maker, number, seed)) for number in range(count))


def _given(maker: CaseMaker, number: int, seed: int) -> CasePlan:
    def make(drawer: Drawer, size: float) -> Sample:
        return maker.samples_at(seed)[number]

    return CasePlan(str(number), make, reseeded=partial(_given, maker, number))
