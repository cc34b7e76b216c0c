"""How a device's runners start: their environment, and the template that they are forked from."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from opmatrix_worker.devices import Device
from opmatrix_worker.messages import Role


class Launch:
    def __init__(
        self, device: Device, backends: Sequence[str], cache: Path, case_seconds: float
    ) -> None:
        self.device, self.backends = device, backends
        self.cache, self.case_seconds = cache, case_seconds
        self._template: Template | None = None
        self._lock = threading.Lock()

    def environment(self) -> dict[str, str]:
        caches = {
            "PYTORCH_KERNEL_CACHE_PATH": self.cache / "torch",
            "CUDA_CACHE_PATH": self.cache / "cuda",
            "CUPY_CACHE_DIR": self.cache / "cupy",
            "TRITON_CACHE_DIR": self.cache / "triton",
            "TORCHINDUCTOR_CACHE_DIR": self.cache / "inductor",
        }
        for folder in caches.values():
            # PyTorch turns its cache off if the folder is missing.
            folder.mkdir(parents=True, exist_ok=True)
        defaults = {
            **{name: str(folder) for name, folder in caches.items()},
            "CUDA_CACHE_MAXSIZE": str(4 << 30),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            # Runners are the parallelism. One thread each also keeps the order of a CPU sum, and
            # so its rounding, the same however many runners there are.
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            # glibc would map each large temporary afresh, and fault its pages in every time.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # the most that every glibc accepts
            "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # and what it does map takes fewer faults
        }
        # The worker's credentials are of no use to the code under test.
        secret = ("OPMATRIX_TOKEN", "OPMATRIX_BROKER_URL", "OPMATRIX_DATABASE_URL")
        inherited = {name: value for name, value in os.environ.items() if name not in secret}
        return defaults | inherited | self.device.environment()

    def fork(self, role: Role, descriptors: Sequence[int]) -> "Template":
        """Ask for a runner, without waiting. `descriptors` are as in `template.keep`."""
        with self._lock:
            if not (self._template and self._template.alive):
                self._template = Template(self)
            self._template.ask(role, descriptors)
            return self._template

    def close(self) -> None:
        """Runners that have started live on. Those still awaited never come."""
        with self._lock:
            if self._template:
                self._template.close()


class Template:
    """The worker's end of `opmatrix_worker.template`, which exits when that end closes."""

    def __init__(self, launch: Launch) -> None:
        self.output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._requests, far_end = socket.socketpair()
        with far_end:
            self._process = subprocess.Popen(
                # -P keeps a torch.py in the user's folder from shadowing the real one.
                [
                    *(sys.executable, "-P", "-m", "opmatrix_worker.template"),
                    *(launch.device.kind, *launch.backends),
                ],
                env=launch.environment(),
                stdin=far_end.fileno(),
                stdout=self.output,
                stderr=self.output,
                start_new_session=True,  # Ctrl-C is for the worker alone
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, role: Role, descriptors: Sequence[int]) -> None:
        # If it has died, the runner's descriptors close, and reading finds that out.
        with contextlib.suppress(OSError):
            socket.send_fds(self._requests, [bytes([role])], descriptors)

    def close(self) -> int | None:
        """Its exit status."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._requests.close()
        return self._process.returncode
