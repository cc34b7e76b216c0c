"""One target's faulty cells, by cause."""

from collections.abc import Sequence
from typing import NamedTuple

from fastapi import APIRouter, Response

from opmatrix_core import faults, reasons, spelling, triggers, workloads
from opmatrix_core.answers import in_order
from opmatrix_core.cells import Cell
from opmatrix_core.coverage import CallResult
from opmatrix_core.matrix import LARGEST_PAGE, Mark, MatrixQuery
from opmatrix_core.nouns import Evidence, Target, Verdict
from opmatrix_core.outcomes import Harm
from opmatrix_core.policy import Policy
from opmatrix_core.triggers import Trigger
from opmatrix_core.workloads import results
from opmatrix_service.http.access import READ, Stored
from opmatrix_service.pages.links import Served
from opmatrix_service.pages.views.filters import Filters
from opmatrix_service.pages.visit import Visiting, takes
from opmatrix_service.queries import matrix

router = APIRouter(dependencies=[READ])

FAULTY = [verdict for verdict in Verdict if verdict.faulty]

Place = tuple[str, str, str]  # an op, a dtype and a direction


class Explained(NamedTuple):
    fault: faults.Fault
    reason: str  # of its most harmful cell
    harm: Harm | None  # where it was measured
    kernels: list[str]  # the likeliest culprit in each cell
    workloads: dict[CallResult, list[str]]  # the shipped ones that call its ops


@router.get("/faults", dependencies=takes(MatrixQuery, also=["on"]))
def faults_page(visit: Visiting, store: Stored) -> Response:
    """`on` is the key of the target on show."""
    query = visit.read(MatrixQuery)
    policy = spelling.policy(query.policy)
    everything = {"verdict": query.verdict or FAULTY, "limit": LARGEST_PAGE, "offset": 0}
    found = matrix.matrix(store, faulty := query.model_copy(update=everything))
    marks: dict[Target, dict[Place, Mark]] = {}
    for row in found.rows:
        for mark in row.cells:
            if mark.verdict.faulty and not (query.hide_extreme and mark.extreme):
                its_own = marks.setdefault(found.targets[mark.target], {})
                its_own[row.op, row.dtype, mark.direction] = mark
    targets = sorted(marks, key=_likeliest_wanted)
    target = min(targets, key=lambda t: t.key != visit.fields.get("on"), default=None)
    groups = {}
    if target:
        whole = matrix.each_cell(store, faulty.model_copy(update={"target": [target.key]}))
        groups = _grouped({at: c for c in whole if (at := _place(c)) in marks[target]}, policy)
    if query.hide_extreme:
        groups.pop(Trigger.EXTREME, None)
    return visit.page(
        "faults",
        site=Served.of(query, back=visit.here()),
        query=query,
        filters=Filters(store, query),
        untested=found.untested,
        elsewhere=False,
        marks={one: list(marks[one].values()) for one in targets},
        target=target,
        groups=groups,
    )


def _likeliest_wanted(target: Target) -> tuple[object, ...]:
    return target.evidence is not Evidence.RAN, target.arch == "cpu", in_order(target)


def _place(one: Cell | faults.Member) -> Place:
    return one.op, one.dtype, one.direction


def _grouped(cells: dict[Place, Cell], policy: Policy) -> dict[Trigger, list[Explained]]:
    groups: dict[Trigger, list[Explained]] = {}
    for fault in faults.group(cells.values(), policy):
        own = [cells[_place(member)] for member in fault.members]
        groups.setdefault(triggers.of(fault), []).append(_explained(fault, own, policy))
    return groups


def _explained(fault: faults.Fault, own: Sequence[Cell], policy: Policy) -> Explained:
    """`own` are its members' cells."""
    worst = next(o for o in own[0].outcomes if o.family == fault.members[0].family)
    kernels = (name for one in fault.members if one.witness for name in one.witness.kernels[:1])
    met = {name: results.worst(load, own) for name, load in workloads.shipped().items()}
    return Explained(
        fault,
        reasons.of_outcome(worst, policy),
        reasons.measured_harm(own[0].outcomes, fault.harm),
        list(dict.fromkeys(kernels)),
        {
            result: names
            for result in results.WORST_FIRST
            if (names := [name for name in met if met[name] == result])
        },
    )
