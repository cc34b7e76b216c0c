"""A device's worker process as its host sees it. Celery allows one worker to a process."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from opmatrix_core.errors import OpmatrixError
from opmatrix_core.phrases import counted
from opmatrix_core.protocol import Standing
from opmatrix_worker.lifeline import describe_exit
from opmatrix_worker.messages import PRELOAD, RESTART, Join, Launch, Ready, Stop, Work

log = logging.getLogger(__name__)

# The pause between starts that fail, as they do while a library is being installed.
RETRY_SECONDS = 5


class Node:
    """It starts the process at once, and again whenever that asks for it."""

    def __init__(self, launch: Launch, cache: Path) -> None:
        self.device, self.runners = launch.device, launch.runners
        self.ready = Ready(offers=[])
        self.id = ""  # once it has registered
        self.failure: Exception | None = None
        self.probed, self.gone = threading.Event(), threading.Event()
        self._launch, self._environment = launch, environment(launch, cache)
        self._orders: dict[type, Join | Work] = {}  # which each new process gets again
        self._line: Connection | None = None
        self._lock = threading.RLock()  # signal handlers give orders too
        self._stopping = threading.Event()
        self._backend = ""  # its first, without which a new process is of no use
        self._usable = False
        threading.Thread(target=self._keep, daemon=True).start()

    def __str__(self) -> str:
        targets = [offer.target for offer in self.ready.offers]
        more = f" and {len(targets) - 1} more targets" if len(targets) > 1 else ""
        return f"{self.device.name}, {counted(self.runners, 'runner')}: {targets[0]}{more}"

    @property
    def excuse(self) -> str:
        return "; ".join(self.ready.problems)

    @property
    def fault(self) -> str:
        return "; ".join(self.ready.wrong_answers)

    def order(self, order: Join | Work | Stop) -> None:
        with self._lock:
            if isinstance(order, Stop):
                self._stopping.set()
            else:
                self._orders[type(order)] = order
            if self._usable or isinstance(order, Stop):
                self._send(order)

    def _send(self, order: object) -> None:
        with contextlib.suppress(OSError):  # if it has died, reading finds out how
            if self._line:
                self._line.send(order)

    def _keep(self) -> None:
        try:
            while self._run() and self._backend:
                if self._stopping.wait(0 if self._usable else RETRY_SECONDS):
                    break
        except Exception as error:
            self.failure = error
        self.gone.set()

    def _run(self) -> bool:
        """One process's life. Returns whether another should follow."""
        line, far_end = Pipe()
        with line, open(os.memfd_create("output"), "ab") as output:
            with far_end, self._lock:
                if self._stopping.is_set():
                    return False
                process = subprocess.Popen(
                    # -P keeps a torch.py in the user's folder from shadowing the real one.
                    [sys.executable, "-P", "-m", "opmatrix_worker", str(far_end.fileno())],
                    env=self._environment,
                    stdin=subprocess.PIPE,  # its lifeline
                    stdout=output,
                    stderr=output,
                    pass_fds=[far_end.fileno()],
                )
                self._line, self._usable = line, False
                self._send(self._launch)
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._hear(line.recv())
            status = process.wait()
            assert process.stdin
            process.stdin.close()
            if status not in (0, RESTART) and not self._stopping.is_set():
                how = describe_exit(status, output.fileno())
                raise OpmatrixError(f"The worker of {self.device.name} has died: {how}.")
        return status == RESTART or not self._usable

    def _hear(self, news: object) -> None:
        match news:
            case logging.LogRecord():
                logging.getLogger(news.name).handle(news)
            case Standing():
                self.id = news.id
            case Exception():
                self.failure = self.failure or news
            case Ready():
                self._on_ready(news)

    def _on_ready(self, ready: Ready) -> None:
        backend = ready.offers[0].target.backend if ready.offers else ""
        if self._backend and backend != self._backend:
            why = "; ".join(ready.problems)
            log.warning("%s cannot start again yet, and keeps trying: %s", self.device.name, why)
            self._send(Stop(warm=False))
            return
        for problem in ready.problems if backend else ():
            log.warning("On %s, %s", self.device.name, problem)
        with self._lock:
            self.ready, self._backend, self._usable = ready, backend, bool(backend)
            for order in self._orders.values():
                self._send(order)
        self.probed.set()


def environment(launch: Launch, cache: Path) -> dict[str, str]:
    """Returns the environment of a device's worker, which its runners inherit."""
    caches = {
        "PYTORCH_KERNEL_CACHE_PATH": cache / "torch",
        "CUDA_CACHE_PATH": cache / "cuda",
        "CUPY_CACHE_DIR": cache / "cupy",
        "TRITON_CACHE_DIR": cache / "triton",
        "TORCHINDUCTOR_CACHE_DIR": cache / "inductor",
    }
    for folder in caches.values():
        # PyTorch turns its cache off if the folder is missing.
        folder.mkdir(parents=True, exist_ok=True)
    defaults = {
        **{name: str(folder) for name, folder in caches.items()},
        "CUDA_CACHE_MAXSIZE": str(4 << 30),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Runners are the parallelism. One thread each also keeps the order of a CPU sum, and so its
        # rounding, the same however many runners there are.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # glibc would map each large temporary afresh, and fault its pages in every time.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # the most that every glibc accepts
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # and what it does map takes fewer faults
    }
    # The code under test needs no credentials, and Celery's variables are another program's.
    hidden = ("OPMATRIX_TOKEN", "OPMATRIX_BROKER_URL", "OPMATRIX_DATABASE_URL", "CELERY_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    preload = {PRELOAD: f"{launch.device.kind} {launch.backends[0]}"}
    return defaults | inherited | launch.device.environment() | preload
