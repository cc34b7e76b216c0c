"""The runner: the one kind of process that loads an array library or touches a card.

Tasks and replies travel on a socket of their own, since ops print to standard output.
"""

import contextlib
import gc
import os
import resource
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from opmatrix_core.nouns import Model
from opmatrix_core.tasks import Offer, Task
from opmatrix_kernels import backends, builds
from opmatrix_worker import lifeline
from opmatrix_worker.marker import Interrupted, Marker
from opmatrix_worker.messages import Launch, Ready, Reply, Role

# Runners share a card, so none may sit on more than this between tasks.
CACHED_BYTES = 1 << 30


def be_expendable() -> None:
    """Crash without a core dump, and be the first to go if the host runs out of memory."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def torch_settings() -> object:
    if "torch" not in sys.modules:
        return None
    from opmatrix_kernels.devices import settings

    return settings.current()


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:500]


@cache
def offers_of(backend: str, device: str) -> list[Offer]:
    return backends.offers(backend, device)


def prepare(names: Sequence[str], device: str, probe: bool) -> Ready:
    """A probe asks every backend. Other runners warm the first, and load the rest on demand."""
    offers: list[Offer] = []
    problems, settings = [], None
    for name in names:
        try:
            offers += offers_of(name, device)
        except Exception as error:
            problems.append(f"the {name} backend cannot be used ({describe(error)})")
        settings = settings or torch_settings()
        if offers and not probe:
            break
    if not (offers or problems) and (needed := backends.needs(names)):
        problems.append(needed.rstrip("."))
    if probe and offers and "torch" in sys.modules:
        from opmatrix_kernels import targets

        problems += filter(None, [targets.unsupported_accelerator()])
    spent, watched = settings != torch_settings(), builds.watched() if probe else {}
    return Ready(offers=offers, problems=problems, spent=spent, watched=watched)


def wrong_answers(offers: list[Offer], device: str) -> list[str]:
    """PyTorch's known-answer kernels, and those of any backend that has its own."""
    loaded = map(backends.load, {offer.target.backend for offer in offers})
    checks = [backend.wrong_answers for backend in loaded if hasattr(backend, "wrong_answers")]
    if offers and "torch" in sys.modules:
        from opmatrix_kernels.devices import known_answers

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
            if all(offer.target != task.target for offer in offers_of(task.target.backend, device)):
                return Reply(outdated=True)
            reply = Reply(results=backends.run(task, device, marker.watch))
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


def serve(role: Role, launch: Launch, channel: Connection) -> None:
    """Runs tasks until the worker hangs up or the device faults. It starts with gc disabled."""
    parent = parent_process()
    assert parent
    os.setsid()  # a group ends the runner's compilers with it
    lifeline.tie(parent.sentinel, -os.getpid())
    be_expendable()
    marker, output = Marker(recv_handle(channel)), recv_handle(channel)
    for stream in (1, 2):
        os.dup2(output, stream)
    if role is Role.BLOCKING:
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"

    def say(message: Model) -> None:
        channel.send_bytes(message.model_dump_json().encode())

    device = launch.device.kind
    ready = prepare(launch.backends, device, role is Role.PROBE)
    gc.freeze()
    gc.enable()
    channel.recv_bytes()
    say(ready.model_copy(update={"wrong_answers": wrong_answers(ready.offers, device)}))
    while True:
        task, settings = Task.model_validate_json(channel.recv_bytes()), torch_settings()
        reply = perform(task, device, marker)
        say(reply.model_copy(update={"spent": settings not in (None, torch_settings())}))
        if reply.fault:
            os._exit(0)  # libraries' exit handlers can hang on a faulted card
