"""Try made-up inputs on an op's reference, to learn whether it takes them and what they cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from opmatrix_core.outcomes import Case
from opmatrix_core.tasks import Watch
from opmatrix_kernels.cases.draws import Drawer
from opmatrix_kernels.cases.growth import Probe
from opmatrix_kernels.cases.spaces.traces import Trace, traced
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.op import Op, Sample
from opmatrix_kernels.oracle import float64

_ASKED = 8  # samples, of which the CPU must take one


@dataclass
class Trials:
    """Each is announced as a case, so that one which takes a runner down is not tried again."""

    op: Op
    own_device: str
    samples: list[Sample]
    seed: int
    watch: Watch
    lethal: set[Case]

    @cached_property
    def device(self) -> str:
        """The CPU, if the reference runs there at all."""
        on_cpu = self.own_device == "cpu" or any(
            self._observed(x, "cpu") for x in self.samples[:_ASKED]
        )
        return "cpu" if on_cpu else self.own_device

    def probe(self, variant: str, make: Callable[[], Sample]) -> Probe | None:
        case = Case(family="growth", variant=variant, seed=self.seed)
        if case not in self.lethal:
            self.watch(case, "oracle")
            with Recoverable():
                return self._observed(make(), self.device)
        return None

    def trace(self, family: str, make: Callable[[Drawer], Sample], on_cpu: bool) -> Trace | None:
        if not any(x.family == "growth" and x.variant.endswith(" spaces") for x in self.lethal):
            self.watch(Case(family="growth", variant=f"{family} spaces", seed=self.seed), "oracle")
            on_cpu = on_cpu or self.device == "cpu"
            # On the CPU there is no context to lose, and so no need to wait for the card.
            with suppress(Exception) if on_cpu else Recoverable():
                sample = make(Drawer("probe", "cpu" if on_cpu else self.own_device))
                return traced(self.op.reference, sample, "cpu" if on_cpu else None)
        return None

    def _observed(self, sample: Sample, device: str) -> Probe | None:
        with Recoverable():
            host = "cpu" if device == "cpu" else None
            run = float64.Reference.of(self.op.reference, sample, host)
            if not run.traits.random and not run.traits.uninitialised:
                produced = sum(output.numel() for output in run.outputs)
                return Probe(sample.size + run.traits.work + produced, produced, run.traits)
        return None
