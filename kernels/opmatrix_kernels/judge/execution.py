"""Run one case, forward and backward, beside the oracle."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opmatrix_core.nouns import DIRECTIONS, Direction
from opmatrix_core.tasks import Stage
from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.plan import CasePlan, Setting
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.devices.errors import Recoverable, first_line
from opmatrix_kernels.judge import tensors
from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.measurement import RANDOM, Measurement, Status
from opmatrix_kernels.judge.suspects import Compared
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.numbers.precision import Precision
from opmatrix_kernels.op import Mismatch, NotApplicable, Op, Sample, Unjudgeable
from opmatrix_kernels.ops import calls
from opmatrix_kernels.oracle import float64
from opmatrix_kernels.oracle.case_oracle import CaseOracle

Found = dict[Direction, Measurement]
_USUAL = (2.0**-20, 2.0**14)  # for the largest element of a model's tensor
_VANISHING = 2.0**-100
ON_HOST = 1 << 16  # elements that the CPU compares sooner than a card can be waited for


class Execution:
    """One case. Call `launch` and then `measure`. The other methods look further into that run."""

    def __init__(
        self,
        op: Op,
        plan: CasePlan,
        sample: Sample,
        drawer: Drawer,
        dtype: torch.dtype,
        announce: Callable[[Stage], None],
        guarded: bool = False,
    ) -> None:
        """`guarded` is as in `CaseMaker`."""
        self.op, self.plan, self.sample, self.dtype = op, plan, sample, dtype
        self.upstream: dict[int, Tensor] = {}
        self._weights: calls.Upstream = {}  # the same, but packed for the oracle
        self._drawer, self._announce = drawer, announce
        self._oracle = CaseOracle(op, sample, plan.heavy or plan.on_card, guarded)
        self._got = float64.Values([])
        self._expected_gradients: list[Tensor] = []
        self._found: Found = {}  # without comparing anything
        self._compared: list[Compared] = []
        self._with_gradient = False

    def objects(self) -> bool:
        """Whether the oracle rejects the inputs. Those that we made up must not blame the op."""
        if not (reference := self._oracle.reference):
            self._found = _both(Status.INVALID, self._oracle.excuse)
        elif self.plan.defined and any(x.isnan().any() for x in reference.outputs):
            self._found = _both(Status.INVALID, "the reference gives NaN")
        return bool(self._found)

    def launch(self, backward: bool) -> None:
        """Call the op and its oracle. Nothing here waits for a card, unless the op itself does."""
        self._announce("forward")
        self._with_gradient = backward
        inputs, ran = calls.fresh(self.sample, grad=backward), Recoverable()
        with ran, self.plan.setting():
            outputs = calls.forward(self.op.fn, inputs)
        if ran.error:
            self._found = self._stopped_forward(ran, backward)
            return
        self._announce("oracle")
        self._found = found = self._incomparable(outputs)
        self._got = float64.Values([output.detach() for output in outputs])
        expected = None if found else self._expected_gradients
        if backward and (stop := self._backward(inputs, outputs, expected)):
            found["backward"] = stop

    @property
    def for_host(self) -> list[Tensor]:
        """The results of a small case on a card, which are compared where their oracle is."""
        results = [*self._got.outputs, *self._got.gradients]
        hosted = results and "forward" not in self._found and self._reference.device
        return results if hosted and sum(map(torch.numel, results)) <= ON_HOST else []

    def measure(self, settled: tensors.Settled | None = None) -> Found:
        found = self._found
        if "forward" not in found:
            self._announce("oracle")
            host_copies.fetch(self.for_host, ON_HOST)
            found = found | self._judged(settled or {})
            empty = not all(map(torch.numel, self.sample.tensors))
            empty |= not any(map(torch.numel, self._got.outputs))
            for measurement in found.values():
                measurement.empty, measurement.exact = empty, self._reference.traits.exact
        return found

    @property
    def _reference(self) -> float64.Reference:
        assert self._oracle.reference
        return self._oracle.reference

    def _incomparable(self, outputs: list[Tensor]) -> Found:
        """Empty where the outputs can be set beside the oracle's."""
        host = self._oracle.reference
        if host and host.device and _shape_mismatch(outputs, host.outputs):
            self._oracle.move_to_card()  # some ops return other auxiliary tensors on a GPU
        if not (reference := self._oracle.reference):
            return _both(Status.UNJUDGED, f"no float64 oracle ({self._oracle.excuse})")
        if reference.traits.random:
            return _both(Status.UNJUDGED, RANDOM)
        if reference.traits.uninitialised:
            return _both(Status.UNJUDGED, "uninitialised output")
        if mismatch := _shape_mismatch(outputs, reference.outputs):
            found = _both(Status.UNJUDGED, "the forward pass has the wrong shape")
            return found | {"forward": Measurement(Status.JUDGED, mismatch=mismatch, harm=1)}
        return {}

    def _judged(self, settled: tensors.Settled) -> Found:
        precision, reference = Precision(self.dtype, self.op.compute), self._reference
        expected = float64.Values([x.detach() for x in reference.outputs], self._expected_gradients)
        got = self._got
        if self.for_host:
            got = float64.Values(*(list(map(host_copies.nearest, got.of(d))) for d in DIRECTIONS))
        sample, hosted = self._oracle.sample, self.plan.host_decides and bool(reference.device)
        case = Reruns(self.op, precision, sample, self._weights, reference, got, expected, hosted)
        defined = self._defined()
        # Where a family has made up the wide inputs, nobody has promised a wide result.
        self._compared = tensors.paired(case, None if self.plan.optional else defined)
        found = tensors.measure(self._compared, case, settled)
        if coarse := _too_coarse(self._got.outputs, defined or [], precision):
            found["forward"] = coarse
        for measurement in found.values():
            if measurement.failed:
                measurement.extreme = _extreme(
                    [*self.sample.floats, *self.upstream.values()], measurement
                )
        return found

    def _defined(self) -> list[Tensor] | None:
        """The reference's results in the case's dtypes, where their precision is in doubt."""
        outputs = self._got.outputs
        if self.op.fn is self.op.reference:
            return outputs
        if any(x.is_floating_point() and x.dtype != self.dtype for x in outputs):
            with Recoverable():
                defined = calls.forward(self.op.reference, calls.fresh(self.sample, grad=False))
                return defined if len(defined) == len(outputs) else None
        return None

    @property
    def size(self) -> int:
        return self.sample.size + sum(map(torch.numel, self._got.outputs))

    @property
    def light(self) -> bool:
        """Small enough to keep until the op is done."""
        return self.size <= 1 << 23

    def repeats(self) -> dict[Direction, bool]:
        """Whether a second run gives the same bits."""
        if not (again := self._again(self.op.fn, self.plan.setting)):
            return {}
        same: dict[Direction, bool] = {"forward": _same_bits(again.outputs, self._got.outputs)}
        if again.gradients:
            same["backward"] = _same_bits(again.gradients, self._got.gradients)
        return same

    def fails_alike(self, direction: Direction, fn: Callable[..., Any], setting: Setting) -> bool:
        """A quick look at a changed op: it tries no allowance of its own."""
        with Recoverable():
            again = self._again(fn, setting)
            return not again or tensors.still_fails(self._compared, again, direction)
        return True

    def _again(self, fn: Callable[..., Any], setting: Setting) -> float64.Values | None:
        with Recoverable(), setting():
            inputs = calls.fresh(self.sample, grad=self._with_gradient)
            self._announce("forward")
            outputs = calls.forward(fn, inputs)
            gradients = self._gradients(inputs, outputs) if self._got.gradients else []
            return float64.Values(outputs, gradients)
        return None

    def _gradients(self, inputs: Sample, outputs: list[Tensor]) -> list[Tensor]:
        self._announce("backward")
        # A kernel may overwrite the gradient that it is given.
        upstream = {i: calls.copied(x) for i, x in self.upstream.items()}
        return calls.backward(outputs, inputs, upstream)

    def oracle_gradient_holds(self) -> bool | None:
        self._announce("oracle")
        return self._oracle.gradient_holds(self._weights)

    def _stopped_forward(self, ran: Recoverable, backward: bool) -> Found:
        stop = _stopped(ran)
        if stop.status is Status.JUDGED:
            return _both(Status.UNJUDGED, "the forward pass failed") | {"forward": stop}
        if stop.status is not Status.REFUSED:
            return {"forward": stop, "backward": stop}
        if backward and "grad" in stop.message.lower() and calls.differentiable(self.sample):
            # Some ops run only while no gradient is asked of them.
            detached = self.sample.map(lambda _, tensor: tensor.detach())
            plain = Execution(
                self.op, self.plan, detached, self._drawer, self.dtype, self._announce
            )
            after = stop if self._oracle.reference else Measurement(Status.NO_GRADIENT)
            plain.launch(backward=False)
            return plain.measure() | {"backward": after}
        self._announce("oracle")
        # What float64 refuses too is the sample's fault, unless the op refuses every sample.
        missing = isinstance(ran.error, NotImplementedError)
        stop.status = Status.REFUSED if missing or self._oracle.reference else Status.INVALID
        return {"forward": stop, "backward": replace(stop)}

    def _backward(
        self, inputs: Sample, outputs: list[Tensor], expected: list[Tensor] | None
    ) -> Measurement | None:
        """Fill `expected` with the oracle's gradients, or say why there is nothing to compare."""
        reference = self._oracle.reference if expected is not None else None
        wanted = [x.requires_grad for x in (reference.outputs if reference else outputs)]
        if not any(wanted) or not calls.differentiable(inputs):
            return Measurement(Status.NO_GRADIENT)
        self.upstream = {
            i: self.plan.upstream_for(x, self._drawer)
            for i, x in enumerate(outputs)
            if x.requires_grad and wanted[i]
        }
        if not self.upstream:
            return Measurement(Status.REFUSED, "No output carries a gradient.")
        precise = Recoverable()
        if reference and expected is not None:
            with precise:
                self._weights = {i: calls.packed(x) for i, x in self.upstream.items()}
                expected += self._oracle.gradients(self._weights)
        ran = Recoverable()
        with ran, self.plan.setting():
            self._got.gradients = self._gradients(inputs, outputs)
        if ran.error:
            stop = _stopped(ran)
            if precise.error and stop.status is Status.REFUSED:
                underived = "derivative" in stop.message and "not implemented" in stop.message
                return Measurement(
                    Status.NO_GRADIENT if underived else Status.INVALID, stop.message
                )
            return stop
        if precise.error:
            return Measurement(Status.UNJUDGED, f"no float64 oracle ({first_line(precise.error)})")
        return None


def _both(status: Status, message: str) -> Found:
    return {"forward": Measurement(status, message), "backward": Measurement(status, message)}


def _stopped(ran: Recoverable) -> Measurement:
    assert ran.error
    if isinstance(ran.error, Mismatch):
        return Measurement(Status.JUDGED, mismatch=str(ran.error), harm=1)
    if isinstance(ran.error, NotApplicable):
        return Measurement(Status.SKIPPED, str(ran.error))
    if isinstance(ran.error, Unjudgeable) or ran.out_of_memory:
        return Measurement(Status.UNJUDGED, str(ran.error))
    return Measurement(Status.REFUSED, first_line(ran.error), traceback=ran.traceback)


def _too_coarse(
    outputs: list[Tensor], defined: list[Tensor], precision: Precision
) -> Measurement | None:
    """A result is held to its own dtype's precision, so that must be the one that is meant."""
    for got, meant in zip(outputs, defined, strict=False):
        least = min(format_of(precision.arithmetic).bits, format_of(meant.dtype).bits)
        if meant.is_floating_point() and (format := format_of(got.dtype)).bits < least:
            mismatch = f"an output is {got.dtype}, not {meant.dtype}"
            return Measurement(Status.JUDGED, mismatch=mismatch, harm=format.unit)
    return None


def _extreme(inputs: list[Tensor], measurement: Measurement) -> bool:
    """Whether no healthy model holds such values. Masks of -inf and fp16's subnormals are usual."""
    if (worst := measurement.worst) and 0 < abs(worst.expected) < _VANISHING:
        return True
    for tensor in filter(torch.numel, inputs):
        size = host_copies.nearest(tensor).double().nan_to_num(math.inf, math.inf, 0).abs()
        if (largest := float(size.max())) and not _USUAL[0] <= largest <= _USUAL[1]:
            return True
        if ((size > 0) & (size < _VANISHING)).any():
            return True
    return False


def _shape_mismatch(got: list[Tensor], expected: list[Tensor]) -> str:
    ours, theirs = [list(x.shape) for x in got], [list(x.shape) for x in expected]
    return "" if ours == theirs else f"outputs have shapes {ours}, not {theirs}"[:400]


def _same_bits(first: list[Tensor], second: list[Tensor]) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return (
            tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        )

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat([bits(x).to(parts[0].device) for x in parts])

    return not first or torch.equal(joined(first), joined(second))
