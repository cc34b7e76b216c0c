"""What workers and the service say to each other.

Every call is a POST under /api/v1/ with a worker's token, and is safe to repeat:

    workers                     Registration -> Standing
    workers/{id}/heartbeat      Heartbeat    -> Standing      404: register again
                                                              ?wait=S: answer once there is work
    workers/{id}/quarantine     Quarantine   -> Standing
    workers/{id}/leases         (no body)    -> Lease | null  ?job=ID: of that job alone
    leases/{id}/results         Delivery     -> LeaseStatus
    leases/{id}/release         (no body)    -> LeaseStatus   counts as no attempt

The database is the truth. The broker holds one Celery task for each queued shard, and the task
leases whichever is the most urgent. So a message that is lost or sent twice does no harm.
"""

import uuid
from datetime import datetime
from typing import Any, Literal

from pydantic import Field, field_validator

from opmatrix_core.nouns import Dtype, Model, Target, digest
from opmatrix_core.outcomes import Result
from opmatrix_core.requests import Line
from opmatrix_core.tasks import Offer, Task

SHARD_TASK = "opmatrix.shard"
LONGEST_NAME = 500  # of an op, or of a part of a target
CANNOT_START = "Its runners cannot start: "

# A broker that is frozen must fail like one that is down.
BROKER_OPTIONS = {"socket_timeout": 3, "socket_connect_timeout": 3}


def shard_message() -> dict[str, Any]:
    """A call of the task, which takes no arguments, in version 2 of Celery's protocol."""
    named = {"task": SHARD_TASK, "id": str(uuid.uuid4()), "argsrepr": "()", "kwargsrepr": "{}"}
    return {
        "body": "[[], {}, {}]",
        "content_type": "application/json",
        "content_encoding": "utf-8",
        "headers": {"lang": "py", **named},
    }


def queue_of(target: Target, build: str, judge: str, host: str = "") -> str:
    """Every worker on a queue can take its shards, so each build and each named host has one."""
    who = digest(f"{target.key} {build} {judge} {host}")
    return f"opmatrix.{target.arch}.{target.backend}.{who}"


def cannot_start(why: str) -> str:
    """The reason for a quarantine that casts no doubt on results, and ends when runners start."""
    return CANNOT_START + why


class Registration(Model):
    """One device, after it has passed or failed its known-answer kernels."""

    host: Line
    device: Line  # "cpu", "cuda:0": unique among the workers of a host
    boot: Line  # random for each start. A new one frees the leases of the last at once.
    slots: int = Field(default=1, ge=1, le=1024)  # how many leases it runs at a time
    offers: list[Offer] = Field(max_length=1000)
    fault: str = ""  # a known answer that it got wrong, or `cannot_start`; quarantines it

    @field_validator("offers")
    @classmethod
    def _names_are_lines(cls, offers: list[Offer]) -> list[Offer]:
        for offer in offers:
            for name in (*offer.ops, *offer.target.model_dump().values()):
                if len(name.encode()) > LONGEST_NAME or not name.isprintable():
                    raise ValueError(f"a name is one line of up to {LONGEST_NAME} bytes")
        return offers

    @property
    def id(self) -> str:
        return digest(f"{self.host}\n{self.device}")

    @property
    def queues(self) -> list[str]:
        return [
            queue_of(o.target, o.build, o.judge, host)
            for o in self.offers
            for host in ("", self.host)
        ]


class Heartbeat(Model):
    """Due every third of `Standing.lease_seconds`."""

    boot: Line = ""  # as registered, so that a namesake that has registered since is noticed
    leases: list[Line] = Field(default=[], max_length=1024)  # those to renew
    checked: bool = False  # it has just passed its known-answer kernels again
    leaving: bool = False  # it is stopping: its leases go back, and it is offline at once


class Quarantine(Model):
    reason: str


class Standing(Model):
    id: str
    lease_seconds: float
    waiting: bool  # there is work for it, whether or not a message got through
    quarantine: str = ""  # why it gets no work
    gone: list[str] = []  # of `Heartbeat.leases`, those to stop: cancelled, expired or finished


class Lease(Model):
    """A shard: tasks for one target, longest first. Delivering the last one ends the lease."""

    id: str
    job: str
    tasks: list[Task]
    seconds: float  # it expires unless renewed within this; a delivery renews it too
    attempt: int = 1


class Finished(Model):
    """One task's results, one for each direction."""

    op: str
    dtype: Dtype
    results: list[Result] = Field(max_length=2)
    seconds: float = Field(ge=0, allow_inf_nan=False)
    error: str = ""  # with no results: why the task could not be run. The job reports it.


class Delivery(Model):
    tasks: list[Finished]


class LeaseStatus(Model):
    """On anything but "held", stop working on the lease and ask for another."""

    state: Literal["held", "finished", "cancelled", "lost"]


class Worker(Model):
    """A registered device, as users see it."""

    id: str
    host: str
    device: str
    slots: int
    targets: list[Target]
    online: bool
    seen: datetime
    leases: int
    quarantine: str = ""
    judge: str = ""  # `judges.is_old` tells whether it runs another opmatrix than this one


class Backlog(Model):
    target: Target
    queued: int  # shards
    running: int
    workers: int  # online, and not quarantined


class Fleet(Model):
    workers: list[Worker]
    queue: list[Backlog]


class WorkerRef(Model):
    id: Line
