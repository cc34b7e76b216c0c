"""Make a plan's case and measure it."""

import fcntl
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch

from opmatrix_core.nouns import DIRECTIONS, Direction
from opmatrix_core.outcomes import ORDINARY, Case
from opmatrix_core.tasks import Stage
from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices.cuda import builds
from opmatrix_kernels.devices.errors import Recoverable, first_line
from opmatrix_kernels.judge import pairs
from opmatrix_kernels.judge.execution import Execution
from opmatrix_kernels.judge.measurement import Measurement, Status
from opmatrix_kernels.judge.tensors import Settled
from opmatrix_kernels.op import Op
from opmatrix_kernels.oracle import limits


@dataclass(frozen=True)
class Run:
    found: dict[Direction, Measurement]
    execution: Execution | None = None  # None where there is nothing to look into


def drawer_for(maker: CaseMaker, case: Case) -> Drawer:
    return Drawer(f"{case.family} {case.variant} {case.seed}", maker.device)


def run(
    maker: CaseMaker,
    plan: CasePlan,
    case: Case,
    backward: bool = True,
    op: Op | None = None,
    careful: bool = False,
    settled: Settled | None = None,
) -> Run:
    """`careful` waits for the GPU after each stage, so that a fault is pinned on the right one."""

    def announce(stage: Stage) -> None:
        if careful and maker.device == "cuda":
            torch.cuda.synchronize()
        maker.watch(case, stage)

    stressed = case.family != ORDINARY
    backward &= plan.backward
    if plan.excuse:
        return Run({"forward": Measurement(Status.UNJUDGED, plan.excuse)})
    drawer = drawer_for(maker, case)
    attempt, sample = Recoverable(), None
    with attempt, limits.of(maker.dtype), _whole_card(maker, case) if plan.heavy else nullcontext():
        announce("oracle")
        sample = plan.make(drawer, case.size or 0)
        inputs = _outline(sample.arguments)
        if passed := pairs.cleared(op or maker.op, sample, plan.formula, announce):
            return Run({"forward": replace(passed, inputs=inputs)})
        guarded = stressed and maker.guarded and not plan.trusted
        execution = Execution(
            op or plan.op or maker.op, plan, sample, drawer, maker.dtype, announce, guarded
        )
        found = (stressed and execution.objection()) or execution.measure(backward, settled)
        for measurement in found.values():
            measurement.inputs = inputs
        if plan.optional:
            found = {d: m for d, m in found.items() if m.status is not Status.REFUSED}
        return Run({d: m for d, m in found.items() if backward or d == "forward"}, execution)
    assert attempt.error
    if sample is None and not attempt.out_of_memory:  # a recipe that does not make this size
        return Run({})
    reason = "out of memory" if attempt.out_of_memory else first_line(attempt.error)
    failure = Measurement(Status.UNJUDGED, reason)
    return Run({d: replace(failure) for d in DIRECTIONS if backward or d == "forward"})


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
    builds.folder().mkdir(parents=True, exist_ok=True)
    with (builds.folder() / f"{torch.cuda.get_device_properties().uuid}.lock").open("w") as lock:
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
            # `memory_reserved` would first sort every statistic, for longer than a pass takes.
            if torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"] > 2**32:
                torch.cuda.empty_cache()
