"""Recording a step, and judging its calls."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from opmatrix_core import workloads
from opmatrix_core.policy import judge
from opmatrix_core.workloads import Call, Shaped
from opmatrix_kernels.cases.recorder import Recorder
from opmatrix_kernels.cases.search import excerpts
from opmatrix_kernels.ops import opinfo
from opmatrix_kernels.private import TorchDispatchMode
from tests.kernels.cases.test_spaces import maker_of
from tests.kernels.judge.judging import outcome, results

F = nn.functional


def recorded(step):
    recorder = Recorder()

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            recorder.note(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    with Mode():
        step()
    return recorder.workload("step")


def small_step():
    vision = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.GroupNorm(2, 8), nn.Flatten(), nn.Dropout(), nn.Linear(128, 16), nn.LayerNorm(16)),
    ).to(memory_format=torch.channels_last)
    tokens = torch.randint(11, (2, 6))
    with torch.autocast("cpu"):
        x = nn.Embedding(11, 16)(tokens) + vision(torch.randn(2, 3, 8, 8))[:, None]
        heads = x.view(2, 6, 2, 8).transpose(1, 2)
        x = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        loss = F.cross_entropy(F.gelu(x).transpose(1, 2).reshape(12, 16), tokens.flatten())
    loss.backward()


def tensor(*shape, dtype="bfloat16", **more):
    return Shaped(shape=shape, dtype=dtype, requires_grad=dtype == "bfloat16", **more)


def test_every_recorded_call_is_an_offered_op_that_can_be_judged():
    workload = recorded(small_step)
    assert workloads.parse(workload.text().encode()) == workload
    assert "bernoulli" in workload.left_out
    for op, dtype in {(call.op, call.dtype) for call in workload.calls}:
        calls = workload.of(op, dtype)
        found = results(opinfo.op(op), dtype=dtype, depth="quick", calls=calls)["forward"]
        assert found.outcomes[0].coverage.calls == {call.key: "right" for call in calls}, op
    (attention,) = (call for call in workload.calls if "attention" in call.op)
    assert attention.args[0] == tensor(2, 2, 6, 8, stride=(96, 8, 16, 1))


def test_a_workload_holds_nothing_of_a_steps_values():
    torch.manual_seed(1)
    first = recorded(small_step)
    assert recorded(small_step).text() == first.text()


def test_a_call_is_judged_at_its_own_shape_and_replayed_from_its_case_alone():
    few, many = (
        Call(op="__getitem__", dtype="bf16", args=[tensor(4, 64), [tensor(n, dtype="int64")]])
        for n in (8, 4096)
    )
    op = opinfo.op("__getitem__")
    found = results(op, calls=[few, many])["backward"]
    assert found.outcomes[0].coverage.calls == {few.key: "right", many.key: "wrong"}
    assert [one.family for one in found.outcomes] == ["ordinary", "workloads"]
    witness = outcome(found, "workloads").witness
    again = results(op, only=witness.case)["backward"]
    assert outcome(again, "workloads").witness.got == witness.got


@pytest.mark.parametrize("faulty", [False, True])
def test_a_call_too_large_for_the_oracle_is_judged_on_an_excerpt(faulty, monkeypatch):
    monkeypatch.setitem(excerpts._MOST, "call", 1 << 14)
    seen = set()

    def product(a, b):
        seen.add((a.shape, b.shape, b.stride()))
        y = a @ b
        return torch.cat([y[:-1], y[-1:] * 2]) if faulty and len(a) == 1000 else y

    call = Call(op="mm", dtype="bf16", args=[tensor(1000, 24), tensor(24, 700, stride=(1, 24))])
    found = results(replace(opinfo.op("mm"), fn=product, compiles=True), calls=[call])
    assert seen == {((1000, 24), (24, 700), (1, 24))}
    for result in found.values():
        assert judge(result.outcomes).verdict == ("wrong" if faulty else "valid")
        assert result.outcomes[0].coverage.in_part
        assert result.outcomes[0].coverage.axes[0].sizes == [1000]


@pytest.mark.parametrize(
    ("op", "args", "words"),
    [
        ("mm", [tensor(1 << 20, 1 << 20)] * 2, "too large"),
        ("mm", [tensor(2, 3)] * 2, "does not take"),
        ("mm", [tensor(2, 2, dtype="load")] * 2, "does not take"),
        ("as_strided", [tensor(4), [64], [1 << 30]], "does not take"),
    ],
)
def test_a_call_that_cannot_be_judged_says_why_and_blames_nobody(op, args, words):
    found = results(opinfo.op(op), calls=[Call(op=op, dtype="bf16", args=args)])["forward"]
    assert judge(found.outcomes).verdict == "inconclusive"
    assert words in judge(found.outcomes).summary


def test_the_reference_takes_every_kind_of_shipped_call():
    calls = {x.op: x for workload in workloads.shipped().values() for x in workload.calls}
    assert {"mm", "nn.functional.conv2d", "nn.functional.scaled_dot_product_attention"} < {*calls}
    assert [op for op, x in calls.items() if not maker_of(opinfo.op(op)).space_of(x).trace] == []
