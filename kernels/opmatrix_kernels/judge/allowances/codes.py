"""Allowances for formats that are narrower than the tensors which hold their values."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_core.formats import Blocks, Format
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.allowances.stepwise import Arguments, Keywords, with_operands
from opmatrix_kernels.judge.allowances.table import ROUNDS, Answer, Bound, Variant, allowance
from opmatrix_kernels.numbers import quantizing
from opmatrix_kernels.numbers.quantizing import Leaning
from opmatrix_kernels.ops.aten import MULTIPLYING, Kind, kinds_of, makes_codes
from opmatrix_kernels.private import OpOverload

# Of a value. A kernel in float32 may multiply by a scale's reciprocal, or use a fast exponential.
TIE = 2.0**-18


@allowance("code-ties", reading=True, wait=1)
def code_ties(case: Reruns) -> Iterator[Bound]:
    """A value that lies halfway between two codes or two scales may become either."""
    if Kind.QUANTISES not in case.traits.kinds:
        return

    def tipped(even: int, odd: int, steps: Tensor) -> Tensor:
        """Two codes may share a byte, and each may go its own way."""
        places = torch.arange(steps.numel(), device=steps.device).view(steps.shape)
        return (steps + steps * TIE * torch.where(places % 2 == 0, even, odd)).round_()

    def at_random(steps: Tensor) -> Tensor:
        return case.noise.misround(steps, TIE).round_()

    for scales, even, odd in itertools.product((1, 1 + TIE, 1 - TIE), (1, -1), (1, -1)):
        yield Answer(case.run(partial(leaned, Leaning(partial(tipped, even, odd), scales))))
    # A product adds up many elements, of which any may have gone either way.
    for number in range(ROUNDS if Kind.MULTIPLIES in case.traits.kinds else 0):
        yield Variant(case.run(partial(leaned, Leaning(at_random, 1 + TIE * (-1) ** number))))


def leaned(how: Leaning, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """Make a call, with any rounding to codes done in that way."""
    if format := makes_codes(func, args, kwargs):
        x = args[0]
        x = torch.where(
            x.abs() < format.largest, quantizing.rounded(x, format, True, how.elements), x
        )
        return func(x, **kwargs)
    with quantizing.leaning(how):
        return func(*args, **kwargs)


@allowance("declared-compute")
def declared_compute(case: Reruns) -> Iterator[Variant]:
    """The operands of a product may be rounded to the format that was declared."""
    declared, format = case.precision.compute, case.precision.compute_format
    if not (declared and format):
        return

    def at_random(x: Tensor) -> Tensor:
        """As if scaled so that the largest element just fits."""
        largest = float(x.abs().nan_to_num_(0, 0, 0).max()) if x.numel() else 0
        return case.noise.misround(x, format.unit, largest / format.largest * format.step / 2)

    def step(change: Any, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        multiplies = kinds_of(func) & MULTIPLYING
        return with_operands(func, args, kwargs, change) if multiplies else func(*args, **kwargs)

    # Rounding as it is really done also has a bias, which shows where many terms are added up.
    yield Variant(case.run(partial(step, partial(_as_declared, declared))), literal=True)
    yield from (Variant(case.run(partial(step, at_random))) for _ in range(ROUNDS))


def _as_declared(declared: Format | Blocks, x: Tensor) -> Tensor:
    if isinstance(declared, Blocks):
        return quantizing.quantize(x, declared.name)
    if declared.mode:  # tensor cores read the leading bits of a float32, and so truncate it
        return quantizing.rounded(x, declared, whole=torch.trunc)
    # One NaN or infinity spoils the scale, and with it every element.
    largest = float(x.abs().max()) if x.numel() else 0
    scale = largest / declared.largest if declared.quantised and largest else 1
    return quantizing.rounded(x / scale, declared) * scale
