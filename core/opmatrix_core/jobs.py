"""A job: what was asked for, and how far it has come."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field

from opmatrix_core.nouns import Depth, Dtype, Model, Target
from opmatrix_core.outcomes import Case
from opmatrix_core.phrases import counted
from opmatrix_core.requests import Line, Names, Request
from opmatrix_core.workloads import Workload

MAIN_BRANCHES = ("", "main", "master", "trunk")
# How many unfinished jobs a view of the fleet looks at, since each costs several queries.
OPEN_JOBS = 200


JobState = Literal["waiting", "queued", "running", "finished", "cancelled"]


def pull_request_spellings(text: str) -> list[str]:
    """People write both 7 and #7, in labels and in questions."""
    return [number := text.removeprefix("#") or text, f"#{number}"]


class Labels(Request):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    commit: Line = ""
    branch: Line = ""
    pull_request: Line = ""
    run_url: Line = ""

    @property
    def mainline(self) -> bool:
        return not self.pull_request and self.branch in MAIN_BRANCHES


class JobRequest(Request):
    """Names may be spelt as people type them. An empty selector admits every target."""

    ops: Names = ["*"]  # names or globs
    dtypes: Names = ["bf16"]
    archs: Names = []
    cuda: Names = []  # "12" admits 12.1 and 12.9
    backends: Names = []  # eager torch, unless `targets` is given
    backend_versions: Names = []
    targets: Names = []  # exact `Target.key`s
    depth: Depth = "standard"
    seed: int = Field(default=0, ge=0, lt=2**31)
    # Higher runs first. By default a job of a few ops gets 10, and a sweep 0.
    priority: int | None = Field(default=None, ge=-1000, le=1000)
    labels: Labels = Labels()
    idempotency_key: Line = ""  # sending the same request again gives the same job
    only: Case | None = None  # a replay of one case, which never counts as a current result
    # Judge these calls alone, each in its own dtype. Such results never count as current either.
    workload: Workload | None = None
    host: Line = ""  # run on this host alone
    reuse: bool = False  # take earlier results where target, build and judge are unchanged


class Abandoned(Model):
    """An op that was given up on, and has no result in this job."""

    target: Target
    op: str
    dtype: Dtype
    reason: str


class Job(Model):
    """Counts are of tasks: one op in one dtype on one target."""

    id: str
    state: JobState  # "waiting": no online worker can take any of what is left
    request: JobRequest  # with names in their usual spelling
    priority: int
    created: datetime
    started: datetime | None = None
    ended: datetime | None = None
    targets: list[Target] = []
    total: int = 0
    done: int = 0  # the reused and the abandoned among them
    reused: int = 0
    abandoned: list[Abandoned] = []
    seconds_left: float | None = None
    waiting: str = ""  # which worker is missing, in a sentence
    notes: list[str] = []

    @property
    def over(self) -> bool:
        return self.state in ("finished", "cancelled")

    @property
    def standing(self) -> str:
        """The state to show. People would take "finished" to mean that every task has a result."""
        if self.state == "finished" and self.abandoned:
            return "failed" if len(self.abandoned) == self.total else "incomplete"
        return self.state

    @property
    def tally(self) -> str:
        """Such as "3 of 4 tasks". One that was given up is not among the three."""
        ran = self.done - len(self.abandoned)
        return f"{ran:,} of {counted(self.total, 'task')}"


def by_wait(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """Groups the waiting jobs by what they wait for. It looks at the first `OPEN_JOBS`."""
    waiting: dict[str, list[Job]] = {}
    for job in jobs[:OPEN_JOBS]:
        if job.waiting:
            waiting.setdefault(job.waiting, []).append(job)
    return waiting


class JobRef(Request):
    id: Line  # any unambiguous start of it


class JobQuery(Request):
    active: bool = False  # only jobs that are not over
    replays: bool = False  # also replays, of which triage makes many
    commit: Line = ""
    branch: Line = ""
    pull_request: Line = ""
    limit: int = Field(default=20, ge=1, le=500)
    offset: int = Field(default=0, ge=0, lt=2**31)
