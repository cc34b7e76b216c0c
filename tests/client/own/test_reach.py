"""`check` reaches the faults that need a certain shape, values or way of calling."""

import math

import pytest
import torch

import opmatrix
from opmatrix_core.errors import OpmatrixError
from tests.kernels.judge.planted import fused, rms_norm, with_backward

R = torch.randn


def log_sum(x):
    return x.logsumexp(-1)


def blockwise_log_sum(x):
    top, total = torch.full_like(x[:, 0], -math.inf), 0
    for block in x.split(max(128, x.shape[1] // 4), -1):
        new = torch.maximum(top, block.amax(-1))
        top, total = new, total * (top - new).exp() + (block - new[:, None]).exp().sum(-1)
    return top + total.log()


def running_mean(window):
    def mean(x):
        i = torch.arange(len(x))
        seen = ((i <= i[:, None]) & (i > i[:, None] - window)).to(x.dtype)
        return seen @ x / seen.sum(-1, keepdim=True)

    return mean


def distances(a, b):
    return (a[:, None] - b).square().sum(-1)


def unit_rows(floor):
    return lambda x: x / x.abs().amax(-1, keepdim=True).clamp(min=floor)


class Stashes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        Stashes.scale = x.detach().float().exp()
        return Stashes.scale.to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return (grad * Stashes.scale).to(grad.dtype)


class SkipsAFactor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return (grad * b, grad * a) if ctx.needs_input_grad[0] else (None, grad)


def reuses_its_input(grad, x):
    x.data.copy_(2 * grad * x)
    return x.clone()


def reuses_its_upstream(grad, x):
    grad = grad.contiguous()
    grad.data.copy_(2 * grad * x)
    return grad


def by_blocks(weights, values):
    pairs = zip(weights.softmax(-1).split(16, -1), values.split(16), strict=True)
    return sum(part @ rows for part, rows in pairs)


def resampled(counter):
    def nearest(x):
        old = x.shape[-1]
        new = 3 * old // 2
        return x[:, (torch.arange(new, dtype=counter) * old // new).clamp(0, old - 1)]

    return nearest


X, PAIR = (R(6, 32),), (R(8, 16), R(8, 16))
# name: the kernel, its reference, an example, and the family that must find the fault.
FAULTY = {
    "one row": (lambda x: x.sum(1, True).squeeze(), lambda x: x.sum(1), X, "shapes"),
    "no rows": (lambda x: x.sum(1) if len(x) else x.sum(), lambda x: x.sum(1), X, "shapes"),
    "whole tiles": (lambda x: x.sum(1) * bool(x.shape[1] % 256), lambda x: x.sum(1), X, "shapes"),
    "two large axes": (
        lambda a, b: distances(a, b) * (min(len(a), len(b)) < 100),
        distances,
        PAIR,
        "shapes",
    ),
    "unequal lengths": (
        lambda a, b: distances(a, b) * (len(a) == len(b)),
        distances,
        PAIR,
        "shapes",
    ),
    "window": (fused(running_mean(math.inf)), running_mean(1024), (R(8, 4),), "shapes"),
    "batch past 65,535": (lambda x: x.sum(1) * (len(x) < 2**16), lambda x: x.sum(1), X, "shapes"),
    "rounded after each block": (
        by_blocks,
        lambda weights, values: weights.softmax(-1) @ values,
        (R(4, 24), R(24, 8)),
        "long_and_wide",
    ),
    "32-bit position": (resampled(torch.int32), resampled(torch.int64), X, "two_lengths"),
    "zero row": (fused(unit_rows(0)), unit_rows(1e-30), X, "plain_rows"),
    "masked block": (fused(blockwise_log_sum), log_sum, X, "masked_blocks"),
    "frozen input": (SkipsAFactor, torch.mul, PAIR, "frozen"),
    "stashed": (Stashes, torch.exp, X, "repeated_calls"),
    "saved input": (
        with_backward(torch.square, reuses_its_input),
        torch.square,
        X,
        "repeated_calls",
    ),
    "upstream": (
        with_backward(torch.square, reuses_its_upstream),
        torch.square,
        X,
        "shared_upstream",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_that_an_example_does_not_show_is_found(name, only_families):
    fn, reference, inputs, family = FAULTY[name]
    only_families(family)
    report = opmatrix.check(fn, reference, inputs)
    assert {*report.forward.failing, *report.backward.failing} == {family}


def test_a_resampler_that_counts_in_64_bits_is_valid_at_two_long_lengths(only_families):
    only_families("two_lengths")
    report = opmatrix.check(fused(resampled(torch.int64)), resampled(torch.int64), X)
    assert (report.forward.verdict, report.backward.verdict) == ("valid", "valid")


@pytest.mark.parametrize(("shift", "verdict"), [(0, "valid"), (0.25, "wrong")])
def test_a_rounded_product_may_carry_a_value_across_a_kink(shift, verdict, only_families):
    only_families("shapes", "flat")

    def kernel(x, weight, bias, out):
        hidden = x @ weight.T + bias
        return (hidden * (hidden > shift)) @ out

    def reference(x, weight, bias, out):
        return torch.nn.functional.linear(x, weight, bias).relu() @ out

    torch.manual_seed(0)
    report = opmatrix.check(kernel, reference, (R(16, 32), R(48, 32), R(48), R(48, 8)))
    assert report.backward.verdict == verdict


def to_every_tie(y):
    top = y.detach().amax(-1, keepdim=True)
    return top[:, 0] + ((y - y.detach()) * (y == top)).sum(-1)


@pytest.mark.parametrize(
    ("largest", "verdict"), [(lambda y: y.amax(-1), "valid"), (to_every_tie, "limited")]
)
def test_computed_values_that_tie_may_share_one_gradient(largest, verdict, only_families):
    only_families("plain_rows")
    torch.manual_seed(0)
    given = R(8, 32), R(32)
    report = opmatrix.check(lambda x, w: largest(x * w), lambda x, w: (x * w).max(-1)[0], given)
    assert report.backward.verdict == verdict


def test_a_report_says_which_sizes_each_named_axis_had():
    report = opmatrix.check(fused(rms_norm), rms_norm, (R(8, 64), R(64)))
    assert report.valid
    axes = {(axis.tensor, axis.axis): axis.sizes for axis in report.backward.coverage.axes}
    assert list(axes) == [("x", 0), ("x", 1), ("w", 0)]
    assert all(sizes[0] <= 1 and sizes[-1] > 2000 for sizes in axes.values())
    assert "Covered: " in str(report)


def one_shape(x):
    if x.shape != (6, 32):
        raise ValueError("Made for another shape.")
    return x * 2


@pytest.mark.parametrize("depth", ["quick", "standard"])
def test_one_shape_is_valid_only_if_no_other_is_wanted(depth):
    report = opmatrix.check(one_shape, lambda x: x * 2, X, depth=depth)
    assert report.forward.verdict == "limited"
    assert "Made for another shape" in report.forward.summary
    stuck = opmatrix.check(one_shape, one_shape, X, depth=depth)
    assert stuck.forward.verdict == "inconclusive"
    assert "resize=False" in str(stuck)
    assert opmatrix.check(one_shape, one_shape, X, depth=depth, resize=False).valid


def test_each_of_several_examples_is_judged():
    def fn(x):
        return x * (2 if x.ndim == 2 else 3)

    examples = [X, (R(2, 3, 4),)]
    assert opmatrix.check(fn, lambda x: x * 2, examples[:1], depth="quick").valid
    report = opmatrix.check(fn, lambda x: x * 2, examples, depth="quick")
    assert report.forward.witness.inputs == "bf16[2, 3, 4]"
    with pytest.raises(OpmatrixError, match="Example 2 has 2 tensors"):
        opmatrix.check(fn, fn, [X, PAIR])
