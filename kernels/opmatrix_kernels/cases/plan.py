"""A plan: the way to make one case, as a family hands it to the judge."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opmatrix_core.outcomes import Case
from opmatrix_kernels.cases import layouts
from opmatrix_kernels.cases.draws import NORMAL, Drawer, Layout, Spread
from opmatrix_kernels.op import Op, Sample

Setting = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class CasePlan:
    variant: str
    make: Callable[[Drawer, float], Sample]  # given the size, or 0 where there is none
    size: float | None = None
    easy: float | None = None  # a size that should be harmless: the other end of a bisection
    unit: str = ""
    whole: bool = False  # sizes are integers
    upstream: Spread = NORMAL
    upstream_layout: Layout | None = None
    forward: bool = True  # False where the reference follows the kernel's forward pass
    backward: bool = True
    optional: bool = False  # the op is free to refuse it
    heavy: bool = False  # it needs much of a card's memory, so runners take turns
    on_card: bool = False  # its oracle runs there whatever its size
    # It looks for a fault that every dtype shares, so no run of the reference on a card excuses it.
    host_decides: bool = False
    covers: int = 0  # the number of possible inputs, where the family's plans cover them all
    formula: str = ""  # the reference, as in `aten.FORMULAS`, for a column against a row
    setting: Setting = nullcontext  # around the code under test
    op: Op | None = None  # stands in for the op, where the plan has to wrap it
    trusted: bool = False  # its inputs are valid, so the CPU need not try them before a card does
    # It has kernels of its own, so it is judged in full until its family has failed so often, and
    # by the plain test after that.
    thorough: float = 0
    defined: bool = False  # a NaN from the reference means that it does not define this case
    excuse: str = ""  # why it cannot be judged
    call: str = ""  # as in `Case`
    verbatim: bool = False  # its shapes are those of that call
    excerpt_of: Sample | None = None  # the outline that `op` makes of the inputs, if it is larger
    # The same plan for another seed, where the values do not come from the drawer.
    reseeded: Callable[[int], "CasePlan"] | None = None

    @property
    def contrived(self) -> bool:
        """Its halves cancel, which makes a slight fault look gross."""
        return "halves" in self.variant

    def case(self, family: str, seed: int) -> Case:
        return Case(family=family, variant=self.variant, size=self.size, seed=seed, call=self.call)

    def upstream_for(self, output: Tensor, drawer: Drawer) -> Tensor:
        """Random, because all ones hides a gradient that is dropped, reordered or misread."""
        # In a model, it is mostly laid out as the output is.
        layout = self.upstream_layout or (layouts.like(output) if self.call else None)
        return drawer.tensor(output.shape, output.dtype, self.upstream, layout=layout)
