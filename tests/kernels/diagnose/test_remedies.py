"""A way round a fault is not claimed on the strength of a lucky run."""

import random

import pytest
import torch

from tests.kernels.judge.judging import op_on, outcome, results
from tests.kernels.judge.planted import double, vector


def remedies(fails):
    def kernel(x):
        return x * (3 if x.dtype == torch.bfloat16 and fails() else 2)

    found = results(op_on(kernel, double, lambda: vector(64)), depth="quick")["forward"]
    return outcome(found, "ordinary").remedies


@pytest.mark.parametrize("rate", [0.6, 0.8, 1])
def test_a_fault_that_comes_and_goes_gets_only_its_true_remedy(rate):
    rng = random.Random(0)
    found = [remedies(lambda: rng.random() < rate) for _ in range(12)]
    assert {name for names in found for name in names} == {"upcast to float32"}
