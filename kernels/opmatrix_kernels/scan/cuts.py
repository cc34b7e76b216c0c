"""Cut a call that is too large for the oracle down to some rows of a result, and their inputs.

Which axes may be cut is found by trying them, once for each op and set of shapes.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.oracle import float64
from opmatrix_kernels.scan.piece import BYTES_PER_ELEMENT, ends, most
from opmatrix_kernels.scan.routines import Aten, signature

_ATTEMPTS = 32
_READINGS = 8  # of one axis, where several inputs' axes have its length
_QUICK = 1 << 26  # bytes: a choice that leaves less than this is tried first


@dataclass(frozen=True)
class _Cut:
    axis: int  # of the result
    inputs: dict[int, int]  # from a tensor's position to its axis that follows


_FOUND: dict[Hashable, tuple[_Cut, ...] | None] = {}


def cost(op: Aten, sample: Sample, results: Sequence[Tensor]) -> int:
    elements = sample.size + sum(x.numel() for x in results) + op.hidden_elements(sample)
    return elements * BYTES_PER_ELEMENT


def cut_down(
    op: Aten, sample: Sample, position: int, result: Tensor, memory: int
) -> tuple[Sample, Tensor] | None:
    """Returns a part of the call that fits in `memory` and gives the same values, if any does."""
    search = _Search(op, sample, position, result)
    key = op, signature(sample), position, memory.bit_length()
    if key not in _FOUND:
        _FOUND[key] = search.best(memory)
    if (cuts := _FOUND[key]) is None or search.cost(cuts, 2) > memory:
        return None
    return _cut(sample, result, cuts, most(max(result.shape), search.within(cuts, memory)))


class _Search:
    def __init__(self, op: Aten, sample: Sample, position: int, result: Tensor) -> None:
        self._op, self._sample, self._position, self._result = op, sample, position, result

    def best(self, memory: int) -> tuple[_Cut, ...] | None:
        axes = [axis for axis, length in enumerate(self._result.shape) if length > 1]
        if Kind.POINTWISE in self._op.kinds or Kind.CASTS in self._op.kinds:
            return tuple(_Cut(axis, self._broadcast(axis)) for axis in axes)
        costly = []
        tried = 0
        for chosen in self._choices(axes):
            if (cost := self.cost(chosen, 2)) > min(memory, _QUICK):
                costly += [chosen] * (cost <= memory)
            elif self._independent(chosen):
                return chosen
            elif (tried := tried + 1) == _ATTEMPTS:
                break
        costly.sort(key=lambda chosen: self.cost(chosen, 2))
        return next(filter(self._independent, costly[:_ATTEMPTS]), None)

    def cost(self, cuts: Sequence[_Cut], kept: int) -> int:
        def size(tensor: Tensor, axes: list[int]) -> int:
            lengths = (min(n, kept) if a in axes else n for a, n in enumerate(tensor.shape))
            return torch.Size(lengths).numel()

        inputs = (size(x, _axes(cuts, i)) for i, x in enumerate(self._sample.tensors))
        return (sum(inputs) + size(self._result, [cut.axis for cut in cuts])) * BYTES_PER_ELEMENT

    def within(self, cuts: Sequence[_Cut], memory: int) -> Callable[[int], bool]:
        return lambda kept: self.cost(cuts, kept) <= memory

    def _broadcast(self, axis: int) -> dict[int, int]:
        aligned = (
            (i, axis - self._result.ndim + x.ndim) for i, x in enumerate(self._sample.tensors)
        )
        return {i: own for i, own in aligned if own >= 0}

    def _choices(self, axes: list[int]) -> Iterator[tuple[_Cut, ...]]:
        """Yields cuts of up to three axes. It is lazy, since an early choice usually works."""
        earlier: list[tuple[_Cut, ...]] = [()]
        for axis in axes:
            bases = [chosen for chosen in earlier if len(chosen) < 3]
            for cut in itertools.islice(self._cuts_along(axis), _READINGS):
                for chosen in bases:
                    earlier.append((*chosen, cut))
                    yield earlier[-1]

    def _cuts_along(self, axis: int) -> Iterator[_Cut]:
        """The choices of input axes whose shapes work out."""
        shapes = self._sample.map(lambda _, x: torch.empty_like(x, device="meta"))
        shapes = shapes.with_leaves(
            [torch.device("meta") if isinstance(x, torch.device) else x for x in shapes.leaves]
        )
        shape = torch.empty_like(self._result, device="meta")
        for inputs in itertools.islice(self._followers(axis), _ATTEMPTS):
            cut, fits = _Cut(axis, inputs), False
            with Recoverable():
                part, value = _cut(shapes, shape, [cut], min(2, shape.shape[axis] - 1))
                fits = self._op.defined(part)[self._position].shape == value.shape
            if fits:
                yield cut

    def _independent(self, cuts: Sequence[_Cut]) -> bool:
        """Whether the last row comes out the same without the first, on values with no zeros."""
        with Recoverable():
            two, value = _cut(self._sample, self._result, cuts, 2)
            # On a GPU, an index that has lost its row would take the context down.
            indexed = any(not x.is_floating_point() and x.ndim for x in two.tensors)
            device = "cpu" if indexed else self._result.device.type
            generator = torch.Generator(device).manual_seed(0)
            two = calls.fresh(two.map(lambda _, x: x.contiguous()), torch.float64, device, False)
            for x in two.floats:
                x.uniform_(0.25, 1, generator=generator)
            with float64.by_definition(torch.float64), float64.Precise():
                both = self._op.defined(calls.fresh(two))[self._position]
                one, expected = _cut(two, both, cuts, 1)
                alone = self._op.defined(one)[self._position]
            fits = both.shape == value.shape and alone.shape == expected.shape
            return fits and torch.allclose(alone, expected, 1e-9, 1e-12, equal_nan=True)
        return False

    def _followers(self, axis: int) -> Iterator[dict[int, int]]:
        length = self._result.shape[axis]

        def options(x: Tensor) -> list[int | None]:
            aligned = axis - self._result.ndim + x.ndim
            alike = [a for a, n in enumerate(x.shape) if n == length]
            return [*sorted(alike, key=lambda a: (a != aligned, a != axis)), None]

        # Tensors of one shape mostly go together, as an input and its gradient do.
        tensors = self._sample.tensors
        shapes = {x.shape: options(x) for x in tensors}
        together = (
            dict(zip(shapes, one, strict=True)) for one in itertools.product(*shapes.values())
        )
        choices = (tuple(by_shape[x.shape] for x in tensors) for by_shape in together)
        seen = set()
        for choice in itertools.chain(choices, itertools.product(*map(options, tensors))):
            if choice not in seen and any(a is not None for a in choice):
                seen.add(choice)
                yield {i: a for i, a in enumerate(choice) if a is not None}


def _axes(cuts: Sequence[_Cut], position: int) -> list[int]:
    return [cut.inputs[position] for cut in cuts if position in cut.inputs]


def _cut(sample: Sample, result: Tensor, cuts: Sequence[_Cut], kept: int) -> tuple[Sample, Tensor]:
    value = ends(result, [cut.axis for cut in cuts], kept)
    part = sample.map(lambda i, x: ends(x, _axes(cuts, i), kept))
    # A backward op is told the shape of its result.
    args = (
        list(value.shape) if isinstance(x, list) and _is_shape(x, result) else x for x in part.args
    )
    return Sample(tuple(args), part.kwargs), value


def _is_shape(numbers: list[object], tensor: Tensor) -> bool:
    return all(type(n) is int for n in numbers) and numbers == list(tensor.shape)
