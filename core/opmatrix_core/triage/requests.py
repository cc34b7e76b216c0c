"""What users ask of triage."""

from datetime import date, datetime
from typing import Annotated

from pydantic import Field

from opmatrix_core.jobs import Labels
from opmatrix_core.nouns import Model
from opmatrix_core.requests import Line, Request
from opmatrix_core.triage.groups import ActionKind

Text = Annotated[str, Field(max_length=4000, pattern=r"^[^\x00]*$")]


class Scope(Request):
    """Which results: a job's, a commit's, a pull request's latest or else the main line's."""

    job: Line = ""
    commit: Line = ""
    pull_request: Line = ""
    baseline: Line = ""  # a job or a commit; by default, the main line as it stood before


class GroupRef(Scope):
    id: Line


class ActionRequest(GroupRef):
    kind: ActionKind
    text: Text = ""
    until: date | None = None


class ReplayRequest(GroupRef):
    times: int = Field(default=10, ge=2, le=100)  # on each host


class Run(Model):
    """A job or an upload, as something to triage."""

    id: str
    at: datetime
    labels: Labels
    imported: bool
