"""The call that first makes inf or NaN, where that does harm.

Healthy programs make both: in masks, in the branch that `where` drops, in the step that a
GradScaler skips. So each is followed from its origin, storage by storage. It does harm if it
reaches a result that nothing else reads, such as a loss, a gradient or a weight. An overflow of a
short range also does harm if arithmetic hides it, as when 1 / inf gives 0.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from weakref import ReferenceType, WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.diagnose import witnesses
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.scan import products, sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.hazards.findings import MASTER_WEIGHTS, WIDER, Finding, Findings, called
from opmatrix_kernels.scan.hazards.headroom import saturates
from opmatrix_kernels.scan.names import Names
from opmatrix_kernels.scan.routines import Aten, Routine
from opmatrix_kernels.scan.sampling import SHORT_RANGE
from opmatrix_kernels.scan.sites import Sites

_MOST = 3  # lines to report. Once a step is broken, much else in it breaks.


@dataclass(eq=False)
class _Origin:
    finding: Finding
    given: bool = False  # it was in the call's inputs already
    mask: bool = False  # infinities that a program may mean: given ones, or only -inf
    unset: bool = False  # memory that the op leaves as it was
    overflow: bool = False  # of a short range, by values that float32 holds
    elementwise: bool = False
    training: bool = False  # it has been in more than a figure that is only logged
    skippable: bool = False  # a loss scale that is too high would explain it

    @property
    def rank(self) -> tuple[bool, bool]:
        """If two origins meet in one call, the one of lower rank is blamed for the result."""
        return self.given, self.skippable


@dataclass(eq=False)
class _Taint:
    """One result that is not finite."""

    origin: _Origin
    storage: ReferenceType[UntypedStorage]
    step: int
    nan: bool
    scratch: bool  # it may be a kernel's own space, parts of which it never writes
    readers: int = 0
    magnitude_of: "_Taint | None" = None  # `isfinite` is made of `abs` and comparisons


class NonFinite:
    def __init__(
        self, findings: Findings, sites: Sites, names: Names, memory: Callable[[torch.device], int]
    ) -> None:
        """`memory` is for running a call again in a wider dtype."""
        self._findings, self._sites, self._names, self._memory = findings, sites, names, memory
        self._taints: WeakKeyDictionary[UntypedStorage, _Taint] = WeakKeyDictionary()
        self._ends: list[_Taint] = []  # harmful unless something reads them
        self._hidden: dict[_Origin, int] = {}  # overflows that arithmetic hid, with the step
        self._skipped: dict[_Origin, int] = {}  # by the program's own loss scaling, it seems
        self._tested = False  # the program has looked for one of those in this step
        self.skips = False  # or in any
        self._reported: set[Hashable] = set()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._taints

    def see(self, call: Call) -> None:
        if not self._taints and math.isfinite(sum(call.peaks or ())):
            return
        peaks = dict(zip(map(id, call.results), call.peaks or (), strict=False))
        for sample, results in _entries(call):
            self._follow(call, sample, results, peaks)

    def settle(self, everything: bool) -> None:
        """Report the results that nothing has read: those that are gone, or `everything`."""
        ends, self._ends = self._ends, []
        for taint in ends:
            if taint.storage() is not None and not everything:
                self._ends.append(taint)
            elif not taint.readers and not (taint.scratch and taint.storage() is None):
                self._harm(taint.origin, taint.step)
        while self._hidden:
            self._harm(*self._hidden.popitem())

    @property
    def following(self) -> bool:
        alive = (taint.nan or not taint.origin.mask for taint in self._taints.values())
        return bool(self._ends) or any(alive)

    def stepped(self) -> None:
        """The optimizer has gone on with finite gradients, so earlier ones really were skipped."""
        self._skipped.clear()
        self._tested = False

    def finish(self) -> None:
        self.settle(everything=True)
        for origin, step in self._skipped.items():
            self._report(origin, step)

    def _follow(
        self,
        call: Call,
        sample: Sample,
        results: list[Tensor],
        peaks: dict[int, float],
    ) -> None:
        op = call.op
        operands = list(filter(sampling.is_plain, op.operands(sample)))
        sources = [t for x in operands if (t := self._taints.get(x.untyped_storage()))]
        real = [taint for taint in sources if taint.nan or not taint.origin.mask]
        call.spoilt |= bool(real)
        if not results:
            if Kind.DECIDES in op.kinds or op.name == "_local_scalar_dense":
                for taint in sources:
                    self._tested |= taint.origin.skippable
                    self.skips |= self._tested
                    _test(taint)
            return
        for taint in sources:
            taint.readers += 1
            if _is_forward(call):
                taint.origin.skippable = False  # it has outlived its step
        for result in results:
            if (peak := peaks.get(id(result))) is None:
                peak = sampling.peak(result) if sources and sampling.is_readable(result) else 0
            if not math.isfinite(peak):
                self._taint(call, sample, result, real or sources, math.isnan(peak))
                continue
            if op.writes and result.nbytes == result.untyped_storage().nbytes():
                self._taints.pop(result.untyped_storage(), None)
            if not op.moves and op.builtin and not any(map(self.holds, results)):
                for origin in (taint.origin for taint in real if taint.origin.overflow):
                    if not (origin.elementwise and saturates(call)):
                        self._hidden[origin] = call.step

    def _taint(
        self,
        call: Call,
        sample: Sample,
        result: Tensor,
        sources: list[_Taint],
        nan: bool,
    ) -> None:
        op, site = call.op, call.site
        # A loss of inf is no mask, though the least of some masked scores is.
        total = result.numel() == 1 and not op.tame
        source = min(sources, key=lambda one: one.origin.rank, default=None)
        if source is None:
            origin = self._origin(call, sample, result, nan)
            call.spoilt |= origin.given and nan
        else:
            origin = source.origin
        if origin.given and origin.mask and (nan or (total and _reduces(sample))):
            origin = _Origin(
                _from_infinities(call, sample, result, nan), skippable=origin.skippable
            )
        taint = _Taint(origin, ref(result.untyped_storage()), call.step, nan, op.guessed)
        taint.magnitude_of = source if op.name == "abs" else None
        self._taints[result.untyped_storage()] = taint
        name = self._names.of(result)
        if op.writes and name and name.role == "weights" and not op.moves:
            origin.skippable = False
        harmful = nan or not origin.mask or (total and not origin.given)
        origin.training |= bool(site.module) or site.phase != "forward"
        origin.training |= op.writes or not op.builtin
        origin.training |= any(
            x.requires_grad or x.dtype in sampling.NARROW for x in (*sample.floats, result)
        )
        if harmful and origin.training and not origin.unset and not (origin.given and op.moves):
            self._ends.append(taint)

    def _origin(self, call: Call, sample: Sample, result: Tensor, nan: bool) -> _Origin:
        op, forward = call.op, _is_forward(call)
        intact = call.before if op.writes and not op.on_lists else None
        changed = op.written(sample) if isinstance(op, Aten) else call.results
        lost = [] if intact else [x.untyped_storage() for x in changed]
        sample = intact or sample
        inputs = [x for x in op.operands(sample) if sampling.has_values(x)]
        known = [x for x in inputs if x.untyped_storage() not in lost]
        spans = list(map(sampling.span, known))
        ends = [*(end for one in spans for end in one), *_scalars(call, sample)]
        what = "NaN" if nan else "inf"
        finding = Finding.at(call, "non-finite", result.dtype, "", math.nan, "")
        if name := self._names.of(result):
            finding.tensors = [called(result, name)]
        if not all(map(math.isfinite, ends)):
            holders = [x for x, one in zip(known, spans, strict=True) if math.isnan(one[0])]
            finding.tensors = [called(x, self._names.of(x)) for x in holders]
            finding.summary = "An input already held NaN. No call that the scan saw had made it."
            finding.advice = "Check the data, the loaded weights and other ranks, or start earlier."
            return _Origin(
                finding, given=True, mask=not any(map(math.isnan, ends)), skippable=not forward
            )
        if not sampling.is_readable(result) or _only_unset(op, sample, result):
            return _Origin(finding, mask=True, unset=True)
        wide = self._rerun(op, sample, result, torch.float32) if len(known) == len(inputs) else None
        short, format = result.dtype in SHORT_RANGE, format_of(result.dtype)
        if wide is not None and math.isfinite(wide):
            finding.size, finding.remedies = wide, ["float32"]
            if short and math.isfinite(self._rerun(op, sample, result, torch.bfloat16) or 0):
                finding.remedies.append("bf16")
            finding.summary = (
                f"Finite inputs give {what}. The values reach {wide:.3g},"
                f" and {format.name} ends at {format.largest:g}."
                if wide > format.largest
                else f"Finite inputs give {what}, where float32 gives values up to {wide:.3g}."
            )
            finding.advice = _overflow_advice(call, short)
        else:
            ranges = " and ".join(f"{low:.3g} to {high:.3g}" for low, high in spans[:3])
            also = "" if wide is None else ", in float32 too"
            subject = "Finite inputs give" if isinstance(op, Aten) else "Its results hold"
            finding.summary = f"{subject} {what}{also}."
            finding.summary += f" They run from {ranges}." if ranges else ""
            finding.advice = _undefined_advice(call, short, wide is not None)
        # An optimizer makes no masks, so what it overwrites with inf has overflowed.
        stepping = call.site.phase == "optimizer" and wide is None and not nan
        overflow = short and (bool(finding.remedies) or stepping)
        mask = (
            call.site.phase == "forward"
            and not nan
            and result.numel() > 1
            and Kind.MULTIPLIES not in op.kinds
        )
        mask = mask and sampling.span(result)[1] < math.inf
        # Where it could not be run again, an overflow is the likely cause.
        scaled = call.site.phase != "forward" and overflow
        skippable = not forward and (scaled or wide is None) and not self._names.of(result)
        return _Origin(
            finding,
            mask=mask,
            overflow=overflow and not mask,
            elementwise=Kind.POINTWISE in op.kinds,
            skippable=skippable,
        )

    def _rerun(
        self, op: Routine, sample: Sample, result: Tensor, dtype: torch.dtype
    ) -> float | None:
        """The peak of the call in another dtype; None if it cannot be run."""
        if not isinstance(op, Aten) or not op.builtin or op.is_random(sample):
            return None
        if Kind.SEEDED in op.kinds and not op.attends:
            return None
        elements = sample.size + result.numel() + 4 * op.hidden_elements(sample)
        if elements * dtype.itemsize > self._memory(result.device):
            return None

        with Recoverable():
            # A batch norm writes to its statistics, though its schema does not say so.
            copied = sample.map(lambda _, x: x.clone() if op.writes or x.ndim == 1 else x)
            results = op.defined(copied.with_leaves(sampling.recast(copied.leaves, dtype)))
            alike = (x for x in results if sampling.has_values(x) and x.shape == result.shape)
            peaks = list(map(sampling.peak, alike))
            return max(peaks) if math.isfinite(sum(peaks)) else math.inf
        return None

    def _harm(self, origin: _Origin, step: int) -> None:
        scaler = self._sites.scaler
        # A scale below 1 means that the gradients overflow as they are.
        if origin.skippable and scaler is not None and scaler.get_scale() >= 1:
            return
        if origin.skippable and self._tested and scaler is None:
            self._skipped.setdefault(origin, step)
        else:
            self._report(origin, step)

    def _report(self, origin: _Origin, step: int) -> None:
        finding = origin.finding
        line = finding.op, finding.site.phase, finding.site.line
        if line in self._reported or len(self._reported) < _MOST:
            self._reported.add(line)
            self._findings.add(replace(finding, step=step) if origin.mask else finding)


def _entries(call: Call) -> Iterator[tuple[Sample, list[Tensor]]]:
    if not call.op.on_lists:
        yield call.sample, call.results
        return
    for i, sample in enumerate(call.op.entries(call.sample)):
        results = call.op.written(sample) if call.op.writes else call.returned[i : i + 1]
        yield sample, list(filter(sampling.has_values, results))


def _is_forward(call: Call) -> bool:
    """Part of a model's or a loss's pass, and not of what a program does to its gradients."""
    recorded = any(x.requires_grad for x in call.sample.tensors)
    return call.site.phase == "forward" and bool(call.site.module or recorded)


def _only_unset(op: Routine, sample: Sample, result: Tensor) -> bool:
    return isinstance(op, Aten) and products.only_unset(op.named(sample), result)


def _test(taint: _Taint) -> None:
    """A comparison is no reader, and nor is the `abs` that leads to it."""
    if taint.magnitude_of and not taint.readers:
        taint.readers += 1
        taint.magnitude_of.readers -= 1


def _scalars(call: Call, sample: Sample) -> list[float]:
    """In a reduction, an infinite scalar is the order of a norm."""
    return [x for x in sample.leaves if isinstance(x, float) and "norm" not in call.op.name]


def _reduces(sample: Sample) -> bool:
    return any(x.numel() > 1 for x in sample.floats)


def _from_infinities(call: Call, sample: Sample, result: Tensor, nan: bool) -> Finding:
    summary = (
        f"Infinities in its inputs give {'NaN' if nan else 'a total of inf'}."
        f" The inputs are {witnesses.describe(sample)}."
    )
    advice = (
        "Look for a row that is wholly masked, a masked target, or 0 times inf."
        " Mask with torch.finfo(dtype).min in place of -inf."
    )
    return Finding.at(call, "non-finite", result.dtype, summary, math.nan, advice)


def _overflow_advice(call: Call, short: bool) -> str:
    if call.site.phase == "optimizer":
        return MASTER_WEIGHTS
    if not short:
        return "Run this line in float32."
    if call.site.phase == "backward":
        return "Use torch.amp.GradScaler, which lowers the loss scale as needed, or use bf16."
    return WIDER


def _undefined_advice(call: Call, short: bool, in_float32: bool) -> str:
    if not call.op.builtin:
        return "Run the same step without this kernel, to see the line within it."
    if call.site.phase == "optimizer" and short:
        return MASTER_WEIGHTS
    if short and not in_float32:
        return _overflow_advice(call, short)
    return (
        "An input is outside the op's domain or too large for it, as in log(0) or 0 / 0."
        " Bound it, or compute it in float32 if rounding put it there."
    )
