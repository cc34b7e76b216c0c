"""Ways to make an op's inputs larger, found by trying them on the reference."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.cases.draws import Drawer, Spread
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.op import Sample, is_index
from opmatrix_kernels.ops.traits import PER_PRODUCT, Traits

Axes = dict[int, int]  # from a tensor's position to its axis that grows
_ATTEMPTS = 12
_EXPLOSIVE = 1 << 24  # work that a probe would take, going by the two before it
_STEEPEST = 4.5  # a higher power is an exponential in disguise


@dataclass(frozen=True)
class Probe:
    """What one run of the reference showed."""

    work: int
    produced: int  # elements of output
    traits: Traits


Prober = Callable[[str, Callable[[], Sample]], Probe | None]


@dataclass(frozen=True)
class Growth:
    variant: str
    build: Callable[[int], Sample]
    unit: str  # "length", "indices" or "ratio"
    smallest: int
    works: tuple[int, int, int]  # at 1, 2 and 4 times `smallest`
    traits: Traits  # at the last of those
    products: tuple[int, int, int]
    indexed: int = 0  # the length of the axis that grows, which integer inputs may index

    @property
    def linear(self) -> bool:
        first, second, third = self.works
        return third - second <= 2.2 * (second - first)

    def limit(self, budget: int) -> int:
        """The largest size whose work, extrapolated as a power, stays within `budget`."""
        limit = self._extrapolated(self.works, budget)
        # At the sizes probed, products can be too few to show in the work, yet grow faster.
        if self.products[0] < self.products[1] < self.products[2]:
            return min(limit, self._extrapolated(self.products, budget * PER_PRODUCT))
        return limit

    def _extrapolated(self, costs: tuple[int, int, int], budget: int) -> int:
        first, second, third = costs
        if not first < second < third or third >= budget:
            return 4 * self.smallest
        power = max(1.0, math.log2((third - second) / (second - first)))
        if power > _STEEPEST:
            return 4 * self.smallest
        growing = (third - second) / (1 - 2**-power)
        return int(4 * self.smallest * ((budget - third) / growing + 1) ** (1 / power))


def attempt(
    variant: str,
    build: Callable[[int], Sample],
    unit: str,
    smallest: int,
    probe: Prober,
    **more: int,
) -> Growth | None:
    probes: list[Probe] = []
    for n in (smallest, 2 * smallest, 4 * smallest):
        if len(probes) == 2 and probes[1].work ** 2 > _EXPLOSIVE * probes[0].work:
            return None
        found = probe(variant, partial(build, n))
        # With repeated indices an overwriting op has no one right answer.
        if found is None or (unit == "indices" and found.traits.overwrites):
            return None
        if unit == "ratio" and probes and found.produced <= probes[-1].produced:
            return None
        probes.append(found)
    first, second, third = probes
    works = (first.work, second.work, third.work)
    products = (first.traits.products, second.traits.products, third.traits.products)
    return Growth(variant, build, unit, smallest, works, third.traits, products, **more)


def from_recipe(variant: str, build: Callable[[int], Sample], probe: Prober) -> Growth | None:
    """A recipe may need a least size, or round its size up."""
    flat = None
    for smallest in (4, 16, 64, 256):
        if found := attempt(variant, build, "length", smallest, probe):
            if found.works[0] < found.works[1] < found.works[2]:
                return found
            flat = flat or found
    return flat


def along_axes(name: str, sample: Sample, probe: Prober) -> Iterator[Growth]:
    """Grow each axis in turn, with whichever axes of the other tensors must follow it."""
    tensors = sample.tensors
    if any(tensor.layout != torch.strided or not tensor.numel() for tensor in tensors):
        return
    covered: set[tuple[int, int]] = set()
    for position, tensor in enumerate(tensors):
        for axis, length in enumerate(tensor.shape):
            if (position, axis) in covered:
                continue
            # A size among the arguments, such as layer_norm's shape, may have to follow too.
            named = length > 1 and any(_is_number(x) and x == length for x in sample.leaves)
            choices = list(itertools.islice(_followers(tensors, position, axis), _ATTEMPTS))
            for renamed, axes in itertools.product((0, length) if named else (0,), choices):
                repeats = any(is_index(tensors[i]) for i in axes)
                growth = attempt(
                    f"{name}.{position}.{axis}",
                    partial(_resized, sample, axes, renamed),
                    "indices" if repeats else "length",
                    max(length, 4),
                    probe,
                    indexed=length,
                )
                if growth:
                    covered |= axes.items()
                    yield growth
                    break


def by_arguments(name: str, sample: Sample, probe: Prober) -> Iterator[Growth]:
    """Grow each number that sets the output's size: a resize, a padding, a count of steps."""
    for key, value in sample.arguments:
        numbers = value if isinstance(value, list | tuple) else [value]
        if numbers and all(map(_is_number, numbers)):
            build = partial(_renumbered, sample, key)
            if growth := attempt(f"{name}.{key}", build, "ratio", 3, probe):
                yield growth


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _followers(tensors: list[Tensor], position: int, axis: int) -> Iterator[Axes]:
    """The fullest choices come first: some kernels do not check that shapes agree."""
    leader = tensors[position]

    def options(i: int, tensor: Tensor) -> list[int | None]:
        if i == position:
            return [axis]
        aligned = axis - leader.ndim + tensor.ndim
        alike = [a for a, length in enumerate(tensor.shape) if length == leader.shape[axis]]
        alike.sort(key=lambda a: (a != aligned, a != axis))
        # Indices and values seldom share an axis, and where they must, the op checks it.
        return [None, *alike] if is_index(tensor) != is_index(leader) else [*alike, None]

    for choice in itertools.product(*itertools.starmap(options, enumerate(tensors))):
        yield {i: a for i, a in enumerate(choice) if a is not None}


def _resized(sample: Sample, axes: Axes, renamed: int, n: int) -> Sample:
    def grown(position: int, tensor: Tensor) -> Tensor:
        if position not in axes:
            return tensor
        axis, values = axes[position], host_copies.nearest(tensor)
        if is_index(tensor) and values.min() >= 0:
            shape = [n if a == axis else length for a, length in enumerate(tensor.shape)]
            spread = Spread("integers", int(values.min()), int(values.max()) + 1)
            return Drawer(f"index {position}", tensor.device.type).tensor(
                shape, tensor.dtype, spread
            )
        cycle = torch.arange(n, device=values.device) % tensor.shape[axis]
        longer = host_copies.placed(values.index_select(axis, cycle), tensor.device)
        return longer.requires_grad_(tensor.requires_grad)

    leaves = sample.map(grown).leaves
    return sample.with_leaves(
        [n if renamed and type(x) is int and x == renamed else x for x in leaves]
    )


def _renumbered(sample: Sample, key: int | str, n: int) -> Sample:
    def renumber(value: Any) -> Any:
        return type(value)(n) if _is_number(value) else [renumber(item) for item in value]

    args = tuple(renumber(x) if i == key else x for i, x in enumerate(sample.args))
    return Sample(args, {k: renumber(x) if k == key else x for k, x in sample.kwargs.items()})
