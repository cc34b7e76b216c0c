"""Watch every call for inf, NaN and large values, at little cost and without making a GPU wait.

Calls are only listed, and held with their tensors. For each batch of them, the peaks of some
results are measured together. If those are ordinary, the batch is dropped unread. If not, it is
gone through call by call, with the batch before it, while their tensors can still be looked at.

Sums and products in a long range seldom make inf or NaN and always pass it on, so their own peaks
are not measured at first.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from opmatrix_kernels import private
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.op import Sample
from opmatrix_kernels.scan import sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.hazards.headroom import CLOSE
from opmatrix_kernels.scan.routines import Routine
from opmatrix_kernels.scan.sampling import SHORT_RANGE
from opmatrix_kernels.scan.sites import Site, Sites

_CALLS = 512  # in a batch
_BATCHES = 4  # that share the memory: one fills, two are measured, and one is kept behind them

_WRITER = Routine("")

# The op, its arguments and keyword arguments, what it returned, where, and in which step. A
# backward call's place is the number of its autograd node.
Entry = tuple[Routine, tuple[Any, ...], dict[str, Any], Any, Site | int, int]


class Reader(Protocol):
    @property
    def following(self) -> bool:
        """Whether it has met something whose fate is not yet known."""

    def measured(self, call: Call) -> None: ...

    def aside(self) -> AbstractContextManager[object]: ...


class Backlog:
    def __init__(self, reader: Reader, sites: Sites, memory: Callable[[torch.device], int]) -> None:
        self._reader, self._sites, self._memory_on = reader, sites, memory
        self.faint = 0  # results in a short range that lay wholly below its normal numbers
        self._entries: list[Entry] = []
        self._probes: list[tuple[Entry, Tensor]] = []
        self._bytes, self._memory = 0, memory(torch.device("cpu"))
        self._place: tuple[int, int] | None = None  # the card and the stream of the probes
        self._stream: torch.cuda.Stream | None = None
        self._captured = False  # that stream is recording a CUDA graph, so nothing runs
        self._sent: deque[_Batch] = deque()
        self._behind: list[Entry] = []
        self._masks: set[Hashable] = set()  # lines whose infinities came to nothing

    def add(self, entry: Entry) -> None:
        """This runs for every call of a whole run."""
        op, returned = entry[0], entry[3]
        if type(returned) is Tensor:
            self._bytes += returned.numel() * returned.itemsize
            wanted = op.risky or (op.grows and returned.dtype in SHORT_RANGE)
            if wanted and sampling.is_result(returned):
                self._probe(entry, [returned])
        elif op.on_lists and op.writes and all(x.dtype not in SHORT_RANGE for x in entry[1][0]):
            # Whatever goes wrong in an optimizer's state shows in its first list, the weights.
            if op.risky and (results := list(filter(sampling.has_values, entry[1][0]))):
                self._probe(entry, results)
        elif op.grows:
            results = op.watched(Sample(entry[1], entry[2]), returned)
            self._bytes += 0 if op.writes else sum(x.nbytes for x in results)
            if results and (op.risky or results[0].dtype in SHORT_RANGE):
                self._probe(entry, results)
        self._entries.append(entry)
        if self._bytes * _BATCHES >= self._memory or len(self._entries) >= _CALLS:
            self._send()

    def overwritten(self, tensors: list[Tensor]) -> None:
        """Call this before something that is no call of ATen's writes to these."""
        self._entries.append((_WRITER, tuple(tensors), {}, (), 0, 0))

    def drain(self) -> None:
        """Wait for every peak, and let go of every call."""
        self._send(everything=True)
        self._behind = []
        if self._stream:
            self._memory = self._memory_on(self._stream.device)

    def _probe(self, entry: Entry, results: list[Tensor]) -> None:
        card = results[0].get_device()
        if card >= 0 and (place := (card, private.stream_numbers()(card))) != self._place:
            if self._probes:
                self._send()
            if self._place is None:
                self._memory = self._memory_on(results[0].device)
            self._place, self._stream = place, torch.cuda.current_stream(card)
            self._captured = torch.cuda.is_current_stream_capturing()
        self._probes += [(entry, x) for x in results]

    def _send(self, everything: bool = False) -> None:
        entries, probes, size = self._entries, self._probes, self._bytes
        self._entries, self._probes, self._bytes = [], [], 0
        if self._captured or sampling.capturing():
            self._captured = self._captured and sampling.capturing()
            return
        with self._reader.aside():
            # Whatever went wrong in the batch has most likely reached its last result.
            last = next((x for x in reversed(entries) if x[0].grows and _is_bulk(x)), None)
            if last and (self._place or last[3].is_cpu):
                probes.append((last, last[3]))
            sent = self._sent
            if entries:
                sent.append(_Batch(entries, probes, size, self._stream))
            # The card works on the newest batch while the program waits for an older one.
            while sent and (
                everything
                or sent[0].peaks.arrived()
                or (len(sent) > 1 and 2 * sum(one.size for one in sent) > self._memory)
            ):
                self._read(sent.popleft())

    def _read(self, batch: "_Batch") -> None:
        odd = set()
        for (entry, result), peak in zip(batch.probes, batch.peaks.values(), strict=True):
            if result.dtype in SHORT_RANGE:
                self.faint += peak < format_of(result.dtype).tiny
            if not peak <= CLOSE and (result.dtype == torch.float16 or not math.isfinite(peak)):
                odd.add(None if peak != peak else (entry[0], self._sites.at(entry[4])))
        if odd <= self._masks and not self._reader.following:
            self._behind = batch.entries
            return
        entries, self._behind = self._behind + batch.entries, []
        for call in self._calls(entries):
            self._reader.measured(call)
        if not self._reader.following:
            self._masks |= odd - {None}

    def _calls(self, entries: list[Entry]) -> list[Call]:
        """Turns entries into calls, and measures each result that has not been overwritten."""
        if self._stream:
            torch.cuda.synchronize(self._stream.device)
        later = [*(x for one in self._sent for x in one.entries), *self._entries]
        overwritten = {storage for entry in later for storage in _overwrites(entry)}
        calls, wanted = [], []
        for entry in reversed(entries):
            op, args, kwargs, returned, where, step = entry
            call = Call(op, Sample(args, kwargs), self._sites.at(where), step, returned)
            call.results = list(filter(sampling.is_readable, op.watched(call.sample, returned)))
            if call.is_measured and overwritten.isdisjoint(map(_address, call.results)):
                call.peaks = [0.0] * len(call.results)
                wanted += [(call.peaks, i, x) for i, x in enumerate(call.results)]
            overwritten.update(_overwrites(entry))
            calls += [call] * (op is not _WRITER)
        values = _Peaks([x for *_, x in wanted], None).values()
        for (peaks, i, _), peak in zip(wanted, values, strict=True):
            peaks[i] = peak
        return calls[::-1]


class _Batch:
    def __init__(
        self,
        entries: list[Entry],
        probes: list[tuple[Entry, Tensor]],
        size: int,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self.entries, self.size = entries, size
        self.probes = [probe for probe in probes if _address(probe[1])]  # FSDP frees some
        self.peaks = _Peaks([x for _, x in self.probes], stream)


class _Peaks:
    """The largest magnitude in each of many tensors, on its way from the card."""

    def __init__(self, tensors: Sequence[Tensor], stream: torch.cuda.Stream | None) -> None:
        self._values = [0.0] * len(tensors)
        groups: dict[tuple[int, torch.dtype], list[int]] = defaultdict(list)
        for i, x in enumerate(tensors):
            if x.is_cuda:
                groups[x.get_device(), x.dtype].append(i)
            else:
                self._values[i] = sampling.peak(x)
        self._arriving: list[tuple[list[int], Tensor]] = []
        self._events = []
        for (card, _), group in groups.items():
            own = stream if stream and stream.device.index == card else None
            with torch.cuda.stream(own or torch.cuda.current_stream(card)):
                norms = private.foreach_norm(
                    [sampling.widened(tensors[i]) for i in group], math.inf
                )
                self._arriving.append((group, torch.stack(norms).to("cpu", non_blocking=True)))
                self._events.append(torch.cuda.current_stream().record_event())

    def arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def values(self) -> list[float]:
        for event, (group, values) in zip(self._events, self._arriving, strict=True):
            event.synchronize()
            for i, value in zip(group, values.tolist(), strict=True):
                self._values[i] = value
        return self._values


def _is_bulk(entry: Entry) -> bool:
    return not entry[0].moves and sampling.has_values(entry[3])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _overwrites(entry: Entry) -> list[int]:
    """What ReLU overwrites still shows how it was."""
    op, sample = entry[0], Sample(entry[1], entry[2])
    if op is _WRITER:
        return list(map(_address, filter(sampling.is_plain, sample.tensors)))
    if not op.writes or not (op.grows or op.moves):
        return []
    return list(map(_address, filter(sampling.is_plain, op.written(sample))))
