"""PyTorch's ops are their own references, so a kernel that misreads a layout does so in float64."""

import pytest
import torch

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


def doubling(forward=torch.clone, backward=torch.clone):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * forward(x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * backward(grad)

    fn = Doubled.apply
    return op_of(fn, fn, lambda n: [torch.randn(n, 6)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("misread", [as_if_contiguous, from_the_start])
@pytest.mark.parametrize(("faulty", "sound"), [("forward", "backward"), ("backward", "forward")])
def test_a_layout_that_every_dtype_misreads_is_found(device, misread, faulty, sound, only_families):
    only_families("layouts")
    found = results(doubling(**{faulty: misread}), device)
    assert judge(found[faulty].outcomes).failing == ["layouts"]
    assert judge(found[sound].outcomes).verdict == "valid"
    witness = outcome(found[faulty], "layouts").witness
    assert witness.explained < abs(witness.expected) / 100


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
