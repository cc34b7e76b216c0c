"""Compare a case's tensors with the oracle's, and see how much the allowances explain."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from opmatrix_core.nouns import DIRECTIONS, Direction
from opmatrix_core.policy import DEFAULT, FLOOR
from opmatrix_kernels.judge import drift
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.compare import CEILING, compare, compare_all
from opmatrix_kernels.judge.excusing import Needed, excuse
from opmatrix_kernels.judge.measurement import Measurement, Status
from opmatrix_kernels.judge.suspects import Compared, Rule, Suspects
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.numbers.precision import FLOAT32
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.oracle.float64 import Values

# By direction, the excess below which a case can tell nothing new, since others have failed there.
Settled = Mapping[Direction, float]
_GLANCE = 1 << 14


def paired(case: Reruns, defined: list[torch.Tensor] | None) -> list[Compared]:
    """Each result with the precision that it is held to. `defined` is as in `Precision`."""

    def rule(direction: Direction, got: torch.Tensor, expected: torch.Tensor) -> Rule:
        if direction == "forward" and case.traits.exact:
            return "exact"
        if not got.is_floating_point() or format_of(expected.dtype).quantised:
            return "discrete"
        return "once" if case.op.rounds_once and got.itemsize < 4 else "near"

    tensors = []
    for direction in DIRECTIONS:
        pairs = zip(case.got.of(direction), case.expected.of(direction), strict=False)
        for position, (got, expected) in enumerate(pairs):
            # A gradient is no more precise than the upstream that it comes from.
            own = defined[position] if defined and direction == "forward" else None
            held = case.precision.of_result(got, own), rule(direction, got, expected)
            tensors.append(Compared(direction, position, got, expected, *held))
    return tensors


def measure(
    tensors: list[Compared], case: Reruns, settled: Settled
) -> dict[Direction, Measurement]:
    def floor(tensor: Compared) -> float:
        return settled.get(tensor.direction, FLOOR)

    left = {x.direction for x in tensors if floor(x) == math.inf and _starts_off(x)}
    rest = [x for x in tensors if x.direction not in left]
    for tensor, found in zip(
        rest, compare_all([(x.got, x.expected, x.format) for x in rest]), strict=True
    ):
        tensor.comparison = found
    # The allowances cost many runs of the reference, so they wait for the cheap test to fail.
    doubted = [x for x in rest if not x.passes_plainly(FLOOR)]
    left |= {x.direction for x in doubted if floor(x) == math.inf}
    doubted = [x for x in doubted if x.direction not in left]
    needed: Needed = {}
    ordered, open_ = Kind.SELECTS not in case.traits.kinds, doubted
    for thin in (True, False):
        for tensor in open_:
            tensor.suspects = Suspects(tensor, floor(tensor), ordered, thin)
        _excuse([x for x in open_ if x.suspects], case, needed)
        # A sample can show that a direction fails, but not that it passes.
        failed = {x.direction for x in open_ if x.suspects and x.suspects.excess > DEFAULT.margin}
        open_ = [x for x in open_ if _only_sampled(x) and x.direction not in failed]
    measured = {
        d: Measurement(Status.UNJUDGED, "not looked into, after other failures") for d in left
    }
    # Below a raised floor an excess has not been refined, so it says nothing of the other policies.
    for direction in {x.direction for x in doubted if floor(x) > FLOOR}:
        if not any(x.suspects for x in doubted if x.direction == direction):
            left.add(direction)
            measured[direction] = Measurement(Status.SKIPPED, "within the widest policy")
    for tensor in (x for x in tensors if x.direction not in left):
        one = measured.setdefault(tensor.direction, Measurement(Status.SKIPPED, "no elements"))
        one.needed = needed.get(tensor.direction, {})
        if tensor.got.numel():
            _record(one, tensor)
            drift.record(one, tensor, case)
    return measured


def still_fails(tensors: list[Compared], got: Values, direction: Direction) -> bool:
    """Whether another result of the same case fails too, where this one did."""
    return any(
        x.suspects.excess_of(got.of(direction)[x.position]) > DEFAULT.margin
        for x in tensors
        if x.direction == direction and x.suspects
    )


def _only_sampled(tensor: Compared) -> bool:
    return tensor.suspects is not None and tensor.suspects.stride > 1


def _excuse(tensors: list[Compared], case: Reruns, needed: Needed) -> None:
    """A float32 result of a narrow op is looked into alone, since less may excuse it."""
    narrow, others = not case.op.rounds_once, []
    for tensor in tensors:
        if tensor.format is FLOAT32 and case.precision.is_wide(tensor.got):
            admits = narrow and case.precision.carries_more(tensor.got)
            excuse([tensor], replace(case, wide=True), admits, needed)
        else:
            others.append(tensor)
    if others:
        excuse(others, case, narrow, needed)


def _starts_off(tensor: Compared) -> bool:
    """Whether a large tensor fails the cheap test early, which spares the CPU the rest of it."""
    if tensor.got.is_cuda or tensor.got.numel() < 4 * _GLANCE:
        return False
    got, expected = (x.reshape(-1)[:_GLANCE] for x in (tensor.got, tensor.expected))
    return compare(got, expected, tensor.format).excess > FLOOR


def _record(measurement: Measurement, tensor: Compared) -> None:
    plain, suspects = tensor.comparison, tensor.suspects
    measurement.status, measurement.message = Status.JUDGED, ""
    measurement.elements += tensor.got.numel()
    measurement.inexact += plain.inexact
    if tensor.got.is_floating_point():
        measurement.ulp = max(measurement.ulp, plain.ulp)
        measurement.abs_error = max(measurement.abs_error, plain.abs_error)
    excess = plain.excess if suspects is None else suspects.excess
    if suspects and not measurement.mismatch and excess > measurement.excess:
        measurement.worst = worst = suspects.worst(DEFAULT.margin)
        if tensor.rule == "exact":
            count = f"{len(suspects.got) * suspects.stride:,} of {tensor.got.numel():,}"
            measurement.mismatch = f"{count} elements are not exact"
        elif excess == math.inf:
            measurement.mismatch = f"{worst.got:g} in place of {worst.expected:g}"
    if suspects and excess > DEFAULT.margin:
        measurement.harm = max(measurement.harm, suspects.harm())
    measurement.excess = max(measurement.excess, min(excess, CEILING))
