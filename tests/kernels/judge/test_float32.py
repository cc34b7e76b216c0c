"""What sound kernels really do in float32 is no fault."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from opmatrix_core.formats import FORMATS
from opmatrix_core.policy import judge
from opmatrix_kernels.ops import opinfo
from tests.kernels.judge.judging import op_on, results


def halves():
    left = torch.rand(2, 40_000) + 0.5
    left[:, 20_000:] *= -1
    return left, torch.rand(40_000, 3) + 0.5


def in_order(x):
    return torch.tensor(x.detach().numpy().cumsum()[-1])


def by_doubling(x):
    """A parallel scan, in which a rounding is squared again and again."""
    for step in (2**i for i in range(len(x).bit_length())):
        x = torch.cat([x[:step], x[step:] * x[:-step]])
    return x


def folded_norm(x, mean, variance):
    scale = (variance + 1e-5).rsqrt()
    return x * scale - mean * scale


def from_log_sum(q, k, v):
    """Takes its weights from a saved log-sum-exp in backward, as fused attention does."""
    scores = q @ k.T
    again = (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v
    return again + (scores.softmax(-1) @ v - again).detach()


def same(fn, inputs):
    return fn, fn, inputs


KERNELS = {
    "halves that cancel": same(torch.matmul, halves),
    "equal terms in order": (in_order, torch.sum, lambda: (torch.full((20_000,), 0.1),)),
    "a mean under a mask": same(
        lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
        lambda: (torch.randn(200, 30), torch.rand(200, 30) > 0.3),
    ),
    "far coordinates": same(
        lambda x: F.interpolate(x, scale_factor=1.7, mode="linear"),
        lambda: (torch.randn(1, 1, 5000),),
    ),
    "values on a bin's edge": same(
        lambda x: torch.histc(x.detach(), 100, -10, 10), lambda: (torch.randn(300) * 2**-30,)
    ),
    "powers by doubling": (
        by_doubling,
        lambda x: x.cumprod(0),
        lambda: (torch.full((600,), 1.34),),
    ),
    "a norm folded into a scale and a shift": (
        folded_norm,
        lambda x, mean, variance: F.batch_norm(x, mean.detach(), variance.detach()),
        lambda: (torch.randn(2000, 4), torch.randn(4), torch.rand(4) + 0.5),
    ),
    "windows at float32 places": same(
        lambda x, places: F.fractional_max_pool2d(
            x, 1, (16_000, 1), _random_samples=places.detach()
        ),
        lambda: (torch.randn(1, 1, 32_641, 2), torch.rand(1, 1, 2)),
    ),
    "the nearest of many": same(
        lambda x: F.interpolate(x, 8169, mode="nearest-exact"), lambda: (torch.randn(2, 3, 4),)
    ),
    "results near 1e-42": same(
        lambda x: (x.sigmoid(), F.silu(x), F.mish(x)), lambda: (torch.linspace(-104, -86, 200),)
    ),
    "rounding to decimals": same(lambda x: x.round(decimals=3), lambda: (torch.randn(5000) + 50,)),
}


def judged(fn, reference, inputs):
    found = results(op_on(fn, reference, inputs), dtype="fp32", depth="quick")
    return {direction: judge(result.outcomes) for direction, result in found.items()}


@pytest.mark.parametrize("name", KERNELS)
def test_a_sound_kernel_is_valid(name):
    forward = judged(*KERNELS[name])["forward"]
    assert forward.verdict == "valid", forward.summary


class Littered(TorchDispatchMode):
    """Chooses what the memory held where CTC's workspace is not written: past each target's end."""

    def __init__(self, litter):
        super().__init__()
        self.litter = litter

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket is torch.ops.aten._ctc_loss:
            for row, length in zip(result[1], args[3], strict=True):
                row[:, 2 * int(length) + 1 :] = self.litter
        return result


@pytest.mark.parametrize("litter", [0, 1e5, 1e30])
def test_an_op_that_works_in_logarithms_is_held_to_float32_too(litter):
    def loss(scores, labels):
        lengths = [20, 5, 10, 15]
        return F.ctc_loss(scores.log_softmax(-1), labels, [50] * 4, lengths, reduction="sum")

    def steep(scores, labels):
        return loss(scores, labels) + 0.02 * (scores - scores.detach()).sum()

    def inputs():
        return torch.randn(50, 4, 20), torch.randint(1, 20, (4, 20))

    with Littered(litter):
        assert judged(loss, loss, inputs)["backward"].verdict == "valid"
        assert judged(steep, loss, inputs)["backward"].verdict == "wrong"


@pytest.mark.parametrize("points", [5000, 50_000])
@pytest.mark.parametrize(
    "counts",
    [
        lambda x: torch.histc(x.detach(), 64, -3.1, 3),
        lambda x: torch.histogramdd(x.detach(), [8, 8], range=[-3.1, 3, -3.1, 3]).hist,
    ],
)
def test_a_histogram_may_not_round_its_points_however_many_there_are(counts, points):
    def inputs():
        return (torch.randn(points, 2),)

    assert judged(counts, counts, inputs)["forward"].verdict == "valid"
    rounding = judged(lambda x: counts(x.bfloat16().float()), counts, inputs)
    assert rounding["forward"].verdict == "wrong"


def test_a_point_on_an_edge_of_bins_in_several_dimensions_may_fall_either_way(only_families):
    only_families("layouts")
    forward = results(opinfo.op("histogramdd"), dtype="fp32")["forward"]
    assert judge(forward.outcomes).verdict == "valid"


def test_attention_may_take_its_weights_from_a_rounded_log_sum():
    def inputs():
        return tuple(torch.randn(3, 6, 8) + 20)

    found = judged(from_log_sum, lambda q, k, v: (q @ k.T).softmax(-1) @ v, inputs)
    assert found["backward"].verdict == "valid", found["backward"].summary


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("gelu", "shapes"),
        ("grid_sample", "small_scale"),
        ("linear_cross_entropy.chunked", "frozen"),
    ],
)
def test_pytorchs_sound_float32_kernels_are_valid(name, family, only_families):
    only_families(family)
    name = f"nn.functional.{name}"
    if name not in opinfo.infos():
        pytest.skip("this release of PyTorch has no such op")
    for result in results(opinfo.op(name), dtype="fp32").values():
        assert judge(result.outcomes).verdict == "valid"


def flash(narrow, row_sums=1):
    """Attention whose backward takes each row's sum from the output. `narrow` rounds operands."""

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            weights = masked(narrow(q) @ narrow(k).T).softmax(-1)
            ctx.save_for_backward(q, k, v, weights, out := narrow(weights) @ narrow(v))
            return out

        @staticmethod
        def backward(ctx, grad):
            q, k, v, weights, out = ctx.saved_tensors
            sums = row_sums * (grad * out).cumsum(-1)[:, -1:]
            scores = narrow(weights * (narrow(grad) @ narrow(v).T - sums))
            return scores @ narrow(k), scores.T @ narrow(q), narrow(weights).T @ narrow(grad)

    return Flash.apply


def masked(scores):
    return scores.masked_fill(~torch.ones_like(scores).bool().tril(), -torch.inf)


@pytest.mark.parametrize(
    ("compute", "row_sums", "verdict"),
    [(None, 1, "valid"), (None, 1.0001, "wrong"), ("tf32", 1, "valid"), ("tf32", 1.05, "wrong")],
)
def test_a_row_sum_from_the_saved_output_need_not_cancel_exactly(compute, row_sums, verdict):
    def truncated(x):
        return (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)

    op = op_on(
        flash(truncated if compute else torch.clone, row_sums),
        lambda q, k, v: masked(q @ k.T).softmax(-1) @ v,
        lambda: tuple(torch.randn(3, 16, 128) / 3),
        compute=FORMATS.get(compute),
    )
    found = results(op, dtype="fp32", depth="quick")
    assert judge(found["backward"].outcomes).verdict == verdict


@pytest.mark.parametrize(("scale", "verdict"), [(1, "valid"), (1.01, "wrong")])
def test_a_reference_that_writes_over_an_operand_gets_the_usual_allowance(scale, verdict):
    def into_bias(a, b):
        total = a.new_ones(len(a), b.shape[1])
        return torch.addmm(total, a.detach(), b.detach(), out=total)

    def inputs():
        return torch.randn(8, 300), torch.randn(300, 8)

    op = op_on(lambda a, b: scale * into_bias(a, b), into_bias, inputs)
    found = results(op, dtype="fp32", depth="quick")
    assert judge(found["forward"].outcomes).verdict == verdict
