"""The precision of a case: of its inputs, of its arithmetic, and of each of its outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opmatrix_core.formats import Blocks
from opmatrix_kernels.numbers.formats import Format, format_of

FLOAT32 = format_of(torch.float32)


@dataclass(frozen=True)
class Precision:
    inputs: torch.dtype
    compute: Format | Blocks | None = (
        None  # the operands of products are meant to be rounded to this
    )

    @property
    def arithmetic(self) -> torch.dtype:
        """What an honest kernel may round a step to. None works in codes of 8 bits."""
        return torch.bfloat16 if format_of(self.inputs).quantised else self.inputs

    @property
    def compute_format(self) -> Format | None:
        """That of the elements, where `compute` has blocks."""
        return self.compute.element if isinstance(self.compute, Blocks) else self.compute

    def is_wide(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.itemsize > self.arithmetic.itemsize

    def carries_more(self, tensor: Tensor) -> bool:
        """Whether it is wide in its values too, and not just a narrow result that was cast up."""
        if not self.is_wide(tensor):
            return False
        return bool(((tensor.to(self.arithmetic) != tensor) & tensor.isfinite()).any())

    def of_result(self, got: Tensor, defined: Tensor | None = None) -> Format:
        """The format that a result is held to. `defined` is the reference's, in the same dtypes.

        It is the result's own, but a wide one is only as precise as the reference's.
        """
        if not self.is_wide(got):
            return format_of(got.dtype)
        meant = defined is not None and self.carries_more(defined)
        return FLOAT32 if meant else format_of(self.arithmetic)
