"""A hazard, and the list of those that a scan has found."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opmatrix_core.hazards import HazardKind
from opmatrix_kernels.numbers.formats import format_of
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.names import Name
from opmatrix_kernels.scan.sites import Site

MASTER_WEIGHTS = "Keep the weights and the optimizer's state in float32, and use torch.autocast."
WIDER = "Use bf16, or keep this line and those that read its result in float32."


@dataclass
class Finding:
    """The fields are those of the report's `Hazard`."""

    kind: HazardKind
    op: str
    site: Site
    step: int
    dtype: str
    summary: str
    size: float
    advice: str
    remedies: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    loss_scale: float | None = None

    @classmethod
    def at(
        cls,
        call: Call,
        kind: HazardKind,
        dtype: torch.dtype,
        summary: str,
        size: float,
        advice: str,
    ) -> "Finding":
        site, name = call.site, format_of(dtype).name
        modules = [site.module] if site.module else []
        return cls(
            kind, call.op.title, site, call.step, name, summary, size, advice, [], [], modules
        )


class Findings:
    """One for each kind, op and line. A later one only adds its modules and tensors."""

    def __init__(self, ignored: Collection[HazardKind]) -> None:
        self._ignored = ignored
        self.by_line: dict[Hashable, Finding] = {}

    def add(self, new: Finding) -> None:
        if new.kind not in self._ignored:
            first = self.by_line.setdefault((new.kind, new.op, new.site.phase, new.site.line), new)
            first.modules = list(dict.fromkeys(first.modules + new.modules))
            first.tensors = list(dict.fromkeys(first.tensors + new.tensors))

    def all(self) -> list[Finding]:
        """Returns them as they showed. A near overflow is left out if a real one was found."""
        found = sorted(self.by_line.values(), key=lambda one: one.step)
        overflows = any(one.kind == "non-finite" for one in found)
        return [one for one in found if not (overflows and one.kind == "near-overflow")]


def called(tensor: Tensor, name: Name | None) -> str:
    return name.text if name and name.text else f"{format_of(tensor.dtype).name}{[*tensor.shape]}"
