"""The runner: the one kind of process that loads an array library or touches a card.

Tasks and replies travel on a socket of their own, since ops print to standard output.
"""

import contextlib
import gc
import os
import resource
import socket
import sys
import traceback
from functools import cache
from pathlib import Path

from opmatrix_core.nouns import Model
from opmatrix_core.tasks import Offer, Task
from opmatrix_kernels import backends
from opmatrix_worker.marker import Interrupted, Marker
from opmatrix_worker.messages import Ready, Reply, Role

# Runners share a card, so none may sit on more than this between tasks.
CACHED_BYTES = 1 << 30


def be_expendable() -> None:
    """Crash without a core dump, and be the first to go if the host runs out of memory."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:500]


@cache
def offers_of(backend: str, device: str) -> list[Offer]:
    return backends.load(backend).offers(device)


def prepare(names: list[str], device: str, probe: bool) -> Ready:
    """A probe asks every backend. Other runners warm the first, and load the rest on demand."""
    offers: list[Offer] = []
    problems = []
    for name in names:
        try:
            offers += offers_of(name, device)
        except Exception as error:
            problems.append(f"{name}: {describe(error)}")
        if offers and not probe:
            break
    if not (offers or problems) and (needed := backends.needs(names)):
        problems.append(needed.rstrip("."))
    return Ready(offers=offers, problems=problems)


def wrong_answers(offers: list[Offer], device: str) -> list[str]:
    """PyTorch's known-answer kernels, and those of any backend that has its own."""
    loaded = map(backends.load, {offer.target.backend for offer in offers})
    checks = [backend.wrong_answers for backend in loaded if hasattr(backend, "wrong_answers")]
    if offers and "torch" in sys.modules:
        from opmatrix_kernels import known_answers

        checks.append(known_answers.wrong_answers)
    return [line for check in checks for line in check(device)]


def settle_card() -> None:
    """Surface a fault that the task left behind, lest the next op take the blame for it."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise backends.DeviceFault(describe(error)) from error
    if torch.cuda.memory_reserved() > CACHED_BYTES:
        torch.cuda.empty_cache()


def perform(task: Task, device: str, marker: Marker) -> Reply:
    try:
        try:
            name = task.target.backend
            if all(offer.target != task.target for offer in offers_of(name, device)):
                return Reply(foreign=True)
            reply = Reply(results=backends.load(name).run(task, device, marker.watch))
        except Interrupted:
            reply = Reply()
        except Exception as error:
            traceback.print_exc()
            reply = Reply(error=describe(error))
        if device == "cuda":
            settle_card()
    except backends.DeviceFault as fault:
        return Reply(fault=str(fault).strip().partition("\n")[0] or "the device faulted")
    return reply


def serve(role: Role, device: str, names: list[str], channel_number: int, shared: int) -> None:
    """Until the worker hangs up or the device faults. Collections are off on entry."""
    be_expendable()
    if role is Role.BLOCKING:
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    channel = socket.socket(fileno=channel_number)
    marker = Marker(shared)

    def say(message: Model) -> None:
        channel.sendall(message.model_dump_json().encode() + b"\n")

    ready = prepare(names, device, role is Role.PROBE)
    gc.freeze()
    gc.enable()
    lines = channel.makefile("rb")
    lines.readline()
    say(ready.model_copy(update={"wrong_answers": wrong_answers(ready.offers, device)}))

    for line in lines:
        reply = perform(Task.model_validate_json(line), device, marker)
        say(reply)
        if reply.fault:
            break
