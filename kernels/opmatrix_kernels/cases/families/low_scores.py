"""Attention whose scores are all very low: a padded tail outweighs the real keys."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from opmatrix_kernels.cases.draws import Drawer, Spread
from opmatrix_kernels.cases.maker import BUDGET, CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.op import ANYTHING, Sample

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    samples = {} if maker.op.resizable else dict(maker.bases)
    for recipe in maker.recipes:
        for n in (67, 192):  # neither fills a tile of 128
            if not recipe.linear or n <= recipe.limit(BUDGET // 2):  # a batch need not be long
                with Recoverable():
                    samples[f"{recipe.variant} {n}"] = recipe.build(n)
    for name, sample in samples.items():
        if _like_attention(maker, sample):
            # Opposed first columns lower every score by 32 * 32, before scaling.
            yield CasePlan(name, partial(_opposed, maker, sample), size=32, easy=1, unit="offset")


def _like_attention(maker: CaseMaker, sample: Sample) -> bool:
    if maker.free(sample)[:3] != [0, 1, 2]:
        return False
    query, key = sample.tensors[:2]
    signed = maker.domain(0, query) == maker.domain(1, key) == ANYTHING
    return signed and query.ndim == key.ndim >= 2 and query.shape[-1] == key.shape[-1]


def _opposed(maker: CaseMaker, sample: Sample, drawer: Drawer, offset: float) -> Sample:
    def shift(position: int, x: Tensor) -> Tensor:
        if position > 1:
            return x
        spread = Spread("normal", 0, 1, first_column=-offset if position else offset)
        return drawer.tensor(x.shape, x.dtype, spread).requires_grad_(x.requires_grad)

    return maker.redrawn(sample, drawer).map(shift)
