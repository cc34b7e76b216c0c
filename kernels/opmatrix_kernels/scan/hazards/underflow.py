"""Gradients and epsilons that are too small for a short range."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.oracle import float64
from opmatrix_kernels.scan import pieces, sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.hazards.findings import MASTER_WEIGHTS, Finding, Findings, called
from opmatrix_kernels.scan.names import Names
from opmatrix_kernels.scan.routines import Aten
from opmatrix_kernels.scan.sampling import SHORT_RANGE
from opmatrix_kernels.scan.sites import Sites

_LOST = 0.1  # of a gradient's total magnitude
_KEPT = 0.005  # what a loss scale may still lose
# Where a step's largest gradient is so far up the range, the loss scale is high enough, and one
# that underflows is negligible beside it.
_WELL_SCALED = 2.0**-12
_ROOM = 2.0**-8  # of the range: the most that a suggested scale lets the largest gradient take
_USUAL_SCALE = 2.0**16  # a GradScaler's first
_KEEP = 1 << 16  # elements, on which scales are tried


@dataclass
class _Loss:
    finding: Finding
    dtype: torch.dtype
    exact: Tensor


class Underflow:
    def __init__(
        self,
        findings: Findings,
        sites: Sites,
        names: Names,
        memory: Callable[[torch.device], int],
    ) -> None:
        self._findings, self._sites, self._names, self._memory = findings, sites, names, memory
        self._losses: dict[Hashable, _Loss] = {}  # by line
        self._looked: set[Hashable] = set()
        self._largest: dict[torch.dtype, float] = {}  # gradient
        self._gradients: WeakSet[UntypedStorage] = WeakSet()
        self._reported = False

    def see(self, call: Call) -> None:
        op = call.op
        if call.site.phase == "backward":
            self._gradients.update(x.untyped_storage() for x in call.results)
        if not isinstance(op, Aten) or not op.builtin or call.spoilt or not call.is_measured:
            return
        if not any(x.dtype in SHORT_RANGE for x in call.results):
            return
        if Kind.GUARDS in op.kinds:
            self._epsilon(call, op)
        if call.site.phase == "backward":
            self._backward(call, op)
        elif op.name in ("div", "mul", "_to_copy", "copy") and len(call.results) == 1:
            self._afterwards(call, op)

    def review(self) -> None:
        """Call this between steps: the advice depends on the step's largest gradient."""
        losses, largest = list(self._losses.values()), self._largest
        self._losses, self._largest, self._looked = {}, {}, set()
        if not losses:
            return
        first, format = losses[0], format_of(losses[0].dtype)
        peak = largest.get(first.dtype, 0)
        if not peak < _WELL_SCALED * format.largest:
            return
        peak = max(peak, *(one.exact.abs().max().item() for one in losses))
        most = 2.0 ** math.floor(math.log2(_ROOM * format.largest / peak))
        needed = max(_least_scale(one, most) for one in losses)
        scale = min(most, max(64 * needed, _USUAL_SCALE))
        finding, scaler = first.finding, self._sites.scaler
        if format.quantised:
            finding.advice = f"Multiply it by {scale:,.0f} before the cast, and divide afterwards."
        elif (left := _lost(first.exact * scale, first.dtype)) < _LOST:
            finding.loss_scale = total = scale * (scaler.get_scale() if scaler else 1)
            words = f"a loss scale of 2**{math.log2(total):.0f}"
            finding.remedies.append(f"{words}, which loses {left:.1%}")
            finding.advice = (
                f"Use torch.amp.GradScaler(init_scale=2**{math.log2(total):.0f}), or use bf16."
            )
        if _lost(first.exact, torch.bfloat16) < _KEPT:
            finding.remedies.append("bf16")
        finding.modules = list(dict.fromkeys(m for one in losses for m in one.finding.modules))
        self._findings.add(finding)
        self._reported = True

    def _backward(self, call: Call, op: Aten) -> None:
        for result, peak in zip(
            call.results, call.peaks or sampling.peaks(call.results), strict=True
        ):
            if result.dtype in SHORT_RANGE and result.numel() > 1:  # the loss's own is the scale
                known = self._largest.get(result.dtype, 0)
                self._largest[result.dtype] = max(known, peak if peak == peak else math.inf)
        line = op, call.site.line
        # A sum of multiples of the smallest step is another.
        exact = op.name in ("add", "sub", "sum", "clone")
        if not (exact or self._reported or line in self._losses) and (loss := self._loss(call)):
            self._losses[line] = loss

    def _afterwards(self, call: Call, op: Aten) -> None:
        """A finished gradient is unscaled or narrowed. No loss scale helps with that."""
        operands = filter(sampling.is_plain, op.operands(call.sample)[:1])
        if any(x.untyped_storage() in self._gradients for x in operands) and (
            loss := self._loss(call)
        ):
            loss.finding.advice = "Copy the gradients to float32 before they are unscaled."
            loss.finding.remedies = ["float32"] * (_lost(loss.exact, torch.float32) < _KEPT)
            self._findings.add(loss.finding)

    def _loss(self, call: Call) -> _Loss | None:
        key, short = (call.op, call.site), [x for x in call.results if x.dtype in SHORT_RANGE]
        if key in self._looked or (call.op.writes and not call.before):
            return None
        # No element loses more than half a step, so a gradient must be tiny to lose much.
        dtype = short[0].dtype
        most = format_of(dtype).step / _LOST
        if not any(np.abs(values).mean() <= most for values in sampling.sampled(short)):
            return None
        self._looked.add(key)
        for piece in pieces.of(call, self._memory(short[0].device)):
            inputs = calls.fresh(piece.sample, torch.float64, grad=False)
            expected = float64.evaluate(piece.definition, inputs).outputs
            for got, values in zip(piece.got, expected, strict=True):
                if got.dtype == dtype and (lost := _lost(values, dtype)) >= _LOST:
                    return _described(call, values, dtype, lost)
        return None

    def _epsilon(self, call: Call, op: Aten) -> None:
        """One that rounds to zero matters where nothing else keeps the result from zero."""
        format = format_of(call.results[0].dtype)
        scalars = (x for x in call.sample.args[1:] if isinstance(x, float))
        epsilon = next((x for x in scalars if 0 < x <= format.step / 2), None)
        if epsilon is None:
            return
        zeros = {x: x.numel() - int(x.count_nonzero()) for x in call.results}
        if not any(zeros.values()):
            return
        share = sum(zeros.values()) / sum(x.numel() for x in call.results)
        summary = (
            f"The epsilon {epsilon:g} rounds to 0 in {format.name},"
            f" so {sum(zeros.values()):,} of the results ({share:.0%}) are 0."
        )
        advice = f"Run this line in float32, or use an epsilon of at least {format.tiny:.1g}."
        if call.site.phase == "optimizer":
            advice = MASTER_WEIGHTS
        finding = Finding.at(call, "epsilon", call.results[0].dtype, summary, share, advice)
        finding.remedies = [
            name
            for name, dtype in (("float32", torch.float32), ("bf16", torch.bfloat16))
            if op.defined(
                call.sample.map(lambda _, x: x.new_zeros(1, dtype=dtype))  # noqa: B023
            )[0].all()
        ]
        names = ((x, self._names.of(x)) for x, count in zeros.items() if count)
        finding.tensors = [called(x, name) for x, name in names if name]
        self._findings.add(finding)


def _lost(exact: Tensor, dtype: torch.dtype) -> float:
    """The share of a tensor's total magnitude that is lost below the normal range."""
    size = exact.abs()
    error = (exact.to(dtype).to(exact.dtype) - exact).abs().where(size < format_of(dtype).tiny, 0)
    return (error.sum() / size.sum()).nan_to_num().item()


def _described(call: Call, exact: Tensor, dtype: torch.dtype, lost: float) -> _Loss:
    values = exact[exact != 0]
    values = values[:: len(values) // _KEEP | 1]
    format, middle = format_of(dtype), values.abs().median().item()
    summary = (
        f"{lost:.0%} of a gradient underflows. Its typical size is {middle:.2g},"
        f" and {format.name} holds nothing below {format.step:.2g}."
    )
    finding = Finding.at(call, "underflow", dtype, summary, lost, "Use bf16.")
    return _Loss(finding, dtype, values.cpu())


def _least_scale(loss: _Loss, most: float) -> float:
    scale = 1.0
    while scale < most and _lost(loss.exact * scale, loss.dtype) > _KEPT:
        scale *= 2
    return scale
