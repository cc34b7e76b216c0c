"""What one op's examination has covered so far: shapes, kernels, and what the budget left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import get_args

import torch

from opmatrix_core.coverage import Axis, CallResult, Coverage
from opmatrix_core.nouns import Direction, digest
from opmatrix_core.outcomes import Case
from opmatrix_core.tasks import Stage, Watch
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices import launches
from opmatrix_kernels.op import Sample

_KEPT_BYTES = 1 << 30
_TENSORS = 6  # whose axes are listed
_UNREAD = 256  # cases, after which the profiler is read: it drops what it has no room for
# These prepare operands for other kernels far more often than they are at fault.
_PLUMBING = re.compile(
    r"FillFunctor|copy_kernel|CatArray|nchwToNhwc|nhwcToNchw|Padding|cub::|_assert_async|Op<(long|bool)"
)
_ELEMENTWISE = re.compile(r"\b(vectorized_|unrolled_)?elementwise_kernel")


@dataclass
class _Judged:
    """In one direction."""

    failed: dict[Case, bool] = field(default_factory=dict)
    shapes: set[Hashable] = field(default_factory=set)
    sizes: dict[tuple[str, int], dict[int, bool]] = field(default_factory=lambda: defaultdict(dict))
    calls: dict[str, list[CallResult]] = field(default_factory=lambda: defaultdict(list))
    in_part: set[Case] = field(default_factory=set)


class Ledger:
    def __init__(self, device: str, names: Callable[[Sample], list[str]] | None) -> None:
        self.left_out: Counter[str] = Counter()  # by family
        self.cleared: Counter[Direction] = Counter()  # as in `Coverage`
        self.explored = 0
        self.still_finding = False
        self.reached: dict[Direction, set[str]] = defaultdict(set)  # by exploring
        self.picked: set[Hashable] = set()  # kernels, and kinds of them, that have a case
        # Draws that ran out of memory, and so may have kernels that no case has.
        self.starved: list[tuple[Case, CasePlan, Direction]] = []
        self._names = names
        self._launches = launches.on(device)
        self._kernels: dict[Hashable, list[str]] = {}
        self._unread = 0
        self._judged: dict[Direction, _Judged] = defaultdict(_Judged)
        self._measuring: Case | None = None
        self._alias: Case | None = None
        self._refusing: set[str] = set()  # families

    @property
    def sees_kernels(self) -> bool:
        return self._launches is not None

    def watching(self, watch: Watch) -> Watch:
        """The stages of a case tell the kernels under test from the oracle's."""

        def marking(case: Case, stage: Stage) -> None:
            if case is self._measuring:
                watch(self._alias or case, stage)
                self.mark(None if stage == "oracle" else (case, stage))
            else:
                watch(case, stage)

        return marking

    @contextmanager
    def measuring(self, case: Case, alias: Case | None = None) -> Iterator[None]:
        """The watch is told of `alias` in place of the case."""
        self._measuring, self._alias = case, alias
        yield
        self._measuring = None
        self.mark(None)
        self._unread += 1
        if self._unread >= _UNREAD:
            self.read()

    def mark(self, label: Hashable) -> None:
        if self._launches:
            self._launches.mark(label)

    def read(self) -> dict[Hashable, list[str]]:
        """The kernels of every label so far. It waits for the card."""
        self._unread = 0
        self._kernels |= self._launches.read() if self._launches else {}
        return self._kernels

    def close(self) -> None:
        """Stop the profiler, and leave the memory of large cases to the other runners."""
        with suppress(RuntimeError):  # the card is lost
            self.read()
            if self.explored and torch.cuda.memory_reserved() > _KEPT_BYTES:
                torch.cuda.empty_cache()

    def note(
        self, direction: Direction, case: Case, plan: CasePlan, sample: Sample, result: CallResult
    ) -> None:
        judged = self._judged[direction]
        wanted = direction == "forward" or any(x.requires_grad for x in sample.tensors)
        if plan.verbatim and wanted:
            judged.calls[digest(plan.call)].append(result)
        if result == "refused":
            self._refusing.add(case.family)
        if result not in ("right", "wrong"):
            return
        judged.failed[case] = failed = result == "wrong"
        judged.in_part |= {case} if plan.excerpt_of else set()
        whole = plan.excerpt_of or sample
        shapes = [x.shape for x in whole.tensors]
        judged.shapes.add(tuple(shapes or (x for x in whole.leaves if type(x) is int)))
        names = self._names(whole) if self._names else [f"input {i}" for i in range(_TENSORS)]
        for name, shape in zip(names[:_TENSORS], shapes, strict=False):
            for axis, length in enumerate(shape):
                sizes = judged.sizes[name, axis]
                sizes[length] = failed or sizes.get(length, False)

    def has_failed(self, family: str) -> bool:
        cases = (pair for judged in self._judged.values() for pair in judged.failed.items())
        return any(failed and case.family == family for case, failed in cases)

    def has_refused(self, family: str) -> bool:
        return family in self._refusing

    def coverage(self, direction: Direction) -> Coverage:
        judged = self._judged[direction]
        kernels = self._launched(direction, failed=False) | self._launched(direction, failed=True)
        return Coverage(
            shapes=len(judged.shapes),
            axes=[
                Axis(tensor=name, axis=axis, sizes=sorted(x), failed=sorted(n for n in x if x[n]))
                for (name, axis), x in sorted(judged.sizes.items(), key=_by_tensor(judged))
            ],
            kernels=sorted(kernels),
            explored=self.explored,
            kernels_left=len(self.reached[direction] - kernels),
            still_finding=self.still_finding,
            left_out=dict(+self.left_out),
            in_part=len(judged.in_part),
            cleared=self.cleared[direction],
            calls={key: _overall(results) for key, results in judged.calls.items()},
        )

    def by_suspicion(self, direction: Direction, kernels: list[str]) -> list[str]:
        """Special kernels come before general ones, and those that no passing case had first."""
        cleared = self._launched(direction, failed=False)

        def innocence(kernel: str) -> tuple[bool, ...]:
            general = (bool(words.search(kernel)) for words in (_PLUMBING, _ELEMENTWISE))
            return *general, kernel in cleared

        return sorted(kernels, key=innocence)

    def kernels_of(self, case: Case, direction: Direction) -> list[str]:
        """Of a case that was judged. To enlarge an excerpt takes some that are not the op's."""
        kernels = self.read().get((case, direction), [])
        enlarged = self.explored and case in self._judged[direction].in_part
        return [x for x in kernels if not enlarged or x in self.reached[direction]]

    def _launched(self, direction: Direction, failed: bool) -> set[str]:
        cases = (case for case, bad in self._judged[direction].failed.items() if bad == failed)
        return {kernel for case in cases for kernel in self.kernels_of(case, direction)}


def _by_tensor(judged: _Judged) -> Callable[[tuple[tuple[str, int], object]], tuple[int, int]]:
    order = list(dict.fromkeys(name for name, _ in judged.sizes))
    return lambda item: (order.index(item[0][0]), item[0][1])


def _overall(results: list[CallResult]) -> CallResult:
    """A call's first case has ordinary values. Later ones can only find fault with it."""
    worst_first: tuple[CallResult, ...] = get_args(CallResult)
    return min((results[0], *(x for x in results if x == "wrong")), key=worst_first.index)
