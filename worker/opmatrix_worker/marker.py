"""Where a runner is, in memory that it shares with its worker and that outlives a crash.

A runner moves its marker thousands of times a second, so a move makes no system call.
"""

import mmap
import os
from typing import cast

from opmatrix_core.outcomes import Case
from opmatrix_core.tasks import Stage

SIZE = 1 << 16
# The first byte asks the runner to stop. A line follows it: a count, the stage and the case.
LINE = 1


class Interrupted(BaseException):
    """The task is no longer wanted. No handler in a backend should swallow it."""


class Marker:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, SIZE)
        self._memory = mmap.mmap(descriptor, SIZE)
        self._moves = 0
        self._last: tuple[Case | None, str] = None, ""  # a case has several stages

    def watch(self, case: Case, stage: Stage) -> None:
        """Called in the runner, before each stage of each case."""
        if self._memory[0]:
            raise Interrupted
        self._moves += 1
        if case is not self._last[0]:
            self._last = case, case.model_dump_json()
        line = f"{self._moves} {stage} {self._last[1]}\n".encode()
        self._memory[LINE : LINE + len(line)] = line

    def reset(self) -> None:
        self._memory[: LINE + 1] = b"\0\n"

    def interrupt(self) -> None:
        self._memory[0] = 1

    def line(self) -> bytes:
        """Changes with every move."""
        return self._memory[LINE : self._memory.find(b"\n", LINE)]

    def place(self) -> tuple[Case, Stage] | None:
        """Returns the case and stage. None before the first case, or after a death in mid-move."""
        try:
            _, stage, case = self.line().decode().split(" ", 2)
            return Case.model_validate_json(case), cast(Stage, stage)
        except ValueError:
            return None

    def close(self) -> None:
        self._memory.close()
