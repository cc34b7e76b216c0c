"""A runner as its worker sees it: start it, give it a task, notice its death, end it."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import send_handle

import psutil

from opmatrix_core.outcomes import HUNG, Case
from opmatrix_core.tasks import Stage, Task
from opmatrix_worker import runner
from opmatrix_worker.lifeline import describe_exit
from opmatrix_worker.marker import Interrupted, Marker
from opmatrix_worker.messages import PRELOAD, START_SECONDS, Launch, Ready, Reply, Role

# Time limits count these ticks and not the clock, so a suspended host does not look like a hang.
TICK = 0.1
EXIT_SECONDS = 30
# How long an interrupted runner gets to reach its next case, and so stay warm.
GRACE_SECONDS = 2
# Compilers and libraries keep what they have made. Past this, a fresh runner is worth its start.
MOST_BYTES = 8 << 30
# No kernel raises these. They come from an operator, a scheduler or the out-of-memory killer.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
ORPHANED = 255  # the exit status of each runner whose fork server has been killed

Unwanted = Callable[[], bool]

_forks = multiprocessing.get_context("forkserver")
# Starting one process polls all the others, and of two threads that poll at once one gets 255.
_polling = threading.Lock()


class RunnerDied(Exception):
    def __init__(self, message: str, place: tuple[Case, Stage] | None, killed: bool) -> None:
        super().__init__(message)
        self.place = place
        self.killed = killed  # from outside, so the case is not to blame

    @property
    def signalled(self) -> bool:
        """It crashed on the host, as opposed to hanging or reporting a fault of its card."""
        return "(signal" in str(self) and not self.killed


class RunnerProcess:
    def __init__(self, launch: Launch, role: Role = Role.PLAIN) -> None:
        self._case_seconds = launch.case_seconds
        self._killed = self._spent = False
        self._channel, far_end = _forks.Pipe()
        with far_end:
            self._process = _fork(role, launch, far_end)
        # Both are in memory, so that a full disk is never taken for an op's failure.
        shared, self._output = os.memfd_create("marker"), os.memfd_create("output")
        fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)
        self._marker = Marker(shared)
        self._marker.reset()
        with contextlib.suppress(ConnectionError):
            for descriptor in (shared, self._output):
                send_handle(self._channel, descriptor, self._process.pid)
        os.close(shared)

    @property
    def alive(self) -> bool:
        return not self._killed and not wait([self._process.sentinel], 0)

    @property
    def spent(self) -> bool:
        """Whether the next task should get a fresh runner."""
        if self._spent:
            return True
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.alive and psutil.Process(self._process.pid).memory_info().rss > MOST_BYTES
        return False

    def ready(self, unwanted: Unwanted) -> Ready:
        """It tries the known answers now, however long ago it was started."""
        return Ready.model_validate_json(self._ask("", START_SECONDS, 0, unwanted))

    def run(self, task: Task, unwanted: Unwanted) -> Reply:
        """Raises RunnerDied, or Interrupted soon after `unwanted` turns true."""
        self._marker.reset()
        os.ftruncate(self._output, 0)
        answer = self._ask(task.model_dump_json(), self._case_seconds, GRACE_SECONDS, unwanted)
        reply = Reply.model_validate_json(answer)
        self._spent |= reply.spent
        if reply.fault:
            raise self._death(reply.fault)
        if unwanted():
            raise Interrupted
        return reply

    def close(self) -> None:
        self._kill()
        self._channel.close()
        self._marker.close()
        os.close(self._output)

    def _ask(self, message: str, limit: float, grace: float, unwanted: Unwanted) -> bytes:
        position, still = self._marker.line(), 0.0
        with contextlib.suppress(EOFError, OSError):
            self._channel.send_bytes(message.encode())
            while not (heard := wait([self._channel, self._process.sentinel], TICK)):
                if unwanted():
                    self._marker.interrupt()
                    grace -= TICK
                    if grace < 0:
                        self._kill()
                        raise Interrupted
                previous, position = position, self._marker.line()
                still = still + TICK if position == previous else 0
                if still > limit:
                    raise self._death(f"{HUNG} in {limit:g} s")
            if self._channel in heard:
                return self._channel.recv_bytes()
        raise self._death()

    def _death(self, message: str = "") -> RunnerDied:
        """Without a `message`, the runner went by itself and its exit status tells how."""
        killed = False
        if not message:
            status = self._exit_status()
            if status == ORPHANED and psutil.pid_exists(self._process.pid or 0):
                status = -signal.SIGKILL
            killed = -status in OUTSIDE_SIGNALS
            message = describe_exit(status, None if killed else self._output)
        self._kill()
        return RunnerDied(message, self._marker.place(), killed)

    def _exit_status(self) -> int:
        # A process stuck in the driver cannot die, and must not take the worker with it.
        wait([self._process.sentinel], EXIT_SECONDS)
        with _polling:
            return self._process.exitcode or 0

    def _kill(self) -> None:
        if not self._killed and (pid := self._process.pid):
            self._killed = True
            with _polling:
                self._process.kill()  # it may not have made its group yet
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            self._exit_status()


def _fork(role: Role, launch: Launch, channel: Connection) -> BaseProcess:
    with _polling:
        while True:
            process = _forks.Process(target=runner.serve, args=(role, launch, channel))
            try:
                process.start()
            except (EOFError, OSError) as error:
                # The fork server has died of its imports. The next one leaves them out.
                if not os.environ.pop(PRELOAD, ""):
                    raise RunnerDied(f"it could not be forked: {error!r}", None, False) from None
                time.sleep(1)  # for it to be gone, so that another is started
            else:
                return process
