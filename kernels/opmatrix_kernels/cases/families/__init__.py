"""Input families, one module each. A module's docstring is the fault that it exposes."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Protocol, cast

from opmatrix_core.nouns import DEPTHS, Depth
from opmatrix_core.outcomes import ORDINARY
from opmatrix_core.tasks import Task
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan


class Family(Protocol):
    DEPTH: Depth  # the shallowest depth that includes it

    def plans(self, maker: CaseMaker) -> Iterator[CasePlan]: ...


@cache
def at(depth: Depth) -> dict[str, Family]:
    """By name, with `ordinary` first and any that says `LAST` at the end."""
    names = sorted((m.name for m in pkgutil.iter_modules(__path__)), key=lambda n: n != ORDINARY)
    found = {name: cast(Family, importlib.import_module(f"{__name__}.{name}")) for name in names}
    ordered = sorted(found.items(), key=lambda item: getattr(item[1], "LAST", False))
    return {n: f for n, f in ordered if DEPTHS.index(f.DEPTH) <= DEPTHS.index(depth)}


def of(task: Task) -> dict[str, Family]:
    """A replay has one family, and a workload is judged on its own calls alone."""
    found = at("exhaustive" if task.only else task.depth)
    names = [task.only.family] if task.only else [ORDINARY, "workloads"] if task.calls else found
    return {name: found[name] for name in names if name in found}
