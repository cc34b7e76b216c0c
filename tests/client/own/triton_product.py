"""An fp8 product with a scale for each row. Both operands have 32 rows."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(a, b, scales, out, length, PROMOTED: tl.constexpr):
    rows, step = tl.arange(0, 32), tl.arange(0, 32)
    padded = tl.arange(0, 64)  # Hopper's own fp8 instruction takes 64 rows
    total = tl.zeros((64, 32), tl.float32)
    for start in range(0, length, 32):
        left = tl.load(a + padded[:, None] % 32 * length + start + step[None, :])
        right = tl.load(b + rows[None, :] * length + start + step[:, None])
        if PROMOTED:
            total = tl.dot(left, right, total, max_num_imprecise_acc=0)
        else:
            total = tl.dot(left, right, total)
    total *= tl.load(scales + padded % 32)[:, None]
    tl.store(out + padded[:, None] * 32 + rows[None, :], total, padded[:, None] < 32)


def product(a, b, scales, promoted):
    """With `promoted`, each step's sum is added in float32."""
    out = torch.empty(32, 32, device=a.device)
    kernel[(1,)](a.contiguous(), b.contiguous(), scales.contiguous(), out, a.shape[1], promoted)
    return out
