"""Make a plan's case and measure it."""

import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

import torch

from opmatrix_core.nouns import DIRECTIONS, Direction
from opmatrix_core.outcomes import ORDINARY, OUT_OF_MEMORY, Case
from opmatrix_core.tasks import Stage
from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices.cuda import builds
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.judge import pairs
from opmatrix_kernels.judge.execution import Execution, Found
from opmatrix_kernels.judge.measurement import Measurement, Status
from opmatrix_kernels.judge.tensors import Settled
from opmatrix_kernels.op import Op
from opmatrix_kernels.oracle import limits


@dataclass(frozen=True)
class Run:
    found: dict[Direction, Measurement]
    execution: Execution | None = None  # None where there is nothing to look into

    @property
    def starved(self) -> set[Direction]:
        return {direction for direction, one in self.found.items() if one.starved}


def drawer_for(maker: CaseMaker, case: Case) -> Drawer:
    return Drawer(f"{case.family} {case.variant} {case.seed}", maker.device)


class Launched:
    """A case whose kernels have been called. On a card they may still be running."""

    def __init__(
        self,
        maker: CaseMaker,
        plan: CasePlan,
        case: Case,
        backward: bool = True,
        op: Op | None = None,
        careful: bool = False,
    ) -> None:
        """`careful` waits for the GPU after each stage, so that a fault is pinned on that one."""

        def announce(stage: Stage) -> None:
            if careful and maker.device == "cuda":
                torch.cuda.synchronize()
            maker.watch(case, stage)

        self.execution: Execution | None = None
        wanted = {"forward": plan.forward, "backward": backward and plan.backward}
        self._directions = [direction for direction in DIRECTIONS if wanted[direction]]
        self._limits, self._attempt = limits.Limits(maker.dtype), Recoverable()
        self._found: Found | None = None  # where there is nothing left to measure
        self._starved = False
        if plan.excuse:
            self._found = {"forward": Measurement(Status.UNJUDGED, plan.excuse)}
            return
        stressed, drawer, sample = case.family != ORDINARY, drawer_for(maker, case), None
        with self._trying():
            announce("oracle")
            sample = plan.make(drawer, case.size or 0)
            if passed := pairs.cleared(op or maker.op, sample, plan.formula, announce):
                self._found = {"forward": replace(passed, inputs=_outline(sample.arguments))}
                return
            plan = replace(plan, on_card=True) if maker.shuns_host else plan
            guarded = stressed and maker.guarded and not plan.trusted
            self.execution = Execution(
                op or plan.op or maker.op, plan, sample, drawer, maker.dtype, announce, guarded
            )
            if not (stressed and self.execution.objects()):
                self.execution.launch("backward" in self._directions)
        if sample is None and not self._attempt.out_of_memory:  # a recipe may not make this size
            self._found = {}

    def measured(self, settled: Settled | None = None) -> Run:
        run = self._measured(settled)
        if not self._starved:
            return run
        # It may have been the op, its oracle or an allowance that had no memory.
        lost = (d for d, one in run.found.items() if not _passed(one))
        unjudged = {d: Measurement(Status.UNJUDGED, OUT_OF_MEMORY) for d in lost}
        return replace(run, found=run.found | unjudged)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        before = Recoverable.shortages
        with self._attempt, limits.of(self._limits):
            yield
        self._starved |= Recoverable.shortages > before

    def _measured(self, settled: Settled | None) -> Run:
        if self._found is not None:
            return Run(self._found)
        if (execution := self.execution) and not self._attempt.error:
            with self._trying():
                found, inputs = execution.measure(settled), _outline(execution.sample.arguments)
                for measurement in found.values():
                    measurement.inputs = inputs
                if execution.plan.optional:
                    found = {d: m for d, m in found.items() if m.status is not Status.REFUSED}
                return Run({d: m for d, m in found.items() if d in self._directions}, execution)
        return Run(
            {d: Measurement(Status.UNJUDGED, self._attempt.reason) for d in self._directions}
        )


def run(
    maker: CaseMaker,
    plan: CasePlan,
    case: Case,
    backward: bool = True,
    op: Op | None = None,
    careful: bool = False,
    settled: Settled | None = None,
    starved: bool = False,
) -> Run:
    """`starved` says that the case has run out of memory once."""
    if starved:
        torch.cuda.empty_cache()
    with _whole_card(maker, case) if plan.heavy or starved else nullcontext():
        return Launched(maker, plan, case, backward, op, careful).measured(settled)


def only(
    direction: Direction, maker: CaseMaker, plan: CasePlan, case: Case, op: Op | None = None
) -> Run:
    """For looking into one direction."""
    return run(
        maker,
        plan,
        case,
        direction == "backward",
        op,
        settled={d: math.inf for d in DIRECTIONS if d != direction},
    )


def _passed(measurement: Measurement) -> bool:
    if measurement.status is Status.JUDGED:
        return not (measurement.failed or measurement.biased)
    return measurement.status is Status.NO_GRADIENT


def _outline(value: object) -> str:
    """The same in every process, as the `repr` of an arbitrary object is not."""
    if isinstance(value, torch.Tensor):
        return str(list(value.shape))
    if isinstance(value, list | tuple):
        return f"({','.join(map(_outline, value))})"
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__


@contextmanager
def _whole_card(maker: CaseMaker, case: Case) -> Iterator[None]:
    """Take turns with the other runners on this card, and give the memory back afterwards."""
    if maker.device != "cuda":
        yield
        return
    lock = _card_lock()
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            maker.watch(case, "oracle")  # waiting is not hanging
            time.sleep(0.05)
    try:
        yield
    finally:
        try:
            # `memory_reserved` would first sort every statistic, for longer than a pass takes.
            if torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"] > 2**32:
                torch.cuda.empty_cache()
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)


@cache
def _card_lock() -> int:
    builds.folder().mkdir(parents=True, exist_ok=True)
    name = f"{torch.cuda.get_device_properties().uuid}.lock"
    return os.open(builds.folder() / name, os.O_CREAT | os.O_WRONLY, 0o666)
