"""Positions and counts that a narrow dtype cannot tell apart.

Evenly spaced values are positions, and their collision is a hazard at once. A few rounded whole
numbers are one only where their exact value is needed: a length that divides a sum may be rounded.
"""

from collections.abc import Iterator
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.scan import sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.hazards.findings import Finding, Findings, called
from opmatrix_kernels.scan.names import Names
from opmatrix_kernels.scan.routines import Aten

_INDICES = (torch.int32, torch.int64)  # shorter integers are pixels or sound
_STEPS = 7  # equal ones, that make values evenly spaced
_MANY = 64  # merged whole numbers, that are a hazard whatever becomes of them
_LARGEST = 1 << 24  # elements that are looked at
_ADVICE = "Keep positions and counts in an integer dtype or float32, outside autocast."


class Collisions:
    def __init__(self, findings: Findings, names: Names) -> None:
        self._findings, self._names = findings, names
        # What holds rounded whole numbers, and whether they have been scaled since.
        self._rounded: WeakKeyDictionary[UntypedStorage, tuple[Finding, bool]] = WeakKeyDictionary()
        self._looked: WeakSet[UntypedStorage] = WeakSet()
        self._found = False

    def see(self, call: Call) -> None:
        op = call.op
        if call.site.phase == "backward" or not isinstance(op, Aten) or not op.builtin:
            return
        if op.on_lists or call.spoilt:
            return
        operands = list(filter(sampling.is_readable, op.operands(call.sample)))
        if not self._rounded and operands and all(x.requires_grad for x in operands):
            return
        if self._rounded:
            self._follow(call, op, operands)
        for x in operands:
            if not self._found and x.dtype in sampling.NARROW and not x.requires_grad:
                self._made_earlier(call, x)
        result = call.results[0] if call.results else None
        if result is not None and result.dtype in sampling.NARROW:
            self._looked.add(result.untyped_storage())
            if (exact := _exact(call, op, operands, result)) is not None:
                self._compare(call, exact, result)

    def _compare(self, call: Call, exact: Tensor, result: Tensor) -> None:
        dtype, format = result.dtype, format_of(result.dtype)
        for line in _positions(exact):
            if finding := _merged(call, line, dtype, "evenly spaced values"):
                self._add(finding)
                return
        if not _whole(exact, dtype) or exact.numel() > _LARGEST:
            return
        values = exact.unique().double().cpu()
        values = values[(values > 0) & (values <= format.largest)]  # masks are negative
        rounded = values.to(dtype).double()
        counted = Kind.CASTS in call.op.kinds or not exact.is_floating_point()
        if counted and len(values) - len(rounded.unique()) >= _MANY:
            self._add(_merged(call, values, dtype, "whole numbers"))
        elif (counted or Kind.COUNTS in call.op.kinds) and (wrong := rounded != values).any():
            share = wrong.double().mean().item()
            summary = (
                f"{format.name} holds whole numbers only up to {2**format.bits:,},"
                f" so {values[wrong][-1]:,.0f} becomes {rounded[wrong][-1]:,.0f}."
            )
            finding = Finding.at(call, "collision", dtype, summary, share, _ADVICE)
            finding.remedies = _remedies(values)
            self._rounded[result.untyped_storage()] = finding, not call.op.moves and counted

    def _follow(self, call: Call, op: Aten, operands: list[Tensor]) -> None:
        for position, x in enumerate(operands):
            if not (known := self._rounded.get(x.untyped_storage())):
                continue
            finding, scaled = known
            read_out = not call.results and (op.moves or Kind.CASTS in op.kinds)
            if Kind.PERIODIC in op.kinds or (read_out and not scaled):
                self._add(finding)
            elif op.moves or (Kind.RESCALES in op.kinds and (op.name, position) != ("div", 1)):
                for result in call.results:
                    self._rounded[result.untyped_storage()] = finding, scaled or not op.moves

    def _made_earlier(self, call: Call, tensor: Tensor) -> None:
        """A table of positions that was cast with its model, before the scan began."""
        count, storage = tensor.numel(), tensor.untyped_storage()
        if count not in tensor.shape or count <= 2 ** format_of(tensor.dtype).bits:
            return
        if storage not in self._looked:
            self._looked.add(storage)
            values = tensor.reshape(-1).double().cpu()
            exact = torch.arange(count, dtype=torch.float64, device="cpu") + values[0]
            rounded = values[0].abs() <= 2 and torch.equal(exact.to(tensor.dtype).double(), values)
            if rounded and (finding := _merged(call, exact, tensor.dtype, "positions")):
                finding.tensors = [called(tensor, self._names.of(tensor))]
                self._add(finding)

    def _add(self, finding: Finding | None) -> None:
        if finding:
            self._found = True
            self._findings.add(finding)


def _exact(call: Call, op: Aten, operands: list[Tensor], result: Tensor) -> Tensor | None:
    """What the call rounded to its result's dtype, if that may be positions or counts."""
    if op.name == "clone":
        return None
    if Kind.CASTS in op.kinds:
        source = operands[0] if operands else result
        wider = source.dtype in (*_INDICES, torch.float32, torch.float64)
        return source if wider and not source.requires_grad else None
    if Kind.POINTWISE in op.kinds:  # type promotion casts an integer operand
        promoted = operands[:1] if op.name == "div" else operands
        if indices := [x for x in promoted if x.dtype in _INDICES and x.ndim]:
            return indices[0]
    if Kind.COUNTS not in op.kinds and op.name not in ("add", "sub"):
        return None
    if any(x.requires_grad or x.numel() > _LARGEST for x in operands):
        return None
    if operands and not _whole(result, result.dtype):
        return None
    if op.name == "sum" and sampling.peak(operands[0].float()) != 1:  # it counts a mask
        return None
    if (sample := call.before if op.writes else call.sample) is None:
        return None
    wide = calls.fresh(sample, torch.float64, grad=False)
    if not operands:
        wide.kwargs["dtype"] = torch.float64
    exact: Tensor = op.defined(wide)[0]
    return exact


def _whole(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether it seems to hold whole numbers, some of them past those that `dtype` holds."""
    (values,) = sampling.sampled([tensor])
    return bool((values == np.rint(values)).all() and values.max() >= 2 ** format_of(dtype).bits)


def _positions(exact: Tensor) -> Iterator[Tensor]:
    """Lines of a tensor that is evenly spaced along one axis, but for padding and restarts."""
    for axis, length in enumerate(exact.shape):
        if length > _STEPS:
            others = exact.movedim(axis, -1)
            places = [[min(n - 1, n * half // 2) for n in others.shape[:-1]] for half in range(3)]
            lines = torch.stack([others[tuple(place)] for place in places]).double().cpu()
            spaced = [_is_spaced(line) for line in lines.numpy()]
            if False not in spaced:
                yield from (line for line, even in zip(lines, spaced, strict=True) if even)


def _is_spaced(line: np.ndarray[tuple[int], np.dtype[np.float64]]) -> bool | None:
    """Whether the values are evenly spaced. None if they hardly change."""
    if not np.isfinite(line).all():
        return False
    steps = np.diff(line)
    if len(steps := steps[steps != 0]) < _STEPS:
        return None
    usual = np.median(steps)
    return bool((np.abs(steps - usual) <= 0.01 * abs(usual)).mean() >= 0.9)


def _merged(call: Call, exact: Tensor, dtype: torch.dtype, what: str) -> Finding | None:
    values = exact.unique()
    rounded = values.to(dtype).double()
    if not (same := rounded.diff() == 0).any():
        return None
    pairs = same.nonzero()[:, 0]
    at = int(pairs[values[pairs].abs().argmin()])
    summary = (
        f"{len(values):,} {what} become {len(values) - len(pairs):,} in {format_of(dtype).name}."
        f" The first to collide are {values[at]:g} and {values[at + 1]:g}."
    )
    finding = Finding.at(call, "collision", dtype, summary, len(pairs) / len(values), _ADVICE)
    finding.remedies = _remedies(values)
    return finding


def _remedies(values: Tensor) -> list[str]:
    return ["float32"] if len(values.float().unique()) == len(values) else []
