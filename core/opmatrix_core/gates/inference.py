"""The gate of one op, dtype and direction: its condition, its evidence and its gaps."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from opmatrix_core.cells import Cell
from opmatrix_core.gates import wording
from opmatrix_core.gates.boundaries import Boundary, best_run, edges
from opmatrix_core.gates.conditions import AXES, Axis, Condition, Point, locate
from opmatrix_core.gates.fitting import fit
from opmatrix_core.jobs import JobRequest
from opmatrix_core.nouns import Device, Direction, Dtype, Evidence, Model, Target, Verdict
from opmatrix_core.policy import DEFAULT, Judgement, Policy
from opmatrix_core.requests import Line, Request

Works = Literal["valid", "runs"]

_UNKNOWN = "unknown, since no result shows it working or failing"
_NO_GRADIENT = "does not apply, since the op has no gradient"


class GateQuery(Request):
    op: Line
    dtype: Line = "bf16"
    direction: Direction = "forward"
    backend: Line = ""  # eager torch, or the one backend that has the op
    works: Works | None = None  # `valid`, unless nothing ran natively and so nothing can be
    device: Device | None = None  # GPUs, unless only the CPU has results
    shipped: bool = True  # whether shipped results fill in for archs that have none
    policy: Line = DEFAULT.name


class Subject(Model):
    op: str
    dtype: Dtype
    direction: Direction
    backend: str


class Observation(Model):
    target: Target
    verdict: Verdict
    summary: str
    works: bool | None  # None: unknown, and counted on neither side
    shipped: bool = False


class Run(Model):
    """A run that is worth making."""

    where: str
    offered: bool  # by a worker of this fleet
    job: JobRequest


class Gate(Subject):
    works: Works
    device: Device
    policy: str
    prose: str
    # With no result on either side there is no condition, and no code.
    condition: Condition | None = None
    python: str | None = None
    python_setup: str = ""
    pytest: str | None = None
    c: str | None = None
    exceptions: list[Target] = []  # they fail, though the thresholds let them in
    conflicts: list[Target] = []  # they work, but a target with the same SM and versions fails
    alternatives: list[str] = []  # as simple, and as true to the results
    boundaries: list[Boundary] = []
    next: Run | None = None
    evidence: dict[Evidence, int] = {}  # the targets that it rests on
    observations: list[Observation] = []
    shipped: bool = False
    notes: list[str] = []


def infer(
    subject: Subject,
    cells: Sequence[Cell],
    works: Works | None = None,
    device: Device | None = None,
    policy: Policy = DEFAULT,
    offered: Sequence[Target] = (),
) -> Gate:
    """`cells` are the subject's current ones, and `offered` the targets that could run it now."""
    device = device or ("cpu" if {cell.target.device for cell in cells} == {"cpu"} else "cuda")
    notes = [
        f"Not part of this gate: {cell.judge(policy).verdict} on {cell.target}."
        for cell in cells
        if device == "cuda" and cell.target.device == "cpu"
    ]
    cells = sorted((c for c in cells if c.target.device == device), key=_oldest_first)
    if works is None and cells and all(cell.target.evidence != Evidence.RAN for cell in cells):
        works = "runs"
        notes.append(
            "Nothing ran natively, so this is where it builds or runs, not where it is valid."
        )
    works = works or "valid"

    sides = _Sides(cells, works, policy)
    gate = Gate(
        **subject.model_dump(),
        works=works,
        device=device,
        policy=policy.name,
        prose=_NO_GRADIENT if _has_no_gradient(cells) else _UNKNOWN,
        observations=sides.observations,
        shipped=any(cell.provenance.shipped for cell in cells),
    )
    if works == "valid" and any(o.works is None for o in sides.observations):
        loose = _Sides(cells, "runs", policy)
        if loose.working and loose.fits[:1] != sides.fits[:1]:
            where = wording.prose(loose.fits[0], subject.backend)
            notes.append(
                f"It builds or runs, with its values not always known (--works runs): {where}."
            )
    gate = gate.model_copy(update={"notes": notes})
    if not sides.fits:
        return gate
    tried = {cell.target.key for cell in cells}
    untried = [t for t in offered if t.device == device and t.key not in tried]
    # Compiling can show that an op fails, but never that it is valid.
    able = [t for t in untried if works == "runs" or t.evidence == Evidence.RAN]
    return _fitted(gate, sides, able)


class _Sides:
    """The results as points that work and points that fail."""

    def __init__(self, cells: Sequence[Cell], works: Works, policy: Policy) -> None:
        observations = [_observe(cell, works, policy) for cell in cells]
        located = [locate(o.target) for o in observations if o.works is not None]
        self.axes: list[Axis] = [axis for axis in AXES if any(axis in p for p in located)]
        self.observations = [
            o if self.point(o.target) is not None else _unplaced(o) for o in observations
        ]
        self.failing = self._points(False)
        # No condition can part two targets at one point, so the failure decides.
        self.working = [point for point in self._points(True) if point not in self.failing]
        decided = self.working or self.failing
        self.fits = fit(self.working, self.failing, self.axes) if decided else []

    def point(self, target: Target) -> Point | None:
        point = locate(target)
        return {axis: point[axis] for axis in self.axes} if set(self.axes) <= set(point) else None

    def targets(self, works: bool) -> list[tuple[Target, Point]]:
        return [
            (o.target, self.point(o.target) or {}) for o in self.observations if o.works is works
        ]

    def _points(self, works: bool) -> list[Point]:
        return list({tuple(p.values()): p for _, p in self.targets(works)}.values())


def _fitted(gate: Gate, sides: _Sides, offered: Sequence[Target]) -> Gate:
    condition, *alternatives = sides.fits
    found = edges(condition, sides.working, sides.failing)
    seen = [*sides.working, *sides.failing]
    placed = [(point, target) for target in offered if (point := sides.point(target))]
    best = best_run(condition, alternatives, found, seen, [point for point, _ in placed])
    prose = wording.prose(condition, gate.backend)
    thresholds = Condition(terms=condition.terms)
    reason = f"{gate.op}, {gate.dtype} {gate.direction}, works: {prose}"
    # Naming an axis that never mattered would only rule out machines that could help.
    mattered = {"sm"} | {bound.axis for each in sides.fits for bound in each.bounds}
    run = None
    if best:
        target = next((target for point, target in placed if point == best), None)
        run = _run(gate, {axis: best[axis] for axis in best if axis in mattered}, target)
    fitted = {
        "prose": prose,
        "condition": condition,
        "python": wording.python(condition),
        "python_setup": wording.python_setup(condition, gate.backend),
        "pytest": wording.skipif(condition, reason),
        "c": wording.c(condition, gate.backend, seen),
        "exceptions": [t for t, point in sides.targets(False) if thresholds.holds(point)],
        "conflicts": [t for t, point in sides.targets(True) if point in sides.failing],
        "alternatives": [wording.prose(other, gate.backend) for other in alternatives],
        "boundaries": [edge.boundary for edge in found],
        "next": run,
        "evidence": dict(
            Counter(o.target.evidence for o in sides.observations if o.works is not None)
        ),
    }
    return gate.model_copy(update=fitted)


def _run(gate: Gate, point: Point, target: Target | None) -> Run:
    job = JobRequest(ops=[gate.op], dtypes=[gate.dtype], backends=[gate.backend])
    if target:
        job = job.model_copy(update={"targets": [target.key]})
        return Run(where=str(target), offered=True, job=job)
    values = {axis: str(value) for axis, value in point.items()}
    selectors = {
        "archs": [f"sm_{values['sm']}" if "sm" in values else "cpu"],
        "cuda": [values["cuda"]] if "cuda" in values else [],
        "backend_versions": [values["version"]] if "version" in values else [],
    }
    where = ", ".join(wording.label(axis, value, gate.backend) for axis, value in values.items())
    return Run(where=where, offered=False, job=job.model_copy(update=selectors))


def _observe(cell: Cell, works: Works, policy: Policy) -> Observation:
    judgement = cell.judge(policy)
    return Observation(
        target=cell.target,
        verdict=judgement.verdict,
        summary=judgement.summary,
        works=_works(judgement, works),
        shipped=cell.provenance.shipped,
    )


def _works(judgement: Judgement, works: Works) -> bool | None:
    if judgement.no_gradient:
        return None
    if works == "runs":
        return judgement.runs
    if judgement.verdict in (Verdict.INCONCLUSIVE, Verdict.UNTESTED):
        return None
    return judgement.verdict is Verdict.VALID


def _has_no_gradient(cells: Sequence[Cell]) -> bool:
    return bool(cells) and all(cell.judge().no_gradient for cell in cells)


def _unplaced(observation: Observation) -> Observation:
    summary = f"{observation.summary} Left out: its SM or a version is not recorded."
    return observation.model_copy(update={"works": None, "summary": summary})


def _oldest_first(cell: Cell) -> list[tuple[int, ...]]:
    point = locate(cell.target)
    return [point[axis].release if axis in point else () for axis in AXES]
