"""All 2^32 pairs of a binary op, forward, on a GPU: a fault in any corner of its range."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.spaces.traces import traced
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.numbers.formats import every_value
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.aten import FORMULAS

DEPTH = "exhaustive"
_ROWS = 4096  # 2^28 pairs at a time, or 2 GiB in float64


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    sample = maker.elementwise
    if maker.arity == 2 and maker.dtype.itemsize == 2 and maker.device == "cuda" and sample:
        values = every_value(maker.dtype, maker.device)
        plan = partial(CasePlan, backward=False, covers=len(values) ** 2, heavy=True)
        formula = formula_of(maker, sample)
        for number, rows in enumerate(values.split(_ROWS)):
            make = partial(_crossed, sample, rows.clone(), values)
            yield plan(str(number), make, formula=formula)


def formula_of(maker: CaseMaker, sample: Sample) -> str:
    """Empty unless the reference is one such call, on its operands as they are."""
    a = torch.tensor([[0.3], [7.1]], dtype=torch.float64)
    b = torch.tensor([[1.7, 0.9, 2.3]], dtype=torch.float64)
    with Recoverable():
        trace = traced(maker.op.reference, sample.map(lambda i, _: b if i else a), "cpu")
        (step,) = trace.steps[2:-1]
        if step.name in FORMULAS and getattr(torch, step.name)(a, b).equal(trace.outputs[0]):
            return FORMULAS[step.name]
    return ""


def _crossed(sample: Sample, rows: Tensor, columns: Tensor, drawer: Drawer, size: float) -> Sample:
    return sample.map(lambda position, _: columns[None, :] if position else rows[:, None])
