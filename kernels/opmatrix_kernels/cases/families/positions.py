"""Positions above 256: an index, coordinate or count is kept in the narrow dtype."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opmatrix_kernels.cases.draws import Drawer, Spread
from opmatrix_kernels.cases.growth import Growth
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.op import Sample

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    # Well past the last integer that the dtype counts to.
    n = min(4 * 2 ** format_of(maker.dtype).bits, 8192) - 23
    for growth in maker.growths:
        if growth.unit == "indices" or (maker.arity and growth not in maker.recipes):
            continue
        plan = maker.grown(growth, n)
        yield plan
        if not growth.traits.overwrites and any(
            map(partial(_indexes, growth), growth.build(4).tensors)
        ):
            yield replace(plan, variant=f"{plan.variant} far", make=partial(_far, growth, plan))


def _indexes(growth: Growth, tensor: Tensor) -> bool:
    """Whether the tensor may hold indices into the axis that grows."""
    integers = tensor.dtype == torch.int64 and tensor.numel() > 0
    values = host_copies.nearest(tensor)
    return integers and 0 <= int(values.min()) <= int(values.max()) < growth.indexed


def _far(growth: Growth, plan: CasePlan, drawer: Drawer, n: float) -> Sample:
    anywhere = Spread("integers", 0, n)
    return plan.make(drawer, n).map(
        lambda _, x: drawer.tensor(x.shape, x.dtype, anywhere) if _indexes(growth, x) else x
    )
