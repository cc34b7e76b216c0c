"""Each allowance has a sound kernel that needs it, and a fault that it must not excuse."""

import math
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch.nn import functional as F

from opmatrix_core import allowances
from opmatrix_core.formats import FORMATS
from opmatrix_core.policy import judge
from opmatrix_kernels.judge import excusing
from opmatrix_kernels.judge.allowances import ALLOWANCES
from tests.kernels.judge import planted
from tests.kernels.judge.judging import judgements, needs_gpu, op_on, results
from tests.kernels.judge.planted import fused, with_backward

E4M3 = torch.float8_e4m3fn


@dataclass
class Pair:
    reference: Any
    sound: Any
    faulty: Any
    inputs: Any
    direction: str = "forward"
    dtype: str = "bf16"
    options: dict = field(default_factory=dict)
    broader: tuple = ()  # allowances that include this one, and say less


def normal(*shapes, scale=1):
    return lambda: tuple(scale * torch.randn(shape) for shape in shapes)


def given(*values):
    return lambda: tuple(map(torch.tensor, values))


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def tail_cut(fn, at=-3):
    return lambda x: torch.where(x < at, x * 0, fn(x))


def softplus(x):
    return x.exp().log1p()


def tanh_by_output(slope):
    return with_backward(torch.tanh, lambda g, x: (g * slope(x.tanh().float())).to(g.dtype))


def row_maximum(share):
    """`share` turns the mask of the tied elements into their shares of the gradient."""

    def backward(grad, x):
        return grad[:, None] * share((x == x.amax(-1, keepdim=True)).to(x.dtype))

    return with_backward(lambda x: x.amax(-1), backward)


def to_the_last(tied):
    return tied * (tied.flip(-1).cumsum(-1).flip(-1) == 1)


def tied_rows():
    return (torch.randint(-2, 2, (6, 40)).float(),)


def hinge(margin):
    def loss(x, target):
        terms = (margin - x[:, :1]) + x[:, 1:]
        return torch.where(terms > 0, terms, 0).sum() / x.numel()

    return loss


def ramp(step_error):
    def fn(start):
        step = torch.tensor(53 / 49 + step_error, dtype=torch.bfloat16)
        steps = torch.arange(50)
        return torch.where(steps < 25, start - step * steps, step * (49 - steps) - 3)

    return fn


def in_e4m3(rounded):
    return lambda a, b: (rounded(a.float()) @ rounded(b.float())).to(a.dtype)


def same_sign_matrices():
    return torch.rand(8, 64) + 0.5, torch.rand(64, 8) + 0.5


def stretched(align_corners):
    return lambda x: F.interpolate(x, scale_factor=21, mode="linear", align_corners=align_corners)


def mean_of_middles(x):
    return x.sort().values[..., 1:3].mean(-1)


PAIRS = {
    "undefined": Pair(
        planted.softmax,
        lambda x: x.softmax(-1).nan_to_num(0),
        lambda x: x.softmax(-1).nan_to_num(0) * x.isfinite().all(),
        given([[-math.inf, -math.inf], [0.5, 1.0]]),
    ),
    "float32-too": Pair(softplus, fused(softplus), softplus, given([12.0, 100.0]), dtype="fp16"),
    "float32-inside": Pair(
        torch.exp,
        lambda x: (x * math.log2(math.e)).exp2(),
        lambda x: x.exp() * (1 + 2.0**-17),
        normal(500, scale=8),
        dtype="fp32",
    ),
    "saved-output": Pair(
        torch.tanh,
        tanh_by_output(lambda y: 1 - y * y),
        tanh_by_output(lambda y: (1 - y * y) * (y.abs() < 0.9)),
        normal(500, scale=2),
        "backward",
        broader=("steps", "scalars", "written-out"),
    ),
    "steps": Pair(
        lambda x, y: x * y + x,
        lambda x, y: x * y + x,
        lambda x, y: torch.where((x * y + x).abs() < 0.02, 0, x * y + x),
        normal(2000, 2000),
        broader=("scalars",),
    ),
    "terms": Pair(
        torch.matmul,
        lambda a, b: (a[:, :, None] * b).sum(1),
        lambda a, b: planted.narrow_sum(a[:, :, None] * b, 1, chunk=1),
        normal((16, 300), (300, 16)),
    ),
    "declared-compute": Pair(
        torch.matmul,
        in_e4m3(lambda x: x.to(E4M3).float()),
        in_e4m3(lambda x: (x.view(torch.int32) & -(1 << 20)).view(torch.float32)),
        same_sign_matrices,
        dtype="fp16",
        options={"compute": FORMATS["fp8_e4m3"]},
    ),
    "code-ties": Pair(
        lambda x: x.to(E4M3),
        lambda x: (x.float() * (1 + 2.0**-22)).to(E4M3),
        lambda x: (x.float() * 1.01).to(E4M3),
        given([1.0625, 1.0546875]),
    ),
    "fused-steps": Pair(
        lambda x, y: torch.sub(x, y, alpha=3),
        lambda x, y: x - (y.bfloat16() * 3).to(x.dtype),
        lambda x, y: x - y * 3.1,
        normal(2000, 2000),
        broader=("written-out",),
    ),
    "transform": Pair(
        planted.spectrum,
        planted.butterflies,
        lambda x: planted.butterflies(x * (1 + 0.02 * (torch.arange(16) % 2)).to(x)),
        lambda: (8 + torch.randn(16) / 4,),
        dtype="fp16",
        broader=("terms",),
    ),
    "weights": Pair(stretched(True), stretched(True), stretched(False), normal((8, 8, 54))),
    "ramp": Pair(lambda start: torch.linspace(start, -3, 50), ramp(0), ramp(0.03), lambda: (50,)),
    "ties": Pair(
        lambda x: x.amax(-1),
        row_maximum(to_the_last),
        row_maximum(lambda tied: tied),
        tied_rows,
        "backward",
    ),
    "scalars": Pair(
        lambda x: x - 0.1,
        lambda x: x - torch.tensor(0.1, dtype=torch.bfloat16),
        lambda x: x - 0.102,
        given([0.1, 0.1005859375, 0.099609375]),
    ),
    "written-out": Pair(
        tanh_gelu, planted.gelu_steps, tail_cut(planted.gelu_steps), normal(500, scale=2)
    ),
    "hinge": Pair(
        F.multi_margin_loss,
        hinge(1),
        hinge(0.9),
        given([[-0.67578125, -1.671875, -1.625]] * 3, [0, 0, 0]),
        "backward",
    ),
    "flushed-subnormals": Pair(
        planted.double,
        lambda x: 2 * planted.flushed(x),
        lambda x: 2 * x * (x.abs() > 1e-37),
        given([1e-39, 3e-38, 1.0]),
        options={"flushes_subnormals": True},
    ),
    "own-semantics": Pair(
        lambda x: x.median(-1).values,
        mean_of_middles,
        lambda x: mean_of_middles(x) * (1.1 if x.itemsize == 2 else 1),
        normal((8, 4)),
        options={"own_semantics": True},
    ),
    "other-device": Pair(
        lambda x: x * (2 if x.is_cuda else 3),
        lambda x: x * 2,
        lambda x: x * 4,
        normal(8),
        broader=("float32-too",),
    ),
}
NAMES = [pytest.param(name, marks=needs_gpu if name == "other-device" else ()) for name in PAIRS]


def outcomes(name, fn):
    pair, device = PAIRS[name], "cuda" if name == "other-device" else "cpu"
    op = op_on(fn, pair.reference, pair.inputs, **pair.options)
    return results(op, device, pair.dtype, depth="quick")[pair.direction].outcomes


def without(monkeypatch, *names):
    rest = [one for one in excusing.ALLOWANCES if one.name not in names]
    monkeypatch.setattr(excusing, "ALLOWANCES", rest)


def test_each_allowance_is_tested_and_described_by_its_docstring():
    assert {one.name: one.bounds.__doc__ for one in ALLOWANCES} == allowances.REASONS
    assert PAIRS.keys() == allowances.REASONS.keys()


@pytest.mark.parametrize("name", NAMES)
def test_a_sound_kernel_needs_it(name, monkeypatch):
    without(monkeypatch, *PAIRS[name].broader)
    found = outcomes(name, PAIRS[name].sound)
    assert judge(found).verdict == "valid", judge(found).summary
    assert name in allowances.needed(found)
    without(monkeypatch, name)
    assert judge(outcomes(name, PAIRS[name].sound)).verdict == "wrong"


@pytest.mark.parametrize("name", NAMES)
def test_it_does_not_excuse_a_fault(name):
    assert judge(outcomes(name, PAIRS[name].faulty)).verdict == "wrong"


def test_the_answer_says_where_an_allowance_let_a_large_error_pass():
    (note,) = allowances.notes(outcomes("saved-output", torch.tanh))
    assert note.startswith("The allowance saved-output let ")
    assert "0 for " in note


def verdicts(fn, reference, inputs, dtype="bf16", depth="quick"):
    found = results(op_on(fn, reference, inputs), dtype=dtype, depth=depth)
    return [judge(result.outcomes).verdict for result in found.values()]


def slope_at_zero(slope):
    return with_backward(torch.relu, lambda g, x: g * torch.where(x == 0, slope, x > 0).to(g.dtype))


@pytest.mark.parametrize(
    ("fn", "reference", "verdict"),
    [
        (slope_at_zero(0.5), torch.relu, "valid"),
        (slope_at_zero(1.0), torch.relu, "valid"),
        (slope_at_zero(1.1), torch.relu, "wrong"),
        (slope_at_zero(-0.1), torch.relu, "wrong"),
        (lambda x: x.max(-1).values, lambda x: x.amax(-1), "valid"),
        (lambda x: x.amax(-1), lambda x: x.max(-1).values, "valid"),
        (lambda x: x.flip(-1).sort().values, lambda x: x.sort().values, "valid"),
        (lambda x: x.flip(-1).median(-1).values, lambda x: x.median(-1).values, "valid"),
        (lambda x: x.abs().flip(-1).max(-1).values, lambda x: x.norm(math.inf, -1), "valid"),
        (row_maximum(lambda tied: tied * 0), lambda x: x.amax(-1), "wrong"),
        (row_maximum(lambda tied: to_the_last(tied) * 0.8), lambda x: x.amax(-1), "wrong"),
        (row_maximum(lambda tied: to_the_last(1 - tied)), lambda x: x.amax(-1), "wrong"),
        (
            row_maximum(lambda tied: 2 * to_the_last(tied) - to_the_last(tied.flip(-1)).flip(-1)),
            lambda x: x.amax(-1),
            "wrong",
        ),
    ],
)
def test_at_a_tie_a_true_subgradient_passes_and_nothing_else(fn, reference, verdict):
    assert verdicts(fn, reference, tied_rows) == ["valid", verdict]


def last_two(x):
    return x.shape[-1] - 1 - x.flip(-1).topk(2).indices


@pytest.mark.parametrize(
    ("fn", "verdict"),
    [
        (last_two, "valid"),
        (lambda x: last_two(x)[:, :1].repeat(1, 2), "wrong"),
        (lambda x: (last_two(x) + 1) % x.shape[-1], "wrong"),
        (lambda x: last_two(x) + x.shape[-1], "wrong"),
    ],
)
def test_any_tied_index_passes_and_no_other(fn, verdict):
    assert verdicts(fn, lambda x: x.topk(2).indices, tied_rows)[0] == verdict


def test_a_comparison_has_no_tie():
    assert verdicts(lambda x: x * 2 >= 0, lambda x: x * 2 > 0, tied_rows)[0] == "wrong"


@pytest.mark.parametrize("spoilt", [7, math.nan])
def test_one_row_of_nan_excuses_no_other(spoilt):
    def backward(grad, x):
        return grad[:, None].expand_as(x) if x.isfinite().all() else torch.full_like(x, spoilt)

    inputs = given([[math.nan, 1.0], [2.0, 3.0]])
    fn = with_backward(lambda x: x.sum(-1), backward)
    assert verdicts(fn, lambda x: x.sum(-1), inputs) == ["valid", "wrong"]


def test_a_row_whose_maximum_is_nan_may_have_any_gradient():
    inputs = given([[math.nan, 1.0, 2.0], [2.0, 3.0, 1.0]])
    assert verdicts(lambda x: x.amax(-1), lambda x: x.max(-1).values, inputs) == ["valid"] * 2


@pytest.mark.parametrize("filler", [777, math.nan])
def test_an_epsilon_that_underflows_excuses_nothing(filler):
    inputs = given([[0.0, 0.0], [1.0, 2.0]])
    found = verdicts(lambda x: F.normalize(x).nan_to_num(filler), F.normalize, inputs, "fp16")
    assert found[0] == "wrong"


@pytest.mark.parametrize("gain", [1.03, 0.97])
@pytest.mark.parametrize(
    "reference", [lambda x: F.layer_norm(x, x.shape[-1:]), planted.softmax, planted.softmax_steps]
)
def test_a_result_that_is_off_throughout_is_wrong_on_one_case(reference, gain):
    fn = fused(lambda x: reference(x) * gain)
    assert verdicts(fn, reference, normal((8, 64)))[0] == "wrong"


def test_a_small_element_gets_nothing_from_its_neighbours():
    def pruned(x):
        return torch.where((p := x.softmax(-1)) < 1e-4, 0, p)

    assert verdicts(pruned, planted.softmax, normal((8, 64), scale=2))[0] == "wrong"


@pytest.mark.parametrize(
    ("reference", "inputs"),
    [
        (torch.mul, normal(64, 64)),
        (torch.matmul, normal((8, 64), (64, 8))),
        (planted.softmax, normal((8, 64))),
        (lambda x: F.layer_norm(x, x.shape[-1:]), normal((8, 64))),
    ],
)
def test_float32_is_held_to_float32(reference, inputs):
    assert verdicts(reference, reference, inputs, "fp32") == ["valid", "valid"]
    high = verdicts(lambda *xs: reference(*xs) * (1 + 2.0**-17), reference, inputs, "fp32")
    assert high == ["wrong", "wrong"]


def test_a_conversion_that_has_no_defined_result_may_give_any():
    inputs = given([3e9, 2.5, math.nan])
    assert (
        verdicts(lambda x: x.nan_to_num(0).clamp(max=9).int(), torch.Tensor.int, inputs, "fp32")[0]
        == "valid"
    )
    assert verdicts(lambda x: x.ceil().int(), torch.Tensor.int, inputs, "fp32")[0] == "wrong"


def test_rows_may_tie_at_the_same_value():
    def inputs():
        return (torch.rand(72, 300) + 0.5,)

    found = verdicts(lambda x: x.flip(-1).median(-1).values, lambda x: x.median(-1).values, inputs)
    assert found == ["valid", "valid"]


def test_each_of_many_hinges_may_take_either_slope():
    def inputs():
        return torch.randn(515, 259), torch.zeros(515, dtype=torch.long)

    assert verdicts(hinge(1), F.multi_margin_loss, inputs)[1] == "valid"


@pytest.mark.parametrize(("top", "verdict"), [(6, "valid"), (5.8, "wrong")])
def test_hardswish_may_be_written_out_even_beside_its_kinks(top, verdict):
    def inputs():
        return (torch.linspace(-4, 4, 2049),)

    op = op_on(lambda x: x * (x + 3).clamp(0, top) / 6, F.hardswish, inputs)
    assert judgements(op, depth="quick")["backward"].verdict == verdict
