"""Kernels that PyTorch does not dispatch: compiled regions, Triton's, and those of extensions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from opmatrix_kernels import private
from opmatrix_kernels.op import Sample
from opmatrix_kernels.scan import sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.names import is_parameter
from opmatrix_kernels.scan.routines import Routine
from opmatrix_kernels.scan.sites import Site

COMPILED = Routine("a compiled region")
UNSEEN = Routine("a kernel outside PyTorch")

# Is given a kernel, its arguments, and a function that runs it and returns what it does.
Around = Callable[[Routine, list[Any], Callable[[], Any]], Any]


@contextmanager
def launches(around: Around) -> Iterator[None]:
    """Neither Inductor nor Triton has a hook that shows a launch's tensors."""

    def region(graph: Any, inputs: list[Any]) -> Any:
        return around(COMPILED, inputs, lambda: run_region(graph, inputs))

    def kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
        given = [] if kwargs.get("warmup") else [*args, *kwargs.values()]
        routine = _triton(function.__name__)
        return around(routine, given, lambda: run_kernel(function, *args, **kwargs))

    with ExitStack() as stack:
        run_region = private.compiled_graph().__call__
        private.never_compiled(region)
        stack.enter_context(patch.object(private.compiled_graph(), "__call__", region))
        if find_spec("triton"):
            from triton.runtime.jit import JITFunction

            run_kernel = JITFunction.run
            stack.enter_context(patch.object(JITFunction, "run", wraps(run_kernel)(kernel)))
        yield


@cache
def _triton(name: str) -> Routine:
    return Routine(f"the Triton kernel {name}", guessed=True)


@cache
def higher_order(name: str) -> Routine:
    return Routine(name)


class Blanks:
    """Memory that was allocated, and that no call has been seen to write.

    If a call then reads it, something else has: a CUDA extension, CuPy, or a library through C.
    """

    def __init__(self) -> None:
        self._sites: WeakKeyDictionary[UntypedStorage, Site] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._sites.data)  # type: ignore[attr-defined]

    def add(self, tensor: Any, site: Site) -> None:
        if sampling.has_values(tensor):
            self._sites[tensor.untyped_storage()] = site

    def discard(self, tensors: list[Tensor]) -> None:
        for x in filter(sampling.is_plain, tensors):
            self._sites.pop(x.untyped_storage(), None)

    def source_of(self, call: Call) -> Site | None:
        """A cast of such memory is blank too, as when a model is cast before it is filled."""
        given = call.sample.args[0] if call.op.name == "_to_copy" else None
        return self._sites.get(given.untyped_storage()) if sampling.is_plain(given) else None

    def filled(self, call: Call) -> Iterator[Call]:
        """The unseen calls that wrote this one's operands."""
        op, sample = call.op, call.sample
        self.discard(op.written(sample) if op.builtin else sample.tensors)
        for x in filter(sampling.is_plain, op.operands(sample)):
            # A loader may read a parameter straight from a file.
            if not is_parameter(x) and (site := self._sites.pop(x.untyped_storage(), None)):
                yield Call(UNSEEN, Sample(()), site, call.step, x, [x])
