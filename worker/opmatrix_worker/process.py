"""A runner as its worker sees it: start it, give it a task, notice its death, end it."""

import contextlib
import os
import select
import signal
import socket
import tempfile
from collections.abc import Callable
from typing import IO

import psutil

from opmatrix_core.outcomes import Case
from opmatrix_core.tasks import Stage, Task
from opmatrix_worker.launch import Launch
from opmatrix_worker.marker import Interrupted, Marker
from opmatrix_worker.messages import Ready, Reply, Role

# Time limits count these ticks and not the clock, so a suspended host does not look like a hang.
TICK = 0.1
START_SECONDS = 600
EXIT_SECONDS = 30
# How long an interrupted runner gets to reach its next case, and so stay warm.
GRACE_SECONDS = 2
# Compilers and libraries keep what they have made. Past this, a fresh runner is worth its start.
MOST_BYTES = 8 << 30
# No kernel raises these. They come from an operator, a scheduler or the out-of-memory killer.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Unwanted = Callable[[], bool]


class RunnerDied(Exception):
    def __init__(self, message: str, place: tuple[Case, Stage] | None, killed: bool) -> None:
        super().__init__(message)
        self.place = place
        self.killed = killed  # from outside, so the case is not to blame


class RunnerProcess:
    def __init__(self, launch: Launch, role: Role = Role.PLAIN) -> None:
        self._case_seconds = launch.case_seconds
        self._channel, far_channel = socket.socketpair()
        # To its keeper, which says its process id, says its exit status, and hangs up.
        self._line, far_line = socket.socketpair()
        self._heard, self._hung_up, self._killed = b"", False, False
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with far_channel, far_line, tempfile.TemporaryFile() as shared:
            self._marker = Marker(shared.fileno())
            self._marker.reset()
            ends = (far_line, far_channel, shared, self._output)
            self._template = launch.fork(role, [end.fileno() for end in ends])

    @property
    def alive(self) -> bool:
        return not self._killed and len(self._listen(0)) < 2 and not self._hung_up

    @property
    def bloated(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.alive and (heard := self._listen(0)):
                return bool(psutil.Process(heard[0]).memory_info().rss > MOST_BYTES)
        return False

    def ready(self, unwanted: Unwanted) -> Ready:
        """It tries the known answers now, however long ago it was started."""
        self._send("")
        return Ready.model_validate_json(self._receive(START_SECONDS, 0, unwanted))

    def run(self, task: Task, unwanted: Unwanted) -> Reply:
        """Raises RunnerDied, or Interrupted soon after `unwanted` turns true."""
        self._marker.reset()
        self._output.truncate(0)
        self._send(task.model_dump_json())
        line = self._receive(self._case_seconds, GRACE_SECONDS, unwanted)
        reply = Reply.model_validate_json(line)
        if reply.fault:
            raise self._death(reply.fault)
        if unwanted():
            raise Interrupted
        return reply

    def close(self) -> None:
        self._kill()
        self._channel.close()
        self._output.close()
        self._marker.close()

    def _send(self, line: str) -> None:
        # If the runner has died, reading finds out how.
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(line.encode() + b"\n")

    def _receive(self, limit: float, grace: float, unwanted: Unwanted) -> bytearray:
        received = bytearray()
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        position, still = self._marker.line(), 0.0
        while not received.endswith(b"\n"):
            if poller.poll(TICK * 1000):
                chunk = b""
                with contextlib.suppress(ConnectionError):
                    chunk = self._channel.recv(1 << 20)
                if not chunk:
                    raise self._death()
                received += chunk
                continue
            if not self.alive and not poller.poll(0):
                raise self._death()
            if unwanted():
                self._marker.interrupt()
                grace -= TICK
                if grace < 0:
                    self._kill()
                    raise Interrupted
            previous, position = position, self._marker.line()
            still = still + TICK if position == previous else 0
            if still > limit:
                raise self._death(f"hung: no progress in {limit:g} s")
        return received

    def _listen(self, seconds: float) -> list[int]:
        """What the keeper has said so far, or by the time that it hangs up."""
        with contextlib.suppress(BlockingIOError, TimeoutError):
            while not self._hung_up:
                self._line.settimeout(seconds)
                chunk = b""
                with contextlib.suppress(ConnectionError):
                    chunk = self._line.recv(64)
                self._heard, self._hung_up = self._heard + chunk, not chunk
        return list(map(int, self._heard.split()))

    def _death(self, message: str = "") -> RunnerDied:
        """Without a `message`, the runner went by itself and its exit status tells how."""
        killed, output = False, self._output
        match self._listen(0 if message else EXIT_SECONDS):
            case [_, status]:
                pass
            case [_]:  # its keeper was killed, or it is stuck
                status = -signal.SIGKILL if self._hung_up else 0
            case _:  # it was never forked, and no other will be
                status, output = self._template.close() or 0, self._template.output
        if not message:
            killed = -status in OUTSIDE_SIGNALS
            message = f"exit status {status}"
            if status < 0:
                message = f"{signal.strsignal(-status)} (signal {-status})"
            if not killed and (words := _last_words(output)):
                message += f": {words}"
        self._kill()
        return RunnerDied(message, self._marker.place(), killed)

    def _kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        match self._listen(0):
            case [pid]:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
                # A process stuck in the driver cannot die, and must not take the worker with it.
                self._listen(EXIT_SECONDS)
        self._hung_up = True
        self._line.close()


def _last_words(output: IO[bytes]) -> str:
    size = os.fstat(output.fileno()).st_size
    tail = os.pread(output.fileno(), 4096, max(0, size - 4096))
    return tail.decode(errors="replace").strip().rpartition("\n")[2][:300]
