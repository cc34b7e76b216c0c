"""What was measured. Nothing here is a verdict: `policy` derives those."""

from typing import Literal

from pydantic import Field

from opmatrix_core.coverage import Coverage
from opmatrix_core.nouns import Direction, Dtype, Model
from opmatrix_core.programs import Program

# The family of an op's own samples. A failure here is `wrong`; in any other, `limited`.
ORDINARY = "ordinary"
# Stands for a family while a reproducer is being recorded. A crash there costs no verdict.
RECORDING = "recording"
MOST_FAILING = 6  # cases of one family that later runs try again
# Words in a stored `Outcome.reason` that policies act on.
OUT_OF_MEMORY = "out of memory"
KILLED = "perhaps for lack of memory"
HUNG = "hung: no progress"


def shortage(reason: str) -> str:
    """What the machine lacked for a case, if anything. That goes before any other reason."""
    if reason == OUT_OF_MEMORY or KILLED in reason:
        return "free memory"
    return "time" if HUNG in reason else ""


class Case(Model):
    """With an op and a dtype, enough to make the same inputs again on the same target."""

    family: str
    variant: str  # which of the family's inputs for this op
    size: float | None = None  # the length, count or scale, in families that have one
    seed: int = 0
    call: str = ""  # `Call.text`, where the inputs are those of a workload's call

    def __str__(self) -> str:
        size = "" if self.size is None else f" at {self.size:g}"
        return f"{self.family} {self.variant}{size}"


# Stands for the cases that a card works on at once. After a crash there, they go one by one.
AHEAD = Case(family=ORDINARY, variant="ahead")


class Witness(Model):
    """The worst element of the worst case."""

    case: Case
    inputs: str  # for people: "bf16[4, 32], 0, int64[4096]"
    tensor: str  # "output 0", "gradient of weight"
    index: list[int]
    got: float
    expected: float
    explained: float  # half a ULP plus the allowances; a policy allows a multiple of it
    strict: bool = False  # only the correctly rounded value will do: an exact op, or a bias
    kernels: list[str] = []  # on a card, those that the case launched: the likeliest culprit first
    program: Program | None = None  # kept for failures that plain torch can reproduce
    operator: str = ""  # the ATen op that goes wrong, where one does so alone: "index_add"


class Onset(Model):
    """Where a family starts to fail."""

    size: float  # the failing size or scale nearest to one that passes
    passes: float  # that passing one
    unit: str  # what `size` counts: "length", "scale", "contributions"


class Point(Model):
    size: float
    excess: float


class Sweep(Model):
    """Present when the family covers every possible input."""

    inputs: int
    correctly_rounded: int


# "ordinary" inputs are the op's own samples. "extreme" ones hold NaN, infinities, halves that
# cancel, or values far larger or smaller than a model's. All others are "realistic".
Rarity = Literal["ordinary", "realistic", "extreme"]


class Harm(Model):
    """How much a fault matters, going by its family's most harmful case."""

    error: float  # the norm of the error over the norm of the result, at most 1
    inputs: Rarity


class Allowed(Model):
    """An allowance without which some cases would not have passed, and the most that it excused."""

    allowance: str  # a key of `allowances.REASONS`
    cases: int
    got: float
    expected: float
    error: float  # at that element, as a share of the expected value


class Outcome(Model):
    """One family's cases for one op, dtype and direction. Each case is in one of four counts."""

    family: str
    judged: int = 0  # compared with the oracle (or compiled, or reported, by the evidence)
    refused: int = 0  # the backend raised, or would not compile
    crashed: int = 0  # fault, abort or hang, reproduced alone in a fresh process
    unjudged: int = 0  # no oracle, random output, out of memory

    refusal: str = ""  # the backend's or the compiler's message
    crash: str = ""
    reason: str = ""  # why cases went unjudged
    stopped: Case | None = None  # the first case that crashed or, failing that, was refused
    stopped_program: Program | None = None  # that case, where plain torch can reproduce it
    no_gradient: bool = False
    waived: bool = False  # its gradient was not to be judged, for `reason`

    # The worst error over half a ULP plus the allowances. Below `policy.FLOOR` it is not refined.
    excess: float = 0
    drift: float = 0  # the worst rounding bias, in ULPs, that honest rounding does not explain
    # Cases that no margin excuses: NaN, shape, an exact op's bits, a reported test that failed.
    mismatched: int = 0
    mismatch: str = ""  # what differed, where a witness does not show it
    ulp: float = 0  # the worst finite error in ULPs
    abs_error: float = 0
    figures: str = Field(default="", pattern=r"^([A-Za-z0-9+/]{16})*$")  # see `figures.pack`
    failing: list[Case] = Field(default_factory=list)  # at full size; its fault stands on these

    allowed: list[Allowed] = Field(default_factory=list)
    harm: Harm | None = None  # of a failure
    traceback: str = ""  # of the refusal, where the code under test is the user's own
    coverage: Coverage | None = None  # of all families. The ordinary outcome holds it.
    witness: Witness | None = None
    option: str = ""  # without which the failing case is right, as in "use_fast_accum=True"
    onset: Onset | None = None
    curve: list[Point] = Field(default_factory=list)  # excess against `axis`, for a plot
    axis: str = ""
    sweep: Sweep | None = None
    repeatable: bool | None = None  # whether cases that ran twice gave the same bits
    remedies: list[str] = Field(default_factory=list)  # each was run on the witness, and fixed it
    notes: list[str] = Field(default_factory=list)


class Skip(Model):
    test: str  # "TestCommon.test_dtypes"; either half may be "*"
    kind: Literal["skip", "xfail"]
    reason: str = ""
    passes: bool | None = None  # whether the test's own comparison passed; None if not tried
    place: str = ""  # as in `Claim`


class Tolerance(Model):
    test: str
    atol: float
    rtol: float
    place: str = ""  # as in `Claim`


class Claim(Model):
    """What a library's own table says of a cell, as evaluated on that target."""

    supported: bool
    place: str = ""  # the file and line that say so, from the root of the library's checkout
    skips: list[Skip] = Field(default_factory=list)
    tolerances: list[Tolerance] = Field(default_factory=list)


class Result(Model):
    """All that one run measured for one op, dtype and direction."""

    op: str
    dtype: Dtype
    direction: Direction
    outcomes: list[Outcome]
    claim: Claim | None = None
