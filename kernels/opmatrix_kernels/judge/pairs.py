"""Clear 2^28 pairs in one pass, where the comparator can compute their oracle itself."""

from collections.abc import Callable

from opmatrix_core.policy import FLOOR
from opmatrix_core.tasks import Stage
from opmatrix_kernels.devices.cuda import launch
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.judge import drift
from opmatrix_kernels.judge.compare.fused import compare_pairs
from opmatrix_kernels.judge.measurement import Measurement, Status
from opmatrix_kernels.op import Op, Sample
from opmatrix_kernels.ops import calls


def cleared(
    op: Op, sample: Sample, formula: str, announce: Callable[[Stage], None]
) -> Measurement | None:
    """None unless every element passes with no allowance. The case is then judged as any other."""
    if not (formula and launch.available()) or op.rounds_once:
        return None
    a, b = sample.tensors
    announce("forward")
    with Recoverable():
        (got,) = calls.forward(op.fn, calls.fresh(sample, grad=False))
        announce("oracle")
        if (got.shape, got.dtype, got.device) == ((a.numel(), b.numel()), a.dtype, a.device):
            found = compare_pairs(got, a, b, formula)
            if found.excess <= FLOOR and abs(found.bias) < drift.SUSPECT:
                return Measurement(
                    Status.JUDGED,
                    excess=found.excess,
                    ulp=found.ulp,
                    abs_error=found.abs_error,
                    elements=got.numel(),
                    inexact=found.inexact,
                )
    return None
