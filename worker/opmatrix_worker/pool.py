"""The runners of one device. Each is lent to one Celery task at a time."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, PriorityQueue

from opmatrix_kernels import builds
from opmatrix_worker.marker import Interrupted
from opmatrix_worker.messages import Launch, Ready
from opmatrix_worker.supervisor import BadDevice, CannotStart, Outdated, Supervisor

log = logging.getLogger(__name__)

# The device is given up once every one of its runners has failed to start this often in a row.
START_ATTEMPTS = 3
LONGEST_PAUSE = 15

Trouble = BadDevice | CannotStart | Outdated


class Pool:
    """The runners start at once and side by side, since each takes seconds to come up."""

    def __init__(self, launch: Launch, on_trouble: Callable[[Trouble], None]) -> None:
        """`on_trouble` hears why none of these runners may be used again."""
        self.probe: Future[Ready] = Future()
        self.halted = threading.Event()  # interrupts whatever the runners are doing
        self.checked = False  # the device has passed its known answers since this was last cleared
        self._name, self._on_trouble = launch.device.name, on_trouble
        self._supervisors = [Supervisor(launch, self._passed) for _ in range(launch.runners)]
        self._checking = threading.Lock()
        self._unchanged_at = 0.0  # when the last check of the build began
        self._checked_job = ""
        self._failures = [0] * launch.runners
        # The first idle runner is always lent, so small jobs find their kernels loaded.
        self._idle: PriorityQueue[int] = PriorityQueue()
        for slot in range(launch.runners):
            self._take_back(slot)

    @contextmanager
    def runner(self) -> Iterator[Supervisor]:
        """A warm one. Raises Interrupted if the pool halts first."""
        slot = self._borrow()
        try:
            yield self._supervisors[slot]
        except (BadDevice, Outdated) as trouble:
            self._on_trouble(trouble)
            raise
        finally:
            self._take_back(slot)

    def check_build(self) -> None:
        """Raises Outdated if any code that the probe loaded has changed on disk since.

        It looks at thousands of files, so callers that wait together share the next look.
        """
        asked = time.monotonic()
        with self._checking:
            began = time.monotonic()
            if self._unchanged_at > asked:
                return
            if not builds.changed(self.probe.result().watched):
                self._unchanged_at = began
                return
        self._on_trouble(outdated := Outdated())
        raise outdated

    def check_build_for(self, job: str) -> None:
        """A new job may be meant for new code. After that, the check of each delivery will do."""
        if job != self._checked_job:
            self.check_build()
            self._checked_job = job

    def halt(self) -> None:
        self.halted.set()
        with suppress(Empty):
            while True:
                self._supervisors[self._idle.get_nowait()].close()

    def _borrow(self) -> int:
        while not self.halted.is_set():
            with suppress(Empty):
                slot = self._idle.get(timeout=0.2)
                if self._supervisors[slot].warm:
                    return slot
                self._take_back(slot)
        raise Interrupted

    def _take_back(self, slot: int) -> None:
        if self.halted.is_set():
            self._supervisors[slot].close()
        elif self._supervisors[slot].warm:
            self._idle.put(slot)
        else:
            threading.Thread(target=self._start, args=(slot,), daemon=True).start()

    def _start(self, slot: int) -> None:
        probing = slot == 0 and not self.probe.done()
        try:
            ready = self._supervisors[slot].start(self.halted.is_set, probing)
        except Interrupted:
            return
        except BadDevice as bad:
            ready = bad.ready
            self._on_trouble(bad)
        except CannotStart as error:
            ready = Ready(offers=[], problems=[str(error)])
            if not probing and self.probe.result().offers:  # or else the probe says why
                self._try_again(slot, error)
        else:
            self._failures[slot] = 0
            self._take_back(slot)
        if probing:
            self.probe.set_result(ready)

    def _try_again(self, slot: int, error: CannotStart) -> None:
        log.warning("On %s, %s.", self._name, error)
        self._failures[slot] += 1
        if min(self._failures) >= START_ATTEMPTS:
            self._on_trouble(error)
        self.halted.wait(min(self._failures[slot] ** 2, LONGEST_PAUSE))
        self._take_back(slot)

    def _passed(self) -> None:
        self.checked = True
