"""The in-place form, and `out=`: an input is read after it was written, or a result is not."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.op import NotApplicable, Op, Sample
from opmatrix_kernels.ops import calls

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    op = maker.op
    if op.fn is not op.reference:  # the other forms are PyTorch's, and not this library's
        return
    if op.in_place:
        written = partial(_in_place, op)
        yield from maker.called(" in place", replace(op, fn=written, in_place=written))
    for suffix, step in ((" out", 1), (" strided out", 2)) if op.takes_out else ():
        for plan in maker.called(suffix, replace(op, fn=partial(_into, op, step))):
            yield replace(plan, backward=False)


def _in_place(op: Op, first: Any, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    assert op.in_place
    plain = _plain(op, Sample((first, *args), kwargs))
    if not (isinstance(plain, Tensor) and isinstance(first, Tensor)) or (
        (plain.shape, plain.dtype) != (first.shape, first.dtype)
    ):
        raise NotApplicable("the result does not fit in the first argument")
    op.in_place(written := first.clone(), *args, **kwargs)
    return [written]


def _into(op: Op, step: int, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Into tensors that hold something else, so that an element which is not written shows."""
    sample = Sample(args, kwargs).map(lambda _, x: x.detach())
    plain = _plain(op, sample)

    def spoilt(like: Tensor) -> Tensor:
        filler = math.nan if like.is_floating_point() else 1
        return like.new_full((*like.shape, step), filler).select(-1, 0)

    out = spoilt(plain) if isinstance(plain, Tensor) else tuple(map(spoilt, plain))
    op.fn(*sample.args, **sample.kwargs, out=out)
    return calls.forward(lambda: out, Sample(()))


def _plain(op: Op, sample: Sample) -> Any:
    """The ordinary form's result, for its shapes and dtypes."""
    with torch.no_grad():
        copy = sample.map(lambda _, x: x.clone())
        return op.fn(*copy.args, **copy.kwargs)
