"""The oracle: the reference in float64, on the same already rounded inputs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from opmatrix_core.formats import STORED
from opmatrix_core.nouns import Direction
from opmatrix_kernels.devices.switches import attention_kernel
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import name_of
from opmatrix_kernels.ops.traits import Traits
from opmatrix_kernels.oracle import limits
from opmatrix_kernels.private import Mode, OpOverload, schema_of, written_in_python

# Up to this many elements, the CPU computes an oracle and its allowances sooner than a card can be
# waited for. Runners take turns on a card, so each of those many waits costs milliseconds.
SMALL = 1 << 21
_WIDE = {
    **{getattr(torch, name): torch.float64 for name, x in STORED.items() if 8 < x.width < 64},
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_PLAIN = {int, float, bool, type(None)}


class Precise(Mode):
    """Keeps every ATen op in float64, even where the reference says `.float()`."""

    def __init__(self) -> None:
        super().__init__()
        self.widened = False  # it has had to step in

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self.spend()
        if function := written_in_python(func):
            with self:
                return function(*args, **kwargs)
        if not func.is_view and (_narrow(args) or (kwargs and _narrow(kwargs.values()))):
            self.widened = True
            # What is written to must stay the tensor that the caller holds.
            kept = int(schema_of(func).is_mutable)
            args = (*args[:kept], *map(_widen, args[kept:]))
            kwargs = {name: x if name == "out" else _widen(x) for name, x in kwargs.items()}
        if name_of(func) in limits.DEPENDENT:
            self.widened = True
            args, kwargs = limits.explicit(func, args, kwargs)
            return limits.corrected(func, args, self.apply(func, args, kwargs))
        return self.apply(func, args, kwargs)

    def apply(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def _narrow(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if issubclass(kind, list):
            if _narrow(value):
                return True
        elif kind not in _PLAIN:
            dtype = value.dtype if isinstance(value, Tensor) else value
            if isinstance(dtype, torch.dtype) and dtype in _WIDE:
                return True
    return False


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDE[value.dtype]) if value.dtype in _WIDE else value
    if isinstance(value, list):
        return [_widen(item) for item in value]
    return _WIDE.get(value, value) if isinstance(value, torch.dtype) else value


class Traced(Precise):
    """Also learns what kind of op the reference is."""

    def __init__(self) -> None:
        super().__init__()
        self.traits = Traits()

    def apply(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.traits.observe(func, args, kwargs)


@dataclass
class Values:
    outputs: list[Tensor]
    gradients: list[Tensor] = field(default_factory=list)

    def of(self, direction: Direction) -> list[Tensor]:
        return self.gradients if direction == "backward" else self.outputs


@dataclass
class Reference:
    """One run of the reference, whose graph is still there for a backward pass."""

    inputs: Sample
    outputs: list[Tensor]
    traits: Traits
    device: str | None  # "cpu" where a GPU's case was moved there
    narrows: bool  # left to itself, it would not stay in float64

    @classmethod
    def of(cls, reference: Callable[..., Any], sample: Sample, device: str | None) -> "Reference":
        with by_definition(torch.float64):
            inputs = calls.fresh(sample, torch.float64, device)
            with (mode := Traced()):
                outputs = calls.forward(reference, inputs)
        return cls(inputs, outputs, mode.traits, device, mode.widened)

    def gradients(self, upstream: calls.Upstream) -> list[Tensor]:
        mode = Precise() if _has_custom_backward(self.outputs) else nullcontext()
        with by_definition(torch.float64), mode:
            return calls.backward(self.outputs, self.inputs, upstream)


@contextmanager
def by_definition(dtype: torch.dtype) -> Iterator[None]:
    """Constants are made in `dtype`, attention is computed by its formula, and limits apply."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with attention_kernel("math"), limits.applied():
            yield
    finally:
        torch.set_default_dtype(default)


def evaluate(
    reference: Callable[..., Any],
    inputs: Sample,
    upstream: calls.Upstream | None = None,
    mode: Precise | None = None,
    dtype: torch.dtype = torch.float64,
    stepwise: bool = True,
    narrows: bool = True,
    factorises: bool = False,
    of: Sample | None = None,
) -> Values:
    """Run the reference on `inputs`, which it may overwrite; backward too, given an upstream.

    `stepwise` puts ATen's backward formulas under a mode that rounds. `narrows` is as in
    `Reference`: without it, the forward pass is spared a mode that has nothing else to do.
    `of` holds the inputs whose gradients are wanted, if not all are.
    """
    with by_definition(dtype):
        with mode if mode and (narrows or type(mode) is not Precise) else nullcontext():
            outputs = calls.forward(reference, inputs)
        gradients = []
        if upstream:
            if mode and stepwise and type(mode) is not Precise:
                # A factorisation's gradient may take some dozens of calls for each column.
                columns = max((x.shape[-1] for x in inputs.floats if x.ndim > 1), default=0)
                mode.most_calls = 300 + 50 * mode.calls + (100 * columns if factorises else 0)
            elif not _has_custom_backward(outputs):
                mode = None
            with mode or nullcontext():
                gradients = calls.backward(outputs, of or inputs, upstream)
    return Values([output.detach() for output in outputs], gradients)


def _has_custom_backward(outputs: list[Tensor]) -> bool:
    """ATen's own formulas stay in float64 unasked. One written in Python may say `.float()`."""
    return any(isinstance(node, BackwardCFunction) for node in calls.graph(outputs))
