"""From tasks with expected costs to shards."""

import re
from collections.abc import Mapping
from typing import TypeVar

from opmatrix_core.nouns import Depth, Evidence, Target

T = TypeVar("T")

# Seconds for a task that nobody has timed.
GUESS: dict[Depth, float] = {"quick": 0.03, "standard": 1.5, "exhaustive": 5}
COMPILE_GUESS = 0.05
# Some kinds of op take this many times as long. They have many samples or kernels, or kernels that
# compile at first use. If one of them started last, a first sweep would have to wait for it.
SLOW = {
    32: r"attention|attn|grid_sampl|conv2d|bilinear$|bicubic",
    12: r"conv\w*[23]d|(mm|matmul|prod|cumsum)$|polygamma|max_pool|nll_loss|cross_ent|logspace",
    4: r"conv|pool|interpolate|sample|linear|loss|norm\b|var|std|unique|dist$|^masked\.|^optim",
}
# A runner looks at the queue between shards, so this bounds how long an urgent job waits.
SHARD_SECONDS = 2.0
SHARD_TASKS = 25
# Enough shards for each runner that they all finish close together.
SHARDS_PER_SLOT = 8

SMALL_JOB_OPS = 10
SMALL_JOB_PRIORITY = 10


def default_priority(ops: int) -> int:
    return SMALL_JOB_PRIORITY if ops <= SMALL_JOB_OPS else 0


def guess(target: Target, op: str, depth: Depth) -> float:
    if target.evidence is Evidence.COMPILED:
        return COMPILE_GUESS
    return GUESS[depth] * next((factor for factor, kind in SLOW.items() if re.search(kind, op)), 1)


def pack(costs: Mapping[T, float], slots: int) -> list[list[T]]:
    """Longest first: a slow task is a shard by itself, and quick ones share a lease."""
    budget = min(SHARD_SECONDS, sum(costs.values()) / (slots * SHARDS_PER_SLOT))
    shards: list[list[T]] = []
    spent = 0.0
    for task in sorted(costs, key=costs.__getitem__, reverse=True):
        if not shards or spent + costs[task] > budget or len(shards[-1]) == SHARD_TASKS:
            shards.append([])
            spent = 0
        shards[-1].append(task)
        spent += costs[task]
    return shards
