"""The process that a device's runners are forked from, so that their imports are done once.

It runs no op and never starts CUDA, so each of its forks is as fresh as a new process.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from opmatrix_kernels import backends
from opmatrix_worker import runner
from opmatrix_worker.messages import Role

# Set where importing ahead of the fork has gone wrong. Each runner then imports for itself.
BARE = "OPMATRIX_BARE_TEMPLATE"
_CUDA_NOT_INITIALISED = 3


def main(device: str, *names: str) -> None:
    # Imports make millions of objects that live for ever, and each collection would visit them all.
    gc.disable()
    if sys.platform == "linux" and BARE not in os.environ and not preloaded(names[0], device):
        start_over({BARE: "1"})
    gc.freeze()
    installed = stamps()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while requests.recv(1, socket.MSG_PEEK):
        if stamps() != installed:  # or a runner would be part old library and part new
            start_over({})
        (role,), descriptors, _, _ = socket.recv_fds(requests, 1, 4)
        if not os.fork():
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            run_then_exit(partial(keep, Role(role), device, list(names), *descriptors))
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def preloaded(backend: str, device: str) -> bool:
    try:
        backends.preload(backend, device)
    except Exception:
        return False
    return device == "cpu" or not cuda_has_started()


def cuda_has_started() -> bool:
    """A fork could then not use it."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALISED)
    return False


def stamps() -> dict[str, int]:
    """When each imported package was installed."""
    found = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in sys.stdlib_module_names:
            with contextlib.suppress(OSError):
                found[name] = os.stat(vars(module).get("__file__") or "").st_mtime_ns
    return found


def start_over(variables: dict[str, str]) -> NoReturn:
    """Requests that are waiting stay in the socket."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.execve(sys.executable, sys.orig_argv, {**os.environ, **variables})


def run_then_exit(work: Callable[[], None]) -> NoReturn:
    """Libraries' exit handlers take seconds, and can hang on a faulted card."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def keep(
    role: Role, device: str, names: list[str], line: int, channel: int, marker: int, output: int
) -> None:
    """Be one runner's parent: tell the worker its id on `line`, and later its exit status.

    However the worker dies, `line` closes, and the runner's whole group goes too.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(output, stream)
    for descriptor in (channel, marker, output):
        os.set_inheritable(descriptor, False)
    if not (pid := os.fork()):
        os.close(line)
        os.setpgid(0, 0)  # a group ends the runner's compilers with it
        run_then_exit(partial(runner.serve, role, device, names, channel, marker))
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # whichever of the two comes first
    os.close(channel)

    def end_group() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)

    def await_hang_up() -> None:
        select.select([line], [], [])
        end_group()

    def tell(number: int) -> None:
        with contextlib.suppress(ConnectionError):
            os.write(line, b"%d\n" % number)

    tell(pid)
    threading.Thread(target=await_hang_up, daemon=True).start()
    _, status = os.waitpid(pid, 0)
    end_group()
    tell(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(*sys.argv[1:])
