"""Where the tests run, found without importing torch."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version

import pytest

from opmatrix_core.errors import OpmatrixError
from opmatrix_worker import devices


def arch(config: pytest.Config, device: str = "") -> str:
    """Returns the arch of `device`, or else of the first card or the CPU. Empty if it is absent."""
    if device == "cpu":
        return "cpu"
    if chosen := config.getoption("opmatrix_arch"):
        return str(chosen)
    return _local(device)


def torch_version() -> str:
    try:
        return version("torch")
    except PackageNotFoundError:
        return ""


@cache
def _local(device: str) -> str:
    try:
        return devices.named([device] if device else [])[0].arch
    except OpmatrixError:
        return ""
