"""The ops that OpInfo lacks: their definitions, sound kernels, and faults that must be found."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType
from torchao.prototype.mx_formats.utils import to_blocked

from opmatrix_core import spelling
from opmatrix_core.opinfo_names import NAMES, OPINFO
from opmatrix_core.policy import judge
from opmatrix_core.tasks import Task
from opmatrix_kernels.backends import torch as eager
from opmatrix_kernels.devices import tf32
from opmatrix_kernels.numbers.formats import TORCH_DTYPES
from opmatrix_kernels.ops import calls, definitions, opinfo
from opmatrix_kernels.ops.training import attention, dropout, scaled
from tests.kernels.judge.judging import TARGET, needs_gpu, outcome, results

E4M3 = torch.float8_e4m3fn


def on_card(test):
    for mark in needs_gpu:
        test = mark(test)
    return test


def run(op, dtype="bf16", device="cpu", depth="quick"):
    task = Task(target=TARGET, op=op, dtype=dtype, depth=depth)
    return eager.run(task, device, lambda case, stage: None)


def verdicts(*given, **options):
    return [judge(result.outcomes).verdict for result in run(*given, **options)]


def test_every_op_is_known_before_a_worker_has_offered_it():
    # Other releases have other entries in OpInfo, which their workers add.
    differing = set(opinfo.names()) ^ NAMES
    assert differing <= (
        set() if torch.__version__.startswith("2.13.") else OPINFO ^ set(opinfo.infos())
    )


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("_scaled_mm", "torch._scaled_mm"),
        ("aten::_scaled_mm", "torch._scaled_mm"),
        ("F.scaled_mm", "torch._scaled_mm_v2"),
        ("torch._grouped_mm", "_grouped_mm"),
        ("torch._fused_adamw_", "optim.adamw.fused"),
        ("torch.optim.AdamW.foreach", "optim.adamw.foreach"),
        ("torch._foreach_add_", "_foreach_add"),
        ("cast", "to"),
    ],
)
def test_an_op_goes_by_the_names_that_people_know(typed, name):
    assert spelling.op(typed, NAMES) == name


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("torch._scaled_mm", "fp8_e4m3"),
        ("torch._scaled_mm_v2", "fp8_e5m2"),
        ("_grouped_mm", "bf16"),
        *(
            (f"_foreach_{name}", "bf16")
            for name in ("exp", "sub", "pow", "addcmul", "norm", "zero")
        ),
        *((f"optim.{name}.foreach", "fp32") for name in ("adam", "adamw", "sgd", "adagrad")),
        ("optim.adamw.fused", "bf16"),
        ("nn.functional.dropout", "bf16"),
        ("nn.functional.alpha_dropout", "fp16"),
    ],
)
def test_a_sound_kernel_agrees_with_its_definition(op, dtype):
    forward, backward = (judge(result.outcomes) for result in run(op, dtype))
    assert forward.verdict == "valid", forward.summary
    assert backward.verdict == "valid" or backward.no_gradient, backward.summary


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd", "adagrad"])
def test_an_optimizers_closed_form_is_what_its_steps_add_up_to(name):
    op = opinfo.op(f"optim.{name}.foreach")
    sample = op.steps(40, torch.float64, "cpu")
    torch.testing.assert_close(calls.forward(op.reference, sample), calls.forward(op.fn, sample))


def test_a_weight_that_stalls_in_bf16_is_found_and_float32_mends_it(only_families):
    only_families("many_steps")
    forward, _ = run("optim.adamw.fused", depth="standard")
    stalled = outcome(forward, "many_steps")
    assert judge(forward.outcomes).failing == ["many_steps"]
    assert (stalled.onset.unit, stalled.remedies) == ("steps", ["upcast to float32"])


def test_block_scales_reach_their_own_elements_in_either_form():
    a, b = torch.ones(128, 512), torch.ones(512, 256)
    rows, blocks = torch.rand(128, 4), torch.rand(4, 2)
    expected = (128 * rows.double() @ blocks.double()).repeat_interleave(128, 1)
    torch.testing.assert_close(definitions.scaled_mm(a, b, rows, blocks), expected)
    recipes = [ScalingType.BlockWise1x128.value], [ScalingType.BlockWise128x128.value]
    second = definitions.scaled_mm_v2(
        a, b, [rows], recipes[0], [], [blocks], recipes[1], [], None, None
    )
    torch.testing.assert_close(second, expected)


def test_each_form_of_a_scaled_grouped_product_is_the_plain_one_of_scaled_operands():
    op = opinfo.op("_scaled_grouped_mm")
    for sample in op.samples(E4M3, "cpu"):
        a, weight, *scales = (x.float() for x in sample.args)
        if a.ndim == weight.ndim == 2:  # each part of the inner axis has scales of its own
            lengths = sample.kwargs["offs"].diff(prepend=torch.zeros(1, dtype=torch.int32))
            scales = [x.view(3, -1).T.repeat_interleave(lengths, 1) for x in scales]
        else:
            scales = [x[..., None] for x in scales]
        plain = torch._grouped_mm(a * scales[0], (weight * scales[1]).mT, **sample.kwargs)
        torch.testing.assert_close(calls.forward(op.reference, sample)[0].float(), plain)


def test_mx_scales_are_swizzled_as_torchao_does_it():
    scales = torch.rand(256, 12)
    assert torch.equal(scaled.swizzled(scales), to_blocked(scales))


def test_packed_sequences_attend_as_one_sequence_with_a_block_mask_does():
    sample = list(attention.PACKED.samples(torch.float64, "cpu"))[1]
    owner = torch.arange(3).repeat_interleave(torch.tensor(sample.kwargs["lengths"]))
    mask = (owner[:, None] == owner).tril()
    whole = functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in sample.args), mask)
    (packed,) = calls.forward(attention.PACKED.reference, sample)
    torch.testing.assert_close(packed, whole.transpose(0, 1))


def faulty_product(a, weight, scale_a, scale_b, use_fast_accum=False, scale_result=None, **options):
    """It ignores `scale_result`, and its fast sums lose a share that grows with their length."""
    lost = use_fast_accum * min(0.3, a.shape[1] / 60_000)
    return opinfo.op("torch._scaled_mm").fn(a, weight, scale_a * (1 - lost), scale_b, **options)


def test_an_answer_names_each_option_that_is_at_fault(only_families):
    only_families("long", "options")
    op = replace(opinfo.op("torch._scaled_mm"), fn=faulty_product)
    forward = results(op, dtype="fp8_e4m3")["forward"]
    found = judge(forward.outcomes)
    assert found.verdict == "limited"
    assert "with use_fast_accum=True" in found.summary
    assert "scale_result" in outcome(forward, "options").option
    assert "use_fast_accum=False" in outcome(forward, "long").remedies


def short_sums(a, weight, scale_a, scale_b, result="bf16", bias=None, shrink=1):
    """As a Hopper card does, it keeps 14 bits of each term, counted from the largest."""
    terms = a.double()[:, None] * weight.double()
    step = 2 ** (terms.abs().amax(-1, keepdim=True).log2().floor() - 13)
    total = ((terms / step).trunc() * step).sum(-1) * scale_a * scale_b
    total += 0 if bias is None else bias.double()
    return (total * (1 if result != "fp8_e4m3" else shrink)).float().to(TORCH_DTYPES[result])


@pytest.mark.parametrize(("shrink", "verdict"), [(1, "valid"), (0.98, "limited")])
@pytest.mark.parametrize("seed", [3, 16, 17])  # in these, a sum lies next to a tie
def test_a_product_may_give_either_code_at_a_tie_only(only_families, seed, shrink, verdict):
    only_families("options")
    op = replace(opinfo.op("torch._scaled_mm.tensor"), fn=partial(short_sums, shrink=shrink))
    assert judge(results(op, dtype="fp8_e4m3", seed=seed)["forward"].outcomes).verdict == verdict


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault, p):
        draws = torch.rand(2, *x.shape, generator=torch.Generator().manual_seed(0))
        kept, other = draws > (p * 1.5 if fault == "rate" else p)
        scale = 1 if fault == "unscaled" else 1 / (1 - p)
        ctx.mask = (other if fault == "another mask" else kept) * scale
        return (x * (kept * scale)).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.mask).to(gradient.dtype), None, None


@pytest.mark.parametrize(
    ("fault", "forward", "backward"),
    [
        ("", "valid", "valid"),
        ("unscaled", "wrong", "wrong"),
        ("another mask", "valid", "wrong"),
        ("rate", "wrong", "inconclusive"),
    ],
)
def test_dropout_is_judged_given_its_mask(fault, forward, backward):
    def samples(dtype, device):
        return [dropout.Sample((torch.randn(64, 64, dtype=dtype, requires_grad=True),), {"p": 0.3})]

    plain = replace(opinfo.op("nn.functional.dropout"), samples=samples)
    op = dropout.given_its_mask(replace(plain, fn=lambda x, p: _Dropout.apply(x, fault, p)))
    assert [judge(x.outcomes).verdict for x in results(op, depth="quick").values()] == [
        forward,
        backward,
    ]


def test_an_op_with_no_fp8_kernel_is_unsupported_whatever_it_does_with_scalars():
    assert (
        verdicts("cumsum", "fp8_e4m3")
        == verdicts("nn.functional.dropout", "fp8_e5m2")
        == ["unsupported"] * 2
    )
    assert verdicts("cat", "fp8_e4m3")[0] == "valid"


def test_a_cpu_has_no_tf32():
    assert "no TF32" in judge(run("matmul", "tf32")[0].outcomes).summary


@pytest.mark.parametrize("before", ["highest", "high", "medium"])
@pytest.mark.parametrize("dtype", ["fp32", "tf32"])
def test_a_dtype_sets_every_tf32_switch_and_puts_them_back(dtype, before, request):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision(before)
    was = switches()
    with tf32.as_named(dtype):
        assert switches() == (dtype == "tf32",) * 2
    assert (switches(), torch.get_float32_matmul_precision()) == (was, before)


@on_card
def test_on_a_card_fp32_is_ieee_and_says_what_the_default_would_be():
    forward, _ = run("nn.functional.conv2d", "fp32", "cuda")
    assert judge(forward.outcomes).verdict == "valid"
    assert "runs this op in TF32" in outcome(forward, "ordinary").notes[0]
    assert verdicts("nn.functional.conv2d", "tf32", "cuda") == ["valid", "valid"]


@on_card
def test_on_a_hopper_card_fast_accumulation_is_at_fault_and_each_scaling_is_sound():
    forward, _ = run("torch._scaled_mm", "fp8_e4m3", "cuda", "standard")
    assert "with use_fast_accum=True" in judge(forward.outcomes).summary
    for scaling in ("tensor", "row", "block"):
        assert verdicts(f"torch._scaled_mm.{scaling}", "fp8_e4m3", "cuda", "standard")[0] == "valid"
