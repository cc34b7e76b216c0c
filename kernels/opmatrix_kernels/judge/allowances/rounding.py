"""Allowances for roundings to the tested dtype."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.judge.allowances.narrow_steps import at_random
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.allowances.stepwise import (
    Arguments,
    Keywords,
    Opens,
)
from opmatrix_kernels.judge.allowances.table import ROUNDS, Variant, allowance
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.numbers.precision import FLOAT32
from opmatrix_kernels.ops import aten, calls
from opmatrix_kernels.ops.aten import Kind, kinds_of
from opmatrix_kernels.oracle.float64 import Values
from opmatrix_kernels.private import OpOverload

_FURTHER = 2.5  # below the strictest margin


@allowance("saved-output", narrow=True)
def saved_output(case: Reruns) -> Iterator[Variant]:
    """Backward may start from what forward saved, as it was rounded."""
    if case.backward:
        values = case.run(case.rounded(), backward_too=False, rounds_to=case.dtype)
        yield Variant(values and Values([], values.gradients), literal=True)
    if case.backward and case.op.fn is case.op.in_place:  # it has only its result left to save
        own = partial(case.run, backward_too=False, fn=case.op.fn)
        for number in range(ROUNDS // 8):
            rounded = case.rounded(at_random(case.dtype, case.noise) if number else None)
            values = _combined(lambda x, y, z: x - y + z, own(rounded), own(), case.expected)
            yield Variant(values and Values([], values.gradients))
    # These runs also take autograd's usual formulas, which differ under a dispatch mode.
    for _ in range(ROUNDS // 4 if case.dtype is not torch.float32 and case.backward else 0):
        values = _shaken(case, usual=True)
        yield Variant(values and Values([], values.gradients))

    if case.backward and case.traits.kinds >= {Kind.SOFTMAX, Kind.MULTIPLIES}:
        yield from map(Variant, _as_fused_attention(case))


def _as_fused_attention(case: Reruns) -> Iterator[Values | None]:
    """It saves its output and each row's log-sum-exp, and no weights."""
    tested, declared = case.dtype is torch.float32, case.precision.compute_format
    variances: dict[int, Tensor] = {}  # of the errors of the last product of each size

    def from_log_sum(func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        result = func(*args, **kwargs)
        if Kind.SOFTMAX in kinds_of(func) and result.numel():
            top = args[0].amax(args[1], keepdim=True).abs().nan_to_num_(0, 0, 0)
            result *= 1 + 4 * FLOAT32.unit * top * case.noise.like(result)
        return result

    def from_output(func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """A row's sum comes from the output, so it does not cancel the errors of its terms."""
        result = func(*args, **kwargs)
        if func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            unit = FLOAT32.unit * max(4, args[0].shape[-1] / 2)
            unit = max(unit, declared.unit if declared else 0)
            variances[result.numel()] = func(*(x.square() for x in args)) * unit**2
        elif func is torch.ops.aten._softmax_backward_data.default and result.numel() in variances:
            weights, axis = args[1:3]
            variance = variances[result.numel()].view(weights.shape) * weights
            error = variance.sum(axis, keepdim=True).sqrt_().nan_to_num_(0, 0, 0)
            result += weights * error * case.noise.like(error)
        return result

    for _ in range(ROUNDS if tested or declared else 0):
        runs = [case.run(from_output)]
        # In a narrow dtype, it is a fault if scores are so large that float32's rounding shows.
        runs += [case.run(from_log_sum, backward_too=False)] if tested else []
        values = _combined(
            lambda start, *rest: start + sum(x - start for x in rest), case.expected, *runs
        )
        yield values and Values([], values.gradients)


@allowance("steps", narrow=True)
def steps(case: Reruns) -> Iterator[Variant]:
    """Each step of the reference may be rounded, as when it runs op by op."""
    if case.dtype is not torch.float32:  # whose steps are those of `float32-inside`
        yield Variant(case.run(case.rounded(), rounds_to=case.dtype), literal=True)
        yield from (Variant(_shaken(case)) for _ in range(ROUNDS))


@allowance("fused-steps", narrow=True)
def fused_steps(case: Reruns) -> Iterator[Variant]:
    """A norm, a softmax, a loss or a scaled sum may round the steps of its formula."""
    fused = case.traits.sums or Kind.SCALES in case.traits.kinds or case.backward
    for _ in range(ROUNDS if fused and case.dtype is not torch.float32 else 0):
        values = _shaken(case, scales)
        if values and not case.opened:
            return
        yield Variant(values)


@allowance("written-out", narrow=True, wait=2)
def written_out(case: Reruns) -> Iterator[Variant]:
    """A kernel that spells out an activation, and is right in float64, may round its steps."""
    if case.dtype is torch.float32 or case.op.fn is case.op.reference or case.op.compiles:
        return
    fused: set[OpOverload] = set()
    called: set[OpOverload] = set()
    case.run(partial(_noted, fused))
    if not (
        fused and (own := case.run(partial(_noted, called), sample=case.native, fn=case.op.fn))
    ):
        return
    unit = format_of(case.dtype).unit

    def where_right(rounded: Tensor, precise: Tensor, expected: Tensor) -> Tensor:
        right = (precise.to(expected) - expected).abs() <= unit * expected.abs()
        return torch.where(right, rounded, expected)

    def opens(func: OpOverload, args: Arguments, kwargs: Keywords) -> bool:
        return scales(func, args, kwargs) or func in fused - called

    for _ in range(ROUNDS if fused - called else 0):
        # It may arrange the formula otherwise, and so round where PyTorch's steps are exact.
        values = _shaken(case, opens, exact_too=True)
        yield Variant(_combined(where_right, values, own, case.expected))


@allowance("terms", narrow=True)
def terms(case: Reruns) -> Iterator[Variant]:
    """Each term of a sum may be rounded, though not a partial sum."""
    mixed = not case.wide and any(map(case.precision.is_wide, case.sample.tensors))
    if case.dtype is torch.float32 or not (case.traits.sums or mixed):
        return
    unit, sizes = format_of(case.dtype).unit, None

    def changed(change: Callable[[Tensor], Tensor]) -> Values | None:
        spared = [case.wide and case.precision.is_wide(x) for x in case.sample.tensors]
        return case.run(change=lambda position, x: x if spared[position] else change(x))

    def capped(shaken: Tensor, size: Tensor, expected: Tensor) -> Tensor:
        cap = 2 * unit * torch.maximum(size, expected.abs().nan_to_num(0, 0, 0))
        return expected + (shaken - expected).clamp_(-cap, cap)

    # Shaking the inputs rounds every term, but moves coordinates and exponents too. So its effect
    # is capped by the size of an element's terms: what it loses when the inputs lose a large share.
    for _ in range(ROUNDS):
        shaken = changed(partial(case.noise.shake, unit=unit))
        if Kind.MARGINS in case.traits.kinds:  # a shrunk term is cut off, and so tells no size
            yield Variant(shaken and Values(shaken.outputs))
        values = _combined(capped, shaken, sizes, case.expected)
        if not (values and shaken and _agree(case, values, shaken)):
            shrunk = changed(lambda x: x * case.noise.like(x).abs())
            lost = _combined(_distance, shrunk, case.expected)
            sizes = _combined(torch.maximum, lost, sizes) or lost or sizes
            values = _combined(capped, shaken, sizes, case.expected)
        yield Variant(values)


def scales(func: OpOverload, args: Arguments, kwargs: Keywords) -> bool:
    """Whether the call is a sum with a product in it, such as a + alpha * b."""
    return Kind.SCALES in kinds_of(func) and aten.named(func, args, kwargs).get("alpha") != 1


def _shaken(
    case: Reruns, opens: Opens | None = None, usual: bool = False, exact_too: bool = False
) -> Values | None:
    """A run with each step rounded at random."""
    # A policy's margin is of no use at a kink, which a run either crosses or does not. So there the
    # steps move further, and their effect is scaled back. That on an integer or a code cannot be.
    floating = all(
        x.is_floating_point() and not format_of(x.dtype).quantised for x in case.expected.outputs
    )
    times = _FURTHER if case.traits.kinked and floating else 1
    unit = times * format_of(case.dtype).unit
    # A gradient is linear in the upstream, so shaking that stands for rounding each of its terms.
    upstream: calls.Upstream = {i: case.noise.shake(x, unit) for i, x in case.upstream.items()}
    step = case.rounded(at_random(case.dtype, case.noise, times, exact_too))
    values = case.run(
        step, opens=opens, backward_too=not usual, rounds_to=case.dtype, upstream=upstream
    )
    if times == 1:
        return values
    return _combined(lambda x, start: start + (x - start) / times, values, case.expected)


def _distance(one: Tensor, other: Tensor) -> Tensor:
    return (one - other).abs_().nan_to_num_(0, 0, 0)


def _agree(case: Reruns, one: Values, other: Values) -> bool:
    """At the elements that are still unexplained."""
    for (direction, position), at in case.open.items():
        ours, theirs = (x.of(direction)[position].flatten()[at].double() for x in (one, other))
        if not torch.allclose(ours, theirs, rtol=2.0**-30, atol=0):
            return False
    return True


def _noted(seen: set[OpOverload], func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    if kinds_of(func) == {Kind.POINTWISE}:
        seen.add(func)
    return func(*args, **kwargs)


def _combined(combine: Any, *runs: Values | None) -> Values | None:
    """Tensor by tensor. Integers and truth values, and tensors of another shape, are the last's."""
    whole = [run for run in runs if run]

    def one(*tensors: Tensor) -> Tensor:
        alike = all(x.shape == tensors[-1].shape and x.is_floating_point() for x in tensors)
        return combine(*(x.double() for x in tensors)) if alike else tensors[-1]

    if len(whole) < len(runs):
        return None
    outputs = itertools.starmap(one, zip(*(run.outputs for run in whole), strict=False))
    gradients = itertools.starmap(one, zip(*(run.gradients for run in whole), strict=False))
    return Values(list(outputs), list(gradients))
