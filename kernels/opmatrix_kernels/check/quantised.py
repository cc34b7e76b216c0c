"""A reference that rounds to codes, and what that means for the kernel's results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels import trees
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.ops.aten import UNROUNDED, Kind, kinds_of, name_of
from opmatrix_kernels.ops.traits import Traits
from opmatrix_kernels.private import Mode, OpOverload


@dataclass(frozen=True)
class Codes:
    dtypes: Sequence[torch.dtype | None] = ()  # of its results in the oracle, if it makes any codes
    # It is a quantiser that works in float32. No step in 16 bits may then change a code.
    exact: bool = False

    @classmethod
    def of(cls, results: list[Any], traits: Traits, natively: Callable[[], object]) -> "Codes":
        """From the oracle's run. `natively` runs the reference in the tested dtype."""
        if Kind.QUANTISES not in traits.kinds:
            return cls()
        dtypes = [getattr(x, "dtype", None) for x in results]
        if traits.sums or not any(dtype and dtype.itemsize == 1 for dtype in dtypes):
            return cls(dtypes)
        with (attempt := Recoverable()), (seen := _NarrowSteps()):
            natively()
        return cls(dtypes, not (attempt.error or seen.any))

    def as_defined(self, results: list[Any]) -> list[Any]:
        """A kernel may give codes as bare bytes, or as fp8 where the reference gives values."""

        def read(result: Any, dtype: torch.dtype | None) -> Any:
            if not (dtype and dtype.is_floating_point and isinstance(result, Tensor)):
                return result
            if format_of(dtype).quantised:
                return result.view(dtype) if result.dtype is torch.uint8 else result
            return result.float() if format_of(result.dtype).quantised else result

        return [*map(read, results, self.dtypes), *results[len(self.dtypes) :]]


class _NarrowSteps(Mode):
    """Sees whether any call rounds its result to 16 bits."""

    any = False

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, kinds = func(*args, **kwargs or {}), kinds_of(func)
        keeps = func.is_view or name_of(func) in ("abs", "neg") or not kinds.isdisjoint(UNROUNDED)
        narrows = Kind.CASTS in kinds and any(_width(x) > 16 for x in args)
        self.any |= (narrows or not keeps) and 16 in map(_width, trees.leaves(result))
        return result


def _width(leaf: Any) -> int:
    return (
        format_of(leaf.dtype).width if isinstance(leaf, Tensor) and leaf.is_floating_point() else 0
    )
