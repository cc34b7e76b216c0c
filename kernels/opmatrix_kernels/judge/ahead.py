"""Launch many cases before any is measured, so that they share one wait for the card."""

from collections.abc import Iterator

import torch

from opmatrix_core.outcomes import AHEAD, Case
from opmatrix_kernels.cases.families import Family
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
# A card reports a fault some time after its launch, so no one case can be blamed.
_ANY = Case(family=AHEAD, variant="")


def cases(maker: CaseMaker, family: Family, backward: bool, failing: bool) -> Iterator[Entry]:
    """Once an op is `failing`, many of its cases will not be needed."""
    only, plans = maker.only, family.plans(maker)
    # A user's kernel seldom shares its card, and a workload's cases are large.
    plain = not (only or maker.lethal or maker.calls or maker.own or failing)
    together = plain and maker.device in DEVICES and not getattr(family, "ADAPTS", False)
    window: list[Entry] = []
    elements = 0
    for plan in list(plans) if together else plans:  # to make a plan may take a trial
        if only and only.variant != plan.variant:
            continue
        case = only or plan.case(maker.family, maker.seed)
        if alone := plan.heavy or not together:
            window.append((plan, case, None))
        else:
            with maker.ledger.measuring(case, _ANY):
                window.append((plan, case, one := Launched(maker, plan, case, backward)))
            elements += one.execution.size if one.execution else 0
        if alone or len(window) == _MOST or elements > SMALL:
            yield from _finished(maker, window)
            window, elements = [], 0
    yield from _finished(maker, window)


def _finished(maker: CaseMaker, window: list[Entry]) -> list[Entry]:
    if executions := [one.execution for *_, one in window if one and one.execution]:
        with Recoverable():
            host_copies.fetch((x for one in executions for x in one.for_host), ON_HOST)
            if maker.device == "cuda":
                torch.cuda.synchronize()
    return window
