"""The devices of this host, found without loading CUDA into the worker."""

import contextlib
import csv
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from opmatrix_core.errors import OpmatrixError

log = logging.getLogger(__name__)

QUERY = "index,uuid,compute_cap,memory.free,compute_mode"
_LIST_UUIDS = """
import ctypes, uuid
cuda, count, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
for number in range(count.value):
    cuda.cuDeviceGetUuid(name, number)
    print(f"GPU-{uuid.UUID(bytes=name.raw)}")
"""


@dataclass(frozen=True)
class Device:
    name: str  # "cpu" or "cuda:0", numbered as in CUDA_VISIBLE_DEVICES, or else by nvidia-smi
    arch: str = "cpu"  # a first guess, for choosing devices; results carry what the runner probed
    selector: str = ""  # its number in nvidia-smi, or its UUID
    uuid: str = ""
    free_bytes: int = 0  # zero where the driver does not say
    exclusive: bool = False  # it admits one process at a time

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def label(self) -> str:
        """Names the device in the fleet. A number will not do, as each Slurm job has a cuda:0."""
        return self.uuid[:12] or self.name

    def environment(self) -> dict[str, str]:
        """Shows a runner this device and no other."""
        if self.kind == "cpu":
            return {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        # nvidia-smi numbers cards by bus, and CUDA by speed unless told otherwise.
        return {"CUDA_VISIBLE_DEVICES": self.selector, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


CPU = Device("cpu")


def cards() -> list[Device]:
    """The CUDA cards that this process may use: a scheduler's CUDA_VISIBLE_DEVICES is kept to."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    rows = _query() if visible != "" else []
    if not rows:
        return []
    selectors = [row[0] for row in rows] if visible is None else visible.split(",")
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if visible and visible.strip()[:1].isdigit() and len(rows) > 1 and not by_bus:
        selectors = _seen_by_cuda() or selectors  # only CUDA knows the order that the numbers mean
    found: list[Device] = []
    for selector in map(str.strip, selectors):
        name = f"cuda:{len(found)}"
        row = next((row for row in rows if _names(selector, row)), None)
        if row:
            _, uuid, capability, free, mode = row
            arch = f"sm_{capability.replace('.', '')}"
            free_bytes = int(free) << 20 if free.isdigit() else 0
            exclusive = mode == "Exclusive_Process"
            found.append(Device(name, arch, selector, uuid, free_bytes, exclusive))
        elif selector.startswith("MIG-"):
            found.append(Device(name, f"sm_{rows[0][2].replace('.', '')}", selector, selector))
        else:
            break  # CUDA, too, ignores all that follows an entry which names no card.
    return found


def named(names: Sequence[str]) -> list[Device]:
    """The devices called cpu, cuda (every card) or cuda:N. No names mean all."""
    wanted = [name.strip().lower().replace("gpu", "cuda") for name in names]
    present = [CPU] if set(wanted) == {"cpu"} else [*cards(), CPU]
    for name in wanted:
        if not any(name in (device.name, device.kind) for device in present):
            here = ", ".join(device.name for device in present)
            raise OpmatrixError(f'This host has no device "{name}". It has: {here}.')
    return [device for device in present if not wanted or {device.name, device.kind} & {*wanted}]


def _seen_by_cuda() -> list[str]:
    with contextlib.suppress(subprocess.SubprocessError):
        command = [sys.executable, "-I", "-S", "-c", _LIST_UUIDS]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split()
    return []


def _names(selector: str, row: list[str]) -> bool:
    return selector == row[0] or (selector.startswith("GPU-") and row[1].startswith(selector))


def _query() -> list[list[str]]:
    if not shutil.which("nvidia-smi"):
        if os.path.exists("/dev/nvidiactl"):
            log.warning("No GPU is used, because nvidia-smi is not on the PATH.")
        return []
    command = ["nvidia-smi", f"--query-gpu={QUERY}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stdout", None) or str(error)).strip()
        log.warning("No GPU is used, because nvidia-smi failed: %s", said)
        return []
    rows = csv.reader(done.stdout.splitlines(), skipinitialspace=True)
    return [row for row in rows if len(row) == len(QUERY.split(","))]
