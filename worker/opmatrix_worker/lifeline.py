"""Processes that cannot outlive the one that started them, and how they ended."""

import fcntl
import os
import select
import signal


def tie(pipe: int, owner: int) -> None:
    """Have the kernel kill `owner`, a process or minus a group, when the pipe's far end closes.

    That works however the far end dies, and even while a stuck kernel holds the GIL here.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, owner)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:  # it has closed already
        os.kill(owner, signal.SIGKILL)


def describe_exit(status: int, output: int | None) -> str:
    """Says how a process ended, with the last line that it wrote to `output`."""
    how = f"exit status {status}"
    if status < 0:
        how = f"{signal.strsignal(-status)} (signal {-status})"
    tail = os.pread(output, 4096, max(0, os.fstat(output).st_size - 4096)) if output else b""
    words = tail.decode(errors="replace").strip().rpartition("\n")[2][:300]
    return f"{how}: {words}" if words else how
