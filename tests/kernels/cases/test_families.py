"""Faults of PyTorch that need a shape, values and arguments at once, and close cases."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from opmatrix_core import repro
from opmatrix_core.policy import FLOOR, judge
from opmatrix_kernels.cases.families import every_pair
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.ops import opinfo
from tests.kernels.judge.judging import TARGET, needs_gpu, op_of, op_on, outcome, results

F = "nn.functional."
ANYWHERE = [
    ("index_put", "bf16", "forward", "long_and_wide"),
    ("__getitem__", "bf16", "backward", "long_and_wide"),
    ("unfold", "bf16", "backward", "long_and_wide"),
    ("_segment_reduce.lengths", "bf16", "forward", "long_and_wide"),
    ("linspace", "fp16", "forward", "out_of_range"),
    ("mul", "fp16", "forward", "out_of_range"),
    (F + "max_pool3d", "bf16", "backward", "long"),
    (F + "conv_transpose3d", "bf16", "forward", "halves"),
]
ON_THE_CPU = [("log_softmax", "fp16", "forward", "flat")]
ON_A_GPU = [
    (F + "linear", "bf16", "forward", "kernels"),
    ("matmul", "bf16", "forward", "kernels"),
    ("inner", "bf16", "forward", "kernels"),
    (F + "bilinear", "bf16", "forward", "kernels"),
    (F + "scaled_dot_product_attention", "bf16", "forward", "kernels"),
    ("signbit", "fp16", "forward", "special_values"),
]
# Newer releases have mended these on the CPU. One plain call says whether this one has.
MENDED = {
    "_segment_reduce.lengths": lambda: (
        torch.segment_reduce(torch.ones(4000).bfloat16(), "sum", lengths=torch.tensor([4000]))
        == 4000
    ),
    "linspace": lambda: torch.linspace(-60000, 60000, 5, dtype=torch.float16).isfinite().all(),
}


@pytest.mark.parametrize(
    ("device", "name", "dtype", "direction", "family"),
    [
        *(("cpu", *row) for row in ANYWHERE + ON_THE_CPU),
        *(pytest.param("cuda", *row, marks=needs_gpu) for row in ANYWHERE + ON_A_GPU),
    ],
)
def test_a_known_fault_is_found(device, name, dtype, direction, family, only_families):
    only_families(family)
    result = results(opinfo.op(name), device, dtype)[direction]
    if device == "cpu" and name in MENDED and MENDED[name]():
        assert outcome(result, family) and not judge(result.outcomes).failing
        return
    assert family in judge(result.outcomes).failing
    witness = outcome(result, family).witness
    assert witness.program
    assert bool(witness.kernels) == (device == "cuda")


def pools_in_32_bits(x, size):
    """As a kernel that works out each window's start as position * length / size."""
    pooled = torch.nn.functional.adaptive_avg_pool1d(x.cpu(), size)
    starts = torch.arange(pooled.shape[-1], dtype=torch.int32) * x.shape[-1]
    return (pooled * (starts >= 0)).to(x.device)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_length_that_an_argument_sets_is_made_long_beside_a_long_input(dtype, only_families):
    only_families("two_lengths")
    sound = opinfo.op(F + "adaptive_avg_pool1d")
    for op, failing in ((sound, []), (replace(sound, fn=pools_in_32_bits), ["two_lengths"])):
        result = results(op, dtype=dtype)["forward"]
        assert outcome(result, "two_lengths").judged
        assert list(judge(result.outcomes).failing) == failing


@pytest.mark.parametrize("dtype", [pytest.param(x, marks=needs_gpu) for x in ("bf16", "fp32")])
def test_a_wrapped_position_is_not_excused_because_the_card_wraps_in_every_dtype(
    dtype, only_families
):
    def pool(x, size):
        return (pools_in_32_bits if x.is_cuda else torch.nn.functional.adaptive_avg_pool1d)(x, size)

    only_families("two_lengths")
    op = replace(opinfo.op(F + "adaptive_avg_pool1d"), fn=pool, reference=pool)
    assert "two_lengths" in judge(results(op, "cuda", dtype)["forward"].outcomes).failing


def test_a_script_draws_the_same_halves(only_families, tmp_path):
    only_families("halves")
    witness = outcome(results(opinfo.op("index_select"))["backward"], "halves").witness
    assert any(x.draw and x.draw.edits for x in witness.program.upstream)
    (script := tmp_path / "repro.py").write_text(
        repro.script("index_select", "bf16", "backward", TARGET, witness)
    )
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ran.returncode == 1
    assert f"got {witness.got}" in ran.stdout


def test_nan_is_tried_with_either_sign(only_families):
    only_families("special_values")
    op = replace(opinfo.op("signbit"), fn=lambda x: x.signbit() & ~x.isnan(), compiles=True)
    assert "-nan" in outcome(results(op)["forward"], "special_values").witness.case.variant


@pytest.mark.parametrize("form", ["in_place", "out"])
def test_the_other_forms_of_an_op_are_judged(form, only_families):
    only_families("in_place")

    def neg(x, out=None):
        if out is None:
            return -x
        out.as_strided(out.shape, torch.empty(out.shape).stride()).copy_(-x)  # as if contiguous
        return out

    forms = {"in_place": {"in_place": torch.Tensor.abs_}, "out": {"takes_out": True}}
    op = op_of(neg, neg, lambda n: (torch.randn(n),), **forms[form])
    assert judge(results(op)["forward"].outcomes).failing == ["in_place"]


def off_by(ulps):
    """A product whose first element is off by a number of ULPs that depends on its values."""

    def fn(x):
        y = (x.double() * 3).to(x.dtype)
        if x.dtype == torch.bfloat16 and len(x) > 40:
            y.detach().view(torch.int16)[0] += ulps(x.detach())
        return y

    return op_of(fn, lambda x: x * 3, lambda n: (torch.randn(n),), rounds_once=False)


def verdicts(op):
    found = (results(op, seed=seed)["forward"].outcomes for seed in range(5))
    return [(judge(outcomes).verdict, outcomes[0].coverage.cleared) for outcomes in found]


def test_a_case_that_is_seldom_just_over_the_limit_is_in_on_every_seed(only_families):
    only_families("inference")
    found = verdicts(off_by(lambda x: 3 if x[1] > 0.5 else 0))
    assert {verdict for verdict, _ in found} == {"valid"}
    assert any(cleared for _, cleared in found)


def test_a_close_case_that_gets_worse_with_length_is_out_on_every_seed(only_families):
    only_families("odd_sizes")
    found = verdicts(off_by(lambda x: 40 if len(x) > 400 else 4 if len(x) > 200 else 0))
    assert {verdict for verdict, _ in found} == {"limited"}


def test_an_op_that_is_wrong_on_rare_ordinary_values_is_wrong_on_every_seed(only_families):
    only_families("large_mean")

    def fn(x):
        return x * 3 + (x > 2.5) * (x.dtype == torch.bfloat16) * x

    op = op_on(fn, lambda x: x * 3, lambda: (torch.randn(8),), arity=1)
    assert {verdict for verdict, _ in verdicts(op)} == {"wrong"}


@pytest.mark.parametrize("scale", [1, 1.5])
def test_a_formula_stands_for_the_reference_only_where_it_is_the_same(scale):
    op = op_on(torch.add, partial(torch.add, alpha=scale), lambda: torch.randn(2, 8), arity=2)
    maker = CaseMaker(op, torch.bfloat16, "cpu", 0, lambda case, stage: None)
    assert every_pair.formula_of(maker, maker.elementwise) == ("a + b" if scale == 1 else "")


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_an_in_place_form_may_take_its_gradient_from_its_rounded_result(dtype, only_families):
    only_families("in_place")
    found = results(opinfo.op(F + "selu"), dtype=dtype)["backward"]
    assert outcome(found, "in_place").excess <= FLOOR
