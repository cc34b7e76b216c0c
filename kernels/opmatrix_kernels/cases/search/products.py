"""One list of matrix products, for every op that comes down to one.

A library has thousands of kernels for them, which `mm`, `linear`, `einsum` and others share. Each
such op is steered to the same products, so a shape that shows a fault in one meets them all.
"""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from opmatrix_core import workloads
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.search import budgets, chance, designs
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.cases.spaces.space import Space
from opmatrix_kernels.cases.spaces.traces import Trace
from opmatrix_kernels.ops.aten import Kind

_OPS = ("mm", "addmm", "bmm", "baddbmm")
# The gradient of a nested product holds all of its terms in memory. Past these, it is not taken.
_MOST_TERMS = 1 << 27


class Product(NamedTuple):
    batch: int
    rows: int
    inner: int
    columns: int


def steered(maker: CaseMaker, spaces: list[Space], limit: float) -> Iterator[Point]:
    """The products of the shipped workloads, and then others near them, without end."""
    steerable = ((x, _roles(x)) for x in spaces)
    whole = [pair for pair in steerable if {"rows", "inner", "columns"} <= pair[1].keys()]
    if not whole:
        return
    space, roles = min(whole, key=lambda pair: len(pair[0].dials))
    rng = random.Random("products")
    real = [x for x in _real() if x.batch == 1 or "batch" in roles]
    near = (
        Product(*(n if n == 1 else chance.near(n, rng) for n in x)) for x in itertools.cycle(real)
    )
    rest = space.least(1)
    nested = space.trace and Kind.NESTS in space.trace.traits.kinds
    for product in itertools.chain(real, near):
        wanted = {dial: getattr(product, role) for role, dial in roles.items()}
        sizes = chance.fitted(maker, space, list(designs.having(space, rest, wanted)), limit)
        if sizes is None:
            return
        terms = math.prod(sizes[dial] for dial in roles.values())
        point = Point(space, sizes, grad=int(not nested or terms <= _MOST_TERMS))
        turned = rng.choice([None, *space.domains])
        yield point if turned is None else replace(point, layout="column-major", target=turned)


def _roles(space: Space) -> dict[str, int]:
    """Which dial sets each size of the product."""
    roles: dict[str, int] = {}
    for i, dial in enumerate(space.dials if space.is_product else ()):
        before, after = map(_in, dial.move[:2]) if dial.move else (None, None)
        if before and after:
            changed = [
                role for role, x, y in zip(Product._fields, before, after, strict=True) if x != y
            ]
            roles |= dict.fromkeys(changed, i) if len(changed) == 1 else {}
    return roles


def _in(trace: Trace) -> Product | None:
    for step in trace.steps:
        if step.name in _OPS:
            return _of(*step.operands[-2:])
        if step.name == "_trilinear":  # which begins with such a product for each of its results
            return _of(*step.operands[:2])._replace(batch=1)
    return None


def _of(left: torch.Size | tuple[int, ...], right: torch.Size | tuple[int, ...]) -> Product:
    return Product(math.prod(left[:-2]), left[-2], left[-1], right[-1])


@cache
def _real() -> list[Product]:
    """Alignment and a long inner axis do most to choose a kernel, so one of each sort is first."""
    calls = (x for one in workloads.shipped().values() for x in one.calls if x.op in _OPS)
    operands = ([x.shape for x in call.args if isinstance(x, workloads.Shaped)] for call in calls)
    found = sorted({_of(*shapes[-2:]) for shapes in operands})
    random.Random(0).shuffle(found)
    alike: dict[object, list[Product]] = {}
    for one in found:
        alignments = tuple(math.gcd(n, 8) for n in one[1:])
        alike.setdefault((alignments, one.inner > max(one.rows, one.columns)), []).append(one)
    return list(budgets.in_turn(alike.values()))
