"""The comparison on a GPU: one pass of `fused.cu`, and one wait for any number of tensors."""

import itertools
import math
import struct
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import torch
from torch import Tensor

from opmatrix_kernels.devices.cuda import launch
from opmatrix_kernels.judge.compare.figures import CEILING, NEAR, Comparison
from opmatrix_kernels.numbers.formats import Format, format_of

_STORED = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.float64: "double",
}
_CHUNK = 1 << 31  # the kernel packs an index into 32 bits

# The stored and the judged format, got and expected.
Work = tuple[Format, Format, Tensor, Tensor]


def compare_pairs(got: Tensor, a: Tensor, b: Tensor, formula: str) -> Comparison:
    """`got` is of a column and a row. The oracle is computed on the way, and never stored."""
    assert got.numel() <= _CHUNK and not b.numel() % 4
    operands, format = torch.cat([b.flatten(), a.flatten()]), format_of(got.dtype)
    defines = f"#define FORMULA ({formula})\n#define COLUMNS {b.numel()}\n"
    return compare_all([(format, format, got, operands)], defines)[0]


def compare_all(works: Sequence[Work], defines: str = "") -> list[Comparison]:
    chunks = [(i, at) for i, work in enumerate(works) for at in range(0, work[2].numel(), _CHUNK)]
    out = torch.zeros(len(chunks), 7, dtype=torch.int64, device="cuda")
    rows = itertools.count(out.data_ptr(), 7 * 8)
    for stored, judged, got, expected in works:
        got = _packed(got, got.dtype if got.dtype in _STORED else torch.float64, got.device)
        expected = _packed(expected, torch.float64, got.device)
        kernel = _kernel(got.dtype, stored, judged, defines)
        for at in range(0, got.numel(), _CHUNK):
            count = min(_CHUNK, got.numel() - at)
            pieces = (x.data_ptr() + at * x.itemsize for x in (got, expected))
            # Enough blocks to fill any card, and few enough that their atomics cost nothing.
            kernel(min(-(-count // 1024), 8192), 256, *pieces, next(rows), count)
    found = [Comparison()] * len(works)
    for (i, at), (worst, ulp, error, *counts) in zip(chunks, out.tolist(), strict=True):
        excess, ulp, error = struct.unpack("3f", struct.pack("3I", worst >> 32, ulp, error))
        found[i] = found[i].then(Comparison(excess, ~worst & 0xFFFFFFFF, ulp, error, *counts), at)
    return found


def _packed(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    placed = tensor.dtype == dtype and tensor.device == device
    if not (placed and tensor.is_contiguous()) or tensor.is_neg():
        tensor = tensor.detach().resolve_neg().to(device, dtype, non_blocking=True).contiguous()
    # The kernel loads four elements at once.
    return tensor.clone() if tensor.data_ptr() % 32 else tensor


@cache
def _kernel(dtype: torch.dtype, stored: Format, judged: Format, defines: str) -> launch.Kernel:
    constants = {
        "STORED": _STORED[dtype],
        "STORED_BITS": stored.bits,
        "STORED_LOWEST": 1023 + round(math.log2(stored.tiny)),
        "STORED_LARGEST": repr(stored.largest),
        "JUDGED_BITS": judged.bits,
        "JUDGED_LOWEST": 1023 + round(math.log2(judged.tiny)),
        "NEAR": NEAR,
        "CEILING": f"{CEILING!r}f",
    }
    header = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    source = files(__package__).joinpath("fused.cu").read_text()
    return launch.kernel(defines + header + source, "compare")
