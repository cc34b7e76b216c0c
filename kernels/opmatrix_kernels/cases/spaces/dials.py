"""Dials: the sizes of a sample that can be set apart from each other.

They are found by trying. Axes that are equal in the sample share a dial only if the reference
refuses to have them differ.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opmatrix_kernels.cases import layouts
from opmatrix_kernels.cases.spaces.traces import Move, Trace
from opmatrix_kernels.op import Sample

_SUBSETS_UP_TO = 6  # among more equal axes than this, only those that line up are tried together
_STEPS = (1, 2, 4, 8, 16, 32)
_NO_AXIS = 7  # a number this large does not name an axis
_ROOMY = 32


class Slot(NamedTuple):
    """An axis of a tensor, or an integer among the arguments."""

    position: int  # among the sample's tensors, or among its leaves for an integer
    axis: int | None = None


@dataclass(frozen=True)
class Dial:
    slots: frozenset[Slot]
    start: int  # its size in the sample. Each slot keeps its ratio to that.
    step: int = 1  # its sizes are multiples of this
    move: Move | None = None
    # For a number such as a window's size, the dials that must be larger than it. None for axes.
    within: frozenset[int] | None = None
    nudge: Move | None = None  # a number's `move`. It is apart, since no cost is a power of one.

    @property
    def tensors(self) -> set[int]:
        return {position for position, axis in self.slots if axis is not None}

    @property
    def lengthens(self) -> int | None:
        """The one axis of the first output that grows with it, counted from the end."""
        if not ((move := self.move or self.nudge) and move.before.shapes):
            return None
        shapes = (reversed(trace.shapes[0]) for trace in move[:2])
        grown = [-1 - i for i, (old, new) in enumerate(zip(*shapes, strict=False)) if new > old]
        return grown[0] if len(grown) == 1 else None

    def axes(self, position: int) -> list[int]:
        return sorted(axis for i, axis in self.slots if i == position and axis is not None)


# The trace at these sizes, or None if the reference refuses them.
Attempt = Callable[[Sequence[Dial], Sequence[int]], Trace | None]


def resized(sample: Sample, dials: Sequence[Dial], sizes: Sequence[int]) -> Sample:
    """The sample's outline at these sizes."""
    shapes, leaves = [list(x.shape) for x in sample.tensors], list(sample.leaves)
    for dial, size in zip(dials, sizes, strict=True):
        for position, axis in dial.slots:
            if axis is not None:
                shapes[position][axis] = shapes[position][axis] // dial.start * size
            else:
                leaves[position] = leaves[position] // dial.start * size if dial.start else size

    def outline(position: int, old: Tensor) -> Tensor:
        new = torch.empty(shapes[position], dtype=old.dtype, device="meta")
        if old.is_meta and new.numel() and (layout := layouts.like(old)):
            new = new.as_strided(new.shape, *layout(new.shape))
        return new.requires_grad_(old.requires_grad)

    return sample.with_leaves(leaves).map(outline)


def of_axes(
    sample: Sample, allowed: Collection[Slot], attempt: Attempt, confirm: Attempt | None
) -> list[Dial]:
    """`confirm` has the last word, where `attempt` only runs on outlines."""

    def dial(slots: Collection[Slot]) -> Dial | None:
        return turned(frozenset(slots))

    @cache
    def turned(slots: frozenset[Slot]) -> Dial | None:
        start = math.gcd(*(_length(sample, slot) for slot in slots))
        return _turned(Dial(slots, start), attempt, confirm)

    alike: dict[int, list[Slot]] = defaultdict(list)
    for slot in allowed:
        alike[_length(sample, slot)].append(slot)
    found: list[Dial] = []
    rigid: list[list[Slot]] = []
    for slots in filter(_has_axis, alike.values()):
        parts, rest = _parted(sample, slots, dial)
        # One axis may be free to outgrow the others, as a table of positions is.
        if parts and _has_axis(rest) and (whole := dial(slots)):
            parts, rest = [whole], []
        found += parts
        rigid += [rest] if _has_axis(rest) else []
    # Lengths in proportion: heads and their groups, or a row and a table of half its width.
    groups = [frozenset(x for x in slots if x.axis is not None) for slots in rigid[:_SUBSETS_UP_TO]]
    for group in groups:
        for other in (*groups, *(one.slots for one in found)):
            short, long = sorted(_length(sample, min(x, key=_is_number)) for x in (group, other))
            taken = any(one.slots != other and one.slots & (group | other) for one in found)
            if (
                1 < short < long
                and not long % short
                and not taken
                and (pair := dial(group | other))
            ):
                found = [pair, *(one for one in found if one.slots != other)]
    return sorted(found, key=lambda one: min(x for x in one.slots if x.axis is not None))


def of_numbers(sample: Sample, axes: Sequence[Dial], attempt: Attempt) -> Iterator[Dial]:
    """Integers that set the shape of the result: a window, a stride, a padding, a count."""
    taken = {slot for dial in axes for slot in dial.slots}
    roomy = [max(dial.start, _ROOMY * dial.step) for dial in axes]
    for slot in numbers(sample):
        if slot in taken:
            continue
        dial = Dial(frozenset([slot]), sample.leaves[slot.position], within=frozenset())
        dials = [*axes, dial]
        first = attempt(dials, [*roomy, _NO_AXIS])
        second = first and attempt(dials, [*roomy, 2 * _NO_AXIS - 1])
        if first and second and first.shapes != second.shapes:
            cramped = ([*roomy[:i], one.start, *roomy[i + 1 :]] for i, one in enumerate(axes))
            needed = (
                i for i, x in enumerate(cramped) if not attempt(dials, [*x, 2 * _NO_AXIS - 1])
            )
            nudge = Move(first, second, (2 * _NO_AXIS - 1) / _NO_AXIS)
            yield replace(dial, within=frozenset(needed), nudge=nudge)


def axes(sample: Sample) -> list[Slot]:
    return [Slot(i, axis) for i, x in enumerate(sample.tensors) for axis in range(x.ndim)]


def numbers(sample: Sample) -> list[Slot]:
    return [Slot(i) for i, leaf in enumerate(sample.leaves) if type(leaf) is int and leaf >= 0]


def _length(sample: Sample, slot: Slot) -> Any:
    if slot.axis is None:
        return sample.leaves[slot.position]
    return sample.tensors[slot.position].shape[slot.axis]


def _is_number(slot: Slot) -> bool:
    return slot.axis is None


def _has_axis(slots: Collection[Slot]) -> bool:
    return not all(map(_is_number, slots))


def _parted(
    sample: Sample, slots: list[Slot], dial: Callable[[Collection[Slot]], Dial | None]
) -> tuple[list[Dial], list[Slot]]:
    """The smallest groups of equal slots that can be turned, and the slots that are left."""
    lined_up: dict[int, list[Slot]] = defaultdict(list)
    for slot in slots:
        if slot.axis is not None:
            lined_up[slot.axis - sample.tensors[slot.position].ndim].append(slot)
    found, rest = [], list(slots)
    for count in range(1, len(slots) + 1):
        groups = [tuple(group) for group in lined_up.values() if len(group) == count]
        if len(rest_axes := [slot for slot in rest if slot.axis is not None]) <= _SUBSETS_UP_TO:
            groups += itertools.combinations(rest_axes, count)
        if len(rest) <= _SUBSETS_UP_TO or len(rest) == count:
            groups += itertools.combinations(rest, count)
        for group in dict.fromkeys(groups):
            if _has_axis(group) and set(group) <= set(rest) and (one := dial(group)):
                untried = len(slots) > _SUBSETS_UP_TO >= count > 1  # are its own subsets
                parts, left = _parted(sample, list(group), dial) if untried else ([one], [])
                found += [one] if left else parts
                rest = [slot for slot in rest if slot not in group]
    return found, rest


def _turned(dial: Dial, attempt: Attempt, confirm: Attempt | None) -> Dial | None:
    """Two other sizes must work, since one could equal another axis by chance."""
    start = dial.start
    sizes = (2 * start, 3 * start)
    if not (first := attempt([dial], sizes[:1])) or not (second := attempt([dial], sizes[1:])):
        # A kernel's side may only have room to shrink. At 1, it would broadcast.
        sizes = (start - 1, start)
        if start < 3 or not (first := attempt([dial], sizes[:1])):
            return None
        second = attempt([dial], sizes[1:])
    if not second or (confirm and not confirm([dial], sizes[:1])):
        return None
    steps = (step for step in _STEPS if step < start and not start % step)
    fine = (x for x in steps if sizes[0] < start or attempt([dial], [start + x]))
    return replace(dial, step=next(fine, start), move=Move(first, second, sizes[1] / sizes[0]))
