"""Look into a failure: from which size it starts, a small witness, and what fixes it."""

import math
from typing import Any

from torch import Tensor

from opmatrix_core.formats import DTYPE_OF_TORCH
from opmatrix_core.nouns import Direction
from opmatrix_core.outcomes import AHEAD, Onset, Outcome, Witness
from opmatrix_core.policy import DEFAULT
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.diagnose import options, remedies, reproducers
from opmatrix_kernels.judge import one_case, tally
from opmatrix_kernels.judge.measurement import Status
from opmatrix_kernels.judge.tally import MeasuredCase, Tally
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops import calls

_CLOSE_ENOUGH = 1.2  # the ratio of a failing size to a passing one
_CLEAR = 3  # times the allowed error


def diagnosed(
    maker: CaseMaker,
    direction: Direction,
    one: Tally,
    outcome: Outcome,
    worst: MeasuredCase | None,
    dig: bool,
) -> Outcome:
    """`outcome` with its witness and curve; with `dig`, a failure's onset and remedies too."""
    if worst is None:
        return outcome
    fails = DEFAULT.fails(outcome)
    found: dict[str, Any] = {}
    shown, tried = worst, [e for e in one.cases if e.plan.unit == worst.plan.unit]
    # A crash while digging loses the whole op again, so it ends the digging in that family.
    safe = all(x.family != one.family for x in maker.lethal - {AHEAD})
    if dig and worst.measurement.failed and safe:
        found["remedies"] = remedies.that_work(maker, direction, worst, one.execution)
        found["onset"], steps = _bisect(maker, direction, worst)
        tried = [worst, *steps]
        # A case that barely fails may pass in another order of adds, or with another build's draws.
        clear = [e for e in tried if e.measurement.excess >= _CLEAR * DEFAULT.margin]
        shown = min(clear, key=lambda e: e.measurement.excess, default=worst)
    if points := tally.curve(tried):
        found |= {"curve": points, "axis": worst.plan.unit}
    found["witness"] = _witness(maker, direction, shown, fails)
    return options.named(maker, direction, worst, outcome.model_copy(update=found))


def _bisect(
    maker: CaseMaker, direction: Direction, worst: MeasuredCase
) -> tuple[Onset | None, list[MeasuredCase]]:
    plan, steps = worst.plan, []

    def at(size: float) -> MeasuredCase | None:
        case = worst.case.model_copy(update={"size": size})
        measurement = one_case.only(direction, maker, plan, case).found.get(direction)
        if measurement is None or measurement.status is not Status.JUDGED:
            return None
        steps.append(MeasuredCase(case, plan, measurement))
        return steps[-1]

    if plan.easy is None or (bad := worst.case.size) is None or not (easy := at(plan.easy)):
        return None, steps
    if easy.measurement.failed:
        return None, steps
    good = plan.easy
    while max(bad / good, good / bad) > _CLOSE_ENOUGH:
        middle = math.sqrt(good * bad)
        middle = round(middle) if plan.whole else float(f"{middle:.2g}")
        if middle in (good, bad) or not (measured := at(middle)):
            break
        if measured.measurement.failed:
            bad = middle
        else:
            good = middle
    return Onset(size=bad, passes=good, unit=plan.unit), steps


def _witness(
    maker: CaseMaker, direction: Direction, measured: MeasuredCase, fails: bool
) -> Witness | None:
    measurement = measured.measurement
    element = measurement.worst if measurement.failed else measurement.biased if fails else None
    if not (element := element or measurement.worst):
        return None
    drawer = one_case.drawer_for(maker, measured.case)
    sample = measured.plan.make(drawer, measured.case.size or 0)
    tensor, wrt = f"output {element.position}", None
    if direction == "backward":
        wrt = calls.differentiable(sample)[element.position]
        tensor = f"gradient of {maker.op.names(sample)[wrt] if maker.op.names else f'input {wrt}'}"
    program, operator = None, ""
    if fails:
        program, operator = reproducers.of_wrong_value(maker, direction, measured, element)
    return Witness(
        case=measured.case,
        inputs=describe(sample),
        tensor=tensor,
        index=element.index,
        got=element.got,
        expected=element.expected,
        explained=element.explained,
        strict=element.strict,
        program=program,
        operator=operator,
    )


def describe(sample: Sample) -> str:
    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            return f"{DTYPE_OF_TORCH.get(dtype, dtype)}{list(value.shape)}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        return repr(value)

    named = (f"{name}={text(value)}" for name, value in sample.kwargs.items())
    return ", ".join((*map(text, sample.args), *named))[:400]
