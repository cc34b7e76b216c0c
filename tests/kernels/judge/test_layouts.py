"""PyTorch's ops are their own references, so a kernel that misreads a layout does so in float64."""

import pytest
import torch

from opmatrix import check
from opmatrix_core.policy import judge
from opmatrix_kernels.ops import calls
from tests.kernels.judge.judging import DEVICES, op_of, outcome, results


def as_if_contiguous(x):
    """Reads within the storage, so that each run gives the same wrong values."""
    if 0 in x.stride():
        return x
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape)


def from_the_start(x):
    return x.new_empty(0).set_(x.untyped_storage(), 0, x.shape, x.stride())


def doubled(forward=torch.clone, backward=torch.clone):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * forward(x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * backward(grad)

    return Doubled.apply


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("misread", [as_if_contiguous, from_the_start])
@pytest.mark.parametrize(("faulty", "sound"), [("forward", "backward"), ("backward", "forward")])
@pytest.mark.parametrize("resizable", [True, False])
def test_a_layout_that_every_dtype_misreads_is_found(
    device, misread, faulty, sound, resizable, only_families
):
    only_families("layouts")
    fn = doubled(**{faulty: misread})
    found = results(op_of(fn, fn, lambda n: [torch.randn(n, 6)], resizable=resizable), device)
    assert judge(found[faulty].outcomes).failing == ["layouts"]
    assert judge(found[sound].outcomes).verdict == "valid"
    witness = outcome(found[faulty], "layouts").witness
    assert witness.explained < abs(witness.expected) / 100


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("misread", [as_if_contiguous, from_the_start])
def test_check_finds_it_in_a_kernel_that_is_its_own_reference(device, misread, only_families):
    only_families("layouts")
    fn = doubled(forward=misread)
    report = check(fn, fn, (torch.randn(5, 6),), device=device)
    assert (report.forward.verdict, report.backward.verdict) == ("limited", "valid")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: 2 * x.t().view(-1),
        lambda x: 2 * x.as_strided((x.numel(),), (1,)),
        lambda x: 2 * torch.as_strided_copy(x, (x.numel(),), (1,)),
        lambda x: 2 * x.detach().clone().resize_(x.numel()),
    ],
    ids=["view", "as_strided", "as_strided_copy", "resize_"],
)
def test_a_reference_that_needs_the_strides_gets_them(device, fn, only_families):
    only_families()
    op = op_of(fn, fn, lambda n: [torch.randn(6, n).t()], resizable=False)
    ordinary = outcome(results(op, device)["forward"], "ordinary")
    assert (ordinary.judged, ordinary.unjudged) == (2, 0)
    assert judge([ordinary]).verdict == "valid"


@pytest.mark.parametrize("device", DEVICES)
def test_the_op_that_misreads_is_blamed(device, only_families):
    def kernel(x):
        """A plain copy keeps the strides of a transposed tensor, and so would keep this fault."""
        return 2 * (as_if_contiguous(x) if x.t().is_contiguous() else x)

    only_families("layouts")
    with torch.library._scoped_library("layouts", "DEF") as library:
        library.define("misreading(Tensor x) -> Tensor")
        library.impl("misreading", kernel, "CompositeExplicitAutograd")

        def fn(x):
            return torch.ops.layouts.misreading(x.detach()).neg()

        found = results(op_of(fn, fn, lambda n: [torch.randn(n, 6)]), device)
    assert outcome(found["forward"], "layouts").witness.operator == "misreading"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "int64", "float8_e4m3fn", "float4_e2m1fn_x2"])
def test_a_transposed_tensor_is_packed_bit_for_bit(device, dtype):
    codes = torch.arange(512 * 512, device=device).remainder(251).to(torch.uint8).view(512, 512)
    tensor = codes.view(getattr(torch, dtype)).t()
    packed = calls.packed(tensor)
    assert calls.is_packed(packed)
    assert (packed.dtype, packed.device) == (tensor.dtype, tensor.device)
    bits = getattr(torch, f"int{8 * tensor.itemsize}")
    assert torch.equal(packed.view(bits), tensor.view(bits))
