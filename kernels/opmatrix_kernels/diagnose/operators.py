"""Which ATen op is to blame for a wrong element: the one that, done in float64, makes it right."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opmatrix_core.repro import allowed_error
from opmatrix_kernels import trees
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.judge.measurement import Element
from opmatrix_kernels.ops import aten
from opmatrix_kernels.private import Mode, OpOverload

_SUSPECTS = 10
_MOST_CALLS = 2000
_INNOCENT = {aten.Kind.ALLOCATES, aten.Kind.SEEDED}


def to_blame(read: Callable[[], float], element: Element) -> str:
    """`read` runs the case and gives the element. Empty where the formula as a whole is wrong."""

    def error(mode: _Mending) -> float:
        with Recoverable(), mode:
            return distance(read(), element.expected)
        return math.nan

    limit = allowed_error(element.explained, element.strict)
    if not (before := error(watching := _Mending(""))) > limit:
        return ""
    errors = {name: error(_Mending(name)) for name in list(watching.seen)[-_SUSPECTS:]}
    # Any change of rounding may tip an element that is near the limit, so ask for a clear cure.
    cures = {name: after for name, after in errors.items() if after <= min(limit, before / 3)}
    return min(cures, key=cures.__getitem__, default="")


def distance(got: float, expected: float) -> float:
    if got == expected or (math.isnan(got) and math.isnan(expected)):
        return 0
    return math.inf if math.isnan(got - expected) else abs(got - expected)


class _Mending(Mode):
    """Gives every call of one op its float64 result, rounded once."""

    def __init__(self, operator: str) -> None:
        super().__init__(_MOST_CALLS)
        self._operator = operator
        self.seen: dict[str, None] = {}

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self.spend()
        if func.is_view or aten.kinds_of(func) & _INNOCENT:
            return func(*args, **kwargs)
        if (name := aten.name_of(func)) != self._operator:
            result = func(*args, **kwargs)
            if any(isinstance(x, Tensor) and x.is_floating_point() for x in trees.leaves(result)):
                self.seen[name] = None
            return result
        wide = map(_widened, trees.leaves((args, kwargs)))
        exact = func(*trees.refilled(args, wide), **trees.refilled(kwargs, wide))
        result = func(*args, **kwargs)
        for ours, theirs in zip(trees.leaves(result), trees.leaves(exact), strict=True):
            if isinstance(ours, Tensor) and theirs is not None and ours.shape == theirs.shape:
                ours.copy_(theirs)
        return result


def _widened(leaf: Any) -> Any:
    """A copy, since the op may write to it, and a packed one, as the oracle's inputs are."""
    if isinstance(leaf, Tensor):
        wide = leaf.to(torch.float64 if leaf.is_floating_point() else leaf.dtype, copy=True)
        return wide.contiguous() if wide.layout == torch.strided else wide
    return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf
