import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from opmatrix_core.nouns import Target
from opmatrix_core.policy import judge
from opmatrix_core.tasks import Task
from opmatrix_worker import process
from opmatrix_worker.devices import Device
from opmatrix_worker.marker import Interrupted
from opmatrix_worker.messages import Launch
from opmatrix_worker.node import environment
from opmatrix_worker.supervisor import BadDevice, CannotStart, Outdated
from tests.servers import eventually
from tests.worker.script import dead


def never():
    return False


def task(op):
    return Task(target=Target(arch="cpu", backend="scripted"), op=op, dtype="bf16")


def run(supervisor, op, unwanted=never):
    forward, backward = supervisor.run(task(op), unwanted)
    assert (forward.direction, backward.direction) == ("forward", "backward")
    return forward.outcomes, backward.outcomes


def verdicts(supervisor, op):
    return [judge(outcomes).verdict for outcomes in run(supervisor, op)]


def test_runner_stays_warm_through_noise_and_backend_errors(supervise, script):
    supervisor = supervise()
    assert verdicts(supervisor, "chatter") == ["valid", "valid"]
    for outcomes in run(supervisor, "bug"):
        assert judge(outcomes).verdict == "inconclusive"
        assert "KeyError: 'a bug in the backend'" in judge(outcomes).summary
    assert verdicts(supervisor, "forgetful") == ["valid", "inconclusive"]
    assert len({start.pid for start in script.starts()}) == 1


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("segfault", "Segmentation fault"),
        ("abort", "malloc(): corrupted top size"),
        ("fault", "illegal memory access"),
    ],
)
def test_crash_is_reproduced_in_a_fresh_process_and_costs_one_case(supervise, script, op, message):
    supervisor = supervise()
    (forward,), (backward,) = run(supervisor, op)
    assert (forward.judged, forward.crashed) == (3, 0)
    assert (backward.judged, backward.crashed, backward.stopped.variant) == (2, 1, "1")
    assert message in backward.crash
    assert len({start.pid for start in script.starts()}) == 3
    assert verdicts(supervisor, "fine0") == ["valid", "valid"]


@pytest.mark.parametrize("op", ["unrecordable", "hasty"])
def test_crash_while_recording_or_launching_together_costs_one_more_run(supervise, script, op):
    assert verdicts(supervise(), op) == ["valid", "valid"]
    assert len(script.starts()) == 2


@pytest.mark.parametrize(("exclusive", "most_at_once"), [(False, 2), (True, 1)])
def test_on_a_card_only_the_repeat_blocks_and_its_successor_starts_beside_it(
    supervise, script, monkeypatch, exclusive, most_at_once
):
    made, at_once = [], []

    def counted(*arguments, **options):
        made.append(process.RunnerProcess(*arguments, **options))
        at_once.append(sum(runner.alive for runner in made))
        return made[-1]

    monkeypatch.setattr("opmatrix_worker.supervisor.RunnerProcess", counted)
    supervisor = supervise(device=Device("cuda:0", selector="0", exclusive=exclusive))
    on_card = task("fault").model_copy(update={"target": Target(arch="sm_80", backend="scripted")})
    _, backward = supervisor.run(on_card, never)
    assert (backward.outcomes[0].judged, backward.outcomes[0].crashed) == (2, 1)
    assert int(script.read("blocking")) == script.starts()[1].pid
    assert (len(made), max(at_once)) == (3, most_at_once)


@pytest.mark.parametrize(("op", "verdict"), [("spoilt", "valid"), ("segfault", "crashed")])
def test_a_card_is_blamed_for_a_signal_only_once_no_oracle_runs_on_the_host(supervise, op, verdict):
    supervisor = supervise(device=Device("cuda:0", selector="0"))
    on_card = task(op).model_copy(update={"target": Target(arch="sm_80", backend="scripted")})
    forward, backward = supervisor.run(on_card, never)
    assert [judge(x.outcomes).verdict for x in (forward, backward)] == ["valid", verdict]


def test_crash_that_does_not_repeat_loses_no_case_but_is_noted(supervise):
    (forward,), (backward,) = run(supervise(), "flaky")
    assert (backward.judged, backward.crashed, backward.unjudged) == (3, 0, 0)
    assert "Segmentation fault" in backward.notes[0]
    assert forward.notes == []


def test_crash_that_repeats_only_among_other_cases_is_left_unjudged(supervise):
    _, (backward,) = run(supervise(), "crowded")
    assert (backward.judged, backward.crashed, backward.unjudged) == (2, 0, 1)


def test_being_killed_for_memory_is_not_a_crash(supervise):
    _, (backward,) = run(supervise(), "greedy")
    assert (backward.judged, backward.crashed, backward.unjudged) == (2, 0, 1)
    assert "lack of memory" in backward.reason


def test_crash_before_any_case_is_inconclusive_and_says_why(supervise):
    for outcomes in run(supervise(), "early"):
        assert judge(outcomes).verdict == "inconclusive"
        assert "Segmentation fault" in judge(outcomes).summary


def test_backend_that_ignores_casualties_is_given_up_on_and_keeps_its_crash(supervise):
    assert verdicts(supervise(), "stubborn") == ["inconclusive", "crashed"]


def test_case_that_is_lethal_without_its_backward_pass_too_costs_no_other_case(supervise):
    (forward,), (backward,) = run(supervise(), "twice_lethal")
    assert (forward.judged, forward.crashed, backward.judged, backward.crashed) == (2, 0, 2, 1)


def test_slow_task_that_makes_progress_is_no_hang(supervise, script):
    polls = iter(range(10**6))

    def open_after_twice_the_limit():
        if next(polls) == 40:
            script.set("open")
        return False

    supervisor = supervise(case_seconds=2)
    supervisor.start(never)
    _, (backward,) = run(supervisor, "gate", open_after_twice_the_limit)
    assert backward.judged == 3
    assert len(script.starts()) == 1


def test_interrupted_runner_stays_warm(supervise, script):
    supervisor = supervise()
    with pytest.raises(Interrupted):
        run(supervisor, "gate", lambda: bool(script.starts("gate")))
    assert verdicts(supervisor, "fine0") == ["valid", "valid"]
    assert len({start.pid for start in script.starts()}) == 1


def test_stuck_runner_is_killed_with_its_children_when_interrupted(supervise, script):
    script.set("compiler")
    with pytest.raises(Interrupted):
        run(supervise(), "hang", lambda: bool(script.read("hanging")))
    eventually(lambda: dead(int(script.read("hanging"))), what="the runner's child to die")


def test_runner_that_has_grown_too_large_is_replaced(supervise, script, monkeypatch):
    supervisor = supervise()
    verdicts(supervisor, "fine0")
    monkeypatch.setattr(process, "MOST_BYTES", 1 << 20)
    assert verdicts(supervisor, "fine1") == verdicts(supervisor, "fine2") == ["valid", "valid"]
    first, second, third = (start.pid for start in script.starts())
    assert first == second != third


def test_sigterm_to_a_runner_is_not_blamed_on_its_case(supervise, script):
    def terminate():
        os.kill(script.await_start("gate").pid, signal.SIGTERM)
        script.set("open")

    with ThreadPoolExecutor() as threads:
        threads.submit(terminate)
        _, (backward,) = run(supervise(), "gate")
    assert (backward.judged, backward.notes) == (3, [])


def test_device_that_fails_known_answers_after_a_crash_gives_no_result(supervise):
    with pytest.raises(BadDevice, match="sum: 1 of 1"):
        run(supervise(), "break_device")


def test_runner_with_an_upgraded_library_gives_no_result_for_the_old_one(supervise, script):
    script.set("upgraded")
    with pytest.raises(Outdated):
        run(supervise(), "fine0")
    assert script.starts() == []


def test_backend_that_cannot_load_is_named_and_spares_the_others(supervise):
    ready = supervise(backends=("absent", "scripted")).start(never, probe=True)
    assert [offer.target.backend for offer in ready.offers] == ["scripted"]
    assert ready.problems == ["the absent backend cannot be used (KeyError: 'absent')"]
    with pytest.raises(CannotStart, match="absent"):
        supervise(backends=("absent",)).start(never)


@pytest.fixture
def install(script, tmp_path, monkeypatch):
    """Writes a module where runners find it first."""
    (folder := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.syspath_prepend(folder)
    return lambda name, source: (folder / f"{name}.py").write_text(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libcudnn.so.9 is missing')", "OSError: libcudnn.so.9 is missing"),
        ("import os; print('bad CPU', flush=True); os.abort()", "Aborted .*: bad CPU"),
    ],
)
def test_torch_that_cannot_be_imported_is_named_as_the_cause(supervise, install, source, cause):
    install("torch", source)
    with pytest.raises(CannotStart, match=cause):
        supervise(backends=("torch",)).start(never)


def test_losing_the_fork_server_is_not_blamed_on_a_case(supervise, script):
    def kill():
        psutil.Process(script.await_start("gate").pid).parent().kill()
        script.set("open")

    supervisor = supervise()
    with ThreadPoolExecutor() as threads:
        threads.submit(kill)
        _, (backward,) = run(supervisor, "gate")
    assert (backward.judged, backward.notes) == (3, [])
    assert verdicts(supervisor, "segfault") == ["valid", "crashed"]


def test_runner_sees_one_card_and_its_caches_but_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("OPMATRIX_TOKEN", "secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/elsewhere")
    monkeypatch.delenv("PYTORCH_KERNEL_CACHE_PATH", raising=False)
    variables = environment(Launch(Device("cuda:1", selector="3"), ("torch",)), tmp_path)
    assert variables["CUDA_VISIBLE_DEVICES"] == "3"
    assert variables["PYTORCH_KERNEL_CACHE_PATH"] == str(tmp_path / "torch")
    assert (tmp_path / "torch").is_dir()
    assert variables["TRITON_CACHE_DIR"] == "/elsewhere"
    assert "secret" not in variables.values()
