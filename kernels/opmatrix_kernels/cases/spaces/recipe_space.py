"""The space of a recipe, which makes its own inputs at each size."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from opmatrix_kernels.cases.spaces.dials import Dial, Slot
from opmatrix_kernels.cases.spaces.space import Sizes, Space
from opmatrix_kernels.cases.spaces.traces import Move, Trace
from opmatrix_kernels.op import Recipe, Sample


@dataclass(eq=False, kw_only=True)
class RecipeSpace(Space):
    """Its dials are a recipe's size, and each keyword-only integer that the recipe takes."""

    recipe: Recipe
    smallest: int
    cook: Callable[[Recipe, int], Sample]

    @cached_property
    def dials(self) -> list[Dial]:
        start, found = (self.smallest, *self._keywords.values()), []
        for i, n in enumerate(start):
            twice, more = (
                partial(self.outline, (*start[:i], times * n, *start[i + 1 :])) for times in (2, 4)
            )
            before, after = self.run(lambda _: twice()), self.run(lambda _: more())  # noqa: B023
            if not (before and after):
                return []
            pairs = zip(self.sample.tensors, twice().tensors, strict=False)
            slots = (
                Slot(position, axis)
                for position, (x, y) in enumerate(pairs)
                for axis in range(min(x.ndim, y.ndim))
                if x.shape[axis] != y.shape[axis]
            )
            found.append(Dial(frozenset(slots), n, move=Move(before, after, 2)))
        return found

    @cached_property
    def trace(self) -> Trace | None:
        return self.run(lambda _: self.sample)

    def outline(self, sizes: Sizes) -> Sample:
        """It has values, since a recipe cannot be asked for less."""
        n, *others = sizes or self.start
        return self.cook(partial(self.recipe, **dict(zip(self._keywords, others, strict=True))), n)

    @cached_property
    def trusted(self) -> bool:
        return bool(self._keywords) or len(self.domains) == len(self.sample.tensors)

    @cached_property
    def _keywords(self) -> dict[str, int]:
        given = inspect.signature(self.recipe).parameters.values()
        return {
            x.name: x.default for x in given if x.kind is x.KEYWORD_ONLY and type(x.default) is int
        }

    @cached_property
    def _outlines(self) -> Trace | None:
        return None

    def _slices_agree(self, number: int) -> bool:
        """A slice of pivots or of offsets is not valid, and a kernel may trust it."""
        structured = self.has_indices(number) or self.dials[number].tensors & self.op.fixed
        return not structured and super()._slices_agree(number)

    def _takes(self, sizes: Sizes) -> bool:
        return bool(self.run(lambda _: self.outline(sizes)))
