"""Tests that another CI ran."""

import re
from dataclasses import dataclass
from typing import Literal

from opmatrix_core.jobs import Labels
from opmatrix_core.nouns import Model
from opmatrix_core.requests import Line

MAX_UPLOAD = 64 * 2**20
MAX_FILES = 10_000
MAX_TESTS = 1_000_000

REFUSAL = re.compile(r"(\"\w+\" )?not implemented for '\w+'")

Status = Literal["passed", "failed", "skipped"]


@dataclass(slots=True)
class ReportedTest:
    """One test, however many attempts it took. A report can hold a million of these."""

    suite: str  # the class or module
    name: str
    status: Status
    message: str = ""
    detail: str = ""  # the end of the traceback
    host: str = ""
    attempts: int = 1  # those that passed or failed
    failures: int = 0  # attempts that failed

    @property
    def title(self) -> str:
        return f"{self.suite}::{self.name}" if self.suite else self.name


class Upload(Labels):
    """Where the tests ran. A report does not say, so its uploader does."""

    arch: Line
    cuda: Line = ""
    backend: Line = "torch"
    backend_version: Line = ""


class Imported(Model):
    """What an upload held. The counts are the same when it has been uploaded before."""

    passed: int
    failed: int
    skipped: int
    flaky: int  # among the passed: those that failed first
    cells: int  # those that gained evidence
    files: int
    duplicates: int  # files that were already stored, and so changed nothing
    ignored: list[str]  # XML files of other kinds, and those with no element
    job: str  # what `opmatrix triage --job` takes


def has_suffix(path: str, *suffixes: str) -> bool:
    # macOS adds a binary `._name` beside each file that it zips or copies.
    name = path.rpartition("/")[2].lower()
    return name.endswith(suffixes) and not name.startswith("._")
