"""A resampler's gradient must go to the elements that its own forward pass read."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import interpolate, pad

import opmatrix
from opmatrix_core.policy import judge
from opmatrix_kernels.ops import opinfo
from tests.kernels.judge.judging import DEVICES, outcome, results
from tests.kernels.judge.planted import with_backward

EXACT = "nn.functional.interpolate.nearest-exact"


def in_float32(old, new):
    return ((torch.arange(new) + 0.5) * torch.tensor(old / new)).long().clamp(max=old - 1)


def ties_down(old, new):
    return ((2 * torch.arange(new) + 1) * old - 1) // (2 * new)


def inverted(old, new):
    """Each input finds its first output by the inverse scale, which rounds in other places."""
    starts = (torch.arange(old) * torch.tensor(new / old) - 0.5).ceil()
    return torch.searchsorted(starts, torch.arange(new).float(), right=True) - 1


def resampler(reads, credits):
    """Two rules give each output's source along an axis: one forward, and one backward."""

    def taken(rule, x, shape):
        for axis in range(2, x.ndim):
            x = x.index_select(axis, rule(x.shape[axis], shape[axis]).to(x.device))
        return x

    def fn(x, *args, **kwargs):
        shape = interpolate(x.to("meta"), *args, **kwargs).shape
        credited = taken(credits, x.float(), shape)
        return (taken(reads, x.detach(), shape) + (credited - credited.detach())).to(x.dtype)

    return fn


def by_size(fn):
    op = opinfo.op(EXACT)

    def samples(*where):
        return [x for x in op.samples(*where) if not x.kwargs["scale_factor"]]

    return replace(op, fn=fn, samples=samples)


@pytest.fixture(autouse=True)
def alone(only_families):
    only_families("odd_ratios")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(("credits", "failing"), [(in_float32, []), (inverted, ["odd_ratios"])])
def test_backward_must_round_a_position_as_forward_did(device, dtype, credits, failing):
    found = results(by_size(resampler(in_float32, credits)), device, dtype)
    assert outcome(found["backward"], "odd_ratios").judged
    assert list(judge(found["backward"].outcomes).failing) == failing
    assert [one.family for one in found["forward"].outcomes] == ["ordinary"]


def test_a_position_on_a_boundary_may_go_the_other_way_in_both_directions():
    found = outcome(results(by_size(resampler(ties_down, ties_down)))["backward"], "odd_ratios")
    assert found.judged > 100 and found.excess == 0


def test_a_fault_that_float64_shares_is_found_and_can_be_replayed():
    x = torch.zeros(1, 1, 4, requires_grad=True)
    interpolate(x, scale_factor=1.2).sum().backward()
    read = interpolate(torch.arange(4.0).view(1, 1, 4), scale_factor=1.2).flatten().long()
    faulty = not torch.equal(x.grad.flatten().long(), read.bincount(minlength=4))

    found = results(opinfo.op("nn.functional.upsample_nearest"))["backward"]
    assert list(judge(found.outcomes).failing) == ["odd_ratios"] * faulty
    if faulty:
        case = outcome(found, "odd_ratios").witness.case
        again = results(opinfo.op("nn.functional.upsample_nearest"), only=case)["backward"]
        assert outcome(again, "odd_ratios").witness.got == outcome(found, "odd_ratios").witness.got


def doubled(x):
    return interpolate(x, scale_factor=2)


def reversing(x):
    return doubled(with_backward(torch.clone, lambda grad, _: -grad)(x))


def shrunk(x, resample=interpolate):
    return resample(x, size=x.shape[-1] // 6 + 1, mode="nearest-exact")


@pytest.mark.parametrize(
    ("fn", "reference", "failing"),
    [
        (lambda x: x.repeat_interleave(2, -1), doubled, []),
        (lambda x: pad(doubled(x), (1, 1)), lambda x: pad(doubled(x), (1, 1)), []),
        (lambda x: reversing(x), reversing, []),
        (lambda x: shrunk(x, resampler(in_float32, in_float32)), shrunk, []),
        (lambda x: shrunk(x, resampler(in_float32, inverted)), shrunk, ["odd_ratios"]),
    ],
)
def test_a_users_resampler_is_held_to_its_own_forward_pass(fn, reference, failing):
    report = opmatrix.check(fn, reference, lambda n: (torch.randn(2, 3, n),))
    assert list(report.backward.failing) == failing
