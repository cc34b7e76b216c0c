"""In the oracle, a dtype's limits are those of the tested dtype, and not those of float64.

A reference sees float64 tensors, so `torch.finfo(x.dtype).min` would be -1.8e308 there, and a
default epsilon 2e-16.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.ops import aten
from opmatrix_kernels.private import OpOverload

_FINFO, _RMS_NORM = torch.finfo, torch.rms_norm
_EPSILON = _FINFO(torch.float32).eps  # a norm's default, in every dtype that works in float32


class Limits:
    """Those of one case."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.guessed = False  # some line asked, and what it would mean in the dtype is not known
        self._meant: dict[tuple[CodeType, int], torch.dtype] = {}  # by the place that asks
        self._learning = False

    def learn(self, run: Callable[[], object]) -> None:
        """See what `run`, the reference in the tested dtype, asks: it may have said `.float()`."""
        self._learning, self.guessed = True, False
        try:
            with applied():
                run()
        finally:
            self._learning = False

    def finfo(self, dtype: torch.dtype | None = None) -> torch.finfo:
        caller = sys._getframe(1)
        place, dtype = (caller.f_code, caller.f_lasti), dtype or torch.get_default_dtype()
        if self._learning:
            self._meant[place] = dtype
        elif dtype is torch.float64 or (dtype is torch.float32 and place in self._meant):
            self.guessed |= place not in self._meant
            dtype = self._meant.get(place, self.dtype)
        return _FINFO(dtype)


_CURRENT: ContextVar[Limits | None] = ContextVar("limits", default=None)


@contextmanager
def of(limits: Limits) -> Iterator[None]:
    """For all runs of the oracle within."""
    token = _CURRENT.set(limits)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current() -> Limits | None:
    return _CURRENT.get()


@contextmanager
def applied() -> Iterator[None]:
    """Around the reference alone. These two are settled before ATen is called."""
    before = torch.finfo, torch.rms_norm
    if limits := current():
        vars(torch).update(finfo=limits.finfo, rms_norm=_rms_norm)
    try:
        yield
    finally:
        vars(torch).update(finfo=before[0], rms_norm=before[1])


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _RMS_NORM(input, normalized_shape, weight, _EPSILON if eps is None else eps)


def _nan_to_num(named: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    largest = format_of(dtype).largest
    defaults = {"posinf": largest, "neginf": -largest}
    return named | {name: value for name, value in defaults.items() if named[name] is None}


def _norm(named: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    return named | {"eps": _EPSILON} if named["eps"] is None else named


def _next_after(x: Tensor, toward: Tensor, dtype: torch.dtype) -> Tensor:
    """The neighbour in float64, moved on to the next value of the dtype."""
    format, near = format_of(dtype), torch.nextafter(x, toward.to(x))
    step = torch.ldexp(torch.full_like(near, format.unit), near.frexp().exponent)
    step = torch.where(near.abs() < format.tiny, format.step, step)
    grid = torch.where(toward > x, (near / step).ceil(), (near / step).floor()) * step
    inwards = near.clamp(-format.largest, format.largest)
    return torch.where(x == toward, near, torch.where(x.abs() > format.largest, inwards, grid))


_DEFAULTS = {"nan_to_num": _nan_to_num, "_fused_rms_norm": _norm}
DEPENDENT = {*_DEFAULTS, "nextafter"}  # the ATen ops whose meaning depends on the dtype


def explicit(
    func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with the tested dtype's defaults filled in."""
    if (limits := current()) and (fill := _DEFAULTS.get(aten.name_of(func))):
        first, *rest = fill(aten.named(func, args, kwargs), limits.dtype).items()
        return (first[1],), dict(rest)
    return args, kwargs


def corrected(func: OpOverload, args: tuple[Any, ...], result: Any) -> Any:
    """A call's result, with the tested dtype's spacing."""
    if (limits := current()) and func is torch.ops.aten.nextafter.default:
        return _next_after(args[0], args[1], limits.dtype)
    return result
