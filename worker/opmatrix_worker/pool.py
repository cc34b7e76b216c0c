"""The runners of one device, each tended by a thread that feeds it shards."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from opmatrix_core.tasks import Offer
from opmatrix_worker.launch import Launch
from opmatrix_worker.lifetime import Lifetime
from opmatrix_worker.marker import Interrupted
from opmatrix_worker.messages import Ready
from opmatrix_worker.shards import Shard
from opmatrix_worker.supervisor import BadDevice, CannotStart, Supervisor

log = logging.getLogger(__name__)

# How often an idle thread looks at its runner's health.
IDLE_SECONDS = 1
RESTART_SECONDS = 15


class Pool:
    """The runners start at once and side by side, since each takes seconds to come up."""

    def __init__(self, launch: Launch, size: int, lifetime: Lifetime) -> None:
        self.device, self.size = launch.device, size
        self.probe: Future[Ready] = Future()
        self.shards: dict[str, Shard] = {}  # those that are running, by lease
        self.fault = ""  # the known answers that the device got wrong
        self.checked = False  # it has passed them since this was last cleared
        self.take: Callable[[], Shard | None] = lambda: None
        self.on_fault: Callable[[], None] = lambda: None
        self._launch, self._lifetime = launch, lifetime
        self._bell = threading.Condition()
        self._rung = False
        self._idle: set[int] = set()
        lifetime.on_stop(self.wake)
        for slot in range(size):
            lifetime.spawn(self._tend, slot)

    def __str__(self) -> str:
        targets = [offer.target for offer in self.offers]
        more = f" and {len(targets) - 1} more targets" if len(targets) > 1 else ""
        return f"{self.device.name}, {self.size} runner{'s' * (self.size > 1)}: {targets[0]}{more}"

    @property
    def offers(self) -> list[Offer]:
        return self.probe.result().offers

    def wake(self) -> None:
        """One idle runner asks for a shard. If it gets one, it wakes the next."""
        with self._bell:
            self._rung = True
            self._bell.notify_all()

    def halted(self) -> bool:
        return self._lifetime.over or bool(self.fault)

    def _tend(self, slot: int) -> None:
        supervisor = Supervisor(self._launch, self._passed)
        try:
            if slot == 0:
                self._probe(supervisor)
            while not (self._lifetime.over or self._unusable()):
                try:
                    self._step(supervisor, slot)
                except Interrupted:
                    pass
                except BadDevice as bad:
                    self._condemn(bad)
                except CannotStart as error:
                    # If the probe cannot start either, it tells the user why.
                    if self.probe.done() and not self._unusable():
                        log.warning("On %s, %s. Trying again shortly.", self.device.name, error)
                    self._lifetime.sleep(RESTART_SECONDS)
        finally:
            supervisor.close()

    def _probe(self, supervisor: Supervisor) -> None:
        try:
            self.probe.set_result(supervisor.start(lambda: self._lifetime.over, probe=True))
        except BadDevice as bad:
            self._condemn(bad)
            self.probe.set_result(bad.ready)
        except (Exception, Interrupted) as error:
            self.probe.set_exception(error)

    def _unusable(self) -> bool:
        return self.probe.done() and self.probe.exception() is not None

    def _step(self, supervisor: Supervisor, slot: int) -> None:
        if self.fault:
            supervisor.close()
            self._lifetime.sleep(IDLE_SECONDS)
        elif not supervisor.warm:
            supervisor.start(self.halted)
        elif self._woken(slot):
            if not supervisor.warm:  # it died while idle, so another must answer
                self.wake()
            elif shard := self.take():
                self._run(shard, supervisor)

    def _run(self, shard: Shard, supervisor: Supervisor) -> None:
        self.shards[shard.id] = shard
        self.wake()
        try:
            shard.run(supervisor)
        finally:
            del self.shards[shard.id]
            self.wake()

    def _woken(self, slot: int) -> bool:
        """The first idle runner always answers, so small jobs find their kernels loaded."""

        def called() -> bool:
            return self.halted() or (self._rung and slot == min(self._idle))

        with self._bell:
            self._idle.add(slot)
            if woken := self._bell.wait_for(called, IDLE_SECONDS):
                self._rung = False
            self._idle.remove(slot)
        return woken and not self.halted()

    def _passed(self) -> None:
        self.checked = True

    def _condemn(self, bad: BadDevice) -> None:
        if not self.fault:
            log.error("%s failed its known answers, and takes no work: %s", self.device.name, bad)
            self.fault = " ".join(str(bad).split())[:500]
            self.on_fault()
