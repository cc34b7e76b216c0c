"""The oracle of one case: on which device it runs, on which inputs, and why there may be none.

It works on packed inputs, since a kernel that misreads a layout does so in float64 too. Only a
reference that addresses their storage, or that refuses them packed, gets them as they were given.
"""

from functools import cached_property

import torch
from torch import Tensor

from opmatrix_kernels.devices.errors import Recoverable, first_line
from opmatrix_kernels.op import Op, Sample
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.oracle import float64, limits
from opmatrix_kernels.oracle.gradcheck import gradient_holds


class CaseOracle:
    def __init__(self, op: Op, sample: Sample, heavy: bool, guarded: bool) -> None:
        """`heavy` is as in `CasePlan`, and `guarded` as in `CaseMaker`."""
        self._op, self._given, self._heavy, self._guarded = op, sample, heavy, guarded
        repacked = any(map(calls.needs_strides, sample.tensors))
        self.sample = sample.map(lambda _, x: calls.packed(x)) if repacked else sample
        self.excuse = ""  # why `reference` is None
        self._learnt = False

    @cached_property
    def reference(self) -> float64.Reference | None:
        before = Recoverable.shortages
        run = self._placed()
        starved = Recoverable.shortages > before
        restrides = Kind.RESTRIDES in run.traits.kinds if run else not starved
        if restrides and self.sample is not self._given:
            self.sample = self._given
            return self._placed()
        return run

    def _placed(self) -> float64.Reference | None:
        """On the CPU for a small case, on the op's own device for a large one."""
        if not any(tensor.is_cuda for tensor in self.sample.tensors):
            return self._traced(None)
        small = self.sample.size <= float64.SMALL
        if not (self._guarded or (small and not self._heavy)):
            return self._card_first()
        host = self._traced("cpu")
        if host and small and host.traits.elements <= float64.SMALL:
            return host
        return None if self._guarded and not host else self._traced(None) or host

    def move_to_card(self) -> None:
        self.reference = self._card_first()

    def gradients(self, upstream: calls.Upstream) -> list[Tensor]:
        assert self.reference
        if self.reference.device:  # some gradients exist on a GPU alone
            with Recoverable():
                return self.reference.gradients(upstream)
            return float64.Reference.of(self._op.reference, self.sample, None).gradients(upstream)
        return self.reference.gradients(upstream)

    def gradient_holds(self, upstream: calls.Upstream) -> bool | None:
        with Recoverable():
            assert self.reference
            device = self.reference.device
            wide = calls.fresh(self.sample, torch.float64, device)
            weights = {i: calls.copied(x, device=device) for i, x in upstream.items()}
            return gradient_holds(self._op.reference, wide, weights, self.reference.narrows)
        return None

    def _card_first(self) -> float64.Reference | None:
        return self._traced(None) or (None if self._heavy else self._traced("cpu"))

    def _traced(self, device: str | None) -> float64.Reference | None:
        with (attempt := Recoverable()):
            run = float64.Reference.of(self._op.reference, self.sample, device)
            if (asked := limits.current()) and asked.guessed and not self._learnt:
                self._learnt = True
                with Recoverable():
                    asked.learn(lambda: calls.forward(self._op.reference, calls.fresh(self.sample)))
                return self._traced(device)
            return run
        assert attempt.error
        self.excuse = self.excuse or first_line(attempt.error)
        return None
