"""What one case showed in one direction."""

from dataclasses import dataclass, field
from enum import Enum, auto

from opmatrix_core.outcomes import OUT_OF_MEMORY
from opmatrix_core.policy import DEFAULT

RANDOM = "random output"


class Status(Enum):
    JUDGED = auto()
    REFUSED = auto()
    CRASHED = auto()
    UNJUDGED = auto()
    NO_GRADIENT = auto()
    INVALID = auto()  # float64 refuses these inputs too
    SKIPPED = auto()  # nothing to compare, or an adapter cannot express the case


@dataclass(frozen=True)
class Element:
    position: int  # among the outputs, or among the differentiable inputs
    index: list[int]
    got: float
    expected: float
    explained: float
    strict: bool = False


@dataclass(frozen=True)
class Excused:
    """The element that an allowance made the most difference to."""

    got: float
    expected: float
    error: float  # as a share of the expected value


@dataclass
class Measurement:
    """The figures are those of `Outcome`."""

    status: Status
    message: str = ""
    mismatch: str = ""
    excess: float = 0
    ulp: float = 0
    abs_error: float = 0
    inputs: str = ""  # their shapes and options, by which another run knows the same case
    elements: int = 0
    inexact: int = 0
    worst: Element | None = None  # kept where the excess is above the policies' floor
    # For each tensor with enough rounded elements, the bias that nothing honest explains.
    biases: dict[int, float] = field(default_factory=dict)
    biased: Element | None = None  # an element that shows the bias
    needed: dict[str, Excused] = field(default_factory=dict)  # by the name of the allowance
    harm: float = 0  # of a failure: `Harm.error`
    extreme: bool = False  # its inputs were, or the value that is wrong
    traceback: str = ""
    empty: bool = False  # an input, or all of the output, has no elements
    exact: bool = False  # the reference only moves or compares

    @property
    def failed(self) -> bool:
        return bool(self.mismatch) or self.excess > DEFAULT.margin

    @property
    def starved(self) -> bool:
        return self.message == OUT_OF_MEMORY
