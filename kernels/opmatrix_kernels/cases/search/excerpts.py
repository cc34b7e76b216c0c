"""Judge a call that is too large for the oracle, on an excerpt of its rows.

The op runs at full size, on copies of the excerpt. Rows from all over its result are compared, and
only those get an upstream gradient, so every gradient is that of the excerpt alone.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.spaces.recipe_space import RecipeSpace
from opmatrix_kernels.cases.spaces.space import ASKED, Sizes, Space
from opmatrix_kernels.cases.spaces.traces import Cost
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops import calls

# The most work that the oracle is given: for a shipped call, for any other case of a sweep, for a
# user's own call, and for a product on a card, which passes or fails there without an allowance.
_MOST = {"shipped": 1 << 19, "sweep": 1 << 21, "call": 1 << 24, "product": 1 << 27}
_BYTES = 200  # that the judge may need for each element of work
_UNCUT = 4  # times as much, where no axis can be cut further
# The most that the op itself is given: its bytes, and on a CPU the products of a minute or so.
_LARGEST = {"cpu": Cost(1 << 30, 1 << 35), "cuda": Cost(1 << 32, 1 << 46)}
# Primes, so that no tile or wrapped offset lands on a copy of the right row.
_KEPT = (1021, 251, 61, 13, 3, 1)
_TAIL = 16


def most(maker: CaseMaker, space: Space) -> int:
    """A kernel of the user's may have no sizes but large ones, and is never cut."""
    if space.is_product and maker.device == "cuda":
        return _MOST["product"]
    if space.call:
        return _MOST["call" if space.name == ASKED else "shipped"]
    return _MOST["product" if maker.own else "sweep"]


def bounded(
    maker: CaseMaker,
    plan: CasePlan,
    space: Space,
    sizes: Sizes,
    make: Callable[[Sizes, Drawer], Sample],
) -> CasePlan:
    """The plan, or one that judges an excerpt, or one that says why neither can be done."""
    device, cost = maker.device, space.cost(sizes)
    assert cost
    sizes = sizes or space.start
    kept = _kept(space, sizes, device, limit := most(maker, space))
    left = space.cost(kept) or cost
    largest = _LARGEST[device]
    runs = space.outline(sizes).size <= largest.elements and cost.products <= largest.products
    room = _UNCUT * limit
    if runs and space.name == ASKED and device == "cuda" and left.work(device) > room:
        # Long attention has no rows to spare. For a user's own call, it may have the whole card.
        room = torch.cuda.get_device_properties().total_memory // _BYTES
        plan = replace(plan, heavy=True)
    if not runs or left.work(device) > room:
        return replace(
            plan, excuse=f"too large to judge on {'a CPU' if device == 'cpu' else 'a card'}"
        )
    if kept == sizes:
        return plan
    whole = space.outline(sizes)
    cuts = [i for i, n in enumerate(sizes) if kept[i] < n]

    def fn(*args: Any, **kwargs: Any) -> list[Tensor]:
        def enlarged(position: int, x: Tensor) -> Tensor:
            own = x
            for i in cuts:
                for axis in space.dials[i].axes(position):
                    x = _rows(x, axis, kept[i], torch.arange(sizes[i], device=x.device) % kept[i])
            return x if x is own else _laid_out(x, whole.tensors[position].stride())

        outputs = calls.forward(maker.op.fn, Sample(args, kwargs).map(enlarged))
        for i in cuts:
            places = torch.tensor(_places(sizes[i], kept[i]), device=outputs[0].device)
            axes = space.output_axes(i)
            outputs = [_rows(x, a, sizes[i], places) for x, (a,) in zip(outputs, axes, strict=True)]
        return outputs

    def excerpt(drawer: Drawer, size: float) -> Sample:
        # An expanded tensor's gradient would all land on the one slice that it stores.
        return make(kept, drawer).map(lambda _, x: x.detach() if 0 in x.stride() else x)

    op = replace(maker.op, fn=fn)
    return replace(plan, make=excerpt, op=op, excerpt_of=whole, size=None, easy=None)


def _kept(space: Space, sizes: Sizes, device: str, limit: int) -> Sizes:
    """No more is cut than is needed, and last of all the axes that a gradient is summed over."""
    if isinstance(space, RecipeSpace):  # it may round its sizes, or derive offsets from them
        return sizes
    kept = list(sizes)
    separable = [i for i, dial in enumerate(space.dials) if dial.step == 1 and space.separable(i)]
    separable.sort(key=sizes.__getitem__, reverse=True)
    unsummed = [i for i in separable if not space.spreads(i)]
    for dials, lengths in ((unsummed, _KEPT[:-2]), (separable, _KEPT)):
        for length, i in itertools.product(lengths, dials):
            kept[i] = min(kept[i], length)
            if (cost := space.cost(tuple(kept))) and cost.work(device) <= limit:
                return tuple(kept)
    return tuple(kept)


def _places(length: int, kept: int) -> list[int]:
    """A copy of each row: the first and the last few, where tiles begin and end, then anywhere."""
    places = [row + kept * (row * 7919 % -((row - length) // kept)) for row in range(kept)]
    for place in range(length - min(_TAIL, -(-kept // 2)), length):
        places[place % kept] = place
    return places


def _rows(tensor: Tensor, axis: int, count: int, chosen: Tensor) -> Tensor:
    """Some of `count` equal parts along an axis. A part may be a group of heads."""
    parts = torch.unflatten(tensor, axis, (count, -1))
    return parts.index_select(axis, chosen).flatten(axis, axis + 1)


def _laid_out(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    if tensor.stride() == stride:
        return tensor
    stored = tensor[tuple(slice(None if step else 1) for step in stride)]
    steps = [step or 1 for step in stride]
    return stored.new_empty_strided(stored.shape, steps).copy_(stored).expand(tensor.shape)
