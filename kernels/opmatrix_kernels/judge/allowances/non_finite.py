"""The allowance for elements that mathematics gives no value to."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.judge.allowances.codes import leaned
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.allowances.stepwise import (
    Arguments,
    Keywords,
    dense_tensors,
    with_operands,
)
from opmatrix_kernels.judge.allowances.table import Answer, allowance
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.numbers.precision import FLOAT32
from opmatrix_kernels.numbers.quantizing import Leaning
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind, kinds_of
from opmatrix_kernels.oracle.float64 import Values
from opmatrix_kernels.private import OpOverload

_VAST = 2.0**200  # past every dtype under test, yet products of it are finite


@allowance("undefined", reading=True)
def undefined(case: Reruns) -> Iterator[Answer]:
    """An element that depends on infinity or NaN, and has no defined value, may hold anything."""
    results = (*case.expected.outputs, *case.expected.gradients, *case.sample.floats)
    largest = format_of(case.dtype).largest
    if all(x.is_floating_point() and (x.double().abs() <= largest).all() for x in results):
        return
    free = Values(_free_outputs(case), _free_gradients(case) if case.backward else [])
    if any(mask.any() for mask in (*free.outputs, *free.gradients)):
        outputs, gradients = (
            [
                torch.where(mask, got.to(mask.device).double(), expected.double())
                for mask, got, expected in zip(
                    free.of(d), case.got.of(d), case.expected.of(d), strict=False
                )
            ]
            for d in ("forward", "backward")
        )
        yield Answer(Values(outputs, gradients))


def _free_outputs(case: Reruns) -> list[Tensor]:
    def shaken(_: int, x: Tensor) -> Tensor:
        return case.noise.shake(x, FLOAT32.unit) if case.traits.sums else x

    free, spoilt = [], _in_spoilt_blocks(case)
    for position, (got, expected) in enumerate(
        zip(case.got.outputs, case.expected.outputs, strict=True)
    ):
        mask = torch.zeros_like(expected, dtype=torch.bool)
        if ("forward", position) not in case.open:
            pass
        elif not expected.is_floating_point():
            if other := case.run(_converting_otherwise, upstream={}):
                mask = other.outputs[position] != expected
        else:
            got, expected = got.to(expected.device).double(), expected.double()
            # A formula gives NaN for inf - inf or 0 * inf, where a kernel may know the limit.
            # It does for 0 / 0 too, which a kernel may miss where each 0 is a difference.
            if expected.isnan().any() and (
                other := case.run(_without_infinities, change=shaken, upstream={})
            ):
                limits = other.outputs[position].double()
                mask = expected.isnan() & ~limits.isnan() if limits.shape == mask.shape else mask
            # A sum that overflows may meet both infinities on its way, and so may a polynomial.
            if case.traits.sums or case.traits.calls > 1:
                mask = mask | (_overflows(case, expected) & ~got.isfinite())
            if all(x.isfinite().all() for x in map(Tensor.double, case.sample.floats)):
                mask = mask | ((expected.abs() > FLOAT32.largest) & got.isnan())
            if Kind.TRANSFORMS in case.traits.kinds:  # each FFT spreads them in its own way
                mask = mask | ~expected.isfinite()
        free.append(mask | spoilt[position] if spoilt else mask)
    return free


def _in_spoilt_blocks(case: Reruns) -> list[Tensor]:
    """A block format does not define the codes of a block that holds a NaN or an infinity."""
    if Kind.QUANTISES not in case.traits.kinds:
        return []
    one, other = (case.run(partial(leaned, Leaning(undefined=x)), upstream={}) for x in (1, 2))
    pairs = zip(one.outputs, other.outputs, strict=True) if one and other else ()
    return [~x.double().isclose(y.double(), 0, 0, equal_nan=True) for x, y in pairs]


def _free_gradients(case: Reruns) -> list[Tensor]:
    inputs = calls.differentiable(case.sample)
    free = [
        ~expected.isfinite()
        | (_overflows(case, expected) & ~got.to(expected).isfinite())
        | ~case.sample.tensors[position].detach().to_dense().to(expected).isfinite()
        for position, got, expected in zip(
            inputs, case.got.gradients, case.expected.gradients, strict=True
        )
    ]
    # No gradient is asked of an output that is undefined or overflows.
    lost = [~x.double().isfinite() | _overflows(case, x.double()) for x in case.expected.outputs]
    if not any(mask.any() for mask in lost):
        return free
    upstream = {i: x.masked_fill(lost[i].to(x.device), math.nan) for i, x in case.upstream.items()}
    if reached := case.run(upstream=upstream):
        free = [mask | x.isnan() for mask, x in zip(free, reached.gradients, strict=True)]
    # Nor of inputs that feed only such outputs, as the losers in a row whose maximum is NaN do.
    rest = {
        position: case.unexplained("backward", i) & ~free[i] for i, position in enumerate(inputs)
    }
    if any(mask.any() for mask in rest.values()) and _feed_only(case, rest, lost):
        free = [mask | more for mask, more in zip(free, rest.values(), strict=True)]
    return free


def _feed_only(case: Reruns, inputs: dict[int, Tensor], lost: list[Tensor]) -> bool:
    """Whether NaN in these elements leaves all the other outputs as they were."""

    def spoilt(position: int, x: Tensor) -> Tensor:
        if position not in inputs:
            return x
        return torch.where(inputs[position].to(x.device), math.nan, x.detach().double())

    after = case.run(sample=case.sample.map(spoilt), upstream={})
    return after is not None and all(
        new.shape == old.shape and bool((mask | new.double().isclose(old.double())).all())
        for new, old, mask in zip(after.outputs, case.expected.outputs, lost, strict=True)
        if old.is_floating_point()
    )


def _overflows(case: Reruns, expected: Tensor) -> Tensor:
    return expected.isfinite() & (expected.abs() > format_of(case.dtype).largest)


def _without_infinities(func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    return with_operands(func, args, kwargs, lambda x: x.nan_to_num(math.nan, _VAST, -_VAST))


def _converting_otherwise(func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """C does not say what becomes of a number that an integer type cannot hold."""
    result = func(*args, **kwargs)
    sources = [x for x in dense_tensors(*args) if x.is_floating_point()]
    for made in dense_tensors(result) if sources and Kind.STAYS in kinds_of(func) else ():
        if not (made.is_floating_point() or made.is_complex() or made.dtype is torch.bool):
            limits = torch.iinfo(made.dtype)
            whole = sources[0].double().trunc().to(made.device)
            held = (whole >= limits.min) & (whole < limits.max + 1.0)
            made.copy_(torch.where(held, made, ~made))
    return result
