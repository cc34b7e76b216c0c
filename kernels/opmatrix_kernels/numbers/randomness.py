"""Random values that repeat from run to run."""

import random
from functools import cache

import numpy as np
import torch
from torch import Tensor

_POOL = 1 << 20
_VAST = 2.0**900  # times a hash, it is still finite


@cache
def _pool(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.empty(_POOL, dtype=torch.float32).uniform_(-1, 1, generator=generator)
    return values.to(device, torch.float64)


class Noise:
    """Repeatable values in (-1, 1). Slices of one pool cost nothing, and leave no RNG state."""

    def __init__(self) -> None:
        self._at = 0
        self._pools: dict[torch.device, Tensor] = {}  # repeated, for a large tensor
        self._salts = random.Random(0)

    def like(self, tensor: Tensor) -> Tensor:
        count = tensor.numel()
        if len(pool := self._pools.get(tensor.device, _pool(tensor.device))) < count + _POOL // 2:
            pool = self._pools[tensor.device] = _pool(tensor.device).repeat(count // _POOL + 2)
        self._at = (self._at + 104_729 + count) % (_POOL // 2)
        return pool[self._at : self._at + count].view(tensor.shape)

    def shake(self, tensor: Tensor, unit: float) -> Tensor:
        """Move each finite element by up to `unit` of itself."""
        return torch.addcmul(
            tensor, tensor.abs().nan_to_num_(0, 0, 0), self.like(tensor), value=unit
        )

    def misround(
        self, tensor: Tensor, unit: float, floor: float = 0, unless: torch.dtype | None = None
    ) -> Tensor:
        """The same for float64, but as rounding would: equal sizes move alike, so that a tie stays
        one, and no sign changes. A small element moves by up to `floor`, and none moves that the
        dtype `unless` holds exactly."""
        size = tensor.abs()
        hashed = (size.view(torch.int64) * (self._salts.getrandbits(63) | 1)).double()
        if unless:  # `where` would take longer than all the rest
            hashed *= size.type(unless).double().ne_(size)
        moved = size.addcmul_(hashed, size.clamp(floor / unit, _VAST), value=unit / 2**63)
        return (moved.relu_() if floor else moved).copysign_(tensor)


def follow_torch() -> None:
    """Seed Python's and NumPy's generators as torch's was seeded."""
    random.seed(torch.initial_seed())
    np.random.seed(torch.initial_seed() % 2**32)
