"""Judge what one real call returned."""

import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opmatrix_core.outcomes import ORDINARY, Case
from opmatrix_core.policy import POLICIES
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.devices.selection import selected
from opmatrix_kernels.diagnose import remedies
from opmatrix_kernels.judge import one_case
from opmatrix_kernels.judge.measurement import Measurement, Status
from opmatrix_kernels.judge.tally import MeasuredCase
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.op import Op
from opmatrix_kernels.scan import pieces
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.piece import Piece

_CASE = Case(family=ORDINARY, variant="scan")
# A step has millions of elements in hundreds of calls. One that only the lenient policy passes is
# no fault of the step's, if all such errors of its call are within so many roundings of the whole.
_ROUNDINGS = 2
_LENIENT = POLICIES["lenient-1"]


@dataclass(frozen=True)
class Judged:
    measurement: Measurement  # the worst piece's
    share: float = 0  # of the call's results, that were judged whole or by a piece
    partly: bool = False  # not every element was compared
    reason: str = ""  # why the other results were not judged
    marginal: bool = False  # it is past the limit, but by too little to matter
    remedies: list[str] | None = None  # None where none was tried

    @property
    def faulty(self) -> bool:
        return self.measurement.failed and not self.marginal


def unjudged(reason: str) -> Judged:
    return Judged(Measurement(Status.UNJUDGED, reason), reason=reason)


def judge_call(call: Call, dtype: torch.dtype, memory: int, diagnosed: bool) -> Judged:
    """Nothing that goes wrong here may stop the program. A `diagnosed` failure gets remedies."""
    device = call.results[0].device
    with (attempt := Recoverable()), selected(device), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        found = [_judge(call, piece, dtype, diagnosed) for piece in pieces.of(call, memory)]
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        too_large = f"too large for {memory >> 20:,} MiB"
        if not found:
            return unjudged(too_large)
        share = sum(one.share for one in found) / len(pieces.results_of(call))
        reason = next((one.reason for one in found if one.reason), f"a result is {too_large}")
        partly = any(one.partly for one in found)
        worst = max(found, key=_badness)
        return replace(worst, share=share, partly=partly, reason=reason if share < 1 else "")
    return unjudged(attempt.reason)


def _badness(judged: Judged) -> tuple[bool, bool, float]:
    measurement = judged.measurement
    return judged.faulty, measurement.status is Status.JUDGED, measurement.excess


def _judge(call: Call, piece: Piece, dtype: torch.dtype, diagnosed: bool) -> Judged:
    """Here `share` counts results."""
    sample = piece.sample.map(lambda _, x: _compact(x.detach()))
    got = [x.detach() for x in piece.got]
    recorded = Op(call.op.name, lambda *args, **kwargs: got, piece.definition, lambda *_: [sample])
    maker = CaseMaker(recorded, dtype, got[0].device.type, 0, lambda case, stage: None)
    plan = CasePlan(_CASE.variant, lambda drawer, size: sample, backward=False)
    measurement = one_case.run(maker, plan, _CASE, backward=False).found["forward"]
    if measurement.status is not Status.JUDGED:
        return unjudged(measurement.message)
    slight = not measurement.mismatch and measurement.excess <= _LENIENT.margin
    slight &= measurement.harm <= _ROUNDINGS * format_of(dtype).unit
    judged = Judged(measurement, piece.results, not piece.whole, "", measurement.failed and slight)
    if not (judged.faulty and diagnosed and piece.kernel):
        return judged
    live = replace(maker, op=replace(recorded, fn=piece.kernel))
    works = remedies.that_work(live, "forward", MeasuredCase(_CASE, plan, measurement))
    return replace(judged, remedies=works)


def _compact(tensor: Tensor) -> Tensor:
    """The judge copies whole storages, to keep strides, and a view's storage may be vast."""
    if tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes + 4096:
        return tensor
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = 1 + sum((n - 1) * step for n, step in steps)
    if not 0 < reach <= 4 * tensor.numel():
        return tensor.clone()
    return tensor.as_strided((reach,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
