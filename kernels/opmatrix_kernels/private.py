"""All that opmatrix uses of PyTorch's private interfaces, which any release may change.

One that has gone stops the work with a clear message. It would otherwise raise inside a case, and
pass for the kernel's own error.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opmatrix_core.errors import OpmatrixError

if TYPE_CHECKING:
    from torch.testing._internal.opinfo.core import OpInfo as OpInfo
    from torch.testing._internal.opinfo.core import SampleInput as SampleInput

OLDEST, NEWEST = "2.11", "2.16"  # the releases that the tests have run on


class Incompatible(OpmatrixError):
    """The installed PyTorch lacks something that opmatrix needs."""


@contextmanager
def _needed() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, ImportError) and not (error.name or "").startswith("torch"):
            raise  # another package is missing, and its own message says which
        raise Incompatible(
            f"torch {torch.__version__} lacks a private interface that opmatrix needs ({error})."
            f" This opmatrix works with torch {OLDEST} to {NEWEST}. Install one of those, or a"
            " newer opmatrix."
        ) from error


class Switch(NamedTuple):
    """One of torch's global settings. Importing OpInfo locks the public flags, but not these."""

    get: Callable[[], Any]
    set: Callable[..., None]


@cache
def switch(name: str, setter: str = "") -> Switch:
    """By what follows `_get_` and `_set_` in torch._C."""
    with _needed():
        return Switch(
            getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{setter or name}")
        )


with _needed():
    from torch._compile import _disable_dynamo
    from torch._library.custom_ops import CustomOpDef as CustomOpDef
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._pytree import keystr as keystr
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
    from torch.utils._pytree import tree_leaves as tree_leaves

    without_dispatch_modes: Callable[[], AbstractContextManager[object]] = _disable_current_modes
    run_backward = torch.autograd.graph._engine_run_backward
    running_node = torch._C._current_autograd_node  # None outside a backward pass
    next_node_number = torch._C._autograd._get_sequence_nr
    module_call = torch.nn.Module._call_impl
    after_backward = torch.autograd.Variable._execution_engine.queue_callback
    without_modes = torch._C._DisableTorchDispatch
    outside_compiler = _disable_dynamo  # as torch.compiler.disable, with no import yet
    foreach_norm = torch._foreach_norm
    is_profiling = torch._C._autograd._profiler_enabled
    spin: Callable[[int], None] = torch.cuda._sleep  # a kernel that waits for so many cycles
    # Ops under test.
    scaled_mm, grouped_mm = torch._scaled_mm, torch._grouped_mm
    scaled_grouped_mm = torch._scaled_grouped_mm

    is_zero_tensor = methodcaller("_is_zerotensor")  # autograd's symbolic zeros have no memory
    version_of = attrgetter("_version")  # of a tensor: it counts the writes
    schema_of = attrgetter("_schema")  # of an OpOverload
    number_of = methodcaller("_sequence_nr")  # of an autograd node
    node_class_of = attrgetter("_backward_cls")  # of a torch.autograd.Function
    # Those are read from objects later, so see now that they are there.
    attrgetter("_is_zerotensor", "_version")(torch.Tensor)
    attrgetter("_sequence_nr")(torch.autograd.graph.Node)
    schema_of(torch.ops.aten.add.Tensor)
    node_class_of(torch.autograd.Function)


class TooCostly(Exception):
    """Under any dispatch mode, autograd takes other formulas. Some are quadratic in the length."""


class Mode(TorchDispatchMode):
    """The base of our dispatch modes."""

    def __init__(self, most_calls: float = math.inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls, self.most_calls = 0, most_calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing the compiler, and a wrapper round every call

    def spend(self, calls: int = 1) -> None:
        self.calls += calls
        if self.calls > self.most_calls:
            raise TooCostly


def function_of(op: CustomOpDef) -> Callable[..., Any]:
    """The Python function that `torch.library.custom_op` was given."""
    with _needed():
        return op._init_fn


@cache
def written_in_python(op: OpOverload) -> Callable[..., Any] | None:
    """The function of one of torch.nn's own custom ops, whose steps a mode would not see."""
    if op.namespace != "torch_nn":
        return None
    with _needed():
        from torch._library.custom_ops import OPDEFS

    return function_of(OPDEFS[op.name()]) if op.name() in OPDEFS else None


def decompositions() -> dict[Any, Callable[..., Any]]:
    """ATen ops as formulas of simpler ones."""
    with _needed():
        from torch._decomp import decomposition_table

    return decomposition_table


def _flags_left_open() -> Any:
    """Importing OpInfo would forbid all later code to set torch.backends.cudnn.benchmark."""
    return torch.backends.__allow_nonbracketed_mutation()


def op_db() -> list["OpInfo"]:
    """PyTorch's table of ops. Importing it takes seconds and initialises CUDA."""
    with _needed(), _flags_left_open():
        from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def from_opinfo(name: str) -> Any:
    """A class of that table's entries, or a generator of its tests' inputs."""
    with _needed(), _flags_left_open():
        from torch.testing._internal.opinfo import core

        return getattr(core, name)


def inductor() -> tuple[Callable[..., Any], tuple[type[Exception], ...]]:
    """The compiler of a graph, and the errors that say that no graph could be traced."""
    with _needed():
        from torch._dynamo.exc import Unsupported, UserError
        from torch._inductor.compile_fx import compile_fx

    return compile_fx, (Unsupported, UserError)


def always_compiling() -> AbstractContextManager[object]:
    """After a few shapes and layouts, torch.compile would quietly run the function eagerly."""
    if not (dynamo := sys.modules.get("torch._dynamo")):  # nothing has been compiled
        return nullcontext()
    with _needed():
        limits = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}
        attrgetter(*limits)(dynamo.config)
        patched: AbstractContextManager[object] = dynamo.config.patch(limits)
    return patched


def has_triton() -> bool:
    with _needed():
        from torch.utils._triton import has_triton

    return has_triton()


def never_compiled(function: Callable[..., Any]) -> None:
    """Keep the compiler from a function that C++ calls, and from its callees, at no cost a call."""
    with _needed():
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def compiled_graph() -> type:
    """Inductor runs each compiled region by calling one of these with a list of its inputs."""
    with _needed():
        from torch._inductor.output_code import CompiledFxGraph

    return CompiledFxGraph


@cache
def stream_numbers() -> Callable[[int], int]:
    """From a card's index to its current stream, many times sooner than `current_stream`."""
    with _needed():
        return torch._C._cuda_getCurrentRawStream


def composite(op: OpOverload) -> Callable[..., Any] | None:
    """The kernel of an op that only calls others. In inference mode, a dispatch mode sees these."""
    with _needed():
        keys = torch._C.DispatchKey
        own = (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd)
        if not torch._C._dispatch_has_kernel(op.name()):
            return None
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        only = has(keys.CompositeImplicitAutograd) and not any(map(has, own))
        return partial(op._op_dk, keys.CompositeImplicitAutograd) if only else None
