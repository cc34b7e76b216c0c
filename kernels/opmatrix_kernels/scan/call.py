"""One call that a program made."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opmatrix_kernels.op import Sample
from opmatrix_kernels.scan.routines import Routine
from opmatrix_kernels.scan.sampling import SHORT_RANGE
from opmatrix_kernels.scan.sites import Site


@dataclass(slots=True, eq=False)
class Call:
    op: Routine
    sample: Sample
    site: Site
    step: int  # from 1. Each optimizer step ends one.
    returned: Any = None
    results: list[Tensor] = field(default_factory=list)  # the floating ones
    peaks: list[float] | None = None  # of the results, where they were measured
    # The arguments as they were, where the call overwrites some and copies were made.
    before: Sample | None = None
    memory: int = 0  # that those copies were cut to
    random_state: Tensor | None = None  # of its card, where it drops out attention
    spoilt: bool = False  # its inputs hold an earlier call's inf or NaN, which is no mask

    @property
    def is_measured(self) -> bool:
        """Whether finite operands may have given it large results, or inf or NaN."""
        op, results = self.op, self.results
        return bool(results) and op.grows and (not op.tame or results[0].dtype in SHORT_RANGE)
