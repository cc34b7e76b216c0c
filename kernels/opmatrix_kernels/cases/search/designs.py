"""Sizes that are chosen by design. No seed has a say in them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.search.budgets import most
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Sizes, Space

_TAIL = 65  # one past a whole number of tiles of 8, 16, 32 or 64
_SHARERS = 8


def axes(space: Space) -> list[int]:
    """The dials that set lengths, as opposed to numbers among the arguments."""
    return [i for i, dial in enumerate(space.dials) if dial.within is None]


def numbers(space: Space) -> list[int]:
    return [i for i, dial in enumerate(space.dials) if dial.within is not None]


def innermost(space: Space, position: int = 0) -> int | None:
    """The dial of a tensor's last axis."""
    last = space.sample.tensors[position].ndim - 1 if space.sample.tensors else -1
    return next((i for i in axes(space) if last in space.dials[i].axes(position)), None)


def summed(space: Space) -> list[int]:
    """The dials along which terms are added up, in one direction or the other."""
    assert space.trace
    computes = not (space.trace.traits.exact or space.op.arity)
    return [i for i in axes(space) if space.spreads(i) or (computes and not space.separable(i))]


def windows(space: Space) -> Iterator[tuple[int, int]]:
    """Of a convolution: the dial of an image's side, and that of the window which slides on it."""
    pairs = itertools.combinations(axes(space) if space.is_product else (), 2)
    return (pair for pair in pairs if space.shares_an_axis(*pair))


def resizings(space: Space) -> Iterator[tuple[int, int]]:
    """For each axis whose length the op changes, its dial in the input and that in the output."""
    assert space.trace
    if not space.sample.tensors:
        return
    shape = space.sample.tensors[0].shape
    inputs = {a - len(shape): i for i in axes(space) for a in space.dials[i].axes(0)}
    for after, dial in reversed(list(enumerate(space.dials))):
        if (axis := dial.lengthens) is None or axis not in inputs:
            continue
        if inputs[axis] != after or space.trace.shapes[0][axis] != shape[axis]:
            yield inputs[axis], after


def lean_with_own_numbers(maker: CaseMaker, space: Space) -> Sizes:
    """Strides and paddings choose the kernel, so they stay."""
    return having(space, lean(maker, space), {i: space.start[i] for i in numbers(space)})


def lean(maker: CaseMaker, space: Space, size: int = 2) -> Sizes:
    """Small sizes, which leave room for one or two large ones.

    A user's kernel may take few widths, so only what is like a batch shrinks there.
    """
    if not maker.own:
        return space.least(size)
    small = (min(x.start, size * x.step) for x in space.dials)
    return tuple(n if space.separable(i) else space.start[i] for i, n in enumerate(small))


def backdrops(maker: CaseMaker, space: Space, size: int = 2) -> list[Sizes]:
    """`lean` and, for a user's kernel, narrower sizes that leave more room if it takes them."""
    own = lean(maker, space, size)
    narrow = tuple(map(min, own, space.least(8))) if maker.own else own
    return list(dict.fromkeys((narrow, own)))


def having(space: Space, sizes: Sizes, wanted: Mapping[int, int]) -> Sizes:
    """With these dials at those sizes, or at the next that they can take."""
    steps = (dial.step for dial in space.dials)
    rounded = (
        -(-wanted[i] // step) * step if i in wanted else sizes[i] for i, step in enumerate(steps)
    )
    return tuple(rounded)


def largest(
    maker: CaseMaker,
    space: Space,
    sizes: Sizes,
    choices: Iterable[Mapping[int, int]],
    share: float = 1,
) -> Iterator[Sizes]:
    """The first of the choices that is valid and affordable, if one is."""
    limit = most(maker, space, share)
    for choice in choices:
        wanted = having(space, sizes, choice)
        # The estimate multiplies an image by its window, where the output only adds them.
        added = any(space.shares_an_axis(*pair) for pair in itertools.combinations(choice, 2))
        likely = added or space.estimate(wanted).work(maker.device) <= limit
        if likely and (cost := space.cost(wanted)) and cost.work(maker.device) <= limit:
            yield wanted
            return


def with_number(space: Space, number: int, size: int) -> dict[int, int]:
    """A number at that size, and twice as much on each axis that it must fit in."""
    return {number: size} | dict.fromkeys(space.dials[number].within or (), 2 * size)


def shared_with_tails(point: Point) -> Iterator[Point]:
    """Later tensors expanded along an axis, as keys are over heads, while the others have a tail.

    The innermost axis stays, since it is most often what chose the kernel.
    """
    space, sizes = point.space, point.sizes or point.space.start
    outer = [i for i in axes(space) if i != innermost(space)]
    for shared in reversed(outer):
        tensors = space.dials[shared].tensors & space.domains.keys()
        if 0 in tensors and len(tensors) > 1 and space.separable(shared):
            after = [i for i in outer if _follows(space, i, shared)]
            wanted = {i: _TAIL if i in after else min(sizes[i], 2) for i in outer}
            twisted = having(space, sizes, wanted | {shared: _SHARERS})
            yield from (Point(space, twisted, layout=f"shared {shared}", grad=x) for x in (0, 1))


def _follows(space: Space, number: int, shared: int) -> bool:
    """Whether it is an axis within the slices that are shared, and not a further batch."""
    own, other = space.dials[number], space.dials[shared]
    batch = own.tensors >= other.tensors and space.separable(number)
    return not batch
