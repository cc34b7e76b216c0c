"""All that a page shows of one cell's own results."""

from collections.abc import Callable
from typing import NamedTuple

from opmatrix_core import reasons, repro
from opmatrix_core.answers import Finding, finding
from opmatrix_core.cells import Cell, Exhibit
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import Evidence
from opmatrix_core.outcomes import ORDINARY, Harm, Outcome
from opmatrix_core.policy import Policy
from opmatrix_service.pages.plot import Plot, plot
from opmatrix_service.pages.strips import Strips, strips


class Shown(NamedTuple):
    cell: Cell
    found: Finding
    outcomes: list[Outcome]  # failing families first
    plots: list[tuple[Outcome, Plot]]
    script: str
    no_script: str  # why there is none

    @property
    def harm(self) -> Harm | None:
        return reasons.measured_harm(self.outcomes, self.found.harm)

    @property
    def strips(self) -> Strips | None:
        return strips(self.found.coverage) if self.found.coverage else None

    @property
    def measured(self) -> bool:
        """Whether there are values behind its counts."""
        return self.cell.target.evidence in (Evidence.RAN, Evidence.PTX)


def show(cell: Cell, policy: Policy, witness: Callable[[str], Exhibit]) -> Shown:
    """`witness` fetches the program that lists of cells leave out."""
    found = finding(cell, policy)
    failing = cell.outcomes_of(found.failing)
    others = [o for o in cell.outcomes if o.family not in found.failing]
    others.sort(key=lambda outcome: (outcome.family != ORDINARY, outcome.family))
    fullest = sorted(others, key=lambda outcome: -len(outcome.curve))[:1]
    plots = _plots(failing or fullest, policy)  # under a fault, a curve that passes would mislead
    script = no_script = ""
    try:
        if found.repro:
            exhibit = witness(found.repro)
            script = repro.of(exhibit.cell, exhibit.outcome)
    except OpmatrixError as error:
        no_script = str(error)
    return Shown(cell, found, failing + others, plots, script, no_script)


def _plots(outcomes: list[Outcome], policy: Policy) -> list[tuple[Outcome, Plot]]:
    return [(o, drawn) for o in outcomes if (drawn := plot(o.curve, policy.margin))]
