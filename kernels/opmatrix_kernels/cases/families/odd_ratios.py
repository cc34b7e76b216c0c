"""Resampling at many ratios: a gradient goes to a neighbour of the element that was read."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opmatrix_core.outcomes import Case
from opmatrix_kernels.cases.draws import Drawer, Spread
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, designs
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.op import NotApplicable, Sample
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.oracle import float64

DEPTH = "standard"
_DRAWN = 96  # pairs of lengths for one axis
_MOST = 400  # cases
_WHOLE = Spread("integers", 1, 4)  # an upstream whose sums are exact in any order


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    """Forward may round a position on a boundary either way, so long as backward does the same."""
    spaces = list(maker.spaces.values())
    if not any(map(_only_resamples, spaces)):
        return
    if not maker.only_recipes:  # each rank, and each way to give the size, has its own arithmetic
        spaces = [maker.space_around(str(i), x) for i, x in enumerate(maker.samples)]
    streams = [
        _along(maker, space, *dials)
        for space in filter(_only_resamples, spaces)
        for dials in designs.resizings(space)
    ]
    yield from itertools.islice(budgets.in_turn(streams), _MOST)


def _along(maker: CaseMaker, space: Space, before: int, after: int) -> Iterator[CasePlan]:
    """The dials are those of one axis, in the input and in the output."""
    others = {dial: 2 for pair in designs.resizings(space) for dial in pair}
    for old, new in _lengths(random.Random(f"{space.name} {before}")):
        choice = others | {after: new} | {before: old}
        for sizes in designs.largest(maker, space, designs.lean(maker, space, 1), [choice]):
            # Half a step more gives the same length, but other positions.
            yield _plan(maker, Point(space, sizes), (new + 0.5) / old)


def _only_resamples(space: Space) -> bool:
    traits = space.trace and space.trace.traits
    alone = [x.requires_grad for x in space.sample.tensors] == [True]
    if not (traits and alone and Kind.RESAMPLES in traits.kinds and traits.calls == 1):
        return False
    return not space.op.trusts_gradient or _hands_back_all(space)


def _hands_back_all(space: Space) -> bool:
    """A user's reference may mean to scale, reverse or stop its gradient."""
    with Recoverable():
        run = float64.Reference.of(space.op.reference, space.sample, None)
        (gradient,) = run.gradients({0: torch.ones_like(run.outputs[0])})
        return float(gradient.sum()) == run.outputs[0].numel()
    return False


def _lengths(chance: random.Random) -> Iterator[tuple[int, int]]:
    """The ratios that have short cuts, and then some that put many positions on a boundary."""
    length = chance.randint(3, 9)
    yield from ((length, length), (length, 2 * length))
    for _ in range(_DRAWN):
        old, times = chance.randint(3, 31), chance.randint(1, 63)
        yield old * times, chance.randint((old + 1) // 2, 2 * old) * times


def _plan(maker: CaseMaker, point: Point, scale: float) -> CasePlan:
    follower, variant = _Follower(maker.op.fn), f"{point.variant} {scale:.4g}"
    case = Case(family=maker.family, variant=variant, seed=maker.seed)

    def make(drawer: Drawer, size: float) -> Sample:
        sample = point.make(drawer)
        if not maker.only_recipes:
            sample = sample.with_leaves([scale if type(x) is float else x for x in sample.leaves])
        if follower.sources is None:
            maker.watch(case, "forward")
            follower.learn(sample)
            maker.watch(case, "oracle")
        return sample

    op = replace(maker.op, reference=follower, own_semantics=False)
    return CasePlan(variant, make, upstream=_WHOLE, forward=False, op=op, trusted=True)


@dataclass
class _Follower:
    """A reference that reads the same elements as the kernel does."""

    kernel: Callable[..., Any]
    sources: Tensor | None = field(default=None, init=False)  # a flat index for each output

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        assert self.sources is not None
        (x,) = Sample(args, kwargs).tensors
        return x.flatten()[self.sources.to(x.device)]

    def learn(self, sample: Sample) -> None:
        """The kernel resamples the elements' own numbers, one digit at a time."""
        (x,) = sample.tensors

        def resampled(values: Tensor) -> Tensor:
            given = values.view(x.shape).to(x).requires_grad_()
            (result,) = calls.forward(self.kernel, sample.map(lambda *_: given))
            return result.detach().cpu().double()

        bits, numbers = format_of(x.dtype).bits, torch.arange(x.numel())
        shifts = range(0, x.numel().bit_length(), bits)
        digits = [resampled((numbers >> at) % (1 << bits)).long() << at for at in shifts]
        sources, values = torch.stack(digits).sum(0), x.detach().cpu().double().flatten()
        if not torch.equal(resampled(values), values[sources]):
            raise NotApplicable("it does more than to pick elements")
        self.sources = sources
