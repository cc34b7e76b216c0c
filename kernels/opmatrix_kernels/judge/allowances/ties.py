"""Allowances for the points at which an op has more than one slope, or more than one index."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.allowances.table import ROUNDS, Answer, Bound, Variant, allowance
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.oracle.float64 import Values

_NUDGE = 2.0**-40
_JUMP = 2.0**-20  # a nudge that changes a gradient by this share has crossed a kink
_SHARED = (
    2.0**-5
)  # the gradients of tied elements are rounded too, and may miss their total by this


@allowance("ties", wait=1)
def ties(case: Reruns) -> Iterator[Bound]:
    """At a tie or a kink, any tied index and any true subgradient is right."""
    if case.choices:
        yield Answer(case.run())
    selects = Kind.SELECTS in case.traits.kinds
    if case.backward and case.traits.calls > 1 and Kind.PICKS in case.traits.kinds:
        # Computed values tie too, and no nudge of the inputs gives each of them its turn.
        other = partial(_OtherShares().around, case.op.reference)
        yield Answer(case.run(fn=other))
        rounded = None if case.op.rounds_once else case.run(case.rounded(), fn=other)
        yield Variant(rounded and Values([], rounded.gradients))
    floor = _NUDGE * format_of(case.dtype).step
    sides: list[Values] = []
    for number in range(ROUNDS // 4 if case.backward or selects else 0):
        pair = _both_sides(case, _NUDGE, floor, toward_got=number == 1)
        sides += pair
        if case.backward:
            subgradient = _subgradient(case, sides)
            if not (subgradient or selects):
                return
            yield Answer(subgradient)
        # What is computed from a tied index may be computed from any.
        yield from (Answer(Values(side.outputs)) for side in pair if selects)


@allowance("hinge", narrow=True, wait=2)
def hinge(case: Reruns) -> Iterator[Answer]:
    """A fused op may round the sum whose sign picks its slope, as a hinge loss does."""
    unit = 2 * format_of(case.dtype).unit
    # A pair of nudges crosses about half of the hinges that are in reach, and a case has hundreds.
    for _ in range(ROUNDS // 4 if Kind.HINGES in case.traits.kinds else 0):
        if not case.backward:
            return
        sides = [case.expected, *(x for _ in range(4) for x in _both_sides(case, unit, 0))]
        nearest = []
        for position, got in enumerate(case.got.gradients):
            low, high = torch.stack([x.gradients[position] for x in sides]).aminmax(dim=0)
            # The slope on the far side is a little different at the input itself.
            room = _SHARED * (high - low)
            nearest.append(got.to(low).clamp(low - room, high + room))
        yield Answer(Values([], nearest))


class _OtherShares(TorchFunctionMode):
    """`max` gives the gradient to one tied element, and `amax` shares it. This exchanges them."""

    def around(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return fn(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
        if type(axis) is not int or name not in ("max", "min", "amax", "amin"):
            return result
        if isinstance(result, Tensor):
            return getattr(args[0], name[1:])(axis).values.view_as(result)
        return type(result)((getattr(args[0], f"a{name}")(axis).view_as(result[0]), result[1]))


def _both_sides(case: Reruns, unit: float, floor: float, toward_got: bool = False) -> list[Values]:
    """Opposite nudges of the inputs land on both sides of a kink.

    Among many that tie, chance seldom favours the element that the kernel gave the gradient to.
    `toward_got` nudges just those.
    """
    directions: dict[int, Tensor] = {}
    moving = calls.differentiable(case.sample) if toward_got and case.backward else []
    for position, gradient in zip(moving, case.got.gradients, strict=False):
        if calls.is_packed(case.sample.tensors[position]):
            directions[position] = (gradient != 0).flatten()

    def nudged(sign: int, position: int, x: Tensor) -> Tensor:
        direction = directions.setdefault(position, case.noise.like(x)).to(x)
        return x + sign * direction * (unit * x.abs().nan_to_num(0, 0, 0)).clamp(min=floor)

    return [side for sign in (1, -1) if (side := case.run(change=partial(nudged, sign)))]


def _subgradient(case: Reruns, sides: list[Values]) -> Values | None:
    """The true subgradient that is nearest to the kernel's. None where there is no kink.

    Each element lies between its one-sided gradients. Where equal inputs tie with each other, they
    may share their total in any way, but the total is fixed.
    """
    like = case.expected.gradients

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.cat(
            [x.detach().to_dense().flatten().to(like[0].device).double() for x in tensors]
        )

    x = joined([case.sample.tensors[i] for i in calls.differentiable(case.sample)])
    sign = torch.where(x < 0, -1, 1)  # so that x ties with -x under an absolute value
    got, expected = (sign * joined(x.gradients) for x in (case.got, case.expected))
    slopes = torch.stack([expected, *(sign * joined(x.gradients) for x in sides if x.gradients)])
    low, high = slopes.aminmax(dim=0)
    size = torch.maximum(low.abs(), high.abs())
    size += size.nan_to_num(0, 0, 0).mean() * 2.0**-10  # for those that have cancelled to nothing
    if not (jumps := high - low > _JUMP * size).any():
        return None
    doubted = jumps | ((got - expected).abs() > _SHARED * (got.abs() + expected.abs()))
    group = x.abs().nan_to_num().unique(return_inverse=True)[1]

    def over_group(values: Tensor, how: str = "sum") -> Tensor:
        blank = torch.zeros_like(expected)
        return blank.scatter_reduce(0, group, torch.where(doubted, values, 0), how)[group]

    drift = torch.stack([over_group(slope - expected).abs() for slope in slopes]).amax(0)
    shared = (over_group(jumps.double()) > 0) & (drift <= _JUMP * over_group(size))
    missed = over_group(got - expected).abs() > _SHARED * over_group(got.abs() + expected.abs())
    low = torch.where(shared, over_group(low, "amin") * (1 + _SHARED), low)
    high = torch.where(shared, over_group(high, "amax") * (1 + _SHARED), high)
    nearest = sign * torch.where(shared & missed, expected, got.clamp(low, high))
    return Values([], list(nearest.split([x.numel() for x in like])))
