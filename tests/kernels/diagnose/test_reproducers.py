"""Scripts of real cases, on a torch with one function broken in Python, and on the sound one."""

import inspect
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from opmatrix_core import program_text, repro
from opmatrix_core.outcomes import Case
from opmatrix_core.programs import Program, Step
from opmatrix_core.tasks import Casualty
from opmatrix_kernels.diagnose.reproducers import _data
from opmatrix_kernels.op import Op, Sample
from opmatrix_kernels.ops import opinfo
from tests import stand_ins
from tests.kernels.judge.judging import needs_gpu, outcome, results
from tests.made_up import CPU, GPU, cell


def too_large(x, gelu=functional.gelu):
    return gelu(x) * (1.25 if x.dtype == torch.bfloat16 else 1)


def crashing(x, gelu=functional.gelu):
    if x.dtype == torch.bfloat16:
        __import__("os").abort()
    return gelu(x)


def slow(x, gelu=functional.gelu, **options):
    if x.dtype == torch.bfloat16:
        __import__("time").sleep(4)
    return gelu(x, **options)


def wrong_after_a_while(x, gelu=functional.gelu, calls=[], **options):  # noqa: B006
    calls += [x] if x.dtype == torch.bfloat16 else []
    return gelu(x, **options) * (1.25 if x.dtype == torch.bfloat16 and len(calls) > 3 else 1)


def refusing(x, gelu=functional.gelu):
    if x.dtype == torch.bfloat16:
        raise NotImplementedError("no kernel")
    return gelu(x)


def examined(fn, *samples, name="nn.functional.gelu", **task):
    def made(dtype, device):
        inputs = samples or [torch.randn(8)]
        return [Sample((x.to(dtype).requires_grad_(),)) for x in inputs]

    return results(Op(name, fn, fn, made), depth="quick", **task)


def exit_code(tmp_path, result, broken=None):
    found = cell(*result.outcomes, op=result.op, target=CPU, direction=result.direction)
    (script := tmp_path / "fault.py").write_text(repro.of(found, outcome(result, "ordinary")))
    if broken:
        patch = f"{inspect.getsource(broken)}\nfunctional.gelu = {broken.__name__}\n"
        script.write_text(
            f"import torch\nfrom torch.nn import functional\n{patch}{script.read_text()}"
        )
    return subprocess.run([sys.executable, script], capture_output=True).returncode


def test_a_fault_in_an_ops_python_code_is_not_copied_into_its_script(tmp_path, monkeypatch):
    monkeypatch.setattr(functional, "gelu", too_large)
    result = examined(too_large)["backward"]
    assert [exit_code(tmp_path, result, too_large), exit_code(tmp_path, result)] == [1, 0]


def test_a_crash_gets_a_script_without_being_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(functional, "gelu", crashing)
    case = Case(family="ordinary", variant="0")
    lost = Casualty(case=case, stage="forward", message="Aborted (signal 6)", reproduced=True)
    result = examined(crashing, casualties=[lost])["backward"]
    assert [exit_code(tmp_path, result, crashing), exit_code(tmp_path, result)] == [1, 0]


@pytest.mark.parametrize("standalone", [True, False])
def test_a_call_that_ends_only_after_its_worker_gave_up_is_still_hung(tmp_path, standalone):
    case, message = Case(family="ordinary", variant="0"), "hung: no progress in 3 s"
    lost = Casualty(case=case, stage="forward", message=message, reproduced=True)
    result = examined(functional.gelu, casualties=[lost])["forward"]
    if not standalone:
        unrecorded = outcome(result, "ordinary").model_copy(update={"stopped_program": None})
        result = result.model_copy(update={"outcomes": [unrecorded]})
    assert [exit_code(tmp_path, result, slow), exit_code(tmp_path, result)] == [1, 0]


@pytest.mark.parametrize(("repeatable", "code"), [(True, 0), (False, 1)])
def test_a_script_that_needs_opmatrix_tries_a_racy_kernel_again(tmp_path, repeatable, code):
    op = replace(opinfo.op("nn.functional.gelu"), fn=wrong_after_a_while)
    result = results(op, depth="quick")["forward"]
    ordinary = outcome(result, "ordinary")
    witness = ordinary.witness.model_copy(update={"program": None})
    racy = ordinary.model_copy(update={"witness": witness, "repeatable": repeatable})
    result = result.model_copy(update={"outcomes": [racy]})
    assert exit_code(tmp_path, result, wrong_after_a_while) == code


def test_a_refusal_gets_a_script_that_ends_with_the_refused_call(monkeypatch):
    monkeypatch.setattr(functional, "gelu", refusing)
    program = outcome(examined(refusing)["forward"], "ordinary").stopped_program
    assert [step.function for step in program.steps] == ["torch.nn.functional.gelu"]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("nn.functional.silu", functional.silu),
        ("tanh", torch.tanh),
        ("torch.ops.aten.tanh", torch.ops.aten.tanh),
    ],
)
def test_an_op_that_a_wrapper_calls_is_one_step(name, function):
    def wrapper(x):
        return function(x) * (1.25 if x.dtype == torch.bfloat16 else 1)

    witness = outcome(examined(wrapper, name=name)["forward"], "ordinary").witness
    assert [step.function.rpartition(".")[2] for step in witness.program.steps] == [
        name.rpartition(".")[2],
        "mul",
    ]


def test_a_program_whose_script_would_not_show_the_fault_is_dropped():
    def writes_unseen(x):
        result = x.detach().clone()
        if x.dtype == torch.bfloat16:
            result.view(torch.int16).numpy()[:] = 0
        return result

    witness = outcome(examined(writes_unseen, name="mine")["forward"], "ordinary").witness
    assert (witness.got, witness.program) == (0, None)


@pytest.mark.parametrize(
    ("fn", "operator"),
    [
        (
            lambda x: (x.new_zeros(1).index_add(0, torch.zeros(2000).long(), x.abs()) * 2).neg(),
            "index_add",
        ),
        (lambda x: too_large(x), ""),
    ],
)
def test_the_aten_op_to_blame_is_the_one_whose_float64_cures_the_fault(fn, operator):
    witness = outcome(examined(fn, torch.randn(2000), name="mine")["forward"], "ordinary").witness
    assert witness.operator == operator


def test_the_sign_of_a_nan_reaches_the_script():
    bits = torch.tensor([-256, 32640, 1], dtype=torch.int16)
    program = Program(device="cpu", inputs=[_data(bits.view(torch.float16))], steps=[], outputs=[0])
    exec("\n".join(program_text.definitions(program)), names := {"torch": torch, "device": "cpu"})
    assert torch.equal(names["x0"].view(torch.int16), bits)


@pytest.mark.parametrize("length", [pytest.param(n, marks=needs_gpu) for n in (64, 1 << 20)])
def test_a_fault_that_shows_only_in_used_memory_shows_in_a_new_process(tmp_path, length):
    step = Step(function="torch.empty", args=[length], kwargs={"device": {"device": 0}}, results=1)
    program = Program(device="cuda", inputs=[], steps=[step], outputs=[0], float64=False)
    witness = stand_ins.wrong_value(program).witness
    witness = witness.model_copy(update={"index": [length - 1], "expected": 0.0})
    script = tmp_path / "fault.py"
    script.write_text(repro.script("empty", "fp32", "forward", GPU, witness))
    assert subprocess.run([sys.executable, script]).returncode == 1
