"""All that one `opmatrix worker` command runs: a worker process for each device."""

import contextlib
import fcntl
import itertools
import logging
import math
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from opmatrix_core import spelling
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import digest
from opmatrix_core.protocol import Registration, cannot_start
from opmatrix_core.settings import Settings
from opmatrix_core.tasks import Offer
from opmatrix_kernels import backends as installed
from opmatrix_worker.devices import Device
from opmatrix_worker.messages import Join, Launch, Stop, Work
from opmatrix_worker.node import Node

log = logging.getLogger(__name__)

LONGEST_NAME = 255
TICK = 0.1
STOP_SECONDS = 25  # a worker that takes longer dies with this process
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
        if sys.platform != "linux":
            raise OpmatrixError(
                "opmatrix runs ops on Linux only. Here you can ask questions, or set OPMATRIX_URL"
                " and submit jobs to a Linux host."
            )
        self.name = name or socket.gethostname()
        if not self.name.isprintable() or len(self.name) > LONGEST_NAME:
            raise OpmatrixError(f"A host's name is one line of up to {LONGEST_NAME} characters.")
        settings.check_broker()
        self.nodes: list[Node] = []
        self._unusable: list[Node] = []
        self._home = settings.home
        chosen = _chosen(backends)
        self._launches = [Launch(device, chosen, n, case_seconds) for device, n in runners.items()]
        self._claims = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._home / "workers").mkdir(exist_ok=True)
            (self._home / "workers").touch()
            self.nodes = [Node(launch, self._home / "cache") for launch in self._launches]
        except OSError as error:
            raise OpmatrixError(
                f"Cannot write to {self._home}: {error.strerror}. Set OPMATRIX_HOME to a folder of"
                " your own."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def probe(self) -> list[Node]:
        """Wait for each device's first runner, and return the devices that can run something."""
        for node in self.nodes:
            while not node.probed.wait(TICK):
                self.check()
        failed = [node for node in self.nodes if not node.ready.offers]
        excuses = [f"Nothing can run on {node.device.name}: {node.excuse}." for node in failed]
        self._unusable += failed
        self.nodes = [node for node in self.nodes if node.ready.offers]
        if not self.nodes:
            raise NoDevice(" ".join(excuses))
        for excuse in excuses:
            log.warning(excuse)
        return self.nodes

    def join(self, settings: Settings, lasting: bool = True) -> None:
        """Register each device with the service at `settings.url`. None works until `work`.

        A `lasting` host outwaits a service that fails, and has its unusable cards quarantined.
        """
        from opmatrix_worker.service import Service  # its import overlaps the runners' start

        service = Service(settings)
        try:
            self.probe()
        finally:
            for node in self._unusable:
                if lasting and node.device.kind == "cuda":
                    named = {"host": self.name, "device": self._claim(node.device.label)[0]}
                    report = {"boot": "unusable", "offers": [], "fault": cannot_start(node.excuse)}
                    with contextlib.suppress(OpmatrixError):
                        service.register(Registration.model_validate(named | report))
        for node in self.nodes:
            node.order(Join(settings, self.name, *self._claim(node.device.label), lasting))
        while not all(node.id for node in self.nodes):
            self.check()
            time.sleep(0.005)

    def offers(self) -> list[Offer]:
        return [offer for node in self.probe() for offer in node.ready.offers]

    def work(self, job: str = "") -> None:
        """Start leasing: that job's shards, or any."""
        for node in self.nodes:
            node.order(Work(job))

    def check(self) -> None:
        """Raises whatever has stopped a worker."""
        for node in self.nodes:
            if node.failure:
                raise node.failure

    def wait(self) -> None:
        """Waits until every worker has been shut down, or one fails."""
        for node in self.nodes:
            # Python runs a handler in the main thread, but the signal may land on another.
            while not node.gone.wait(TICK):
                self.check()
        self.check()

    def shut_down(self) -> None:
        """Take no more shards, and finish those that are running. `wait` then returns."""
        for node in self.nodes:
            node.order(Stop(warm=True))

    def stop(self) -> None:
        """Hand the running shards back."""
        for node in self.nodes:
            node.order(Stop(warm=False))
        for node in self.nodes:
            node.gone.wait(STOP_SECONDS)
        self._claims.close()

    def _claim(self, label: str) -> tuple[str, Path]:
        """A second process on one device gets a name of its own, or it would evict the first."""
        folder = self._home / "workers"
        name, numbers = label, itertools.count(2)
        while True:
            file = folder / digest(f"{self.name} {name}")
            lock = self._claims.enter_context(file.open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                name = f"{label} #{next(numbers)}"
                continue
            except OSError:
                pass  # some network file systems have no locks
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
