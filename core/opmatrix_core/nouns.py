"""The words that every package shares: dtypes, directions, verdicts and targets."""

import hashlib
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict

from opmatrix_core.formats import DTYPES as DTYPES
from opmatrix_core.formats import Dtype as Dtype

Device = Literal["cuda", "cpu"]
Direction = Literal["forward", "backward"]
Depth = Literal["quick", "standard", "exhaustive"]

DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")
DEPTHS: tuple[Depth, ...] = ("quick", "standard", "exhaustive")


class Model(BaseModel):
    """A value that can be stored and sent as strict JSON, infinities and NaN included."""

    # Building schemas on first use keeps a query's start-up short.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


def digest(text: str) -> str:
    """A short, stable name for `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class Verdict(StrEnum):
    """Listed worst first."""

    CRASHED = "crashed"
    WRONG = "wrong"
    LIMITED = "limited"
    UNSUPPORTED = "unsupported"
    INCONCLUSIVE = "inconclusive"
    UNTESTED = "untested"
    VALID = "valid"

    @property
    def rank(self) -> int:
        """Sorts problems first."""
        return list(Verdict).index(self)

    @property
    def faulty(self) -> bool:
        """The op ran and misbehaved, as opposed to refusing or going unjudged."""
        return self in (Verdict.CRASHED, Verdict.WRONG, Verdict.LIMITED)


class Evidence(StrEnum):
    """How a result is known, strongest first. Only `RAN` can give `valid`."""

    RAN = "ran"
    PTX = "ran from PTX"
    COMPILED = "compiled"
    REPORTED = "reported"


class Target(Model):
    """Where code ran, or what it was compiled for. Results of two targets are never merged."""

    arch: str  # "sm_90" or "cpu"
    card: str = ""  # the GPU or CPU model; empty where nothing ran
    driver: str = ""
    cuda: str = ""  # "13.0"; empty on a CPU
    backend: str = "torch"
    backend_version: str = ""
    evidence: Evidence = Evidence.RAN
    settings: str = ""  # those that change results, where they are not the defaults

    @property
    def key(self) -> str:
        # Stored rows refer to this, so the fields that go into it are spelled out.
        parts = (self.arch, self.card, self.driver, self.cuda, self.backend, self.backend_version)
        return digest("\n".join((*parts, self.evidence, *filter(None, [self.settings]))))

    @property
    def device(self) -> Device:
        return "cpu" if self.arch == "cpu" else "cuda"

    def __str__(self) -> str:
        cuda = f"CUDA {self.cuda}" if self.cuda else ""
        parts = (self.card, cuda, f"{self.backend} {self.backend_version}".strip(), self.settings)
        return f"{self.arch} ({self.evidence}: {', '.join(filter(None, parts))})"
