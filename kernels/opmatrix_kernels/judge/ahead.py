"""Launch many ordinary cases before any is measured, so that they share one wait for the card."""

from collections.abc import Iterable, Iterator

import torch

from opmatrix_core.outcomes import AHEAD, ORDINARY, Case
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.judge.execution import ON_HOST
from opmatrix_kernels.judge.one_case import Launched
from opmatrix_kernels.oracle.float64 import SMALL

Entry = tuple[CasePlan, Case, Launched | None]  # None is for the caller to launch

DEVICES = ("cuda",)  # that are waited for
_MOST = 64  # cases


def cases(maker: CaseMaker, plans: Iterable[CasePlan], backward: bool) -> Iterator[Entry]:
    if _suits(maker):
        return _together(maker, plans, backward)
    wanted = (x for x in plans if not maker.only or maker.only.variant == x.variant)
    return ((x, maker.only or x.case(maker.family, maker.seed), None) for x in wanted)


def _suits(maker: CaseMaker) -> bool:
    """Other families have few small cases, and are where kernels hang, which would then take one
    more timeout. A user's kernel and a compiled op have few ordinary cases, and those of a
    workload are large."""
    plain = not (maker.only or maker.lethal or maker.calls or maker.own or maker.op.compiles)
    return plain and maker.family == ORDINARY and maker.device in DEVICES


def _together(maker: CaseMaker, plans: Iterable[CasePlan], backward: bool) -> Iterator[Entry]:
    window: list[Entry] = []
    elements = 0
    for plan in plans:
        # A card reports a fault some time after its launch, so no one case can be blamed.
        with maker.ledger.measuring(case := plan.case(ORDINARY, maker.seed), AHEAD):
            window.append((plan, case, one := Launched(maker, plan, case, backward)))
        elements += one.execution.size if one.execution else 0
        if len(window) == _MOST or elements > SMALL:
            yield from _finished(maker, window)
            window, elements = [], 0
    yield from _finished(maker, window)


def _finished(maker: CaseMaker, window: list[Entry]) -> list[Entry]:
    executions = (one.execution for *_, one in window if one and one.execution)
    with Recoverable():
        host_copies.fetch((x for one in executions for x in one.for_host), ON_HOST)
        if maker.device == "cuda":
            torch.cuda.synchronize()
    return window
