"""Show each call to those who look for a kind of hazard."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from opmatrix_core.hazards import HazardKind
from opmatrix_kernels import private
from opmatrix_kernels.devices.errors import Recoverable, first_line
from opmatrix_kernels.scan import sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.hazards.backlog import Backlog
from opmatrix_kernels.scan.hazards.collisions import Collisions
from opmatrix_kernels.scan.hazards.findings import Findings
from opmatrix_kernels.scan.hazards.headroom import Headroom
from opmatrix_kernels.scan.hazards.nonfinite import NonFinite
from opmatrix_kernels.scan.hazards.underflow import Underflow
from opmatrix_kernels.scan.hazards.updates import Updates
from opmatrix_kernels.scan.names import Names
from opmatrix_kernels.scan.sites import Sites


class Lookout:
    """Inf, NaN and large values show in a call's peaks. The other hazards need a close look."""

    def __init__(
        self,
        sites: Sites,
        names: Names,
        ignored: Collection[HazardKind],
        memory: Callable[[torch.device], int],
    ) -> None:
        """`memory` gives the bytes that may be taken on a device."""
        self.findings = findings = Findings(ignored)
        self.errors: Counter[str] = Counter()  # of the scan's own
        self.backlog = Backlog(self, sites, memory)
        self.nonfinite = NonFinite(findings, sites, names, memory)
        self._headroom = Headroom(findings, sites)
        self._underflow = Underflow(findings, sites, names, memory)
        self._updates = Updates(findings, names)
        self._collisions = Collisions(findings, names)
        self._lock = threading.RLock()  # autograd has a thread for each device

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Hides the scan's own work from every mode, and keeps its errors from the program."""
        with self._lock, private.without_modes(), (attempt := Recoverable()):
            yield
        if attempt.error:
            self.errors[first_line(attempt.error)] += 1

    @property
    def following(self) -> bool:
        return self.nonfinite.following or self._headroom.following

    def measure(self, call: Call) -> None:
        """Now, and not by way of the backlog."""
        if call.is_measured:
            call.peaks = sampling.peaks(call.results)
        self.measured(call)

    def measured(self, call: Call) -> None:
        self.nonfinite.see(call)
        self._headroom.see(call)
        self.nonfinite.settle(everything=False)

    def begin(self, call: Call) -> Callable[[], None]:
        """A close look. Call this before the op runs, and what it returns afterwards."""
        if self._updates.heir:  # what it replaces must be free to go
            self.backlog.drain()
        updated = self._updates.begin(call)

        def end() -> None:
            self._underflow.see(call)
            self._collisions.see(call)
            updated()

        return end

    def before_step(self) -> None:
        """The gradients are complete."""
        self.backlog.drain()
        with self.aside():
            self._underflow.review()
            self.nonfinite.settle(everything=True)
            self._headroom.review(self.nonfinite.skips)

    def after_step(self, everything: bool, weights: bool) -> None:
        """The arguments are those of `Updates.review`."""
        self.before_step()
        self.nonfinite.stepped()
        with self.aside():
            self._updates.review(everything, stepped=True, weights=weights)

    def between_passes(self) -> None:
        """Reviews what has been seen, where a program has no optimizer or seldom steps it."""
        self.backlog.drain()
        with self.aside():
            self._underflow.review()
            self._updates.review(everything=True)

    def finish(self) -> None:
        self.before_step()
        with self.aside():
            self.nonfinite.finish()
            self._updates.review(everything=True)
