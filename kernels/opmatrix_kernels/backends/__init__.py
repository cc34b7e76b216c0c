"""Backends, one module each. Importing this package imports no array library."""

import importlib
import os
import pkgutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Protocol, cast

from opmatrix_core.outcomes import Result
from opmatrix_core.spelling import BACKENDS, DEFAULT_BACKEND
from opmatrix_core.tasks import Offer, Task, Watch
from opmatrix_kernels import builds, retries
from opmatrix_kernels.devices import DeviceFault

__all__ = [
    "Backend",
    "DeviceFault",
    "Watch",
    "load",
    "modules",
    "needs",
    "offers",
    "preload",
    "run",
]

# OpInfo's tables ask the card what it can do, but most of their time goes to importing these.
_BEFORE_OPINFO = (
    *("torch._inductor.utils", "torch.utils.cpp_extension", "expecttest", "hypothesis", "pytest"),
    *("scipy.fft", "scipy.signal", "scipy.special", "scipy.stats", "numba.cuda", "cupy"),
)


class Backend(Protocol):
    """`device` is "cpu" or "cuda": a runner sees one card."""

    def offers(self, device: str) -> list[Offer]:
        """What this backend can run there; nothing where its library is not installed."""

    def run(self, task: Task, device: str, watch: Watch) -> list[Result]:
        """One result for each direction."""


def modules() -> dict[str, str]:
    """The module of each backend: the files here, `opmatrix.backends` entry points, and suites."""
    built_in = {file.name: f"{__name__}.{file.name}" for file in pkgutil.iter_modules(__path__)}
    points = (*_suites().values(), *entry_points(group="opmatrix.backends"))
    return built_in | {point.name: point.module for point in points}


@cache
def load(name: str) -> Backend:
    """Finding one reads every installed package's metadata, which outlasts a small task."""
    builds.note(name)
    if point := _suites().get(name):
        from opmatrix_kernels.check.suites import Suite

        return Suite(point)
    return cast(Backend, importlib.import_module(modules()[name]))


def offers(name: str, device: str) -> list[Offer]:
    """A backend's offers, each with its build, its judge and its settings."""
    return [builds.stamped(offer, modules()[name]) for offer in load(name).offers(device)]


def run(task: Task, device: str, watch: Watch) -> list[Result]:
    """The task's own cases, and those that standing faults rest on."""
    backend = load(task.target.backend)
    return retries.run(lambda each: backend.run(each, device, watch), task)


def preload(name: str, device: str) -> None:
    """Import what every runner of this backend would, as far as that leaves a card untouched."""
    builds.note(name)
    if name != DEFAULT_BACKEND:
        return
    importlib.import_module("opmatrix_kernels.examine")
    with importlib.import_module("opmatrix_kernels.ops.claims").places_read_meanwhile():
        if device == "cpu":
            load(name)
        else:
            _import_before_opinfo()


def _import_before_opinfo() -> None:
    from unittest.mock import patch

    # Asked whether there is a card, torch would start CUDA to find out.
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for module in _BEFORE_OPINFO:
            with suppress(ImportError):
                importlib.import_module(module)


def needs(names: Iterable[str]) -> str:
    """What to install where these backends offer nothing: the `NEEDS` of those that have one."""
    return " ".join(filter(None, (getattr(load(name), "NEEDS", "") for name in names)))


@cache
def _suites() -> dict[str, EntryPoint]:
    """A suite cannot take the name of a built-in backend, whose results its own would join."""
    return {p.name: p for p in entry_points(group="opmatrix.suites") if p.name not in BACKENDS}
