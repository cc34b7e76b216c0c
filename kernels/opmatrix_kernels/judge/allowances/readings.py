"""Allowances for other things that the same call may mean."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opmatrix_core.nouns import DIRECTIONS
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.allowances.table import Answer, Variant, allowance
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.numbers.precision import FLOAT32
from opmatrix_kernels.ops.aten import MULTIPLYING
from opmatrix_kernels.oracle.float64 import SMALL, Values


@allowance("scalars", narrow=True, reading=True, wait=2)
def scalars(case: Reruns) -> Iterator[Variant]:
    """Python's numbers and tensors with no axes may be rounded, as type promotion does."""
    yield Variant(case.with_scalars_rounded(), literal=True)


@allowance("flushed-subnormals", reading=True, wait=2)
def flushed_subnormals(case: Reruns) -> Iterator[Answer]:
    """Subnormals may be flushed to zero where that is declared, and in a matrix product."""
    tiny = format_of(case.dtype).tiny
    multiplies = case.traits.kinds & MULTIPLYING and tiny == FLOAT32.tiny
    if not (case.op.flushes_subnormals or multiplies):
        return

    def flush(x: Tensor) -> Tensor:
        return torch.where(x.abs() < tiny, x * 0, x) if x.dtype is torch.float64 else x

    # A library may flush what it reads, what it writes, or both, and on one path only.
    yield Answer(case.run(case.rounded(flush), change=lambda _, x: flush(x)), between=True)
    yield Answer(case.run(case.rounded(flush)), between=True)

    def anywhere_below(got: Tensor, expected: Tensor) -> Tensor:
        if expected.dtype is not torch.float64:
            return expected
        got = got.to(expected).nan_to_num(0)
        if multiplies:  # so may the terms of a sum be, which a result that is normal then lacks
            return got.clamp(expected - 2 * tiny, expected + 2 * tiny)
        return torch.where(expected.abs() < tiny, got.clamp(-tiny, tiny), expected)

    both = (map(anywhere_below, case.got.of(d), case.expected.of(d)) for d in DIRECTIONS)
    yield Answer(Values(*map(list, both)))


@allowance("own-semantics", reading=True, wait=2)
def own_semantics(case: Reruns) -> Iterator[Answer]:
    """Another library may differ from PyTorch in float64 too, by its own semantics."""
    if case.op.own_semantics:
        yield Answer(case.run(sample=case.native, fn=case.op.fn))


@allowance("other-device", reading=True, wait=2)
def other_device(case: Reruns) -> Iterator[Answer]:
    """Float64 may differ between the CPU and the GPU, and a kernel may agree with either."""
    affordable = case.traits.elements <= 8 * SMALL  # for the CPU
    on_card = any(tensor.is_cuda for tensor in case.native.tensors)
    if affordable and on_card and not case.host_decides:
        yield Answer(case.run(sample=case.native, device=None if case.first.device else "cpu"))
