"""What a reference does with one sample, and what that would cost at other sizes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opmatrix_kernels import trees
from opmatrix_kernels.cases.outlines import reach
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.aten import PRODUCTS, Kind, kinds_of, name_of, named
from opmatrix_kernels.ops.traits import PER_PRODUCT, Traits
from opmatrix_kernels.oracle import float64
from opmatrix_kernels.private import Mode, OpOverload, written_in_python

# So many products cost as much as one element. A card multiplies far faster than it reads.
_PER_PRODUCT = {"cpu": PER_PRODUCT, "cuda": 2048}
_PER_STEP = 500  # elements
_MOST_STEPS = 300  # on an outline, where a step takes far longer than on a small tensor


class Cost(NamedTuple):
    elements: float  # that are read or produced
    products: float

    def work(self, device: str) -> float:
        return self.elements + self.products / _PER_PRODUCT[device]


class Step(NamedTuple):
    name: str
    elements: int
    products: int = 0
    operands: tuple[torch.Size, ...] = ()


@dataclass(frozen=True)
class Trace:
    steps: list[Step]  # the inputs and outputs among them
    outputs: list[Tensor]
    traits: Traits

    @property
    def cost(self) -> Cost:
        elements = sum(step.elements + _PER_STEP for step in self.steps)
        return Cost(elements, sum(step.products for step in self.steps))

    @property
    def shapes(self) -> list[torch.Size]:
        return [output.shape for output in self.outputs]


def traced(reference: Callable[..., Any], sample: Sample, device: str | None) -> Trace:
    """On "meta", the sample is an outline and nothing is computed."""
    meter = _Meter(_MOST_STEPS if device == "meta" else math.inf)

    def metered(*args: Any, **kwargs: Any) -> Any:
        with meter:
            return reference(*args, **kwargs)

    inputs = [Step("input", _size(x)) for x in sample.tensors]
    if device == "meta":
        leaves = ("meta" if _is_device(leaf) else leaf for leaf in sample.leaves)
        sample = sample.with_leaves(list(leaves)).map(lambda _, x: x.detach())
        with torch.device("meta"), _Resampling():
            run = float64.Reference.of(metered, sample, None)
    else:
        run = float64.Reference.of(metered, sample, device)
    outputs = [output.detach() for output in run.outputs]
    steps = [*inputs, *meter.steps, *(Step("output", x.numel()) for x in outputs)]
    return Trace(steps, outputs, run.traits)


class _Resampling(Mode):
    """For the shape of a resampled image, PyTorch would go through hundreds of steps in Python."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if Kind.INTERPOLATES in kinds_of(func) and not name_of(func).endswith("backward"):
            sides = args[1]
        elif name_of(func) == "grid_sampler_2d" and len(args[0]) == len(args[1]):
            sides = args[1].shape[1:-1] if args[1].shape[-1] == 2 else ()
        else:
            sides = ()
        if sides and len(sides) == args[0].ndim - 2 and min(*sides, *args[0].shape[1:]) > 0:
            return args[0].new_empty((*args[0].shape[:2], *sides))
        return func(*args, **(kwargs or {}))


class _Meter(Mode):
    def __init__(self, most: float) -> None:
        super().__init__(most)
        self.steps: list[Step] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function := written_in_python(func):
            with self:
                return function(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        made = [x for x in trees.leaves(result) if isinstance(x, Tensor)]
        if made and not func.is_view and (name := name_of(func)) != "_unsafe_view":
            count = made[0].numel()
            elements = sum(x.numel() for x in made) + _hidden(func, args, count)
            products = _products(name, args, count)
            operands = tuple(x.shape for x in trees.leaves(args) if isinstance(x, Tensor))
            self.steps.append(Step(name, elements, products, operands))
        self.calls = len(self.steps)  # views are free, unless one call makes very many
        self.spend(len(made))
        return result


def _products(name: str, args: tuple[Any, ...], results: int) -> int:
    if name == "convolution" and args[6]:  # transposed, so most results have few of their terms
        return int(args[0].numel() * math.prod(args[1].shape[1:]))
    return results * PRODUCTS[name](*args) if name in PRODUCTS else 0


def _hidden(func: OpOverload, args: tuple[Any, ...], results: int) -> int:
    """Work that the sizes of a call's tensors do not show, in elements."""
    name = name_of(func)
    if name.endswith("dist_forward"):
        return results * int(args[0].shape[-1]) // 4
    if name in ("addbmm", "_trilinear"):  # a loop of small products, along that axis
        return 4 * _PER_STEP * len(args[1])
    return (
        results * math.prod(named(func, args, {}).get("kernel_size", ())) // 4
        if "pool" in name
        else 0
    )


def _size(tensor: Tensor) -> int:
    return max(tensor.numel(), reach(tensor)) if tensor.layout == torch.strided else tensor.numel()


def _is_device(leaf: Any) -> bool:
    return isinstance(leaf, str | torch.device) and str(leaf).startswith(("cpu", "cuda"))


class Move(NamedTuple):
    """Two traces between which one dial was turned, by `ratio`."""

    before: Trace
    after: Trace
    ratio: float


class Estimate:
    """Each step's cost as a product of powers of the dials."""

    def __init__(self, start: Trace, moves: Sequence[Move | None]) -> None:
        traces = [trace for move in moves if move for trace in move[:2]]
        # A loop in Python makes more steps of a longer input, so they are added up by name.
        apart = all(len(trace.steps) == len(start.steps) for trace in traces)
        changes = [
            (_terms(move.before, apart), _terms(move.after, apart), move.ratio) if move else None
            for move in moves
        ]
        self._terms: Counter[tuple[bool, tuple[int, ...]]] = Counter()
        for key, amount in _terms(start, apart).items():
            powers = (_power(x[0][key], x[1][key], x[2]) if x else 0 for x in changes)
            self._terms[key[0], tuple(powers)] += amount

    def at(self, ratios: Sequence[float]) -> Cost:
        """`ratios` are to the dials' sizes at the start."""
        totals = [0.0, 0.0]
        for (products, powers), amount in self._terms.items():
            totals[products] += amount * math.prod(map(pow, ratios, powers))
        return Cost(*totals)


def _terms(trace: Trace, apart: bool) -> Counter[tuple[bool, int | str]]:
    terms: Counter[tuple[bool, int | str]] = Counter()
    for number, step in enumerate(trace.steps):
        key = number if apart or step.name == "input" else step.name
        terms[False, key] += step.elements
        terms[True, key] += step.products
        terms[False, "steps"] += _PER_STEP
    return terms


def _power(before: int, after: int, ratio: float) -> int:
    """Rounded up, unless it is within what an added constant explains."""
    if not before or not after:
        return 0
    return max(0, math.ceil(math.log(after / before) / math.log(ratio) - 0.4))
