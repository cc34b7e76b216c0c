"""Standing witnesses, tried again by the real judge."""

import torch

from opmatrix_core import same_case
from opmatrix_core.policy import judge
from opmatrix_core.same_case import Run
from opmatrix_core.tasks import Task
from opmatrix_kernels import retries
from opmatrix_kernels.examine import examine
from opmatrix_kernels.op import Unjudgeable
from tests.kernels.judge.judging import TARGET, op_of


def run(fn, **fields):
    op = op_of(fn, torch.neg, lambda n: [torch.randn(n)])
    task = Task(target=TARGET, op=op.name, dtype="bf16", depth="quick", **fields)
    forward, _ = retries.run(lambda each: examine(op, each, "cpu", lambda *_: None), task)
    (outcome,) = forward.outcomes
    return Run(outcome, task.seed)


def wrong_under(seed):
    seen = []
    run(lambda x: seen.append(x.detach().clone()) or -x, seed=seed)
    return lambda x: x if any(torch.equal(x, one) for one in seen) else -x


def test_a_fault_that_one_seed_finds_is_found_again_under_another_until_it_is_mended():
    broken = wrong_under(1)
    fault, missed = run(broken, seed=1), run(broken)
    assert [judge([one.outcome]).verdict for one in (fault, missed)] == ["wrong", "valid"]
    assert not same_case.retried(fault, missed)
    witnesses = {"forward": same_case.to_retry(fault.outcome)}
    again = run(broken, witnesses=witnesses)
    assert set(again.outcome.failing) == set(fault.outcome.failing)
    assert again.outcome.witness.case.seed == 1
    assert not same_case.fixed(fault, again)
    assert same_case.fixed(fault, run(torch.neg, witnesses=witnesses))


def test_a_failure_is_tried_under_the_baselines_seed_to_show_that_it_got_worse():
    baseline = run(torch.neg)
    assert not same_case.got_worse(baseline, run(torch.positive, seed=1))
    assert same_case.got_worse(baseline, run(torch.positive, seed=1, seeds=[0]))
    assert not same_case.got_worse(baseline, run(wrong_under(1), seed=1, seeds=[0]))


def test_a_known_case_that_now_has_no_memory_withholds_valid():
    broken = wrong_under(1)
    witnesses = {"forward": same_case.to_retry(run(broken, seed=1).outcome)}

    def crowded(x):
        if broken(x) is x:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if len(x) == 5:
            raise Unjudgeable("too short")
        return -x

    assert judge([run(crowded).outcome]).verdict == "valid"
    assert judge([run(crowded, witnesses=witnesses).outcome]).verdict == "inconclusive"
