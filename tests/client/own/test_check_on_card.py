"""`check` at its default depth on a card: torchao's quantised kernels, and a Triton product."""

import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

from opmatrix import check, encode
from tests.client.own.test_check_quantised import E4M3, FP4, blocks, mx_copy, truncated

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def judged(*given, **options):
    report = check(*given, device="cuda", **options)
    print(report)
    return report


@pytest.mark.parametrize(("name", "dtype"), [("mxfp8", E4M3), ("mxfp4", FP4)])
def test_torchaos_mx_quantiser_is_valid(name, dtype):
    judged(lambda x: to_mx(x, dtype, 32)[::-1], lambda x: encode(x, name), blocks).assert_valid()


def test_torchaos_nvfp4_quantiser_is_valid():
    def reference(x):
        return encode(x, "nvfp4", scale_rounding="normal", tensor_scale=1)[:2]

    judged(lambda x: nvfp4_quantize(x)[::-1], reference, blocks).assert_valid()


@pytest.mark.parametrize("fault", ["", "truncates", "unsaturated", "wrong block"])
def test_a_copy_with_one_fault_is_wrong(fault):
    report = judged(lambda x: mx_copy(x, fault), lambda x: encode(x, "mxfp8"), blocks)
    assert report.forward.verdict == ("wrong" if fault else "valid")


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_float8_linear_is_right_wherever_it_runs(recipe):
    plain = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False))
    config = Float8LinearConfig.from_recipe_name(recipe)
    (layer,) = convert_to_float8_training(plain, config=config)

    def rows(n):
        return blocks(16 * n)

    judged(layer, lambda x, weight: x @ weight.T, rows, compute="fp8_e4m3").assert_valid()


@pytest.mark.parametrize("fault", ["", "truncates", "wrong scale", "narrow sum"])
def test_a_triton_product_is_valid_unless_it_has_a_fault(fault):
    from tests.client.own.triton_product import product

    def inputs(n):
        a, b = (torch.randn(32, 32 * n).to(E4M3) for _ in range(2))
        return a, b, torch.rand(32) + 0.5

    def kernel(a, b, scales):
        scales = scales.roll(1) if fault == "wrong scale" else scales
        wide = product(a, b, scales, promoted=fault != "narrow sum")
        return (truncated(wide) if fault == "truncates" else wide).bfloat16()

    def definition(a, b, scales):
        return (a.float() @ b.float().T * scales[:, None]).bfloat16()

    verdict = judged(kernel, definition, inputs, "fp8_e4m3").forward.verdict
    assert verdict == {"": "valid", "narrow sum": "limited"}.get(fault, "wrong")
