"""Other sizes of a user's inputs. Integer tensors, numbers and parameters stay as they are."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from opmatrix_kernels.cases import growth
from opmatrix_kernels.cases.growth import Growth, Probe
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.traits import Traits

Build = Callable[[int], Sample]
Accepts = Callable[[Sample], bool]

_AXES = 4
_SMALL = 1 << 13  # elements: the hundred or so cases that only vary values need no more
_SHORT = 32


def integers(sample: Sample) -> list[Tensor]:
    kinds = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    return [x for x in sample.tensors if x.dtype in kinds]


def spoken_for(sample: Sample) -> set[int]:
    """Lengths that another argument may state: as a number, as the last offset, or as counts."""
    totals = {int(n) for x in integers(sample) if x.numel() for n in (x.max(), x.sum())}
    return totals | {leaf for leaf in sample.leaves if type(leaf) is int and leaf > 2}


def free_axes(sample: Sample, own: int) -> list[tuple[int, int]]:
    """The axes that the search may set, among the first `own` tensors: the rest are parameters."""
    floats = [x for x in sample.tensors[:own] if x.ndim]
    # An axis of one is there to broadcast, unless it is a batch that every tensor has.
    batch = all(x.ndim == floats[0].ndim > 1 and x.shape.count(1) == 1 == len(x) for x in floats)
    kept, pinned = {0, *spoken_for(sample)} | (set() if batch else {1}), integers(sample)
    return [
        (position, axis)
        for position, x in enumerate(sample.tensors[:own])
        for axis, length in enumerate(x.shape)
        if length not in kept and not any(x is y for y in pinned)
    ]


def shrunk(sample: Sample, defined: Accepts) -> Sample:
    """Cut the longest axes of a large example, as far as the reference allows."""
    if integers(sample):  # they may point anywhere along an axis
        return sample
    lengths = {n for x in sample.tensors for n in x.shape} - spoken_for(sample)
    batches = lengths - {n for x in sample.tensors for n in x.shape[-2:]}
    for candidates, short in ((lengths, _SHORT), (batches, 2)):
        for length in sorted((n for n in candidates if n > short), reverse=True):
            if sample.size > _SMALL and defined(cut := _cut(sample, length, short)):
                sample = cut
    return sample


def along_axes(sample: Sample, defined: Accepts) -> dict[str, Build]:
    """A way to resize the example for each axis that the reference lets grow."""
    return {one.variant: one.build for one in itertools.islice(_growths(sample, defined), _AXES)}


def doubled(sample: Sample, defined: Accepts) -> list[Sample]:
    """The example with the first such axis twice as long, if there is one."""
    return [one.build(2 * one.indexed) for one in itertools.islice(_growths(sample, defined), 1)]


def _growths(sample: Sample, defined: Accepts) -> Iterator[Growth]:
    given = integers(sample)

    def probe(variant: str, make: Callable[[], Sample]) -> Probe | None:
        grown = make()
        untouched = all(x is y for x, y in zip(given, integers(grown), strict=True))
        return Probe(0, 0, Traits()) if untouched and defined(grown) else None

    kept = {1, *spoken_for(sample)}  # an axis of one is there to broadcast
    return (one for one in growth.along_axes("axis", sample, probe) if one.indexed not in kept)


def fitted(build: Build, accepted: Accepts) -> Build:
    """For a kernel that raises on some sizes: the nearest size that it takes."""

    @cache
    def size(n: int) -> int:
        def works(candidate: int) -> bool:
            state = torch.get_rng_state()
            try:
                return accepted(build(candidate))
            except Exception:  # the user's size function, too, may refuse a size
                return False
            finally:
                torch.set_rng_state(state)

        return next(filter(works, dict.fromkeys(_near(n))), n)

    return lambda n: build(size(n))


def _near(n: int) -> Iterator[int]:
    """Multiples of ever larger tiles, and then the powers of two from above n downwards."""
    yield from (n + -n % 2**power for power in range(9))
    yield from (2**power for power in range(n.bit_length(), 3, -1))


def _cut(sample: Sample, length: int, short: int) -> Sample:
    def cut(_: int, x: Tensor) -> Tensor:
        if x.layout != torch.strided:
            return x
        part = x.detach()[tuple(slice(short if n == length else None) for n in x.shape)]
        return part.clone().requires_grad_(x.requires_grad)

    return sample.map(cut)
