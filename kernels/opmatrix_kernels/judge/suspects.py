"""The elements of one result that a plain rounding does not explain, and how far off they are."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from opmatrix_core.nouns import Direction
from opmatrix_kernels.judge.allowances.table import Bound, Variant
from opmatrix_kernels.judge.compare import Comparison
from opmatrix_kernels.judge.compare.host import Vector, half_ulps, vector
from opmatrix_kernels.judge.gain import Gain
from opmatrix_kernels.judge.measurement import Element, Excused
from opmatrix_kernels.numbers.formats import Format, format_of
from opmatrix_kernels.numbers.precision import FLOAT32

# "near": within a multiple of half a ULP plus the allowances.
# "once": one rounding of a value that is near in float32.
# "exact": the same bits, for an op that only moves values. "discrete": an integer or a code.
Rule = Literal["near", "once", "exact", "discrete"]
_SAMPLE, _WORST = 1 << 15, 64


@dataclass
class Compared:
    """An output, or the gradient of an input, beside the oracle's."""

    direction: Direction
    position: int  # among the outputs, or among the differentiable inputs
    got: Tensor
    expected: Tensor
    format: Format  # whose ULPs it is held to
    rule: Rule
    comparison: Comparison = Comparison()  # noqa: RUF009
    suspects: "Suspects | None" = None

    def passes_plainly(self, floor: float) -> bool:
        return (
            self.comparison.excess <= floor if self.rule == "near" else not self.comparison.inexact
        )


class Suspects:
    """Each has a centre, which is the right answer nearest to it, and a spread round that."""

    def __init__(self, tensor: Compared, floor: float, ordered: bool, thin: bool = False) -> None:
        """An excess up to `floor` is explained. Integers are `ordered` unless they are indices.
        With `thin`, a vast number is cut to the worst few and one in `stride` of the rest."""
        self._tensor, self._floor, self._ordered = tensor, floor, ordered
        self._bitwise = tensor.rule in ("exact", "discrete")
        got = tensor.got.to(tensor.expected.device).double().reshape(-1)
        expected = tensor.expected.double().reshape(-1)
        self.at = self._doubtful(got, expected).nonzero()[:, 0]
        self.stride = len(self.at) // _SAMPLE | 1 if thin and len(self.at) > 8 * _SAMPLE else 1
        if self.stride > 1:
            errors = (got[self.at] - expected[self.at]).abs_().nan_to_num_(math.inf)
            worst = self.at[errors.topk(_WORST, sorted=False).indices]
            self.at = torch.cat([self.at[:: self.stride], worst]).unique()
        self.got, self.expected = vector(got[self.at]), vector(expected[self.at])
        self._centre, self._spread = self.expected.copy(), np.zeros_like(self.got)
        self._spreads: dict[str, Vector] = {}  # by allowance
        self._shares: dict[str, float] = {}  # the same, as `lead` last worked them out
        finite = expected.nan_to_num(0, 0, 0)
        self._largest, self._norm = float(finite.abs().max()), float(finite.norm())
        self.gain = Gain.of(got, expected, tensor.format) if tensor.rule == "near" else None
        self.explained = 0.0  # the worst excess among those that have been
        self._settle()

    def __bool__(self) -> bool:
        return bool(self.count)

    @property
    def count(self) -> int:
        """Of what is unexplained: elements, and the gain."""
        return len(self.got) + bool(self.gain and self.gain.excess > self._floor)

    @property
    def excess(self) -> float:
        gain = self.gain.excess if self.gain else 0
        return max(self.explained, gain, float(self.excesses.max(initial=0)))

    @property
    @np.errstate(all="ignore")
    def faint(self) -> bool:
        """Whether float32's roundings alone could be the cause, going by the errors' size."""
        return bool((np.abs(self.got - self.expected) <= self._faint).all())

    @property
    def _faint(self) -> float:
        return 2**8 * FLOAT32.unit * self._largest

    def allow(self, name: str, bound: Bound) -> Excused | None:
        """`name` is the allowance's. None where it explains no further element."""
        tensors = bound.values.of(self._tensor.direction) if bound.values else []
        position = self._tensor.position
        if position >= len(tensors) or tensors[position].numel() != self._tensor.got.numel():
            return None
        flat = tensors[position].reshape(-1)
        if self.gain and self.gain.excess > self._floor:
            self.gain.allow(name, flat)
        other = vector(flat[self.at.to(flat.device)])
        if isinstance(bound, Variant) and not self._bitwise:
            self._widen(name, other, bound.literal)
        else:
            self._move(other, isinstance(bound, Variant) or bound.between)
        return self._settle()

    def lead(self, name: str) -> float:
        """That allowance's share of the spread, beside the greatest share. 1 until it gives one."""
        if name not in self._spreads:
            return 1
        self._shares = shares = self._shares or self._mean_shares()
        return shares.get(name, 0) / most if (most := max(shares.values(), default=0)) else 1

    @np.errstate(all="ignore")
    def _mean_shares(self) -> dict[str, float]:
        if not len(self.got):
            return self.gain.spreads if self.gain else {}
        few = slice(None, None, len(self.got) // 1024 + 1)
        spreads, whole = np.array([x[few] for x in self._spreads.values()]), self._spread[few]
        means = np.where(whole, spreads / whole, 1).mean(axis=1)
        return dict(zip(self._spreads, means.tolist(), strict=True))

    @np.errstate(all="ignore")
    def _widen(self, name: str, other: Vector, literal: bool) -> None:
        distance = _finite(np.abs(other - self.expected))
        self._spreads[name] = np.maximum(self._spreads.get(name, 0), distance)
        np.maximum(self._spread, distance, out=self._spread)
        if literal:
            unlike = ~_alike(other, self.expected)
            stray = unlike & ~np.isfinite(other) & ~np.isfinite(self.got)
            leaves = unlike & np.isfinite(other) & ~np.isfinite(self.expected)
            self._centre = np.where(stray, self.got, np.where(leaves, other, self._centre))

    @np.errstate(all="ignore")
    def _move(self, other: Vector, between: bool) -> None:
        centre = self._centre
        if between and (not self._bitwise or (self._tensor.rule == "discrete" and self._ordered)):
            within = np.clip(self.got, np.minimum(centre, other), np.maximum(centre, other))
            other = np.where(
                np.isfinite(centre) & np.isfinite(other) & ~np.isnan(within), within, other
            )
        self._centre = np.where(self._errors(other) < self._errors(centre), other, centre)

    @np.errstate(all="ignore")
    def _settle(self) -> Excused | None:
        self.excesses = self._excesses()
        self._shares = {}
        if (open_ := self.excesses > self._floor).all():
            return None
        closed = np.flatnonzero(~open_)
        self.explained = max(self.explained, float(self.excesses[closed].max()))
        got, expected = self.got[closed], self.expected[closed]
        error = np.abs(got - expected)
        # What has cancelled to next to nothing has no share to speak of.
        shares = np.where(error <= self._faint, 0, np.fmin(error / np.abs(expected), 1))
        tenths = shares.round(1)
        most = np.where(tenths == tenths.max(), _finite(error), -1).argmax()
        left = np.flatnonzero(open_)
        self.at = self.at[torch.from_numpy(left).to(self.at.device, non_blocking=True)]
        self.got, self.expected, self._centre, self._spread, self.excesses = (
            x[left] for x in (self.got, self.expected, self._centre, self._spread, self.excesses)
        )
        self._spreads = {name: spread[left] for name, spread in self._spreads.items()}
        return Excused(float(got[most]), float(expected[most]), float(shares[most]))

    def worst(self, margin: float) -> Element:
        """`margin` is that of the policy that will be asked what it allows."""
        if self.gain and self.gain.excess > self.excesses.max(initial=0):
            flat, got, expected, explained = self.gain.typical()
        else:
            i = int(self.excesses.argmax())
            flat, got, expected = int(self.at[i]), float(self.got[i]), float(self.expected[i])
            free, unit = self._room()
            moved = _finite(np.abs(self._centre - self.expected))
            explained = float(_finite((free + moved) / margin + unit + self._spread)[i])
            if self._bitwise:
                explained = float(_finite(half_ulps(self.expected, self._tensor.format))[i])
        index = list(map(int, np.unravel_index(flat, self._tensor.got.shape)))
        strict = self._bitwise
        return Element(self._tensor.position, index, got, expected, explained, strict)

    @np.errstate(all="ignore")
    def harm(self) -> float:
        """The norm of the unexplained error over that of the result."""
        if not self._tensor.got.is_floating_point():
            return math.sqrt(self.stride * len(self.got) / self._tensor.got.numel())
        errors = np.where(_alike(self.got, self.expected), 0, np.abs(self.got - self.expected))
        error = float(np.linalg.norm(errors)) * math.sqrt(self.stride)
        share = error / self._norm if error < self._norm else float(error != 0)
        return max(share, abs(self.gain.value) if self.gain else 0)

    def excess_of(self, other: Tensor) -> float:
        """That of another result of the same case, at these elements and within these bounds."""
        flat, got = other.detach().reshape(-1), self.got
        self.got = vector(flat[self.at.to(flat.device)])
        worst, self.got = float(self._excesses().max(initial=0)), got
        return max(worst, self.gain.excess_of(flat) if self.gain else 0)

    def _doubtful(self, got: Tensor, expected: Tensor) -> Tensor:
        """A quick look, which clears most elements."""
        if self._tensor.rule == "near":
            allowed = self._floor * self._tensor.format.unit / 2 * expected.abs()
            return ~((got - expected).abs() < allowed) & (got != expected)
        nearest = self._tensor.expected.to(self._tensor.got.dtype).double().reshape(-1)
        return (got != nearest) | (got.signbit() != nearest.signbit())

    def _room(self) -> tuple[Vector | float, Vector]:
        """The error that counts for nothing, and the unit of the rest."""
        own = half_ulps(self._centre, self._tensor.format)
        return (
            (own, half_ulps(self._centre, FLOAT32)) if self._tensor.rule == "once" else (0.0, own)
        )

    @np.errstate(all="ignore")
    def _excesses(self) -> Vector:
        errors = self._errors(self._centre)
        if self._bitwise:
            return errors
        free, unit = self._room()
        excesses = np.where(errors > free, (errors - free) / (unit + self._spread), 0)
        return np.where(errors == np.inf, np.inf, excesses)

    def _errors(self, centre: Vector) -> Vector:
        """Infinite where no margin could excuse it."""
        got, dtype = self.got, self._tensor.got.dtype
        if (format := format_of(dtype)).quantised:  # it may saturate
            held = np.clip(centre, -format.largest, format.largest)
            centre = np.where(got == held, held, centre)
        if self._bitwise:
            nearest = (
                vector(torch.from_numpy(centre).to(dtype)) if dtype.is_floating_point else centre
            )
            lost_sign = (
                (self._tensor.rule == "exact") & (got == 0) & np.signbit(nearest) & ~np.signbit(got)
            )
            return np.where(_alike(got, nearest) & ~lost_sign, 0, np.inf)
        if np.isfinite(errors := np.abs(got - centre)).all():
            return errors
        overshoot = np.maximum(format_of(dtype).largest - np.sign(got) * centre, 0)
        errors = np.where(np.isinf(got) & np.isfinite(centre), overshoot, errors)
        return np.where(_alike(got, centre), 0, np.where(np.isnan(errors), np.inf, errors))


def _alike(one: Vector, other: Vector) -> NDArray[np.bool_]:
    alike: NDArray[np.bool_] = (one == other) | (np.isnan(one) & np.isnan(other))
    return alike


def _finite(values: Vector) -> Vector:
    return np.where(np.isfinite(values), values, 0)
