"""A backend whose ops misbehave on cue. It imports no array library, so runners start quickly.

Tests steer it with files in the folder that SCRIPT names, and read there what it has started.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from opmatrix_core.nouns import DIRECTIONS, Target
from opmatrix_core.outcomes import AHEAD, ORDINARY, RECORDING, Case, Outcome, Result
from opmatrix_core.tasks import Offer
from opmatrix_kernels.backends import DeviceFault

SCRIPT = Path(os.environ["SCRIPT"])
CASES = [Case(family=ORDINARY, variant=str(number)) for number in range(3)]
poisoned = False


def once(name):
    """True the first time, across all runners."""
    try:
        (SCRIPT / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def segfault(watch):
    ctypes.string_at(0)


def abort(watch):
    print("malloc(): corrupted top size", file=sys.stderr, flush=True)
    os.abort()


def fault(watch):
    global poisoned
    poisoned = True
    raise DeviceFault("an illegal memory access was encountered")


def hang(watch):
    child = subprocess.Popen(["sleep", "600"]) if (SCRIPT / "compiler").exists() else None
    (SCRIPT / "hanging").write_text(str(child.pid if child else os.getpid()))
    ctypes.PyDLL(None).sleep(600)  # holds the GIL, as a stuck kernel may


def gate(watch):
    """Keeps making progress until the test opens the gate, with a child as a compile has."""
    compiler = subprocess.Popen(["sleep", "600"])
    try:
        while not (SCRIPT / "open").exists():
            watch(CASES[1], "backward")
            time.sleep(0.02)
    finally:
        compiler.kill()
        compiler.wait()


def chatter(watch):
    print('{"results": []}\n' + "noise " * 100_000, flush=True)


def kill_worker(watch):
    next(parent for parent in psutil.Process().parents() if "worker" in parent.cmdline()).kill()
    time.sleep(600)


def break_device(watch):
    if once("broke"):
        (SCRIPT / f"broken-{identity()}").touch()
        fault(watch)


def bug(watch):
    raise KeyError("a bug in the backend")


# What each op does in the backward stage of its second case.
ACTS = {
    **{f"fine{number}": lambda watch: None for number in range(12)},
    **{act.__name__: act for act in (segfault, abort, fault, hang, gate, chatter, bug)},
    "kill_worker": kill_worker,
    "break_device": break_device,
    "flaky": lambda watch: once("flaked") and segfault(watch),
    "greedy": lambda watch: os.kill(os.getpid(), signal.SIGKILL),
    "stubborn": segfault,
    "then": lambda watch: None,
    "early": None,
    "forgetful": lambda watch: None,
    "crowded": lambda watch: None,
    "huge": lambda watch: None,
    "unrecordable": lambda watch: None,
    "hasty": lambda watch: None,
    "spoilt": lambda watch: None,
    "twice_lethal": segfault,
}


def identity():
    return os.environ.get("SCRIPT_HOST", "") + os.environ["CUDA_VISIBLE_DEVICES"]


def offers(device):
    if (SCRIPT / f"absent-{identity()}").exists():
        raise RuntimeError("the GPU has fallen off the bus")
    if (SCRIPT / f"no-{device}").exists():
        return []
    arch = "cpu" if device == "cpu" else ("sm_80", "sm_90")[identity().endswith("1")]
    version = "2" if (SCRIPT / "upgraded").exists() else ""
    target = Target(arch=arch, backend="scripted", backend_version=version)
    return [Offer(target=target, ops=list(ACTS))]


def wrong_answers(device):
    return ["sum: 1 of 1 values are wrong"] if (SCRIPT / f"broken-{identity()}").exists() else []


def run(task, device, watch):
    with (SCRIPT / "started").open("a") as log:
        log.write(f"{task.op} {os.getpid()} {identity() or '-'}\n")
    if os.environ.get("CUDA_LAUNCH_BLOCKING"):
        (SCRIPT / "blocking").write_text(str(os.getpid()))
    if task.op == "early":
        segfault(watch)
    if task.op == "spoilt" and not task.shuns_host:
        watch(CASES[1], "forward")
        segfault(watch)
    if task.op == "hasty" and not task.casualties:
        watch(AHEAD, "forward")
        segfault(watch)
    casualties = [] if task.op == "stubborn" else task.casualties
    cases = [task.only] if task.only else CASES
    cases = [case for case in cases if all(case != lost.case for lost in casualties)]
    if task.op == "twice_lethal" and [lost.stage for lost in casualties] == ["backward"]:
        watch(CASES[1], "oracle")
        segfault(watch)
    for case in cases:
        watch(case, "forward")
        watch(case, "backward")
        if case == CASES[1]:
            ACTS[task.op](watch)
            if task.op == "crowded" and not task.only:
                segfault(watch)
    if task.op == "unrecordable" and not casualties:
        watch(Case(family=RECORDING, variant="1"), "oracle")
        segfault(watch)
    directions = DIRECTIONS[:1] if task.op == "forgetful" else DIRECTIONS
    return [result(task, direction, len(cases)) for direction in directions]


def result(task, direction, judged):
    crashes = [lost for lost in task.casualties if lost.reproduced and lost.stage == direction]
    # As in the judge, a case that has lost only its backward pass still runs forward.
    spared = direction == "forward" and [x.stage for x in task.casualties] == ["backward"]
    excused = [] if spared else [lost for lost in task.casualties if lost not in crashes]
    outcome = Outcome(
        family=ORDINARY,
        judged=judged + spared,
        mismatched=int(poisoned),
        crashed=len(crashes),
        crash="".join(lost.message for lost in crashes),
        stopped=crashes[0].case if crashes else None,
        unjudged=len(excused),
        reason="".join(lost.message for lost in excused),
        notes=["x" * 2**26] if task.op == "huge" and direction == "forward" else [],
    )
    return Result(op=task.op, dtype=task.dtype, direction=direction, outcomes=[outcome])
