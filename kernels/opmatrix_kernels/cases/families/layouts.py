"""Strided, offset, expanded and channels-last inputs and gradients: read as if contiguous."""

from collections.abc import Iterator
from functools import partial

from opmatrix_kernels.cases.draws import Drawer, Layout
from opmatrix_kernels.cases.layouts import LAYOUTS
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.op import Sample

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    for name, sample in maker.shapes.items():
        rank = max(tensor.ndim for tensor in sample.tensors)
        kinds = [x for x in LAYOUTS if rank >= {"channels-last": 3, "transposed": 2}.get(x, 1)]
        for kind, other in zip(kinds, kinds[1:] + kinds[:1], strict=True):
            laid_out = partial(_laid_out, maker, sample, LAYOUTS[kind])
            # They differ, since the same mistake in reading both would cancel out.
            yield CasePlan(f"{name} {kind} inputs", laid_out, upstream_layout=LAYOUTS[other])
            # A kernel that refuses such inputs must still meet such a gradient.
            if maker.own or maker.only or maker.ledger.has_refused("layouts"):
                plain = partial(_laid_out, maker, sample, None)
                yield CasePlan(f"{name} {other} gradient", plain, upstream_layout=LAYOUTS[other])


def _laid_out(
    maker: CaseMaker, sample: Sample, layout: Layout | None, drawer: Drawer, size: float
) -> Sample:
    return maker.redrawn(sample, drawer, layout=layout)
