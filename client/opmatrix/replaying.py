"""What a reproducer calls where plain torch cannot show its fault. Users keep such scripts."""

import signal
from ctypes import c_int
from typing import Literal

from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import Depth, Direction, Dtype, Evidence
from opmatrix_core.outcomes import Case, Outcome
from opmatrix_core.policy import DEFAULT
from opmatrix_core.repro import CANNOT_TELL, RIGHT, WRONG
from opmatrix_core.tasks import Stage, Task
from opmatrix_kernels import backends


def replay(
    status: c_int,
    device: str,
    *,
    kind: Literal["wrong", "crashed", "refused"],
    backend: str,
    op: str,
    dtype: Dtype,
    direction: Direction,
    family: str,
    case: str | None,
    depth: Depth,
    seed: int,
    hung_after: int = 0,
    tries: int = 1,
) -> None:
    """Judge the case again or, without one, the whole op. `status` outlives this process."""

    def watch(_: Case, stage: Stage) -> None:
        if kind == "crashed":
            status.value = CANNOT_TELL if stage == "oracle" else WRONG
            signal.alarm(0 if stage == "oracle" else hung_after)  # it ends the process

    def judged(task: Task) -> Outcome | None:
        results = backends.load(backend).run(task, device, watch)
        status.value = CANNOT_TELL
        outcomes = (o for x in results if x.direction == direction for o in x.outcomes)
        return next((o for o in outcomes if o.family == family), None)

    offers = backends.load(backend).offers(device) if backend in backends.modules() else []
    targets = [o.target for o in offers if op in o.ops and o.target.evidence is Evidence.RAN]
    if not targets:
        raise OpmatrixError(f"Nothing here offers {op} in the backend {backend}. Install it.")
    only = Case.model_validate_json(case) if case else None
    task = Task(target=targets[0], op=op, dtype=dtype, depth=depth, seed=seed, only=only)
    for _ in range(tries):
        if not (outcome := judged(task)) or DEFAULT.fails(outcome):
            break
    if only and kind == "wrong" and outcome and DEFAULT.barely_passes(outcome):
        print("The case is close to the limit, so the whole op is judged again.", flush=True)
        outcome = judged(task.model_copy(update={"only": None})) or outcome
    if not outcome:
        print("This opmatrix no longer makes that case.")
    elif DEFAULT.fails(outcome) or (kind == "refused" and outcome.refused):
        seen = outcome.witness
        values = f"got {seen.got}, expected {seen.expected}" if seen else outcome.mismatch
        print(values or outcome.refusal)
        status.value = WRONG
    elif outcome.judged:
        status.value = RIGHT
    else:
        print(outcome.refusal or outcome.reason)
