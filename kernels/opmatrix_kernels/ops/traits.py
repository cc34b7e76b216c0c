"""What kind of op a reference is, read from the ATen calls that it makes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.ops.aten import EXACT, PRODUCTS, Kind, kinds_of, makes_codes, name_of
from opmatrix_kernels.private import OpOverload

# A tensor costs about as much to make as this many elements cost to compute.
_PER_TENSOR = 2000
PER_PRODUCT = 32  # so many products cost as much as one element
_NO_SUM = EXACT | {Kind.POINTWISE, Kind.PICKS, Kind.SELECTS, Kind.QUANTISES}


@dataclass
class Traits:
    kinds: set[Kind] = field(default_factory=set)  # of all its calls
    exact: bool = True  # it only moves, converts and compares, so nothing excuses an error
    elementwise: bool = True  # each element comes from those in the same place, and from constants
    sums: bool = False  # some call may add up terms that cannot be seen from outside it
    kinked: bool = False  # the rounding of one step may carry a value across a later one's kink
    overwrites: bool = False
    random: bool = False
    writes: bool = False
    calls: int = 0  # that compute something
    tensors: int = 0  # produced, as a measure of cost
    elements: int = 0
    products: int = 0

    @property
    def work(self) -> int:
        return self.elements + _PER_TENSOR * self.tensors

    @property
    def uninitialised(self) -> bool:
        return Kind.ALLOCATES in self.kinds and not self.writes

    def observe(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, kinds = name_of(func), kinds_of(func)
        before = _generators() if Kind.SEEDED in kinds else None
        result = func(*args, **kwargs)
        if before is not None:
            self.random |= not all(map(torch.equal, before, _generators()))
        made = result if isinstance(result, list | tuple) else [result]
        self.tensors += len(made)
        if func.is_view:
            self.kinds |= kinds & {Kind.RESTRIDES}
            self.elementwise &= Kind.STAYS in kinds
            return result
        self.kinds |= kinds | ({Kind.QUANTISES} if makes_codes(func, args, kwargs) else set())
        compares = Kind.DECIDES in kinds and getattr(args[0], "dtype", None) is torch.float64
        self.kinked |= bool(self.calls) and (compares or Kind.KINKS in kinds)
        self.calls += kinds.isdisjoint(EXACT)
        self.elements += sum(x.numel() for x in made if isinstance(x, Tensor))
        if Kind.MULTIPLIES in kinds:
            products = made[0].numel() * PRODUCTS[name](*args)
            self.products += products
            self.elements += products // PER_PRODUCT
        self.writes |= Kind.ALLOCATES not in kinds
        self.elementwise &= Kind.POINTWISE in kinds or Kind.STAYS in kinds
        exact, sums = not kinds.isdisjoint(EXACT), kinds.isdisjoint(_NO_SUM)
        if Kind.OVERWRITES in kinds:
            sums = "reduce" in kwargs or any(x is True for x in (*args, *kwargs.values()))
            self.overwrites |= not sums
            exact = not sums
        self.exact &= exact
        self.sums |= sums
        return result


def _generators() -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]
