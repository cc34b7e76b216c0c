"""Allowances for float32, which is the best that a kernel works in."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opmatrix_kernels.judge.allowances.narrow_steps import at_random
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.allowances.rounding import scales
from opmatrix_kernels.judge.allowances.stepwise import (
    Arguments,
    Keywords,
    dense_tensors,
    in_range,
    with_operands,
    writable,
)
from opmatrix_kernels.judge.allowances.table import ROUNDS, Answer, Variant, allowance
from opmatrix_kernels.numbers.precision import FLOAT32
from opmatrix_kernels.numbers.randomness import Noise
from opmatrix_kernels.ops.aten import PRODUCTS, UNROUNDED, Kind, kinds_of, name_of, named
from opmatrix_kernels.private import OpOverload

# The roundings that a library's function may be off by. With the default margin that is 14 to 28
# ULP, and OpenCL allows its least accurate functions 16.
_APPROXIMATION = 6


@allowance("float32-too", reading=True, wait=1)
def float32_too(case: Reruns) -> Iterator[Answer]:
    """The reference is as far off in float32, which is no fault of the dtype."""
    doubles = any(x.dtype is torch.float64 for x in case.native.tensors)
    if case.dtype is not torch.float32 and not doubles:
        sample = case.sample if case.host_decides else case.native
        yield Answer(case.run(sample=sample, dtype=torch.float32), between=True)


@allowance("float32-inside", wait=3)
def float32_inside(case: Reruns) -> Iterator[Variant]:
    """Steps may be rounded to float32, functions approximated, and sums taken in any order."""
    step = partial(_step, case.noise, case.dtype is torch.float32)

    def moved(_: int, x: Tensor) -> Tensor:
        return case.noise.misround(x, 2 * FLOAT32.unit)

    # A fused op may arrange its formula otherwise, and so round an input that the steps do not.
    decides = case.traits.kinds & {Kind.DECIDES, Kind.PICKS, Kind.SELECTS}
    # A kernel gets Python's numbers as float32, and may take 1 - beta from those.
    leaves = case.sample.leaves
    narrowed = [float(np.float32(x)) if type(x) is float else x for x in leaves]
    rounded_numbers = case.sample.with_leaves(narrowed) if float in map(type, leaves) else None
    for number in range(ROUNDS):
        values = case.run(
            partial(step, (-1) ** (number // 2)),
            # A function that has a formula may also be approximated as a whole.
            opens=_opens if number % 4 != 2 else scales,
            # Now and then autograd's usual formulas, which differ under a dispatch mode.
            backward_too=number % 4 != 1,
            rounds_to=torch.float32,
            sample=rounded_numbers if number % 3 else None,
            change=moved if case.traits.sums and not decides else None,
            upstream={i: case.noise.shake(x, FLOAT32.unit) for i, x in case.upstream.items()},
        )
        yield Variant(values)


def _opens(func: OpOverload, args: Arguments, kwargs: Keywords) -> bool:
    return Kind.BASIC not in kinds_of(func) or bool(kwargs) or scales(func, args, kwargs)


def _step(
    noise: Noise, tested: bool, way: int, func: OpOverload, args: Arguments, kwargs: Keywords
) -> Any:
    """`tested` is whether float32 is the dtype under test. Places move by the sign of `way`."""
    kinds, unit = kinds_of(func), FLOAT32.unit
    if Kind.LOCATES in kinds:
        args = _relocated(noise, way, func, args)
    if Kind.RESAMPLES in kinds:
        args, kwargs = _rescaled(noise, func, args, kwargs)
    if not kinds.isdisjoint(UNROUNDED):
        return func(*args, **kwargs)
    if Kind.BASIC in kinds:
        result, rounded = func(*args, **kwargs), at_random(torch.float32, noise)
    elif Kind.POINTWISE in kinds or (func.namespace == "prims" and Kind.SUMS not in kinds):
        # It may be right for a neighbour of its argument, as exp is when it multiplies by log2(e).
        # A narrow dtype's inputs are too far apart for that to be an excuse.
        moved = partial(noise.misround, unit=unit) if tested else Tensor.detach
        result = with_operands(func, args, kwargs, moved)
        floor = _APPROXIMATION * FLOAT32.step / 2
        rounded = partial(noise.misround, unit=_APPROXIMATION * unit, floor=floor)
    else:
        result = _summed(noise, tested, func, args, kwargs)
        rounded = partial(noise.misround, unit=unit, floor=FLOAT32.step)
    for made in writable(result):
        made.copy_(torch.where(made.abs() > FLOAT32.largest, made * math.inf, rounded(made)))
    return result


def _summed(noise: Noise, tested: bool, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """In some order a partial sum is as large as all the terms' sizes together, and the roundings
    of those partial sums grow as the root of their number."""
    kinds, tensors = kinds_of(func), dense_tensors(*args)
    opaque = kinds.isdisjoint({Kind.SUMS, Kind.MULTIPLIES})
    longest = max((n for x in tensors for n in x.shape), default=1)
    length = max(map(torch.numel, tensors), default=1) if opaque else _length(func, args)
    unit = FLOAT32.unit * max(2, math.sqrt(length) / 2)
    # Equal terms all round the same way, and tiny ones are all lost. A narrow dtype hides that.
    alike = FLOAT32.unit * (longest if opaque else length) / 16 if tested else 0
    sizes = _term_sizes(func, args, kwargs, opaque)
    result = with_operands(
        func, args, kwargs, lambda x: in_range(x, noise.shake(x, unit)) if opaque else x
    )
    hides = opaque and Kind.COMPOUNDS not in kinds
    for i, made in enumerate(writable(result)):
        if i and ((made == 0) | (made == 1)).all():  # a mask, kept for the backward pass
            continue
        whole = not (i and Kind.LEAVES_GAPS in kinds)  # or its typical element may be stale memory
        size = made.abs().clamp_(min=_hidden_terms(made, tensors) if hides and whole else 0)
        if i < len(sizes) and sizes[i].shape == made.shape:
            size = torch.fmax(size, sizes[i])
        if Kind.LOCATES in kinds:  # a pixel or a bin is a small share of the span
            image = 1 if Kind.BINS in kinds else longest
            unit = max(unit, FLOAT32.unit * max(image, *made.shape))
            size = size.clamp(min=size.nan_to_num(0, 0, 0).max())
        reach = (unit * size.clamp_(min=FLOAT32.tiny) + alike * made.abs()).nan_to_num_(0, 0, 0)
        made.addcmul_(reach, noise.like(made))
    return result


def _term_sizes(func: OpOverload, args: Arguments, kwargs: Keywords, opaque: bool) -> list[Tensor]:
    """What each element comes to when nothing cancels."""

    def on_sizes(times: float) -> list[Tensor]:
        def size(x: Any) -> Any:
            """Always a copy, since an op may write to an operand."""
            if not isinstance(x, Tensor) or x.layout != torch.strided:
                return x
            return times * x.abs() if x.is_floating_point() else x.clone()

        keywords = {name: size(x) for name, x in kwargs.items()}
        return [x.abs() for x in writable(func(*map(size, args), **keywords))]

    if kinds_of(func) & {Kind.FACTORISES, Kind.TRANSFORMS} or not dense_tensors(*args):
        return []
    sizes = on_sizes(1)
    if not opaque:
        return sizes
    # That says nothing of an op that grows faster than a product of a few operands, as exp does.
    pairs = zip(sizes, on_sizes(0.5), strict=True)
    return [
        torch.where(size <= 16 * half, size, 0) for size, half in pairs if size.shape == half.shape
    ]


def _relocated(noise: Noise, way: int, func: OpOverload, args: Arguments) -> Arguments:
    """A place is measured from the edge, so it is rounded at the size of the whole span."""
    given = named(func, args, {})
    places = next((given[name] for name in ("grid", "random_samples") if name in given), args[0])
    span = max(1, *(abs(given.get(end, 0)) for end in ("min", "max")))
    if "random_samples" in given:  # each is added to a window's number
        span = max(args[0].shape)
    # Places that lie close together round the same way.
    shift = noise.like(places) + 2 * way
    moved = places.add(shift, alpha=2 * FLOAT32.unit * span)
    moved = in_range(places, moved) if "random_samples" in given else moved
    return tuple(moved if x is places else x for x in args)


def _rescaled(
    noise: Noise, func: OpOverload, args: Arguments, kwargs: Keywords
) -> tuple[Arguments, Keywords]:
    """The nearest source is a float32 product, cut to an integer."""
    given = named(func, args, kwargs)
    scales = [name for name in given if name.startswith("scales")]
    lengths = given.get("input_size", args[0].shape)[2:]
    for name, before, after in zip(scales, lengths, given["output_size"], strict=True):
        off = 4 * FLOAT32.unit * float(noise.like(torch.empty(())))
        given[name] = (given[name] or after / before) * (1 + off)
    return tuple(given.values()), {}


def _hidden_terms(result: Tensor, operands: list[Tensor]) -> float:
    """Weights that a fused op computes may cancel, and no shaking of its operands shows that. The
    typical element stands in for the terms or, where all of them cancel, the smallest operand."""

    def typical(x: Tensor) -> float:
        sizes = x.abs().nan_to_num_(0, 0, 0).flatten()[:: x.numel() // 4096 | 1]
        return float(sizes.double().kthvalue(math.ceil(0.9 * len(sizes))).values)

    floats = [x for x in operands if x.is_floating_point() or x.is_complex()]
    least = min(filter(None, map(typical, floats)), default=0)
    return size if (size := typical(result)) > 2.0**-40 * least else least


def _length(func: OpOverload, args: Arguments) -> int:
    """How many terms go into one element of a sum or a product."""
    if Kind.NESTS in kinds_of(func):
        return sum(max(x.shape) for x in dense_tensors(*args)) or 1
    if count := PRODUCTS.get(name_of(func)):
        return count(*args)
    axes = args[1] if len(args) > 1 and args[0].ndim else None
    return int(math.prod(args[0].shape[axis] for axis in axes) if axes else args[0].numel())
