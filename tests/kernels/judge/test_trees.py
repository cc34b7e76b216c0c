import random
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from opmatrix_kernels import trees

Point = namedtuple("Point", "x y")


def grown(chance, depth):
    if not depth or chance.random() < 0.3:
        return chance.choice([1, 2.5, None, "a", torch.bfloat16, ..., slice(2), torch.Size([2, 3])])
    branches = [grown(chance, depth - 1) for _ in range(chance.randrange(4))]
    named = {f"k{-i}": branch for i, branch in enumerate(branches)}
    return chance.choice([branches, tuple(branches), named, OrderedDict(named), Point(branches, 1)])


@pytest.mark.parametrize("seed", range(5))
def test_the_short_cut_takes_trees_apart_and_rebuilds_them_as_torch_does(seed):
    chance = random.Random(seed)
    for tree in (grown(chance, 4) for _ in range(100)):
        assert trees.leaves(tree) == tree_leaves(tree)
        rebuilt = trees.refilled(tree, map(repr, tree_leaves(tree)))
        assert repr(rebuilt) == repr(tree_map(repr, tree))
