"""What a runner says to its worker, as one line of JSON each.

The worker sends an empty line, to ask whether it is ready, and then only tasks.
"""

from enum import IntEnum

from opmatrix_core.nouns import Model
from opmatrix_core.outcomes import Result
from opmatrix_core.tasks import Offer


class Role(IntEnum):
    """What a runner is started for."""

    PLAIN = 0
    PROBE = 1  # it asks every backend what it offers
    BLOCKING = 2  # CUDA reports a fault at some later call, unless launches block


class Ready(Model):
    """The first line."""

    offers: list[Offer]
    problems: list[str] = []  # why a backend that is installed offers nothing
    wrong_answers: list[str] = []  # known-answer kernels that the device failed


class Reply(Model):
    """Follows each task. It is empty if the task was interrupted."""

    results: list[Result] = []
    error: str = ""  # the backend raised, and the runner carries on
    fault: str = ""  # the device is unusable, and the runner exits
    foreign: bool = False  # the task is for a target that this runner is not, so it was not run
