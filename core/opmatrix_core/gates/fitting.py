"""The search for the condition with the fewest bounds that separates two sets of points."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product

from opmatrix_core.gates.conditions import Axis, Bound, Condition, Point, Term, within


def fit(works: Sequence[Point], fails: Sequence[Point], axes: Sequence[Axis]) -> list[Condition]:
    """The simplest conditions that admit all of `works` and none of `fails`, likeliest first.

    No point may be in both. If SM75 fails and SM90 works, the threshold is SM90: the untested
    values in between are not admitted.
    """
    if not works:
        return [Condition(terms=[])]
    found = [Condition(terms=[box]) for box in _boxes(works, fails, axes)]
    stairs = _stairs(works, fails, axes)
    if stairs not in found and not (found and stairs.exceptions):
        found.append(stairs)
    fewest = min(len(condition.bounds) for condition in found)
    return [condition for condition in found if len(condition.bounds) == fewest]


def _boxes(works: Sequence[Point], fails: Sequence[Point], axes: Sequence[Axis]) -> Iterator[Term]:
    """Every single term that fits, from the sides of the box around the points that work."""
    sides = [Bound(axis=a, relation=">=", value=str(min(p[a] for p in works))) for a in axes]
    sides += [Bound(axis=a, relation="<=", value=str(max(p[a] for p in works))) for a in axes]
    for count in range(len(sides) + 1):
        for term in map(list, combinations(sides, count)):
            if not any(within(term, point) for point in fails):
                yield term


def _stairs(works: Sequence[Point], fails: Sequence[Point], axes: Sequence[Axis]) -> Condition:
    """Lower bounds, and as exceptions the failures that are newer than something that works."""
    too_old = [f for f in fails if not any(all(f[a] >= w[a] for a in axes) for w in works)]
    terms = _cover(works, too_old, axes, exact=False)
    let_in = [point for point in fails if any(within(term, point) for term in terms)]
    return Condition(terms=terms, exceptions=_cover(let_in, works, axes, exact=True))


def _cover(
    inside: Sequence[Point], outside: Sequence[Point], axes: Sequence[Axis], exact: bool
) -> list[Term]:
    """Few terms that together take in all of `inside` and nothing of `outside`.

    Sets of points are bit masks. `exact` allows every kind of bound, and not just lower ones.
    """
    points = [*inside, *outside]
    wanted = (1 << len(inside)) - 1
    candidates: dict[int, Term] = {}
    for choice in product(*(_choices(axis, inside, points, exact) for axis in axes)):
        mask = (1 << len(points)) - 1
        for _, admitted in choice:
            mask &= admitted
        if 0 < mask <= wanted:
            term = [bound for bound, _ in choice if bound]
            if mask not in candidates or _cost(term, axes) < _cost(candidates[mask], axes):
                candidates[mask] = term

    chosen: list[int] = []
    while missing := wanted & ~_union(chosen):
        gain = {m: (m & missing).bit_count() / (len(t) or 0.5) for m, t in candidates.items()}
        chosen.append(min(candidates, key=lambda m: (-gain[m], _cost(candidates[m], axes))))
    for mask in list(chosen):
        if _union([other for other in chosen if other != mask]) == wanted:
            chosen.remove(mask)
    return sorted((candidates[mask] for mask in chosen), key=lambda term: _cost(term, axes))


def _choices(
    axis: Axis, inside: Sequence[Point], points: Sequence[Point], exact: bool
) -> list[tuple[Bound | None, int]]:
    """What a term can ask of one axis, with the points that pass. Narrow bounds come first."""
    values = [str(value) for value in sorted({point[axis] for point in inside})]
    bounds = [Bound(axis=axis, relation=">=", value=value) for value in reversed(values)]
    if exact:
        equal = [Bound(axis=axis, relation="==", value=value) for value in values]
        bounds = equal + bounds + [Bound(axis=axis, relation="<=", value=value) for value in values]
    masks = (sum(1 << i for i, point in enumerate(points) if b.holds(point)) for b in bounds)
    return [(None, -1), *zip(bounds, masks, strict=True)]


def _cost(term: Term, axes: Sequence[Axis]) -> tuple[int, int]:
    return len(term), sum(axes.index(bound.axis) for bound in term)


def _union(masks: Sequence[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
