"""A space: one sample, at every size that its dials can give it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from opmatrix_kernels.cases import layouts
from opmatrix_kernels.cases.draws import NORMAL, Drawer, Layout, Spread
from opmatrix_kernels.cases.spaces import dials as finding
from opmatrix_kernels.cases.spaces.dials import Dial, Slot
from opmatrix_kernels.cases.spaces.traces import Cost, Estimate, Trace, traced
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.devices.switches import deterministic
from opmatrix_kernels.op import Domain, Op, Sample, is_index
from opmatrix_kernels.ops.aten import Kind

Sizes = tuple[int, ...]  # one for each dial. With none, the sample stays as it is.
# Runs the reference on a sample, which the given drawer is to make. None if either fails.
Runner = Callable[[Callable[[Drawer], Sample]], Trace | None]

# A workload's axes are cut to these for probing, in order, so that no two become equal.
_SHORT = (17, 19, 23, 29, 31, 37, 41, 43)
ASKED = "asked"  # the name of a call that a user's workload makes
_CHEAP = 1 << 22  # elements that a probe with real values may have
_LITTLE = 10  # steps, the inputs and the output among them
_MASK = Spread("integers", 0, 4)  # mostly true


@dataclass(eq=False)
class Space:
    """`sample` may be an outline. Then all of its values are drawn."""

    name: str
    sample: Sample
    op: Op
    domains: Mapping[int, Domain]  # of the tensors whose values are drawn, by position
    run: Runner
    call: str = ""  # as in `Case`
    _costs: dict[Sizes, Cost | None] = field(default_factory=dict, init=False)
    _least: dict[int, Sizes] = field(default_factory=dict, init=False)
    _separable: dict[int, bool] = field(default_factory=dict, init=False)

    @cached_property
    def dials(self) -> list[Dial]:
        if not self.trace:
            return []
        if not self._outlines:
            return finding.of_axes(self.sample, self._slots(), self._noticed, None)
        confirm = self._real if not self.call else self._short if self._short((), ()) else None
        axes = finding.of_axes(self.sample, self._slots(), self._outlined, confirm)
        return [*axes, *finding.of_numbers(self.sample, axes, self._outlined)]

    @property
    def start(self) -> Sizes:
        return tuple(dial.start for dial in self.dials)

    @cached_property
    def trace(self) -> Trace | None:
        """Of the sample as it is."""
        return self._outlines or (None if self.call else self._real((), ()))

    def outline(self, sizes: Sizes) -> Sample:
        return finding.resized(self.sample, self.dials if sizes else (), sizes)

    def estimate(self, sizes: Sizes) -> Cost:
        """Quick, and blind to the numbers among the arguments."""
        ratios = (n / max(1, dial.start) for dial, n in zip(self.dials, sizes, strict=True))
        return self._estimate.at(list(ratios))

    def cost(self, sizes: Sizes) -> Cost | None:
        """None where the reference is known to refuse those sizes."""
        if not sizes:
            return self.trace.cost if self.trace else None
        empty = any(
            not n and dial.within is None for dial, n in zip(self.dials, sizes, strict=True)
        )
        if empty and not self.op.free_axes and not self._is_written(sizes):
            return None
        plain = self.is_product and all(dial.within is None for dial in self.dials)
        if not self._outlines or (plain and "convolution" not in self.products):
            return self.estimate(sizes)
        if sizes not in self._costs:
            trace = self._outlined(self.dials, sizes)
            # An op that fills an empty tensor may take numbers for which it leaves gaps.
            fills = trace and Kind.ALLOCATES in trace.traits.kinds and trace.traits.exact
            gaps = trace and fills and trace.cost.elements <= _CHEAP and not self._is_written(sizes)
            self._costs[sizes] = trace.cost if trace and not gaps else None
        return self._costs[sizes]

    def made(
        self,
        sizes: Sizes,
        drawer: Drawer,
        spread: Callable[[int, Tensor], Spread] = lambda position, outline: NORMAL,
        layout: Callable[[int], Layout | None] = lambda position: None,
    ) -> Sample:
        """The two functions are asked about each tensor whose values are drawn."""
        outline = self.outline(sizes)

        def fill(i: int, new: Tensor) -> Tensor:
            own = layouts.like(new) if self.call else None
            if i in self.domains:
                how = spread(i, new), self.domains[i], layout(i) or own
                return drawer.tensor(new.shape, new.dtype, *how).requires_grad_(new.requires_grad)
            if new.is_meta and not drawer.blank and (bound := self._bounds.get(i)):
                count = outline.tensors[bound.position].shape[bound.axis or 0]
                return drawer.tensor(new.shape, new.dtype, Spread("integers", 0, count), layout=own)
            return self._other(i, new, drawer, own)

        return _on(outline.map(fill), drawer.device)

    @cached_property
    def trusted(self) -> bool:
        """Its values are valid at any size, so the CPU need not try a case before the card does."""
        others = set(range(len(self.sample.tensors))) - self.domains.keys()
        if self.call or not others <= self._bounds.keys():
            return bool(self.call)
        # An outline takes any index among the arguments, where a real tensor may be too short.
        indexes = self.trace and Kind.INDEXES in self.trace.traits.kinds
        return not indexes or bool(self.run(partial(self.made, self.least(1))))

    @property
    def products(self) -> list[str]:
        """The steps that multiply matrices or convolve."""
        return [step.name for step in self.trace.steps if step.products] if self.trace else []

    @property
    def is_product(self) -> bool:
        """Whether the op is one such step, with little else."""
        return len(self.products) == 1 and len(self.trace.steps if self.trace else ()) <= _LITTLE

    @property
    def indexed(self) -> bool:
        return any(map(is_index, self.sample.tensors))

    def has_indices(self, number: int) -> bool:
        return any(is_index(self.sample.tensors[i]) for i in self.dials[number].tensors)

    def least(self, size: int) -> Sizes:
        """Each axis as near to `size` as the reference allows, and each number at most 1."""
        if size not in self._least:
            sizes = list(self.start)
            for i, dial in reversed(list(enumerate(self.dials))):
                wanted = 1 if dial.within is not None else max(size // dial.step, 1) * dial.step
                if wanted < sizes[i] and self._takes((*sizes[:i], wanted, *sizes[i + 1 :])):
                    sizes[i] = wanted
            self._least[size] = tuple(sizes)
        return self._least[size]

    def spreads(self, number: int) -> bool:
        """Whether an input reaches all along that axis of the output, so its gradient is a sum."""
        wanting = {i for i, x in enumerate(self.sample.tensors) if x.requires_grad}
        return bool(wanting - self.dials[number].tensors) and any(self.output_axes(number))

    def output_axes(self, number: int) -> list[list[int]]:
        """For each output, the axes that follow a dial."""
        if not (move := self.dials[number].move):
            return []
        pairs = zip(move.before.shapes, move.after.shapes, strict=False)
        return [[a for a in range(min(len(x), len(y))) if x[a] != y[a]] for x, y in pairs]

    def shares_an_axis(self, first: int, second: int) -> bool:
        """Whether two dials set one axis of the output, as an image and a window do."""
        pairs = zip(self.output_axes(first), self.output_axes(second), strict=False)
        return first != second and any(set(x) & set(y) for x, y in pairs)

    def separable(self, number: int) -> bool:
        """Whether the op treats each slice along a dial on its own, as it does a batch."""
        if number not in self._separable:
            self._separable[number] = self._slices_agree(number)
        return self._separable[number]

    def _is_written(self, sizes: Sizes) -> bool:
        """Whether the reference writes all of its result. If not, it has no one right answer."""
        with deterministic():  # then what is left empty holds NaN
            real = self.run(lambda drawer: self._probe(self.outline(sizes), drawer))
        return bool(real and not any(x.isnan().any() for x in real.outputs))

    def _slots(self) -> list[Slot]:
        assert self.trace
        if self.op.free_axes:
            return [Slot(*pair) for pair in self.op.free_axes(self.sample)]
        axes = finding.axes(self.sample)
        if self.trace.traits.overwrites:  # with repeated indices, it has no one right answer
            axes = [slot for slot in axes if not is_index(self.sample.tensors[slot.position])]
        stated = (x for x in finding.numbers(self.sample) if self.sample.leaves[x.position] > 1)
        return [*(x for x in axes if self.sample.tensors[x.position].numel()), *stated]

    @cached_property
    def _outlines(self) -> Trace | None:
        """A user's reference never gets an outline: it might keep one, or read through it."""
        return self._outlined((), ()) if self.op.resizable else None

    def _outlined(self, dials: Sequence[Dial], sizes: Sequence[int]) -> Trace | None:
        with suppress(Exception):
            return traced(self.op.reference, finding.resized(self.sample, dials, sizes), "meta")
        return None

    def _real(self, dials: Sequence[Dial], sizes: Sequence[int]) -> Trace | None:
        return self.run(partial(self._probe, finding.resized(self.sample, dials, sizes)))

    def _short(self, dials: Sequence[Dial], sizes: Sequence[int]) -> Trace | None:
        """As `_real`, for a call: on a miniature of it, in which equal axes are still equal."""
        lengths = sorted({n for x in self.sample.tensors for n in x.shape if n > _SHORT[0]})
        cut = dict(zip(lengths, _SHORT, strict=False))
        leaves = [cut.get(x, x) if type(x) is int else x for x in self.sample.leaves]
        small = self.sample.with_leaves(leaves).map(
            lambda _, x: torch.empty([cut.get(n, n) for n in x.shape], dtype=x.dtype, device="meta")
        )
        # A dial that can only shrink is a window's side, which is short already.
        turned = [
            (x, n) if n < x.start else (replace(x, start=1), 2)
            for x, n in zip(dials, sizes, strict=True)
        ]
        outline = finding.resized(small, [x for x, _ in turned], [n for _, n in turned])
        return self.run(partial(self._probe, outline)) if outline.size <= _CHEAP else None

    def _noticed(self, dials: Sequence[Dial], sizes: Sequence[int]) -> Trace | None:
        """A user's reference may ignore a buffer that the kernel needs, and so take any size."""
        assert self.trace
        trace, inputs = self._real(dials, sizes), len(self.sample.tensors)
        same = trace and trace.steps[inputs:] == self.trace.steps[inputs:]
        return None if self.op.free_axes and same and sizes[0] != dials[0].start else trace

    def _takes(self, sizes: Sizes) -> bool:
        return bool((self._outlined if self._outlines else self._real)(self.dials, sizes))

    def _probe(self, outline: Sample, drawer: Drawer) -> Sample:
        def fill(i: int, new: Tensor) -> Tensor:
            if i not in self.domains:
                return self._other(i, new, drawer)
            return drawer.tensor(new.shape, new.dtype, NORMAL, self.domains[i])

        return _on(outline.map(fill), drawer.device)

    def _other(self, i: int, new: Tensor, drawer: Drawer, layout: Layout | None = None) -> Tensor:
        """A mask, a target or a table: the sample's values, over and over."""
        if not new.is_meta:
            return new
        old = self.sample.tensors[i]
        if old.is_meta or drawer.blank:
            spread = _MASK if new.dtype == torch.bool else Spread("integers", 0, 1)
            return drawer.tensor(new.shape, new.dtype, spread, layout=layout)
        if old.shape == new.shape and old.device.type == drawer.device:
            return old
        values = host_copies.nearest(old)
        for axis, length in enumerate(new.shape):
            cycle = torch.arange(length, device=values.device) % old.shape[axis]
            values = values.index_select(axis, cycle)
        placed = host_copies.placed(values.cpu().clone(), drawer.device)
        return placed.requires_grad_(old.requires_grad)

    @cached_property
    def _estimate(self) -> Estimate:
        assert self.trace
        return Estimate(self.trace, [dial.move for dial in self.dials])

    @cached_property
    def _small(self) -> Sizes:
        """Sizes at which real values are cheap."""
        if not self.call:
            return self.start
        long = sorted(
            (d.start, i) for i, d in enumerate(self.dials) if d.start > _SHORT[0] * d.step
        )
        cut = {i: min(start, n * self.dials[i].step) for (start, i), n in zip(long, _SHORT)}  # noqa: B905
        sizes = (
            cut.get(i, d.start) if d.within is None else d.start for i, d in enumerate(self.dials)
        )
        return tuple(sizes)

    @cached_property
    def _bounds(self) -> dict[int, Slot]:
        """For each tensor of indices, the axis that it points into."""
        indices = [i for i, x in enumerate(self.sample.tensors) if is_index(x)]
        if not (indices and self.op.resizable and self.trace) or self.trace.traits.overwrites:
            return {}
        apart = list(self._small)  # lengths that differ tell the axes apart
        for i, dial in enumerate(self.dials):
            while dial.within is None and any(abs(apart[i] - n) < 2 for n in apart[:i]):
                apart[i] += dial.step
        outline = self.outline(tuple(apart) if self._takes(tuple(apart)) else self._small)
        if outline.size > _CHEAP:
            return {}
        lengths = {
            outline.tensors[slot.position].shape[slot.axis or 0]: slot
            for slot in reversed(finding.axes(outline))
            if slot.position not in indices
        }

        def takes(position: int, index: int) -> bool:
            def make(drawer: Drawer) -> Sample:
                sample = self._probe(outline, drawer)
                if drawer.device != "cpu":  # a card would assert, and lose its context
                    raise ValueError
                return sample.map(lambda i, x: torch.full_like(x, index) if i == position else x)

            return bool(self.run(make))

        edges = ((i, next((n for n in sorted(lengths) if not takes(i, n)), 0)) for i in indices)
        return {i: lengths[n] for i, n in edges if n and takes(i, n - 1)}

    def _slices_agree(self, number: int) -> bool:
        dial, axes = self.dials[number], self.output_axes(number)
        if not axes or any(len(x) != 1 for x in axes) or any(x.axis is None for x in dial.slots):
            return False
        if any(self.shares_an_axis(number, other) for other in range(len(self.dials))):
            return False
        small = self._small
        outline = self.outline((*small[:number], 2 * small[number], *small[number + 1 :]))

        def rear(x: Tensor, along: list[int]) -> Tensor:
            for axis in along:
                x = x.narrow(axis, x.shape[axis] // 2, x.shape[axis] // 2)
            return x.contiguous()

        def half(drawer: Drawer) -> Sample:
            return self._probe(outline, drawer).map(lambda i, x: rear(x, dial.axes(i)))

        whole = outline.size <= _CHEAP and self.run(partial(self._probe, outline))
        if not whole or not (part := self.run(half)):
            return False
        expected = list(map(rear, whole.outputs, axes))
        return part.shapes == [x.shape for x in expected] and all(
            torch.allclose(x.double(), y.double(), 1e-9, 1e-12, equal_nan=True)
            for x, y in zip(part.outputs, expected, strict=True)
        )


def _on(sample: Sample, device: str) -> Sample:
    """An op that makes a tensor from nothing is told where."""
    if "device" in sample.kwargs and not sample.tensors:
        return Sample(sample.args, sample.kwargs | {"device": device})
    return sample
