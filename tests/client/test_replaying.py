"""The backend is made up, so that a case alone and its whole op can be told to disagree."""

from ctypes import c_int
from types import SimpleNamespace

import pytest

from opmatrix.replaying import replay
from opmatrix_core.outcomes import Case, Result
from opmatrix_core.repro import CANNOT_TELL, RIGHT, WRONG
from opmatrix_kernels import backends
from tests.made_up import CPU, good


@pytest.mark.parametrize(
    ("alone", "whole", "said", "runs"),
    [(3.96, 4.88, WRONG, 2), (3.96, 3.96, RIGHT, 2), (3, 4.88, RIGHT, 1), (4.88, 3, WRONG, 1)],
)
def test_a_case_that_barely_passes_is_settled_by_its_whole_op(
    monkeypatch, alone, whole, said, runs
):
    tasks = []

    def run(task, device, watch):
        tasks.append(task)
        outcome = good("long", excess=alone if task.only else whole)
        return [Result(op="cumsum", dtype="bf16", direction="backward", outcomes=[outcome])]

    offer = SimpleNamespace(target=CPU, ops=["cumsum"])
    monkeypatch.setattr(
        backends, "load", lambda _: SimpleNamespace(offers=lambda _: [offer], run=run)
    )
    status = c_int(CANNOT_TELL)
    replay(
        status,
        "cpu",
        kind="wrong",
        backend="torch",
        op="cumsum",
        dtype="bf16",
        direction="backward",
        family="long",
        case=Case(family="long", variant="0", seed=104).model_dump_json(),
        depth="standard",
        seed=7,
    )
    assert (status.value, len(tasks)) == (said, runs)
    assert (tasks[-1].depth, tasks[-1].seed) == ("standard", 7)
