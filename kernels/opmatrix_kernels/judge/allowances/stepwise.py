"""Run the reference one ATen call at a time, with fused ops taken apart if need be."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.devices.errors import lacks_memory
from opmatrix_kernels.ops.aten import UNROUNDED, Kind, kinds_of, name_of
from opmatrix_kernels.oracle.float64 import Precise
from opmatrix_kernels.private import OpOverload, decompositions

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Step = Callable[[OpOverload, Arguments, Keywords], Any]  # makes one call, in its own way
Opens = Callable[[OpOverload, Arguments, Keywords], bool]  # whether to take a pointwise op apart
Steer = Callable[[OpOverload, Arguments, Keywords, Any], None]
_SEQUENCES = (list, tuple)


def exactly(func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    return func(*args, **kwargs)


def dense_tensors(*values: Any) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, Tensor):
            if x.layout is torch.strided and x.numel():
                found.append(x)
        elif isinstance(x, _SEQUENCES):
            found += dense_tensors(*x)
    return found


def writable(result: Any) -> list[Tensor]:
    """The float64 tensors of a result, with complex ones as their parts."""
    parts = (
        torch.view_as_real(x) if x.dtype is torch.complex128 and not x.is_conj() else x
        for x in dense_tensors(result)
    )
    return [x for x in parts if x.dtype is torch.float64 and 0 not in x.stride()]


def with_operands(
    func: OpOverload, args: Arguments, kwargs: Keywords, change: Callable[[Tensor], Tensor]
) -> Any:
    """Make the call on changed copies of the float64 tensors that it only reads."""

    def changed(x: Any) -> Any:
        dense = isinstance(x, Tensor) and x.dtype is torch.float64 and x.layout == torch.strided
        return change(x) if dense else x

    written = func.overloadpacket.__name__.endswith("_")
    return func(*args[:written], *map(changed, args[written:]), **kwargs)


def in_range(values: Tensor, changed: Tensor) -> Tensor:
    """Probabilities stay probabilities: outside [0, 1], some kernels raise or assert."""
    if not values.numel():
        return changed
    low, high = values.aminmax()
    slack = torch.where((low >= 0) & (high <= 1), 0, math.inf)
    return changed.clamp(-slack, 1 + slack)


class _NotPlain(BaseException):
    """Passes through a decomposition's own handlers."""


class Stepwise(Precise):
    """With `opens`, it takes apart the ops that consist of elementwise steps and reductions, as a
    norm, a softmax or a loss does. Steps that index or multiply matrices are one algorithm among
    many, and rounding them would excuse coordinates kept in bf16."""

    def __init__(self, step: Step, opens: Opens | None = None, steer: Steer | None = None) -> None:
        super().__init__()
        self.opened = False  # it has taken an op apart
        self._step, self._opens, self._steer = step, opens, steer
        self._within: list[OpOverload] = []
        self._products: dict[int, tuple[OpOverload, Arguments]] = {}  # the last one of each size

    def apply(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        if self._opens and (result := self._apart(func, args, kwargs)) is not NotImplemented:
            return result
        result = self._step(func, args, kwargs)
        if self._opens and name_of(func) in ("mm", "bmm"):
            self._products[result.numel()] = func, args
        if self._steer and not self._within and Kind.SELECTS in kinds_of(func):
            self._steer(func, args, kwargs, result)
        return result

    def _apart(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        assert self._opens
        if not (kwargs or self._within) and (parts := _without_bias(func, args)):
            self.opened = True  # a bias is often added to the rounded product
            product = self._step(parts[0], parts[1], {})
            return self._step(torch.ops.aten.add.Tensor, (product, parts[2]), {})
        kinds, formula = kinds_of(func), _formulas().get(func)
        if func is torch.ops.aten._softmax_backward_data.default:
            formula = partial(self._softmax_backward, self._term_sizes(args[0]))
        if Kind.POINTWISE in kinds and kinds.isdisjoint(UNROUNDED):
            opens = formula and func not in self._within and self._opens(func, args, kwargs)
            return self._tried(func, formula, args, kwargs) if opens else NotImplemented
        if _is_plain(func):
            return NotImplemented
        if not self._within:
            return self._tried(func, formula, args, kwargs) if formula else NotImplemented
        result = self._tried(func, formula or func.decompose, args, kwargs)
        if result is NotImplemented:
            raise _NotPlain
        return result

    def _term_sizes(self, tensor: Tensor) -> Tensor:
        """The squared size of each element's terms, where a matrix product has just made it."""
        if not (product := self._products.get(tensor.numel())):
            return tensor.square()
        func, operands = product
        squares: Tensor = func(*(x.square() for x in operands))
        return squares.view(tensor.shape) + tensor.square()

    @staticmethod
    def _softmax_backward(
        squares: Tensor, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
    ) -> Tensor:
        """Flash attention takes a row's sum from its rounded output, so the sum keeps a rounding of
        the terms of that row's gradients, however much those cancel."""
        size = (squares * output).sum(dim, keepdim=True).sqrt()
        return output * (grad - (((grad * output).sum(dim, keepdim=True) + size) - size))

    def _tried(self, func: OpOverload, formula: Any, args: Arguments, kwargs: Keywords) -> Any:
        self._within.append(func)
        try:
            with self:
                result = formula(*args, **kwargs)
        except (_NotPlain, RuntimeError) as error:  # a formula may check more than the op does
            if lacks_memory(error):
                raise
            return NotImplemented
        finally:
            self._within.pop()
        self.opened |= result is not NotImplemented and not self._within
        return result


def _without_bias(func: OpOverload, args: Arguments) -> tuple[OpOverload, Arguments, Tensor] | None:
    """The call that gives the product alone, and what is then to be added."""
    if func is torch.ops.aten.addmm.default:
        return torch.ops.aten.mm.default, args[1:], args[0]
    if func is torch.ops.aten.convolution.default and args[2] is not None:
        return func, (*args[:2], None, *args[3:]), args[2].view(-1, *[1] * (args[0].ndim - 2))
    return None


@cache
def _is_plain(func: OpOverload) -> bool:
    if func.namespace == "prims":
        return name_of(func) not in ("var", "iota")
    kinds = kinds_of(func)
    return Kind.INDEXES not in kinds and not kinds.isdisjoint(UNROUNDED | {Kind.SUMS})


def _var_mean(
    x: Tensor,
    dim: list[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    """In two passes, so that the mean is rounded before it is taken away."""
    mean = x.mean(dim, keepdim=True)
    squares = (x - mean).square().sum(dim, keepdim=keepdim)
    count = x.numel() // max(1, mean.numel()) - (1 if correction is None else correction)
    return squares / max(0, count), mean.view_as(squares)


def _var_and_mean(x: Tensor, dim: list[int], unbiased: bool = True, keepdim: bool = False) -> Any:
    """As a norm calls it. PyTorch's formula has the same steps, and takes far longer over them."""
    variance = _var_mean(x, dim, correction=unbiased, keepdim=keepdim)[0]
    return variance, x.sum(dim, keepdim=keepdim) / (x.numel() // max(1, variance.numel()))


@cache
def _formulas() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return decompositions() | {
        aten.var_mean.correction: _var_mean,
        aten.var_mean.dim: _var_and_mean,
        aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
        torch.ops.prims.var.default: lambda x, dims, correction=1: _var_mean(
            x, dims, correction=correction
        )[0],
    }
