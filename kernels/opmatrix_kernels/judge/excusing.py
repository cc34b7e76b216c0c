"""Try the allowances on a case's suspect elements, until those are explained or cannot be."""

from collections.abc import Iterator

import torch

from opmatrix_core.nouns import Direction
from opmatrix_core.policy import POLICIES, WIDEST
from opmatrix_kernels.judge.allowances import ALLOWANCES
from opmatrix_kernels.judge.allowances.float32 import float32_inside, float32_too
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.allowances.rounding import fused_steps, steps
from opmatrix_kernels.judge.allowances.table import ROUNDS, Allowance, Bound
from opmatrix_kernels.judge.measurement import Excused
from opmatrix_kernels.judge.suspects import Compared, Suspects
from opmatrix_kernels.ops.aten import JUMPING

Needed = dict[Direction, dict[str, Excused]]  # by the allowance's name

_EARLY = 4  # rounds, by which each allowance has been tried
# After so many rounds, the rest will not shrink an excess by so much.
_SHRINKS = {10: 6, 17: 1.5}
_LEADS, _MATTERS = 0.9, 0.02  # as `Suspects.lead` measures
_FEW = 8  # elements


def excuse(tensors: list[Compared], case: Reruns, narrow: bool, needed: Needed) -> None:
    """Narrows each tensor's `suspects`, and adds to `needed`. `narrow` is as in `Allowance`."""
    _Excusing(tensors, case, needed).run([one for one in ALLOWANCES if narrow or not one.narrow])


class _Excusing:
    """Each run of the reference is dear, so most go to the allowance that explains most."""

    def __init__(self, tensors: list[Compared], case: Reruns, needed: Needed) -> None:
        self.open, self.case, self.needed = tensors, case, needed
        self.bounds: dict[Allowance, Iterator[Bound]] = {}  # of those that have more to offer
        self.far: dict[int, list[int]] = {}  # by tensor, in each round

    def run(self, permitted: list[Allowance]) -> None:
        self.bounds = {one: one.bounds(self.case) for one in permitted}
        self._keep_open()
        # Float32's errors are too small to be the cause of most, but they are the mildest excuse.
        faint = self.case.dtype is torch.float32 or all(_suspects(x).faint for x in self.open)
        mildest = (float32_too, float32_inside) if faint else ()
        for number in range(ROUNDS + _EARLY):
            for one in list(self.bounds):
                if (one in mildest and not number) or self._due(one, number):
                    self._press(one)
                if not self.open:
                    return
            jumps = not self.case.traits.kinds.isdisjoint(JUMPING)
            # One value that has crossed a kink may spoil a whole gradient, until a run crosses too.
            patient = self.case.traits.kinked and number < ROUNDS * 3 // 4
            self.open = [x for x in self.open if not _hopeless(x, self._far(x), jumps) or patient]
            self._keep_open()
            if not (self.open and self.bounds):
                return

    def _due(self, one: Allowance, number: int) -> bool:
        """One that gives less than another is tried only now and then."""
        if number < one.wait:
            return False
        # A step that lands across a kink is rare, and makes all the difference.
        stepping = fused_steps if fused_steps in self.bounds else steps
        if one is stepping and self.case.traits.calls > 1:
            return True
        lead = max(_suspects(x).lead(one.name) for x in self.open)
        return lead >= _LEADS or number % (4 if lead >= _MATTERS else 8) == 3

    def _press(self, one: Allowance) -> None:
        """Again and again while it halves what is left. On the last few, one miss is chance."""
        halved = False
        while (before := self._left) and self._try(one) and self.open:
            halved, earlier = 2 * self._left <= before, halved
            if not (halved or (earlier and before <= _FEW)):
                return

    @property
    def _left(self) -> int:
        return sum(_suspects(tensor).count for tensor in self.open)

    def _try(self, one: Allowance) -> bool:
        """False once the allowance has no more to offer."""
        concerned = [tensor for tensor in self.open if one.reading or tensor.rule != "exact"]
        if not concerned or (bound := next(self.bounds[one], None)) is None:
            del self.bounds[one]
            return False
        for tensor in concerned:
            if excused := _suspects(tensor).allow(one.name, bound):
                most = self.needed.setdefault(tensor.direction, {})
                if excused.error >= most.setdefault(one.name, excused).error:
                    most[one.name] = excused
        self._keep_open()
        return True

    def _far(self, tensor: Compared) -> list[int]:
        """How many of its elements were far beyond every policy, after each round."""
        counts = self.far.setdefault(id(tensor), [])
        counts.append(int((_suspects(tensor).excesses > 1.5 * WIDEST).sum()))
        return counts

    def _keep_open(self) -> None:
        self.open = [tensor for tensor in self.open if tensor.suspects]
        self.case.open = {(x.direction, x.position): _suspects(x).at for x in self.open}


def _suspects(tensor: Compared) -> Suspects:
    assert tensor.suspects is not None
    return tensor.suspects


def _hopeless(tensor: Compared, far: list[int], jumps: bool) -> bool:
    """Whether further rounds would change no policy's verdict."""
    suspects, rounds = _suspects(tensor), len(far) - 1
    if rounds < _EARLY:
        return False
    # A few runs of each kind leave some elements unexplained by chance, but not many, and not for
    # long: of those that lie on a threshold, each run carries about half across.
    if far[-1] > _FEW + 0.02 * tensor.got.numel() / suspects.stride and far[-1] > 0.7 * far[-3]:
        return True
    # Only the run that lands across a threshold explains such an element.
    if tensor.rule == "discrete" or (jumps and 0 < far[-1] <= _FEW):
        return False
    excess, margins = suspects.excess, [policy.margin for policy in POLICIES.values()]
    return any(
        rounds >= after and all(excess <= margin or excess > most * margin for margin in margins)
        for after, most in _SHRINKS.items()
    )
