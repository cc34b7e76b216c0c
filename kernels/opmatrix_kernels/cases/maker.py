"""What families work from: one op's samples, the best of them to vary, and ways to grow them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from opmatrix_core.outcomes import ORDINARY, Case
from opmatrix_core.tasks import Watch
from opmatrix_core.workloads import Call
from opmatrix_kernels.cases import growth
from opmatrix_kernels.cases.draws import NORMAL, Drawer, Layout, Spread
from opmatrix_kernels.cases.growth import Growth
from opmatrix_kernels.cases.ledger import Ledger
from opmatrix_kernels.cases.outlines import outline_of
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.spaces.recipe_space import RecipeSpace
from opmatrix_kernels.cases.spaces.space import ASKED, Space
from opmatrix_kernels.cases.spaces.traces import Trace
from opmatrix_kernels.cases.trials import Trials
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.op import ANYTHING, Domain, Op, Recipe, Sample
from opmatrix_kernels.oracle import float64

BUDGET = 1 << 20  # elements that one case may read and produce
_BASES = 5
_GROWTHS = 14
_LARGEST_BASE = 20_000
# The seed of the samples that families vary. A job's seed changes values, and never what is tried.
_TEMPLATES = 0

Made = TypeVar("Made")


@dataclass
class CaseMaker:
    op: Op
    dtype: torch.dtype
    device: str
    seed: int
    watch: Watch
    lethal: set[Case] = field(default_factory=set)  # these took an earlier runner down
    only: Case | None = None  # as in `Task`, and so are the next two
    calls: Sequence[Call] = ()
    shuns_host: bool = False
    family: str = ""  # whose plans are being made
    _samples: dict[int, list[Sample]] = field(default_factory=dict)  # by seed
    _called: dict[str, Space] = field(default_factory=dict)
    _domains: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.device, self.op.names)
        self.watch = self.ledger.watching(self.watch)

    @cached_property
    def _trials(self) -> Trials:
        """It must not refer back to the maker: a cycle would keep a scanned model's tensors."""
        samples = [] if self.device == "cpu" or self.shuns_host else self.samples_at(_TEMPLATES)
        return Trials(self.op, self.device, samples, self.seed, self.watch, self.lethal)

    @property
    def own(self) -> bool:
        """It is a user's kernel, and not one of a library's many ops."""
        return self.op.names is not None and not self.op.resizable

    @property
    def borrowed(self) -> bool:
        """It is PyTorch's op in another library, which compiles it for each shape."""
        return not self.only_recipes and self.op.fn is not self.op.reference

    @property
    def samples(self) -> list[Sample]:
        return self.samples_at(self.seed)

    def samples_at(self, seed: int) -> list[Sample]:
        if seed not in self._samples:
            samples = self.seeded(lambda: list(self.op.samples(self.dtype, self.device)), seed)
            host_copies.fetch((x for sample in samples for x in sample.tensors), float64.SMALL)
            self._samples[seed] = samples
        return self._samples[seed]

    @cached_property
    def bases(self) -> dict[str, Sample]:
        """A few samples that differ in the most ways, and whose output is not random."""
        waiting = {
            str(i): (sample, _features(sample))
            for i, sample in enumerate(self.samples_at(_TEMPLATES))
            if all(tensor.numel() for tensor in sample.tensors)
        }
        waiting = {k: v for k, v in waiting.items() if v[0].size <= _LARGEST_BASE} or waiting
        chosen: dict[str, Sample] = {}
        seen: set[Any] = set()

        def merit(name: str) -> tuple[bool, int, int]:
            sample, features = waiting[name]
            return (sample.size > len(sample.tensors), len(features - seen), -sample.size)

        while waiting and len(chosen) < _BASES:
            name = max(waiting, key=merit)
            sample, features = waiting.pop(name)
            probe = self._trials.probe(name, lambda: sample) if features - seen else None  # noqa: B023
            if probe and probe.produced:
                chosen[name] = sample
                seen |= features
        return chosen

    @cached_property
    def recipes(self) -> list[Growth]:
        """The ways to grow that the op brings along."""
        found = (
            growth.from_recipe(name, partial(self._cook, recipe), self._trials.probe)
            for name, recipe in self._recipes.items()
        )
        return [one for one in found if one]

    @property
    def _recipes(self) -> dict[str, Recipe]:
        return ({"n": self.op.sized} if self.op.sized else {}) | dict(self.op.recipes)

    @property
    def only_recipes(self) -> bool:
        return bool(self.op.sized) or not self.op.resizable

    @cached_property
    def growths(self) -> list[Growth]:
        if self.only_recipes:
            return self.recipes
        searches: list[Iterator[Growth]] = []
        for name, sample in self.bases.items():
            # An elementwise op treats all its axes alike.
            axes = growth.along_axes(name, sample, self._trials.probe)
            searches.append(itertools.islice(axes, 2 if self.arity else None))
            searches.append(growth.by_arguments(name, sample, self._trials.probe))
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*searches)))
        return [*self.recipes, *itertools.islice(in_turn, self.arity or _GROWTHS)]

    @cached_property
    def shapes(self) -> dict[str, Sample]:
        """Templates for the families that vary values. Grown ones reach vectorised code."""
        # An elementwise op is cheap, and may be wrong on one value in a thousand.
        shapes, longest = dict(self.bases), 259 if self.arity else 67
        for one in [one for one in self.growths if one.unit != "ratio"][:2]:
            with Recoverable():
                grown = one.build(min(longest, one.limit(BUDGET // 16)))
                if grown.size <= 2 * _LARGEST_BASE:  # or its base was long enough
                    shapes[f"{one.variant}+"] = grown
        return {name: sample for name, sample in shapes.items() if self.free(sample)}

    @cached_property
    def for_values(self) -> dict[str, Sample]:
        """Those of `shapes` on which other values may tell something new."""
        shapes = list(self.shapes.items())
        if self.own or self.only:
            return self.shapes
        if self.growths and all(one.traits.exact for one in self.growths):
            return dict(shapes[-2:])
        if self.arity:  # the last, and so the largest, with each set of options
            return dict({_options(sample): (name, sample) for name, sample in shapes}.values())
        return self.shapes

    @property
    def few_shapes(self) -> dict[str, Sample]:
        """For the families that vary the way of calling: those with the most tensors first.

        None for an op that is wrong however it is called.
        """
        if self.ledger.has_failed(ORDINARY):
            return {}
        names = sorted(
            self.shapes, key=lambda x: (len(self.free(self.shapes[x])), self.shapes[x].size)
        )
        return {name: self.shapes[name] for name in reversed(names[-1 if self.borrowed else -2 :])}

    @cached_property
    def spaces(self) -> dict[str, Space]:
        """What the search draws from: each recipe, and each base that may be resized."""
        spaces: dict[str, Space] = {}
        for one in () if self.op.free_axes else self.recipes:
            if one.works[0] < one.works[1]:
                recipe, sample = self._recipes[one.variant], one.build(one.smallest)
                parts = one.variant, sample, self.op, self._free_domains(sample), self._trace
                spaces[one.variant] = RecipeSpace(
                    *parts, recipe=recipe, smallest=one.smallest, cook=self._cook
                )
        for name, sample in self._resizable() if self.op.free_axes or not self.only_recipes else ():
            if all(x.layout == torch.strided and not x.is_complex() for x in sample.tensors):
                spaces[name] = self.space_around(name, sample)
        return spaces

    def space_around(self, name: str, sample: Sample) -> Space:
        return Space(name, sample, self.op, self._free_domains(sample), self._trace)

    def space_of(self, call: Call, name: str = ASKED) -> Space:
        if (text := call.text) not in self._called:
            outline = Sample(())
            with suppress(ValueError, RuntimeError):  # then the reference has nothing to take
                outline = outline_of(call)
            floats = [i for i, x in enumerate(outline.tensors) if x.is_floating_point()]
            domains = {i: self.op.domains.get(i, ANYTHING) for i in floats}
            self._called[text] = Space(name, outline, self.op, domains, self._trace, text)
        return self._called[text]

    def _resizable(self) -> Iterator[tuple[str, Sample]]:
        """The bases, and a sample for each mix of dtypes that they lack, as with indices."""

        def mix(sample: Sample) -> frozenset[torch.dtype]:
            return frozenset(x.dtype for x in sample.tensors if x.numel() > 1)

        yield from itertools.islice(self.bases.items(), 2 if self.op.arity else None)
        seen = {frozenset(), *map(mix, self.bases.values())}
        for number, sample in enumerate(self.samples_at(_TEMPLATES) if self.bases else ()):
            if mix(sample) not in seen and sample.size <= _LARGEST_BASE and len(seen) <= _BASES:
                seen.add(mix(sample))
                if self._trials.probe(str(number), lambda: sample):  # noqa: B023
                    yield str(number), sample

    def _free_domains(self, sample: Sample) -> dict[int, Domain]:
        return {i: self.domain(i, sample.tensors[i]) for i in self.free(sample)}

    @cached_property
    def elementwise(self) -> Sample | None:
        """A sample whose tensors are exactly the operands of an elementwise op."""
        fitting = (x for x in self.bases.values() if len(self.free(x)) == len(x.tensors))
        return next((x for x in fitting if len(x.tensors) == self.op.arity), None)

    @property
    def arity(self) -> int | None:
        return self.op.arity if self.elementwise else None

    def free(self, sample: Sample) -> list[int]:
        """The tensors whose values may change. Beside differentiable inputs, the others are
        targets, masks or statistics, with rules of their own."""
        floats = [
            (i, tensor)
            for i, tensor in enumerate(sample.tensors)
            if tensor.is_floating_point() and tensor.layout == torch.strided
        ]
        chosen = [i for i, tensor in floats if tensor.requires_grad] or [i for i, _ in floats]
        return [i for i in chosen if i not in self.op.fixed]

    def domain(self, position: int, tensor: Tensor) -> Domain:
        """As declared. Failing that, an example with no negative value never gets one."""
        if position in self.op.domains:
            return self.op.domains[position]
        if tensor not in self._domains:
            signed = (host_copies.nearest(tensor).float() < 0).any()
            self._domains[tensor] = ANYTHING if signed else Domain(low=0)
        domain: Domain = self._domains[tensor]
        return domain

    def redrawn(
        self, sample: Sample, drawer: Drawer, spread: Spread = NORMAL, layout: Layout | None = None
    ) -> Sample:
        free = self.free(sample)

        def redraw(position: int, old: Tensor) -> Tensor:
            if position not in free:
                return old
            new = drawer.tensor(old.shape, old.dtype, spread, self.domain(position, old), layout)
            self._domains[new] = self.domain(position, old)
            return new.requires_grad_(old.requires_grad)

        return sample.map(redraw)

    def varied(
        self, suffix: str, spread: Callable[[float], Spread], **details: Any
    ) -> Iterator[CasePlan]:
        """A plan on each of `shapes`, with values that depend on the plan's size."""

        def make(sample: Sample, drawer: Drawer, size: float) -> Sample:
            return self.redrawn(sample, drawer, spread(size))

        for name, sample in (self.shapes if "setting" in details else self.for_values).items():
            yield CasePlan(f"{name}{suffix}", partial(make, sample), **details)

    def called(self, suffix: str, op: Op, gradients: bool = False) -> Iterator[CasePlan]:
        """Plans for another way of calling, which `op` wraps. It may be refused."""

        def make(sample: Sample, drawer: Drawer, size: float) -> Sample:
            return self.redrawn(sample, drawer)

        for name, sample in self.few_shapes.items():
            if not gradients or any(x.requires_grad for x in sample.tensors):
                yield CasePlan(f"{name}{suffix}", partial(make, sample), op=op, optional=True)

    def grown(
        self,
        one: Growth,
        wanted: int,
        spread: Spread = NORMAL,
        suffix: str = "",
        budget: int = BUDGET // 4,
        **details: Any,
    ) -> CasePlan:
        """A plan of size `wanted`, or of the largest odd size below it that is affordable."""
        # Where a recipe is an op's only way to be tried at length, it may cost more.
        alone = self.only_recipes and not self._searchable
        floor = min(one.limit(8 * budget), 4099 if one.linear else 521) if alone else 0
        moves = one.traits.exact and one.unit == "length"
        limit = max(one.limit(min(budget, BUDGET // 16) if moves else budget), floor)
        return CasePlan(
            f"{one.variant}{suffix}",
            lambda drawer, n: self.redrawn(one.build(int(n)), drawer, spread),
            size=min(wanted, limit - 1 | 1),
            easy=one.smallest,
            unit=one.unit,
            whole=True,
            upstream=spread,
            **details,
        )

    @cached_property
    def _searchable(self) -> bool:
        """The search can set its axes, and no indices or offsets tie any of them down."""
        tensors = (x for sample in self.bases.values() for x in sample.tensors)
        plain = all(x.is_floating_point() or x.dtype is torch.bool for x in tensors)
        return plain and self.op.free_axes is not None

    @cached_property
    def guarded(self) -> bool:
        """The CPU must accept made-up inputs first: a GPU would assert and lose its context."""
        return self.device != "cpu" and not self.arity and self._trials.device == "cpu"

    def _trace(self, make: Callable[[Drawer], Sample]) -> Trace | None:
        of_call = bool(self.calls or (self.only and self.only.call))
        return self._trials.trace(self.family, make, on_cpu=of_call)

    def _cook(self, recipe: Recipe, n: int) -> Sample:
        return self.seeded(lambda: recipe(n, self.dtype, self.device))

    def seeded(self, make: Callable[[], Made], seed: int = _TEMPLATES) -> Made:
        torch.default_generator.manual_seed(seed)
        if self.device == "cuda":
            torch.cuda.manual_seed(seed)
        return make()


def _options(sample: Sample) -> str:
    """A tensor with no axes is treated as a number."""
    return repr([bool(x.ndim) if isinstance(x, Tensor) else x for x in sample.leaves])


def _features(sample: Sample) -> set[Any]:
    """What may select another code path: each option's value and each tensor's rank."""

    def feature(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.dtype, tuple(length > 1 for length in value.shape)
        return tuple(map(feature, value)) if isinstance(value, list | tuple) else repr(value)

    arguments = sample.arguments
    return {len(arguments), *((key, feature(value)) for key, value in arguments)}
