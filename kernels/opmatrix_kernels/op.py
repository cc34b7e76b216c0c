"""An op under test, as the judge sees it: some code, its definition, and inputs for both."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opmatrix_core.formats import Blocks
from opmatrix_kernels import trees
from opmatrix_kernels.numbers.formats import TORCH_DTYPES as TORCH_DTYPES
from opmatrix_kernels.numbers.formats import Format


@dataclass(frozen=True)
class Domain:
    """The closed interval that an input's values must stay in."""

    low: float = -math.inf
    high: float = math.inf


ANYTHING = Domain()


class Mismatch(Exception):
    """Raised by code under test that has caught itself out, say by a touched guard zone."""


class Unjudgeable(Exception):
    """Raised where opmatrix's own code round the kernel has failed. The kernel is not to blame."""


class NotApplicable(Exception):
    """Raised for a sample that an adapter cannot express. It says nothing of the library."""


@dataclass(frozen=True)
class Sample:
    """The arguments of one call. Floating tensors that require grad get their gradient judged."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def leaves(self) -> list[Any]:
        return trees.leaves((self.args, self.kwargs))

    @property
    def arguments(self) -> list[tuple[int | str, Any]]:
        """Each with its position or its name."""
        return [*enumerate(self.args), *self.kwargs.items()]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def floats(self) -> list[Tensor]:
        """The dense floating tensors."""
        return [x for x in self.tensors if x.is_floating_point() and x.layout == torch.strided]

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    def with_leaves(self, leaves: list[Any]) -> "Sample":
        new = iter(leaves)
        sample = Sample(trees.refilled(self.args, new), trees.refilled(self.kwargs, new))
        sample.__dict__["leaves"] = leaves
        return sample

    def map(self, change: Callable[[int, Tensor], Tensor]) -> "Sample":
        """Replace each tensor. `change` also gets its position among `tensors`."""
        positions = iter(range(len(self.leaves)))
        return self.with_leaves(
            [change(next(positions), x) if isinstance(x, Tensor) else x for x in self.leaves]
        )


def is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


# Makes inputs of size n, in a dtype, on a device.
Recipe = Callable[[int, torch.dtype, str], Sample]


@dataclass(frozen=True)
class Op:
    name: str
    # The code under test, on torch tensors. Another library's gradient comes in through
    # a torch.autograd.Function.
    fn: Callable[..., Any]
    # Its definition in plain PyTorch, which the oracle runs in float64.
    reference: Callable[..., Any]
    # Ordinary inputs in a dtype, on a device. Called with torch's generators seeded.
    samples: Callable[[torch.dtype, str], Iterable[Sample]]
    # Inputs of size n, in the same way. Without it, `resizable` lets families grow the samples.
    sized: Recipe | None = None
    resizable: bool = True
    # Further ways to grow, by name, where resizing the samples leaves a code path out.
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    # Of an op that is not `resizable`, the axes that the search may still set: position and axis.
    free_axes: Callable[[Sample], Collection[tuple[int, int]]] | None = None
    in_place: Callable[..., Any] | None = None  # the form of `fn` that writes to its first argument
    takes_out: bool = False  # `fn` can write its results to `out=`
    domains: Mapping[int, Domain] = field(default_factory=dict)  # by position in Sample.tensors
    fixed: frozenset[int] = frozenset()  # positions whose values carry structure: never varied
    # 1 or 2 where the op maps that many tensors element by element, so every input can be tried.
    arity: int | None = None
    # The library documents that it flushes subnormals, so that is a note and not a fault.
    flushes_subnormals: bool = False
    # `fn` is another library's idea of the op. Where that differs from the reference in float64
    # too, the difference is a note and not a fault of the dtype.
    own_semantics: bool = False
    # The reference's gradient is meant as it stands, even where it is not the derivative, as with
    # a straight-through estimator. Finite differences do not check it.
    trusts_gradient: bool = False
    # It promises float32 inside and one rounding, so nothing that rounds more often excuses it.
    rounds_once: bool = False
    compiles: bool = False  # `fn` is compiled for each new dtype or shape, at great cost
    compute: Format | Blocks | None = None  # it is meant to round its products' operands to this
    waives_backward: str = ""  # why its gradient is not to be judged, though there may be one
    # What to call the tensors of a sample in a witness; by default "input 0" and so on.
    names: Callable[[Sample], list[str]] | None = None
    # Samples with options that only some devices have. With these, a fault's option is looked for.
    options: Callable[[torch.dtype, str], Iterable[Sample]] | None = None
    steps: Recipe | None = None  # inputs for n steps in a row, where the op updates a state
