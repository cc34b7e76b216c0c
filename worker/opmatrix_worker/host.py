"""All that one `opmatrix worker` process runs: a worker for each device, and their wake-ups."""

import fcntl
import itertools
import logging
import math
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from opmatrix_core import spelling
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import digest
from opmatrix_core.settings import Settings
from opmatrix_core.tasks import Offer
from opmatrix_kernels import backends as installed
from opmatrix_worker.devices import Device
from opmatrix_worker.launch import Launch
from opmatrix_worker.lifetime import Lifetime
from opmatrix_worker.pool import Pool
from opmatrix_worker.service import Service
from opmatrix_worker.supervisor import CannotStart
from opmatrix_worker.worker import Worker

log = logging.getLogger(__name__)

LONGEST_NAME = 255
NEEDS = {"torch": "PyTorch", "expecttest": "expecttest (for PyTorch's op database)"}
INSTALL = (
    'In the opmatrix checkout, run pip install ".[torch]", or ".[cuda12]" or ".[cuda13]" on a host'
    " with a GPU."
)


class NoDevice(OpmatrixError):
    """None of the devices asked for can run anything."""


class Host:
    """Runners start on entering, and work is handed back on leaving."""

    def __init__(
        self,
        settings: Settings,
        runners: Mapping[Device, int],
        backends: Sequence[str] = (),
        name: str = "",
        case_seconds: float = math.inf,
    ) -> None:
        self.name = name or socket.gethostname()
        if not self.name.isprintable() or len(self.name) > LONGEST_NAME:
            raise OpmatrixError(f"A host's name is one line of up to {LONGEST_NAME} characters.")
        self.workers: list[Worker] = []
        self.lifetime = Lifetime()
        self._settings = settings
        chosen = _chosen(backends)
        self._launches = {
            Launch(device, chosen, settings.home / "cache", case_seconds): count
            for device, count in runners.items()
        }
        self._cleanup = ExitStack()
        self._pools: list[Pool] = []
        self._probed = False

    def __enter__(self) -> Self:
        try:
            self._settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._settings.home / "cache").mkdir(exist_ok=True)
        except OSError as error:
            raise OpmatrixError(
                f"Cannot write to {self._settings.home}: {error.strerror}. Set OPMATRIX_HOME to"
                " a folder of your own."
            ) from None
        for launch in self._launches:
            self._cleanup.callback(launch.close)
        self._pools = [Pool(launch, size, self.lifetime) for launch, size in self._launches.items()]
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.lifetime.check()

    def probe(self) -> list[Pool]:
        """Wait for each device's first runner, and return the devices that can run something."""
        if self._probed:
            return self._pools
        usable, excuses = [], []
        for pool in self._pools:
            try:
                for problem in pool.probe.result().problems:
                    log.warning("On %s, a backend is left out: %s", pool.device.name, problem)
                usable.append(pool)
            except CannotStart as error:
                excuses.append(f"Nothing can run on {pool.device.name}: {error}.")
        if not usable:
            raise NoDevice(" ".join(excuses))
        for excuse in excuses:
            log.warning(excuse)
        self._pools, self._probed = usable, True
        return usable

    def join(self, service: Service) -> None:
        """Register every usable device. None takes a shard until `work` is called."""
        from opmatrix_worker import wakeups  # Celery's import overlaps the runners' start.

        wakeups.check(self._settings.broker)
        self.lifetime.on_stop(service.hurry)
        for pool in self.probe():
            self.workers.append(Worker(pool, service, self.name, *self._claim(pool.device.label)))
            self.workers[-1].join(self.lifetime)
        for worker in self.workers:
            worker.registered.wait()
        wakeups.listen(
            self._settings.broker,
            {worker.id: worker.pool.wake for worker in self.workers},
            lambda: any(len(pool.shards) < pool.size for pool in self._pools),
        )

    def offers(self) -> list[Offer]:
        return [offer for pool in self.probe() for offer in pool.offers]

    def work(self, job: str = "") -> None:
        for worker in self.workers:
            worker.work(job)

    def wait(self) -> None:
        """Until a signal interrupts it, or a worker fails."""
        while True:
            # Python runs a handler in the main thread, but the signal may land on another.
            time.sleep(0.2)

    def stop(self) -> None:
        self.lifetime.end()
        while self.workers:
            self.workers.pop().leave()
        self._cleanup.close()

    def _claim(self, label: str) -> tuple[str, Path]:
        """A second process on one device gets a name of its own, or it would evict the first."""
        folder = self._settings.home / "workers"
        folder.mkdir(exist_ok=True)
        name, numbers = label, itertools.count(2)
        while True:
            file = folder / digest(f"{self.name} {name}")
            lock = self._cleanup.enter_context(file.open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                name = f"{label} #{next(numbers)}"
            else:
                return name, file


def _chosen(names: Sequence[str]) -> tuple[str, ...]:
    """The backends to load, with the default first, since that is the one that runners warm."""
    modules = installed.modules()
    named = {spelling.backend(name, modules) for name in names}
    chosen = sorted(named or modules, key=lambda name: (name != spelling.DEFAULT_BACKEND, name))
    # The cuda backend can at least compile, and a plug-in answers for its own needs.
    if set(chosen) & set(spelling.BACKENDS) - {"cuda"}:
        for module, needed in NEEDS.items():
            if not find_spec(module):
                raise OpmatrixError(
                    f"Running ops needs {needed}, which is not installed. {INSTALL}"
                )
    return tuple(chosen)
