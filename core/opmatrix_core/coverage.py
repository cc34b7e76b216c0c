"""What a verdict covers: the sizes tried, the kernels judged, and what was left out."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from opmatrix_core.nouns import Model
from opmatrix_core.phrases import counted

CallResult = Literal["wrong", "refused", "unjudged", "right"]  # worst first

_AXES_SHOWN = 6
# Words in a kernel's template arguments that say what it computes.
_FUNCTOR = re.compile(r"\w*(?:Functor|_kernel_cuda|_kernel_impl|_kernel|Ops?\b|cutlass_)\w*")


class Axis(Model):
    """The lengths that one axis of one input had, in the cases that were judged."""

    tensor: str  # "input 0", or the name of a user's argument
    axis: int
    sizes: list[int]  # ascending
    failed: list[int] = []  # those of them that a failing case had


class Coverage(Model):
    """Of one op, dtype and direction, over all families."""

    shapes: int = 0  # different sets of input shapes that were judged
    axes: list[Axis] = []
    # Whole names, as torch.profiler prints them. A CPU has none.
    kernels: list[str] = []
    explored: int = 0  # draws that ran without the oracle, to see which kernels they launch
    kernels_left: int = 0  # that those draws launched, and no judged case did
    still_finding: bool = False  # the last round of draws still launched new kernels
    left_out: dict[str, int] = {}  # for each family, the cases that the budget had no room for
    in_part: int = 0  # cases that ran whole, and were too large to compare in every row
    cleared: int = 0  # cases that were just over the limit, and within it on other draws
    stuck: bool = False  # other shapes were wanted, and none could be tried
    calls: dict[str, CallResult] = {}  # in a job with a workload, by `Call.key`


def in_words(coverage: Coverage) -> Iterator[str]:
    """A few lines for an answer."""
    if coverage.shapes:
        axes = [_axis(axis) for axis in coverage.axes if len(axis.sizes) > 1]
        more = ["..."] * (len(axes) > _AXES_SHOWN)
        sizes = f" Sizes: {'; '.join(axes[:_AXES_SHOWN] + more)}" if axes else ""
        yield f"Covered: {counted(coverage.shapes, 'shape')}.{sizes}"
    if coverage.kernels:
        yield f"Kernels: {len(coverage.kernels):,} judged.{_search(coverage)}"
    if count := sum(coverage.left_out.values()):
        yield f"Over the budget: {counted(count, 'case')}, in {', '.join(coverage.left_out)}."
    if coverage.in_part:
        yield f"Compared in some rows only, for their size: {counted(coverage.in_part, 'case')}."
    if coverage.cleared:
        cases = counted(coverage.cleared, "case")
        yield f"Just over the limit on one draw, and within it on others: {cases}."


def named(kernels: Sequence[str]) -> str:
    """Kernels for one line of text. Their whole names can run to thousands of characters."""
    return ", ".join(dict.fromkeys(map(short, kernels)))


def short(kernel: str) -> str:
    """The function's own name, and what it is instantiated to compute."""
    plain = re.sub(r"\(anonymous namespace\)::|^std::enable_if<.*?>::type ", "", kernel)
    head, _, arguments = plain.partition("<")
    name = re.split(r"::| ", head.partition("(")[0].strip())[-1]
    inner = (word for word in _FUNCTOR.findall(arguments) if not word.startswith("gpu_kernel"))
    return f"{name}<{functor}>" if (functor := next(inner, "")) else name or kernel[:80]


def _axis(axis: Axis) -> str:
    return f"{axis.tensor}[{axis.axis}] {axis.sizes[0]:,} to {axis.sizes[-1]:,}"


def _search(coverage: Coverage) -> str:
    if not coverage.explored:
        return ""
    state = "was still finding" if coverage.still_finding else "had stopped finding"
    text = f" After {counted(coverage.explored, 'draw')}, the search {state} new ones."
    left = f" It found {coverage.kernels_left:,} more that were not judged."
    return text + left * bool(coverage.kernels_left)
