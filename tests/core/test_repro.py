import ast
import subprocess

import pytest

from opmatrix_core import repro
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import Target
from opmatrix_core.outcomes import Case, Witness
from opmatrix_core.programs import Draw, Program, Step, TensorData
from opmatrix_core.repro import script
from tests import stand_ins
from tests.fleets import toolkit
from tests.made_up import CPU, GPU, good

TEXT = "x'\"\nprint('run')\r# coding: utf-7"


def written(function="torch.add", argument=1, text="plain"):
    data = TensorData(shape=[2], dtype="bfloat16", draw=Draw(kind="normal", a=0, b=1, seed=0))
    step = Step(function=function, args=[{"ref": 0}, argument], kwargs={}, results=1)
    witness = Witness(
        case=Case(family=text, variant=text),
        inputs=text,
        tensor=text,
        index=[0],
        got=1,
        expected=2,
        explained=0.1,
        program=Program(device="cpu", inputs=[data], steps=[step], outputs=[1]),
    )
    return script(text, "bf16", "forward", Target(arch=text, card=text), witness)


def test_names_and_messages_never_become_code():
    assert ast.dump(ast.parse(written(text=TEXT).encode())) == ast.dump(ast.parse(written()))


def test_a_string_argument_stays_a_string():
    constants = [
        x.value for x in ast.walk(ast.parse(written(argument=TEXT))) if type(x) is ast.Constant
    ]
    assert TEXT in constants


@pytest.mark.parametrize(
    "function", ["torch.load", "torch.hub.load", "torch.ops.aten.from_file", "torch.os.getcwd"]
)
def test_a_script_calls_operators_only(function):
    with pytest.raises(OpmatrixError, match="not an operator"):
        written(function)


def ran(tmp_path, kind, outcome, target=CPU):
    (file := tmp_path / "fault.py").write_text(repro.of(stand_ins.faulty(outcome, target), outcome))
    python = stand_ins.interpreter(tmp_path / "build", kind)
    return subprocess.run([python, file], capture_output=True, text=True)


CRASH = good("long", crashed=1, crash="signal 11", stopped_program=stand_ins.PROGRAM)
REFUSAL = good("long", refused=1, refusal="RuntimeError: no", stopped_program=stand_ins.PROGRAM)


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("right", [0, 0, 0]),
        ("wrong", [1, 0, 0]),
        ("nan", [1, 0, 0]),
        ("refuses", [125, 125, 1]),
        ("crashes", [125, 1, 125]),
        ("older", [125, 125, 125]),
        ("unbuilt", [125, 125, 125]),
        ("crashes at import", [125, 125, 125]),
    ],
)
def test_a_script_exits_with_1_only_for_its_own_fault_and_125_if_it_cannot_tell(
    tmp_path_factory, kind, codes
):
    outcomes = stand_ins.wrong_value(), CRASH, REFUSAL
    runs = [ran(tmp_path_factory.mktemp("run"), kind, outcome) for outcome in outcomes]
    assert [run.returncode for run in runs] == codes
    assert [run.stdout.splitlines()[-1] for run in runs] == [repro.LAST_LINES[c] for c in codes]


@pytest.mark.parametrize("kind", ["racy", "seldom"])
def test_a_fault_that_comes_and_goes_is_tried_until_it_shows(tmp_path, kind):
    assert ran(tmp_path, kind, stand_ins.wrong_value(repeatable=False)).returncode == 1


def test_a_kernel_that_takes_a_second_is_not_tried_for_hours(tmp_path):
    assert ran(tmp_path, "slow", stand_ins.wrong_value(repeatable=False)).returncode == 0


@pytest.mark.parametrize(
    ("target", "again"),
    [(CPU, False), (CPU.model_copy(update={"settings": "4 threads"}), True), (GPU, True)],
)
def test_a_replay_with_several_threads_is_tried_again_although_it_seemed_steady(target, again):
    found = stand_ins.faulty(stand_ins.wrong_value(None, repeatable=True), target)
    tree = ast.parse(repro.of(found, found.outcomes[1]))
    (tries,) = (x.value.value for x in ast.walk(tree) if getattr(x, "arg", "") == "tries")
    assert (tries > 1) == again


def test_a_script_says_when_the_machine_is_not_the_one_that_found_the_fault(tmp_path_factory):
    def run(card):
        target = CPU.model_copy(update={"card": card})
        return ran(tmp_path_factory.mktemp("run"), "right", stand_ins.wrong_value(), target).stdout

    assert "differs from the one that found the fault (x86_64 AVX512)" in run("x86_64 AVX512")
    assert "differs" in run("No Such Model AVX2")
    assert "differs" not in run("x86_64 AVX2")


def test_a_script_has_the_settings_that_its_fault_was_found_under_and_no_other_variable():
    settings = "2 threads, LD_PRELOAD=x.so, MKL_CBWR=AVX2,STRICT, TORCH_X=0123456789ab"
    found = stand_ins.faulty(target=CPU.model_copy(update={"settings": settings}))
    lines = repro.of(found, found.outcomes[1]).splitlines()
    assert [line for line in lines if line.startswith("os.")] == [
        "os.environ.setdefault('MKL_CBWR', 'AVX2,STRICT')"
    ]


@pytest.mark.parametrize(("settings", "threads"), [("", 1), ("12 threads, MKL_CBWR=AVX2", 12)])
def test_a_script_that_needs_opmatrix_has_the_threads_of_its_fault(settings, threads):
    target = CPU.model_copy(update={"settings": settings})
    found = stand_ins.faulty(stand_ins.wrong_value(None), target)
    before, _ = repro.of(found, found.outcomes[1]).split("replay(")
    assert f"torch.set_num_threads({threads})" in before


def test_without_a_gpu_the_script_of_a_gpus_fault_cannot_tell(tmp_path):
    program = stand_ins.PROGRAM.model_copy(update={"device": "cuda"})
    run = ran(tmp_path, "right", stand_ins.wrong_value(program), GPU)
    assert run.returncode == 125
    assert "found on Test GPU, and this torch sees no GPU" in run.stderr
    assert "Traceback" not in run.stderr


def test_git_bisect_run_takes_a_script_as_it_is(tmp_path):
    def git(*arguments):
        who = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        done = subprocess.run(["git", *who, *arguments], cwd=python.parent, capture_output=True)
        return done.stdout.decode()

    python, found = stand_ins.interpreter(tmp_path / "clone", "right"), stand_ins.faulty()
    (file := tmp_path / "fault.py").write_text(repro.of(found, found.outcomes[1]))
    git("init")
    history = ["right", "unbuilt", "crashes", "crashes at import", "right", "wrong", "nan", "wrong"]
    for number, kind in enumerate(history):
        (python.parent / "torch.py").write_text(stand_ins.source(kind))
        git("add", "torch.py")
        git("commit", "-m", f"change {number}")
    git("bisect", "start", "HEAD", "HEAD~7")
    assert "is the first bad commit" in git("bisect", "run", python, file)
    assert git("log", "-1", "--format=%s", "bisect/bad") == "change 5\n"


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (stand_ins.faulty(good("long")), "no fault for a script to show"),
        (stand_ins.faulty(target=toolkit(80, "12.9")), 'its evidence is "compiled"'),
    ],
)
def test_what_is_no_fault_of_a_run_has_no_script(found, message):
    with pytest.raises(OpmatrixError, match=message):
        repro.of(found, found.outcomes[1])


def test_text_stays_text_in_a_script_that_replays_its_case():
    def constants(text):
        outcome = good(text, crashed=1, crash=text, stopped=Case(family=text, variant=text))
        tree = ast.parse(repro.of(stand_ins.faulty(outcome, op=text), outcome).encode())
        return [type(node) for node in ast.walk(tree)]

    assert constants(TEXT) == constants("plain")
