"""What a worker can run, and what it asks of a runner."""

from collections.abc import Callable
from typing import Literal

from pydantic import AwareDatetime

from opmatrix_core.nouns import Depth, Direction, Dtype, Model, Target
from opmatrix_core.outcomes import Case
from opmatrix_core.workloads import Call

# "oracle" covers all that is not the code under test: making inputs, the reference, comparing.
Stage = Literal["forward", "backward", "oracle"]
# Called before each stage of each case, so that a crash or a hang can be pinned on it.
Watch = Callable[[Case, Stage], None]


class Offer(Model):
    """A target that a device can serve, and the ops that it has there."""

    target: Target
    ops: list[str]
    definitions: str = ""  # a backend's own word for what its files do not show of its build
    # `builds.stamped` fills these in.
    build: str = ""
    installed: AwareDatetime | None = None  # when a file of that build was last written
    judge: str = ""


class Casualty(Model):
    """A case that took its runner down, and must not be run again."""

    case: Case
    stage: Stage
    message: str
    reproduced: bool  # it did so again alone, in a fresh process


class Task(Model):
    """One op in one dtype. It yields a `Result` for each direction."""

    target: Target
    op: str
    dtype: Dtype
    depth: Depth = "standard"
    seed: int = 0
    only: Case | None = None  # run just this case: a replay, or a crash's confirmation
    casualties: list[Casualty] = []
    shuns_host: bool = False  # on a card, compute even the small oracles there
    calls: list[Call] = []  # of a workload: they take the place of the op's samples
    # The cases that standing faults rest on. With `only`: look into a failure, as a whole run does.
    witnesses: dict[Direction, list[Case]] = {}
    seeds: list[int] = []  # the baseline's: a case that fails is tried under these too
