"""How much of a line's updates was lost, and whether that is a hazard."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.hazards.findings import MASTER_WEIGHTS, Finding
from opmatrix_kernels.scan.names import Name
from opmatrix_kernels.scan.sampling import Values

_LOST = 0.3  # of the updates at one line. Rounding to nearest shortens some and lengthens others.
_LOST_FROM_SUM = 0.1  # where the updates are all that the tensor holds
_FROZEN = 0.9  # of one tensor's updates, though others at its line move
_NEGLIGIBLE = 0.1  # of the line's typical update
_EVIDENCE = 16  # elements times rounds. One element may lose one update by chance.
# An average that moves by so much of the gap follows its target to within a few roundings.
_QUICK = 0.05
_ROUNDINGS = 4  # by which a value may be off without having stalled
_NOISE = 2.0**-21  # of a value: float32's own rounding
_ADVICE = {
    "weights": MASTER_WEIGHTS,
    "optimizer state": MASTER_WEIGHTS,
    "accumulated gradients": "Keep the weights in float32, or add the gradients up in float32.",
}


def along(vector: Values, direction: Values, otherwise: float) -> float:
    """The multiple of `direction` that is nearest to `vector`."""
    wide = direction.astype(np.float64)
    return float(vector @ wide / square) if (square := wide @ wide) else otherwise


@dataclass(frozen=True)
class Tally:
    """The rounds of one line on one tensor."""

    call: Call  # the first. It has arguments only if what it adds is a scalar.
    dtype: torch.dtype
    shape: str
    name: Name | None = None
    elements: int = 0
    rounds: int = 0
    forgets: bool = False  # it is an average, or it decays
    # Sums over the rounds that should have moved it, by weight:
    weight: float = 0
    shortfall: float = 0
    update: float = 0  # the root of the mean square
    value: float = 0

    def after(
        self, start: Values, shadow: Values, got: Values, keep: float, elements: int
    ) -> "Tally":
        wanted, rate = shadow - start, 1 - keep
        update, value = _size(wanted), _size(start)
        forgets = abs(rate) > _NOISE
        tally = replace(self, elements=elements, rounds=self.rounds + 1, forgets=forgets)
        if update <= _NOISE * value or not math.isfinite(update):
            return tally
        lost = 1 - along(got - start, wanted, otherwise=1)
        near = update < _ROUNDINGS * format_of(self.dtype).unit * rate * value
        if forgets and (near or (rate >= _QUICK and value > 0)):
            lost = 0  # the average is where it should be, as nearly as the dtype can say
        # The round of one element says little, so among those the large ones count for more.
        weight = 1 if len(start) >= _EVIDENCE else update**2
        return replace(
            tally,
            weight=self.weight + weight,
            shortfall=self.shortfall + weight * (max(lost, 0) if forgets else lost),
            update=self.update + weight * update,
            value=self.value + weight * value,
        )

    @property
    def counts(self) -> bool:
        return bool(self.call.sample.args)

    @property
    def lost(self) -> float:
        return self.shortfall / self.weight

    @property
    def typical(self) -> float:
        return self.update / self.weight

    @property
    def size(self) -> float:
        return self.value / self.weight

    @property
    def is_off(self) -> bool:
        """Whether what was lost adds up to more than a few roundings of the value."""
        most = _ROUNDINGS * format_of(self.dtype).unit
        return bool(self.weight) and self.rounds * self.lost * self.typical > most * self.size

    @property
    def energy(self) -> float:
        return self.elements * self.typical**2

    @property
    def role(self) -> str:
        stepping = self.call.site.phase == "optimizer"
        if self.name and (stepping or not self.forgets):
            return self.name.role
        return "averages" if self.forgets else "counts" if self.counts else "sums"


def verdict(tallies: Sequence[Tally]) -> Finding | None:
    """Decides whether one line loses too much of its updates to the tensors of one role."""
    tallies = [one for one in tallies if one.weight]
    evidence = sum(one.elements * one.rounds for one in tallies)
    if not tallies or (evidence < _EVIDENCE and not tallies[0].counts):
        return None
    role = tallies[0].role
    lost, typical = _together(tallies)
    limit = _LOST_FROM_SUM if role in ("accumulated gradients", "sums", "counts") else _LOST
    worst = sorted(tallies, key=lambda one: (-round(one.lost, 1), -one.energy))
    if lost >= limit:
        blamed, which = [one for one in worst if one.lost >= limit], ""
    else:
        blamed = [
            one
            for one in worst
            if one.lost >= _FROZEN
            and one.typical >= _NEGLIGIBLE * typical
            and one.elements * one.rounds >= _EVIDENCE
        ]
        if not blamed:
            return None
        (lost, typical), which = _together(blamed), "some "
    first, format = blamed[0], format_of(blamed[0].dtype)
    summary = (
        f"{min(lost, 1):.0%} of the updates to {which}{role} are lost to rounding."
        f" One of about {first.typical:.2g} meets values of about {first.size:.2g},"
        f" where {format.name} moves in steps of {_spacing(first):.2g}."
    )
    advice = _ADVICE.get(role, f"Keep these {role} in float32.")
    finding = Finding.at(first.call, "lost-update", first.dtype, summary, min(lost, 1), advice)
    finding.remedies = ["float32"]  # the shadow, which the loss is measured against
    finding.tensors = [one.name.text if one.name and one.name.text else one.shape for one in blamed]
    return finding


def _together(tallies: Sequence[Tally]) -> tuple[float, float]:
    """The share that is lost, and the typical update. Larger updates count for more."""
    energy = [one.energy for one in tallies]
    lost = np.average([one.lost for one in tallies], weights=energy)
    return float(lost), math.sqrt(sum(energy) / sum(one.elements for one in tallies))


def _size(values: Values) -> float:
    return float(np.linalg.norm(values.astype(np.float64))) / math.sqrt(len(values))


def _spacing(tally: Tally) -> float:
    format = format_of(tally.dtype)
    value = max(tally.size, format.tiny)
    return math.ldexp(format.unit, math.frexp(value)[1])
