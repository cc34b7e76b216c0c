"""A result that is a few percent high or low throughout.

Each element of it may be within what its own roundings allow. But honest roundings go either way
and seldom agree, so the median of the relative errors is held to those of the honest variants.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from opmatrix_kernels.judge.compare.host import Vector, vector
from opmatrix_kernels.numbers.formats import Format

_MOST = 2048  # elements that are looked at
_FEWEST = 32  # distinct values, since equal ones round alike
_NEAR = 64  # roundings. An element that is further off is judged alone.


@dataclass
class Gain:
    at: Tensor
    got: Vector
    expected: Vector
    unit: float
    value: float = 0
    spreads: dict[str, float] = field(default_factory=dict)  # by allowance

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, got: Tensor, expected: Tensor, format: Format) -> "Gain | None":
        """Given flat tensors. Float32 has none: its functions and constants are biased."""
        if format.width != 16 or len(got) < _FEWEST:
            return None
        at = torch.arange(0, len(got), len(got) // _MOST | 1, device=got.device)
        ours, theirs = vector(got[at]), vector(expected[at])
        normal = np.abs(theirs) >= format.tiny
        near = normal & (np.abs(ours / theirs - 1) < _NEAR * format.unit)
        if 2 * near.sum() < normal.sum() or len(np.unique(theirs[near])) < _FEWEST:
            return None
        gain = cls(at[torch.from_numpy(near).to(at.device)], ours[near], theirs[near], format.unit)
        gain.value = gain._median(gain.got)
        return gain

    @property
    def excess(self) -> float:
        return abs(self.value) / self._explained

    @property
    def _explained(self) -> float:
        return self.unit / 2 + max(self.spreads.values(), default=0)

    def allow(self, name: str, flat: Tensor) -> None:
        spread = abs(self._median(vector(flat[self.at.to(flat.device)])))
        self.spreads[name] = max(self.spreads.get(name, 0), spread)

    def excess_of(self, flat: Tensor) -> float:
        return abs(self._median(vector(flat[self.at.to(flat.device)]))) / self._explained

    def typical(self) -> tuple[int, float, float, float]:
        """An element that shows it: its index, both values, and the error that is explained."""
        shares = np.sign(self.value) * (self.got / self.expected - 1)
        i = int(np.argsort(shares)[3 * len(shares) // 4])
        expected = float(self.expected[i])
        return int(self.at[i]), float(self.got[i]), expected, self._explained * abs(expected)

    @np.errstate(all="ignore")
    def _median(self, values: Vector) -> float:
        return float(np.median(np.nan_to_num(values / self.expected - 1, posinf=0, neginf=0)))
