"""The geometry of a cell's coverage: a strip for each axis, with a mark at each size tried."""

import math
from typing import NamedTuple

from opmatrix_core.coverage import Axis, Coverage

MOST = 12  # strips


class Tick(NamedTuple):
    place: str  # a share of the strip's width, so that text keeps its size on any screen
    size: int
    fails: bool = False


class Strips(NamedTuple):
    axes: list[tuple[Axis, list[Tick]]]
    scale: list[Tick]
    others: int  # axes that are not drawn


def strips(coverage: Coverage) -> Strips:
    """Lays the axes out on one logarithmic scale. If there are too many, the fullest are drawn."""
    tried = [axis for axis in coverage.axes if axis.sizes]
    fullest = sorted(tried, key=lambda axis: -len(axis.sizes))[:MOST]
    drawn = [axis for axis in tried if axis in fullest]
    largest = max((size for axis in drawn for size in axis.sizes), default=1)
    step = max(1, math.ceil(math.log2(max(largest, 2)) / 4))  # in powers of two

    def tick(size: int, fails: bool = False) -> Tick:
        power = math.log2(size) if size > 0 else -step / 2  # an empty axis goes before 1
        return Tick(f"{100 * (power + step / 2) / (4.5 * step):.1f}%", size, fails)

    return Strips(
        axes=[(a, [tick(size, size in a.failed) for size in a.sizes]) for a in drawn],
        scale=[tick(2 ** (step * n)) for n in range(5)],
        others=len(tried) - len(drawn),
    )
