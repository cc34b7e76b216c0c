"""Real PyTorch kernels that crash, hang or run out of memory cost one case, and no later op."""

import os
import subprocess
import sys

import pytest

from opmatrix_core.outcomes import ORDINARY
from opmatrix_core.policy import judge
from opmatrix_core.tasks import Task
from opmatrix_worker import devices
from opmatrix_worker.messages import PRELOAD


def never():
    return False


@pytest.fixture
def examine(supervise):
    """Gives the op's forward outcomes, once the next op has had clean verdicts from its runner."""

    def run(op, device, case_seconds=120, beside=()):
        supervisor = supervise(case_seconds, [*beside, "hazards"], device)
        offer = supervisor.start(never, probe=True).offers[-1]
        hazardous, later = (
            supervisor.run(Task(target=offer.target, op=name, dtype="bf16", depth="quick"), never)
            for name in (op, "harmless")
        )
        assert [judge(result.outcomes).verdict for result in later] == ["valid", "valid"]
        return hazardous[0].outcomes

    return run


@pytest.fixture(scope="module")
def card():
    """Found before `script` puts its own nvidia-smi on the path."""
    return next(iter(devices.cards()), None) or pytest.skip("needs a CUDA card")


def assert_one_crash(outcomes, message):
    (outcome,) = (outcome for outcome in outcomes if outcome.family == ORDINARY)
    assert (outcome.judged, outcome.crashed, outcome.unjudged) == (2, 1, 0)
    assert message in outcome.crash
    assert judge(outcomes).verdict == "crashed"


def assert_one_unjudged(outcomes):
    (outcome,) = (outcome for outcome in outcomes if outcome.family == ORDINARY)
    assert (outcome.judged, outcome.crashed, outcome.refused, outcome.unjudged) == (2, 0, 0, 1)
    assert outcome.reason == "out of memory"
    assert judge(outcomes).verdict == "inconclusive"


def test_segfault_in_a_kernel_costs_one_case(examine):
    assert_one_crash(examine("stray_read", devices.CPU), "Segmentation fault")


def test_endless_kernel_costs_one_case(examine):
    assert_one_crash(examine("endless", devices.CPU, case_seconds=3), "hung")


def test_running_out_of_memory_costs_one_case(examine):
    assert_one_unjudged(examine("greedy", devices.CPU))


def test_kernel_may_set_a_torch_flag_and_no_later_op_inherits_it(examine):
    assert judge(examine("meddling", devices.CPU, beside=["torch"])).verdict == "valid"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "message"),
    [("stray_read", "illegal memory access"), ("device_assert", "device-side assert")],
)
def test_fault_on_a_card_costs_one_case(card, examine, op, message):
    assert_one_crash(examine(op, card), message)


@pytest.mark.gpu
def test_filling_a_card_costs_one_case(card, examine):
    assert_one_unjudged(examine("greedy", card))


@pytest.mark.gpu
def test_imports_ahead_of_a_fork_leave_the_card_alone(card):
    """Or every runner would import for itself, and a start would take twice as long."""
    source = """if True:
        from opmatrix_worker import preload
        import torch
        assert torch.cuda.is_available() and preload.cuda_has_started()
    """
    subprocess.run(
        [sys.executable, "-c", source], env=os.environ | {PRELOAD: "cuda torch"}, check=True
    )
