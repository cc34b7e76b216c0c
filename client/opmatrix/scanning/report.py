"""What a scan found."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pydantic import computed_field

from opmatrix.notebook import Shown
from opmatrix.output import one_line
from opmatrix.scanning import files
from opmatrix_core.hazards import HazardKind
from opmatrix_core.nouns import Direction, Dtype, Model, Target, Verdict
from opmatrix_core.phrases import counted, first_few
from opmatrix_kernels.scan.sites import Line, Phase

ENOUGH = 0.9  # of the arithmetic, that must be judged for `valid`
_BLOCKING = (Verdict.CRASHED, Verdict.WRONG, Verdict.UNSUPPORTED)
_RANKED = 5  # modules that the text shows

Lines = Iterator[tuple[str, str]]


class Located(Model):
    op: str  # the ATen op or the kernel
    forward_op: str  # in backward, the op whose gradient it computes
    modules: list[str]  # the first is the worst, or the earliest
    file: str
    line: int
    code: str
    caller: str  # the user's own file and line, where `file` is in an installed package
    remedies: list[str]  # each was run on this call, and fixed it

    def _subject(self, dtype: str, phase: Phase) -> str:
        of = f" of {self.forward_op}" * (phase == "backward" and bool(self.forward_op))
        return f"{self.op}, {dtype} {phase}{of}"

    def _whereabouts(self) -> Iterator[str]:
        yield f"At {place((self.file, self.line))}: {self.code}".removesuffix(": ")
        if self.caller:
            yield f"Called from {self.caller}"
        if self.modules:
            yield f"Module: {first_few(self.modules, 1)}"


class Unsafe(Located):
    """The worst of the wrong calls that one op makes from one source line."""

    dtype: Dtype
    direction: Direction
    inputs: str
    calls: int
    got: float
    expected: float
    allowed: float
    excess: float  # the error, in units of what honest rounding explains

    @property
    def headline(self) -> str:
        return self._subject(self.dtype, self.direction)

    def details(self) -> Iterator[str]:
        yield from self._whereabouts()
        allowed = f"allowed error {self.allowed:.3g}"
        yield f"Worst: got {self.got:g}, expected {self.expected:g} ({allowed})"
        yield f"Inputs: {self.inputs}"
        if self.remedies:
            yield f"Works: {'; '.join(self.remedies)}"


class Hazard(Located):
    """A way in which the step goes wrong, although its kernels round honestly."""

    kind: HazardKind
    dtype: str
    phase: Phase
    step: int
    summary: str
    size: float  # the value that overflows or nearly does, or else the share that is affected
    tensors: list[str]  # the parameters, buffers or state that it hits, the worst first
    loss_scale: float | None  # that keeps an underflowing gradient
    advice: str

    @property
    def headline(self) -> str:
        return f"{self.kind}: {self._subject(self.dtype, self.phase)}, in step {self.step:,}"

    def details(self) -> Iterator[str]:
        yield self.summary
        yield from self._whereabouts()
        if self.tensors:
            yield f"In: {first_few(self.tensors, 3)}"
        if self.remedies:
            yield f"Works: {'; '.join(self.remedies)}"
        yield f"Advice: {self.advice}"


class Unjudged(Model):
    op: str
    reason: str
    calls: int
    share: float  # of the arithmetic
    where: str  # the first of those calls

    def __str__(self) -> str:
        share = f", {percent(self.share)} of the arithmetic" * (self.share >= 0.001)
        return f"{self.op} at {self.where}, {self.calls:,} of the calls{share} ({self.reason})"


class Divergence(Model):
    """How far one module is from float32. Each figure is a difference's norm over float32's."""

    module: str
    enters: float  # the most that the difference grows in the module's own code
    direction: Direction  # in which it does
    inputs: float
    outputs: float
    upstream: float  # the gradient that it is given
    gradients: float  # those of its inputs and its own parameters

    def __str__(self) -> str:
        ends = (self.inputs, self.outputs)
        what, (start, end) = ("activations", ends)
        if self.direction == "backward":
            what, (start, end) = ("gradients", (self.upstream, self.gradients))
        path = f"{what} {percent(start)} in, {percent(end)} out"
        return f"{percent(self.enters)} enters in {self.module}, {self.direction} ({path})"


class LayerRange(Model):
    """The magnitudes of what a module's own calls give."""

    module: str  # empty for the calls outside any
    direction: Direction
    dtype: str
    low: float  # 1% of the values that are not zero lie below it
    typical: float
    largest: float


class Lookup(Model):
    """What the matrix says of one op that the program used."""

    op: str
    dtype: Dtype
    direction: Direction
    verdict: Verdict
    summary: str
    where: str


class ScanReport(Shown):
    dtypes: list[Dtype]
    targets: list[Target]
    rank: int | None = None  # in a distributed run
    watch: bool = False  # no kernel was judged
    first_step: int = 1
    last_step: int = 0  # 0 if nothing ran
    calls: int  # in `dtypes`; for a watch, in any
    judged: int  # distinct calls
    share: float  # of the arithmetic, in calls that were judged or are like one that was
    partly: int  # of those judged, too large to be compared in full
    passed_over: int  # calls that stand on a judged one of a slightly different shape
    hazards: list[Hazard]  # in the order in which they showed
    unsafe: list[Unsafe]  # worst first
    marginal: list[Unsafe]  # a few elements are just past the limit, and the whole is close
    unjudged: list[Unjudged]
    ranges: list[LayerRange] = []
    divergences: list[Divergence] = []  # worst first
    notes: list[str] = []  # what the scan set out to do and could not
    arch: str = ""
    matrix: list[Lookup] = []  # problems first
    matrix_error: str = ""  # why the look-up failed

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if self.hazards or self.unsafe:
            return Verdict.WRONG
        if not self.calls:
            return Verdict.UNTESTED
        return Verdict.VALID if self.share >= ENOUGH else Verdict.INCONCLUSIVE

    @computed_field  # type: ignore[prop-decorator]
    @property
    def safe(self) -> bool:
        """It is `valid`, or is a watch that met no hazard, and the matrix rules no op out."""
        blocked = self.matrix_error or any(one.verdict in _BLOCKING for one in self.matrix)
        wanted = Verdict.INCONCLUSIVE if self.watch else Verdict.VALID
        return self.verdict is wanted and not blocked

    def assert_safe(self) -> None:
        __tracebackhide__ = True
        if not self.safe:
            raise AssertionError(f"The scan did not pass.\n{self}")

    def __bool__(self) -> bool:
        return self.safe

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes .html, .json or .txt, and returns the path. Each rank adds its number to it."""
        return files.save(self, Path(path))

    def lines(self) -> Lines:
        parts = (self._problems(), self._compared(), self.summary(), self._looked_up())
        return ((word, one_line(text)) for part in parts for word, text in part)

    def _problems(self) -> Lines:
        for word, found in (("hazard", self.hazards), (Verdict.WRONG, self.unsafe)):
            for one in found:
                yield word, one.headline
                yield from (("", line) for line in one.details())

    def _compared(self) -> Lines:
        if self.divergences:
            yield "float32", "Where the step parts from it, the largest first:"
            yield from (("", str(one)) for one in self.divergences[:_RANKED])

    def summary(self) -> Lines:
        """The verdict, and what it covers."""
        where = "".join(f", {target}" for target in self.targets)
        where += "" if self.rank is None else f", rank {self.rank}"
        counts = ((len(self.hazards), "hazard"), (len(self.unsafe), "faulty kernel"))
        found = " and ".join(counted(n, noun) for n, noun in counts if n)
        steps = f"steps {self.first_step:,} to {self.last_step:,}"
        steps = steps if self.last_step > self.first_step else f"step {self.first_step:,}"
        if not self.last_step and self.first_step > 1:
            yield self.verdict, f"The program did not reach step {self.first_step:,}{where}."
        elif self.verdict is Verdict.UNTESTED:
            dtypes = "" if self.watch else f" in {' or '.join(self.dtypes)}"
            yield self.verdict, f"No call ran{dtypes}{where}. Cast the model, or use autocast."
        elif found:
            yield self.verdict, f"Unsafe: {found}{where}"
        else:
            yield self.verdict, f"No hazard{'' if self.watch else ' and no faulty kernel'}{where}"
        if self.watch and self.calls:
            yield "", f"Watched {self.calls:,} calls in {steps} for hazards, and judged no kernel."
        elif self.calls:
            calls = f"{self.judged:,} distinct calls, of {self.calls:,} in {steps}"
            yield "", f"Judged {percent(self.share)} of the arithmetic: {calls}."
            if self.verdict is Verdict.INCONCLUSIVE:
                yield "", f"It takes {ENOUGH:.0%} to be valid."
        if self.partly:
            yield "", f"{self.partly:,} were large, so pieces of their results were compared."
        if self.passed_over:
            yield "", f"{self.passed_over:,} stand on a judged call of nearly their shape."
        for one in self.marginal:
            at = place((one.file, one.line))
            yield "", f"Just past the limit, and harmless: {one.headline}, at {at}"
        yield from (("", f"Not judged: {one}") for one in self.unjudged)
        yield from (("", note) for note in self.notes)

    def _looked_up(self) -> Lines:
        if self.matrix_error:
            yield Verdict.UNTESTED, f"No look-up for {self.arch}: {self.matrix_error}"
        if not self.matrix:
            return
        counts = Counter(one.verdict for one in self.matrix)
        tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        blocking = (verdict for verdict in counts if verdict in _BLOCKING)
        yield next(blocking, self.matrix[0].verdict), f"The matrix on {self.arch}: {tally}"
        for one in self.matrix:
            if one.verdict not in (Verdict.VALID, Verdict.UNTESTED):
                subject = f"{one.op}, {one.dtype} {one.direction}, at {one.where}"
                yield "", f"{one.verdict}: {subject}. {one.summary}"
        if untested := {one.op for one in self.matrix if one.verdict is Verdict.UNTESTED}:
            yield "", f"untested: {', '.join(sorted(untested))}"


def place(line: Line) -> str:
    path, number = line
    path = path.removeprefix(os.getcwd() + os.sep).rpartition("site-packages" + os.sep)[2]
    return f"{path}:{number}" if path else "an unknown line"


def percent(share: float) -> str:
    """Formats a share, and never rounds one that is short of the whole up to 100%."""
    if share == float("inf"):
        return "inf or NaN"
    if 0.999 < share < 1 - 1e-9:
        return "99.9%"
    return (
        f"{share:.0%}"
        if share >= 0.9995 or not share
        else f"{100 * share:.{3 if share > 0.1 else 2}g}%"
    )
