"""Writes down the torch calls that an op makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from inspect import isfunction
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from pydantic import JsonValue
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from opmatrix_core.programs import Step
from opmatrix_kernels import trees
from opmatrix_kernels.op import Op

_MOST_STEPS = 300


class Halt(Exception):
    """The next call would end the process."""


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.tensors = list(inputs)
        self.steps: list[Step] = []
        self.stopped = False  # the last step never returned
        self._inside = False  # a step, whose own calls are no steps
        self._halt_at: set[str] = set()

    @contextmanager
    def following(self, op: Op, halt: bool) -> Iterator[Callable[..., Any]]:
        """Gives the function to call. The op's own function is one step, even where it is written
        in Python: a script that held its insides would never see it mended."""
        self._halt_at = {part.strip("_") for part in op.name.split(".")} if halt else set()
        owner, name = _function_named(op.name)
        function = getattr(owner, name, None)
        whole = partial(self._call, f"{owner.__name__}.{name}", function)
        resolve_name(function)  # it lists torch's functions once, and must not list `whole`

        def fn(*args: Any, **kwargs: Any) -> Any:
            result = (whole if op.fn is function else op.fn)(*args, **kwargs)
            if any(isinstance(x, int | float) for x in trees.leaves(result)):
                raise TypeError("A Python number would be written down as a constant.")
            return result

        with self, patch.object(owner, name, whole) if isfunction(function) else nullcontext():
            yield fn

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Torch looks a function up by its name, and so may find the one that records itself.
        # OpInfo wraps some ops in calls that save and restore the generator's state.
        if self._inside or isinstance(func, partial) or "rng_state" in func.__name__:
            return func(*args, **kwargs or {})
        module = "torch.autograd" if func is torch.autograd.grad else "torch"
        name = resolve_name(func) or f"{module}.{func.__name__}"  # private ones have no entry
        name = f"torch.ops.{name}" if name.startswith("aten.") else name
        return self._call(name, func, *args, **kwargs or {})

    def _call(self, name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return func(*args, **kwargs)
        if len(self.steps) >= _MOST_STEPS:
            raise ValueError("The op makes too many calls to write out.")
        self._inside = True
        try:
            if name.removesuffix(".default").rpartition(".")[2].strip("_") in self._halt_at:
                raise Halt
            result = func(*args, **kwargs)
        except Exception:
            self.steps.append(self._step(name, args, kwargs, None))
            self.stopped = True
            raise
        made = [x for x in trees.leaves(result) if isinstance(x, Tensor)]
        if made or name.endswith("__setitem__"):
            self.steps.append(self._step(name, args, kwargs, result, len(made)))
            self.tensors += made
        self._inside = False
        return result

    def _step(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, count: int = 0
    ) -> Step:
        return Step(
            function=name,
            args=[self.encode(value) for value in args],
            kwargs={key: self.encode(value) for key, value in kwargs.items()},
            results=count,
            sequence=bool(count) and not isinstance(result, Tensor),
        )

    def encode(self, value: Any) -> JsonValue:
        match value:
            case Tensor():
                return {"ref": self.number(value)}
            case list():
                return [self.encode(item) for item in value]
            case tuple():
                return {"tuple": [self.encode(item) for item in value]}
            case slice():
                return {"slice": [value.start, value.stop, value.step]}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
            case torch.device() | "cpu" | "cuda":
                return {"device": None}
            case float():
                return {"float": repr(value)}
            case None | bool() | int() | str():
                return value
        if value is Ellipsis:
            return {"ellipsis": None}
        raise TypeError(f"{type(value)} cannot be written in a script.")

    def number(self, tensor: Tensor) -> int:
        return max(i for i, known in enumerate(self.tensors) if known is tensor)


def _function_named(op: str) -> tuple[ModuleType, str]:
    """Where torch keeps the function that an op is named after. A variant's name may follow."""
    owner: ModuleType = torch
    for part in op.split("."):
        if not isinstance(inner := getattr(owner, part, None), ModuleType):
            return owner, part
        owner = inner
    return owner, ""
