"""A cell: the results of one op, dtype and direction on one target, and where they came from."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime

from pydantic import AliasChoices, AwareDatetime, Field, field_validator

from opmatrix_core.jobs import Labels
from opmatrix_core.nouns import Depth, Direction, Evidence, Model, Target
from opmatrix_core.outcomes import Outcome, Result
from opmatrix_core.policy import DEFAULT, Judgement, Policy, judge
from opmatrix_core.requests import Line, Names, Request, listed

NO_GRADIENT_NEEDED = "None of the workload's calls of this op has a gradient."


class Provenance(Model):
    job: Line  # a job's id, or an imported report's
    at: AwareDatetime
    host: Line = ""
    worker: Line = ""
    depth: Depth = "standard"
    seed: int = 0
    labels: Labels = Labels()
    # Digests of the library's code and of the judge's. Results of release 0.1 have no build, and
    # their judge under another name.
    build: Line = ""
    judge: Line = Field(default="", validation_alias=AliasChoices("judge", "definitions"))
    installed: AwareDatetime | None = None  # when a file of the build was last written
    # When the build and the commit were first run. That is their order, however often they run.
    build_since: AwareDatetime | None = None
    commit_since: AwareDatetime | None = None
    stated_at: AwareDatetime | None = None  # by its host's clock, where that lay in the future
    replay: bool = False  # of a single case
    workload: bool = False  # of a workload's calls alone
    suspect: bool = False  # its card failed the known-answer kernels afterwards
    shipped: bool = False  # it came with the package
    reused_from: Line = ""  # the job that measured it, where this one did not

    def no_later_than(self, now: datetime) -> "Provenance":
        """A result from the future would outlast every true one."""
        times = {name: getattr(self, name) for name in ("at", "build_since", "commit_since")}
        changes = {name: now for name, time in times.items() if time and time > now}
        if "at" in changes:
            changes["stated_at"] = self.stated_at or self.at
        return self.model_copy(update=changes) if changes else self


class Cell(Result):
    """One run's result or, for a current cell, the standing outcome of each family.

    A current cell has the provenance of the latest run that it rests on.
    """

    target: Target
    provenance: Provenance
    # By family, the `id` of the run's cell where that is another.
    sources: dict[str, str] = Field(default_factory=dict)

    @property
    def id(self) -> str:
        """Identifies this result, and is the same in every store."""
        return self._digest(self.provenance.host)

    @property
    def fingerprint(self) -> str:
        """An id that an anonymous export keeps, so importing a result twice changes nothing."""
        return self._digest("")

    def judge(self, policy: Policy = DEFAULT) -> Judgement:
        said = judge(self.outcomes, self.target.evidence, policy)
        if said.no_gradient and self.provenance.workload:
            return said.model_copy(update={"summary": NO_GRADIENT_NEEDED})
        return said

    def outcomes_of(self, families: Iterable[str]) -> list[Outcome]:
        """Returns the outcomes of these families, in the order given."""
        return [outcome for name in families for outcome in self.outcomes if outcome.family == name]

    @property
    def has_scripts(self) -> bool:
        """Whether its faults can be run again, as a compiler's or another CI's cannot."""
        return self.target.evidence is Evidence.RAN

    def witness_id(self, family: str) -> str:
        """What `opmatrix repro` takes."""
        return f"{(self.sources.get(family) or self.id)[:10]}-{family}"

    def _digest(self, host: str) -> str:
        origin = self.provenance
        when = (origin.stated_at or origin.at).astimezone(UTC).isoformat()
        parts = (self.target.key, self.op, self.dtype, self.direction, origin.job, host, when)
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:24]


class Where(Request):
    """Which cells. Names may be spelt as people type them; an empty field admits everything."""

    op: Names = []  # names or globs
    dtype: Names = []
    direction: Direction | None = None
    arch: Names = []
    cuda: Names = []
    backend: Names = []
    backend_version: Names = []
    target: Names = []  # exact `Target.key`s

    @field_validator(
        "dtype",
        "arch",
        "cuda",
        "backend",
        "backend_version",
        "target",
        "verdict",
        mode="before",
        check_fields=False,
    )
    @classmethod
    def _with_commas(cls, value: object) -> object:
        """An op's own name may hold a comma, so those are split where the names are known."""
        if isinstance(value, list):
            return listed(map(str, value)) or value
        return value


class CellQuery(Where):
    job: Line = ""  # that job's cells, in place of the current ones


class HistoryQuery(Where):
    """Every run's cells, newest first."""

    limit: int = Field(default=100, ge=1, le=2000)


class WitnessRef(Request):
    id: Line


class Exhibit(Model):
    """An outcome with its witness's program, which lists of cells leave out."""

    id: str
    cell: Cell
    outcome: Outcome
