"""Which calls are judged, which stand on a judged one, and how much of the arithmetic that is."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from opmatrix_core.nouns import Dtype
from opmatrix_kernels.diagnose import witnesses
from opmatrix_kernels.judge.measurement import RANDOM
from opmatrix_kernels.numbers.formats import TORCH_DTYPES, format_of
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.definitions import DEFINITIONS
from opmatrix_kernels.scan import likeness, pieces
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.foreign import COMPILED
from opmatrix_kernels.scan.judging import Judged, judge_call, unjudged
from opmatrix_kernels.scan.likeness import Features
from opmatrix_kernels.scan.routines import Aten, signature
from opmatrix_kernels.scan.sites import Site

# Experts, time steps and lengths make shapes without end. Past this many at one line, a call
# stands on a judged one whose axes lie between the same powers of two.
_SHAPES = 32
SPOILT = "their inputs were not finite, so they do not count"


@dataclass
class Record:
    """A call that was judged, or could not be, and those like it at its line."""

    op: str
    site: Site
    dtype: Dtype
    inputs: str
    judged: Judged
    features: Features = ()
    count: int = 0
    elements: int = 0  # that those calls read and wrote
    arithmetic: int | None = 0  # None where the op does not show it


class Ledger:
    def __init__(self, dtypes: Collection[Dtype], memory: Callable[[torch.device], int]) -> None:
        self._dtypes = {TORCH_DTYPES[name]: name for name in dtypes}
        self._memory = memory
        self.records: list[Record] = []
        self.passed_over = 0  # calls that stand on one of another shape
        self.devices: set[torch.device] = set()
        self._alike: dict[Hashable, list[Record]] = defaultdict(list)
        self._shapes: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._diagnosed: set[Hashable] = set()
        # A thread of its own has none of the program's autocast, hooks or modes.
        self._judge = ThreadPoolExecutor(1, "opmatrix-scan")

    def close(self) -> None:
        self._judge.shutdown()

    def prepare(self, call: Call) -> None:
        """Keeps what judging the call will need. Call this before the op runs."""
        op = call.op
        needed = isinstance(op, Aten) and (op.writes or op.attends)
        if needed and self._dtype_of(call) and not _beyond_judging(call):
            pieces.prepare(call, self._memory)

    def enter(self, call: Call) -> None:
        """Judges the call, or counts it with a like one. Call this after the op has run."""
        if not (dtype := self._dtype_of(call)):
            return
        line = call.op, call.site._replace(module="")
        if reason := _beyond_judging(call):
            if not (alike := self._alike[line, reason]):
                alike.append(self._record(call, dtype, unjudged(reason)))
            record = alike[0]
        elif call.results:
            record = self._standing_for(call, line, dtype)
        else:
            return
        record.count += 1
        if reason not in (RANDOM, SPOILT):  # no judgement could say anything of those
            elements, arithmetic = _work(call)
            record.elements += elements
            known = arithmetic is not None and record.arithmetic is not None
            record.arithmetic = (record.arithmetic or 0) + (arithmetic or 0) if known else None

    def shares(self) -> list[tuple[Record, float]]:
        """Each record's share of the arithmetic.

        A kernel that does not show its own is taken to do as much for each element as the others.
        """
        known = [one for one in self.records if one.arithmetic is not None]
        density = sum(one.arithmetic or 0 for one in known) / (sum(x.elements for x in known) or 1)
        sizes = [
            one.elements * (1 if one.judged.share else max(density, 1))
            if one.arithmetic is None
            else one.arithmetic
            for one in self.records
        ]
        total = sum(sizes) or 1
        return [(one, size / total) for one, size in zip(self.records, sizes, strict=True)]

    def _standing_for(self, call: Call, line: Hashable, dtype: Dtype) -> Record:
        shape, features = signature(call.sample), likeness.features_of(call)
        shapes = self._shapes[line]
        if len(shapes) < _SHAPES:
            shapes.add(shape)
        keys = [(line, shape)] * (shape in shapes) + [(line, _rough(call.sample))]
        for record in self._alike[keys[0]]:
            # A fault is put down only to the modules that showed it.
            apart = record.judged.faulty and record.site != call.site
            if not apart and likeness.alike(record.features, features):
                self.passed_over += shape not in shapes
                return record
        device = call.results[0].device
        self.devices.add(device)
        if device.type == "cuda":  # the judge works on another stream
            torch.cuda.current_stream(device).synchronize()
        held = _held_to(call, TORCH_DTYPES[dtype])
        diagnosed = line not in self._diagnosed
        judged = self._judge.submit(
            judge_call, call, held, self._memory(device), diagnosed
        ).result()
        if judged.remedies is not None:
            self._diagnosed.add(line)
        record = self._record(call, dtype, judged)
        record.features = features
        for key in keys:
            self._alike[key].append(record)
        return record

    def _record(self, call: Call, dtype: Dtype, judged: Judged) -> Record:
        inputs = witnesses.describe(call.sample)
        self.records.append(Record(call.op.title, call.site, dtype, inputs, judged))
        return self.records[-1]

    def _dtype_of(self, call: Call) -> Dtype | None:
        """The narrowest among the tensors and the dtype that is asked for, if it is wanted."""
        leaves = (*call.sample.leaves, *(() if call.op.builtin else call.results))
        kinds = (x.dtype if isinstance(x, Tensor) else x for x in leaves)
        floating = [x for x in kinds if isinstance(x, torch.dtype) and x.is_floating_point]
        if not call.op.builtin or call.op.name in DEFINITIONS:
            floating = [x for x in floating if x in self._dtypes]
        return self._dtypes.get(min(floating, key=lambda x: x.itemsize)) if floating else None


def _held_to(call: Call, narrowest: torch.dtype) -> torch.dtype:
    """A product of 8-bit operands is exact, so only its result is rounded."""
    if call.op.name not in DEFINITIONS or not format_of(narrowest).quantised:
        return narrowest
    return call.results[0].dtype if call.results[0].itemsize <= 2 else torch.bfloat16


def _beyond_judging(call: Call) -> str:
    op, sample = call.op, call.sample
    if op is COMPILED:
        return "kernels that the compiler wrote: TORCH_COMPILE_DISABLE=1 runs the step without them"
    if not isinstance(op, Aten) or not op.builtin:
        return "not PyTorch's own op: try opmatrix.check"
    if op.is_random(sample):
        return RANDOM
    if any(x.layout != torch.strided or x.is_nested for x in sample.tensors):
        return "sparse or nested tensors"
    if any(x.device.type not in ("cpu", "cuda") for x in sample.tensors):
        return "neither on the CPU nor on a CUDA card"
    return SPOILT if call.spoilt else ""


def _work(call: Call) -> tuple[int, int | None]:
    """The elements that a call reads and writes, and its arithmetic, in multiplications."""
    op, written = call.op, sum(x.numel() for x in call.results)
    if op.moves or op is COMPILED:  # whose products are calls of their own
        return 2 * written, written
    read = [x.numel() for x in op.operands(call.sample)]
    if isinstance(op, Aten) and (products := op.multiplications(call.sample, call.results)):
        return sum(read) + written, products
    return sum(read) + written, max(written, *read, 0) if op.kinds else None


def _rough(sample: Sample) -> Hashable:
    sizes = [tuple(n.bit_length() for n in x.shape) for x in sample.tensors]
    return "roughly", *sizes, *(x.dtype for x in sample.tensors)
