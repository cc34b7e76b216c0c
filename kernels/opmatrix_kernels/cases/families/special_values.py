"""Subnormals, signed zeros, infinities and signed NaN: flushed, dropped or turned into a number."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.op import Sample

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    tiny = format_of(maker.dtype).tiny
    kinds = {
        "subnormal": [0.75 * tiny, -0.375 * tiny],
        "zero": [-0.0, 0.0],
        "inf": [math.inf],
        "-inf": [-math.inf],
        "nan": [math.nan],
        "-nan": [-math.nan],
    }
    for name, sample in maker.for_values.items():
        for position in maker.free(sample)[: maker.arity or 1]:
            domain = maker.domain(position, sample.tensors[position])
            for kind, values in kinds.items():
                if allowed := [x for x in values if not (x < domain.low or x > domain.high)]:
                    make = partial(_sprinkled, maker, sample, position, allowed)
                    yield CasePlan(f"{name} {kind} in {position}", make)


def _sprinkled(
    maker: CaseMaker,
    sample: Sample,
    position: int,
    values: list[float],
    drawer: Drawer,
    size: float,
) -> Sample:
    def sprinkle(i: int, tensor: Tensor) -> Tensor:
        if i != position:
            return tensor
        flat = host_copies.nearest(tensor).flatten().clone()
        # A handful, so that most rows of a reduction still say something.
        every = max(7, flat.numel() // 6) | 1
        for start, value in enumerate(values):
            chosen = flat[min(flat.numel() - 1, 1 + start) :: every]
            chosen[:] = torch.tensor(value)
            if math.isnan(value) and math.copysign(1, value) < 0:  # a cast may drop its sign
                bits = chosen.view(getattr(torch, f"int{8 * flat.itemsize}"))
                bits |= torch.iinfo(bits.dtype).min
        return host_copies.placed(flat.view(tensor.shape), tensor.device).requires_grad_(
            tensor.requires_grad
        )

    return maker.redrawn(sample, drawer).map(sprinkle)
