"""Look into a failure: from which size it starts, a small witness, and what fixes it."""

import math
from typing import Any

from torch import Tensor

from opmatrix_core.nouns import Direction
from opmatrix_core.outcomes import Onset, Outcome, Witness
from opmatrix_core.policy import DEFAULT
from opmatrix_kernels import calls, recording, remedies, runs, tally
from opmatrix_kernels.bench import Bench
from opmatrix_kernels.measurement import Status
from opmatrix_kernels.op import TORCH_DTYPES, Sample
from opmatrix_kernels.tally import Entry, Tally

_CLOSE_ENOUGH = 1.2  # the ratio of a failing size to a passing one
_CLEAR = 3  # times the allowed error
_SHORT_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def diagnosed(
    bench: Bench, direction: Direction, one: Tally, outcome: Outcome, worst: Entry | None, dig: bool
) -> Outcome:
    """`outcome` with its witness and curve; with `dig`, a failure's onset and remedies too."""
    if worst is None:
        return outcome
    fails = DEFAULT.fails(outcome)
    found: dict[str, Any] = {}
    shown, tried = worst, [e for e in one.entries if e.trial.unit == worst.trial.unit]
    # A crash while digging loses the whole op again, so it ends the digging in that family.
    if dig and worst.measurement.failed and all(x.family != one.family for x in bench.lethal):
        found["remedies"] = remedies.that_work(bench, direction, worst, one.execution)
        shown, found["onset"], steps = _bisect(bench, direction, worst)
        tried = [worst, *steps]
        # Atomic adds come in any order, so a case that barely fails may pass the next time.
        if bench.device != "cpu" or not outcome.repeatable:
            clear = [e for e in tried if e.measurement.excess >= _CLEAR * DEFAULT.margin]
            shown = min(clear, key=lambda e: e.measurement.excess, default=worst)
    if points := tally.curve(tried):
        found |= {"curve": points, "axis": worst.trial.unit}
    found["witness"] = _witness(bench, direction, shown, fails)
    return outcome.model_copy(update=found)


def _bisect(
    bench: Bench, direction: Direction, worst: Entry
) -> tuple[Entry, Onset | None, list[Entry]]:
    trial, steps = worst.trial, []

    def at(size: float) -> Entry | None:
        case = worst.case.model_copy(update={"size": size})
        measurement = runs.only(direction, bench, trial, case).found.get(direction)
        if measurement is None or measurement.status is not Status.JUDGED:
            return None
        steps.append(Entry(case, trial, measurement))
        return steps[-1]

    if trial.easy is None or (bad := worst.case.size) is None or not (easy := at(trial.easy)):
        return worst, None, steps
    if easy.measurement.failed:
        return easy, None, steps
    good, shown = trial.easy, worst
    while max(bad / good, good / bad) > _CLOSE_ENOUGH:
        middle = math.sqrt(good * bad)
        middle = round(middle) if trial.whole else float(f"{middle:.2g}")
        if middle in (good, bad) or not (entry := at(middle)):
            break
        if entry.measurement.failed:
            bad, shown = middle, entry
        else:
            good = middle
    return shown, Onset(size=bad, passes=good, unit=trial.unit), steps


def _witness(bench: Bench, direction: Direction, entry: Entry, fails: bool) -> Witness | None:
    measurement = entry.measurement
    element = measurement.worst if measurement.failed else measurement.biased if fails else None
    if not (element := element or measurement.worst):
        return None
    drawer = runs.drawer_for(bench, entry.case)
    sample = entry.trial.make(drawer, entry.case.size or 0)
    tensor, wrt = f"output {element.position}", None
    if direction == "backward":
        wrt = calls.differentiable(sample)[element.position]
        tensor = f"gradient of {bench.op.names(sample)[wrt] if bench.op.names else f'input {wrt}'}"
    program = None
    # A script runs the op as it is, and can only show a fault of plain torch.
    if fails and bench.op.fn is bench.op.reference and not entry.trial.op:
        bench.watch(entry.case, "oracle")
        program = recording.record(bench.op.fn, sample, drawer, entry.trial, element.position, wrt)
    return Witness(
        case=entry.case,
        inputs=describe(sample),
        tensor=tensor,
        index=element.index,
        got=element.got,
        expected=element.expected,
        explained=element.explained,
        strict=element.strict,
        program=program,
    )


def describe(sample: Sample) -> str:
    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            dtype = _SHORT_NAMES.get(value.dtype, str(value.dtype).removeprefix("torch."))
            return f"{dtype}{list(value.shape)}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        return repr(value)

    named = (f"{name}={text(value)}" for name, value in sample.kwargs.items())
    return ", ".join((*map(text, sample.args), *named))[:400]
