"""The reference as an honest low-precision kernel might compute it: each step rounded."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.judge.allowances.stepwise import Arguments, Keywords, dense_tensors
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.numbers.randomness import Noise
from opmatrix_kernels.ops.aten import UNROUNDED, Kind, kinds_of, name_of
from opmatrix_kernels.private import OpOverload

Rounded = Callable[[Tensor], Tensor]


def at_random(
    dtype: torch.dtype, noise: Noise, times: float = 1, exact_too: bool = False
) -> Rounded:
    """About so many roundings, either way. A representable value has nothing to round."""
    format = format_of(dtype)
    unit, floor = times * format.unit, times * format.step / 2
    return partial(noise.misround, unit=unit, floor=floor, unless=None if exact_too else dtype)


def to_nearest(dtype: torch.dtype) -> Rounded:
    def rounded(x: Tensor) -> Tensor:
        narrow = x.to(dtype).double()
        # NaN from a step that leaves the dtype's range is a fault to report, and not rounding.
        return torch.where((narrow - x).abs_() < x.abs(), narrow, x)

    return rounded


class NarrowSteps:
    """Rounds the result of every ATen op that depends on the floating inputs.

    What comes from integers and constants alone (positions, counts, frequency tables) stays
    exact. Rounding it would excuse a kernel that keeps positions in bf16, where 257 is 256.
    """

    def __init__(self, dtype: torch.dtype, rounded: Rounded, scalars: bool = False) -> None:
        """With `scalars`, Python's numbers are rounded too."""
        self._dtype, self._rounded, self._scalars = dtype, rounded, scalars
        # By storage. Each result labels its own anew.
        self._constants: set[int] = set()
        self._spared: set[int] = set()
        self._sums: set[int] = set()

    def spare(self, inputs: Iterable[Tensor]) -> None:
        """Leave alone whatever depends on these."""
        self._spared.update(map(_storage, dense_tensors(*inputs)))

    def __call__(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        read = (x for name, x in kwargs.items() if name != "out")
        kinds, operands = kinds_of(func), dense_tensors(*args, *read)
        spared = bool(self._spared) and any(_storage(x) in self._spared for x in operands)
        if self._scalars and not spared:
            args = tuple(map(self._scalar, args))
            kwargs = {name: self._scalar(x) for name, x in kwargs.items()}
        if Kind.POINTWISE not in kinds:
            operands = [x for x in operands if x.is_floating_point() or x.is_complex()]
        data: list[Tensor] = []
        exact: list[Tensor] = []
        for x in operands:
            (data if self._is_data(x) else exact).append(x)
        centres = len(data) == 2 and name_of(func) == "sub" and _storage(data[1]) in self._sums
        result = func(*args, **kwargs)
        for made in dense_tensors(result):
            constant = not data or self._spreads_positions(made, data, exact)
            labels = (
                (self._constants, constant),
                (self._spared, spared),
                (self._sums, Kind.SUMS in kinds),
            )
            storage = _storage(made)
            for labelled, holds in labels:
                (labelled.add if holds else labelled.discard)(storage)
            made = torch.view_as_real(made) if made.is_complex() and not made.is_conj() else made
            rounds = made.dtype is torch.float64 and kinds.isdisjoint(UNROUNDED)
            if rounds and not (constant or spared or 0 in made.stride()):
                made.copy_(self._rounded(self._shifted(made, data[1]) if centres else made))
        return result

    def _shifted(self, centred: Tensor, mean: Tensor) -> Tensor:
        """Taking a mean from rounded values leaves the same remainder in each. So their roundings
        do not average out, and shift a row by up to one of its typical element."""
        shape = (1,) * (centred.ndim - mean.ndim) + mean.shape
        if not (axes := [i for i, n in enumerate(shape) if n < centred.shape[i]]):
            return centred
        size = centred.abs().nan_to_num_(0, 0, 0).mean(axes, keepdim=True)
        return centred + (self._rounded(size) - size) / 2

    def _is_data(self, tensor: Tensor) -> bool:
        floating = tensor.is_floating_point() or tensor.is_complex()
        return floating and _storage(tensor) not in self._constants

    def _spreads_positions(self, made: Tensor, data: list[Tensor], exact: list[Tensor]) -> bool:
        """An outer product of a few inputs with large positions, as in rotary angles."""
        if not exact or any(x.numel() >= made.numel() for x in data):
            return False
        countable = 2 ** format_of(self._dtype).bits
        numbers = (x for x in exact if x.dtype != torch.bool and not x.is_complex())
        return any(x.numel() > 1 and x.max() > countable for x in numbers)

    def _scalar(self, value: Any) -> Any:
        if not isinstance(value, float):
            return value
        return self._rounded(torch.tensor(value, dtype=torch.float64)).item()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
