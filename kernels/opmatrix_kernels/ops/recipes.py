"""Inputs of any size, for the ops whose samples cannot be stretched or leave a code path out.

A recipe's keyword-only integers are further sizes, which the search sets as it does `n`.
"""

import math
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opmatrix_kernels.op import Op, Recipe, Sample

# A factorisation's cost is cubic and an alignment's is quadratic. The budget sees neither.
_SIDE = 65
_OVERLAPPED = 12_000_000  # elements of all the windows together, which the budget does not see


def normal(dtype: torch.dtype, device: str, *shape: int) -> Tensor:
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def _broadcast(
    options: Callable[[torch.dtype], dict[str, Any]],
    first: bool,
    n: int,
    dtype: torch.dtype,
    device: str,
    *,
    width: int = 3,
) -> Sample:
    """A parameter shared by n rows."""
    operands = normal(dtype, device, width), normal(dtype, device, n, width)
    return Sample(operands if first else operands[::-1], options(dtype))


def _attention(
    mask: str,
    n: int,
    dtype: torch.dtype,
    device: str,
    *,
    batch: int = 1,
    heads: int = 2,
    width: int = 64,
) -> Sample:
    """OpInfo's heads are too small for most fused kernels, and it has no boolean mask."""
    tensors = tuple(normal(dtype, device, batch, heads, n, width) for _ in range(3))
    if not mask:
        return Sample(tensors, {"is_causal": True})
    seen = torch.ones(n, n, dtype=torch.bool, device=device)
    return Sample(tensors, {"attn_mask": seen.tril() if mask == "causal" else seen})


def _fused_attention(
    flash: bool, n: int, dtype: torch.dtype, device: str, *, heads: int = 2, width: int = 64
) -> Sample:
    tensors = tuple(normal(dtype, device, 1, n, heads, width) for _ in range(3))
    options: dict[str, Any] = {"dropout_p": 0.0}
    if flash:
        options |= dict.fromkeys(("cum_seq_q", "cum_seq_k")) | {"max_q": n, "max_k": n}
        return Sample(tensors, options | {"is_causal": True, "return_debug_mask": False})
    unused = ("bias", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    options |= dict.fromkeys(unused) | {"custom_mask_type": 1, "compute_log_sumexp": True}
    return Sample(tensors, options)


def _window(rank: int, overlap: int, n: int, dtype: torch.dtype, device: str) -> Sample:
    """A pooling window of about n elements. Each input lies in about `overlap` windows."""
    side = max(1, round(n ** (1 / rank)))
    image = normal(dtype, device, 1, 1, *[2 * side] * rank)
    overlap = min(overlap, max(600, _OVERLAPPED // n))
    return Sample((image, side, max(1, round(side / overlap ** (1 / rank)))))


def _pooled(n: int, dtype: torch.dtype, device: str, *, channels: int = 2) -> Sample:
    image = normal(dtype, device, 1, channels, n + 2, 5)
    return Sample((image,), {"kernel_size": 3, "stride": 1})


def _unpooled(rank: int, n: int, dtype: torch.dtype, device: str, *, channels: int = 2) -> Sample:
    image = torch.randn(1, channels, 2 * n, *[4] * (rank - 1), device=device)
    values, indices = getattr(functional, f"max_pool{rank}d")(image, 2, return_indices=True)
    return Sample((values.to(dtype).requires_grad_(), indices), {"kernel_size": 2})


def _resize(n: int, dtype: torch.dtype, device: str) -> Sample:
    options = {"output_size": [n, 8], "align_corners": False, "scale_factors": None}
    return Sample((normal(dtype, device, 1, 2, 4, 4),), options)


def _bags(mode: str, n: int, dtype: torch.dtype, device: str, *, width: int = 8) -> Sample:
    indices = torch.randint(4, (2, n), device=device)
    return Sample((normal(dtype, device, 4, width), indices), {"mode": mode})


def _looked_up(n: int, dtype: torch.dtype, device: str, *, rows: int = 4, width: int = 8) -> Sample:
    """OpInfo indexes with lists, which have no axis to grow."""
    return Sample((normal(dtype, device, rows, width), torch.randint(rows, (n,), device=device)))


def _segments(
    by: str, reduce: str, n: int, dtype: torch.dtype, device: str, *, width: int = 8, count: int = 2
) -> Sample:
    """Segments of n rows each."""
    offsets = n * torch.arange(count + 1, device=device)
    stated = {by: offsets.diff() if by == "lengths" else offsets}
    return Sample((normal(dtype, device, count * n, width), reduce), stated | {"axis": 0})


def _strided(scatter: bool, n: int, dtype: torch.dtype, device: str, *, rows: int = 3) -> Sample:
    """Rows that overlap, unless they are written to."""
    if scatter:
        whole, part = normal(dtype, device, 2 * rows * n), normal(dtype, device, rows, n)
        return Sample((whole, part, (rows, n), (2 * n, 2)), {"storage_offset": 0})
    return Sample((normal(dtype, device, rows + n), (rows, n), (1, 1)), {"storage_offset": 0})


def _shrunk(like: bool, n: int, dtype: torch.dtype, device: str) -> Sample:
    """What lies past the old size would be uninitialised."""
    whole = normal(dtype, device, n, 3).detach()
    return Sample((whole, whole.new_zeros(2, n) if like else (2, n)))


def _softmax_gradient(n: int, dtype: torch.dtype, device: str, *, rows: int = 2) -> Sample:
    weights = torch.randn(rows, n, device=device).softmax(-1).to(dtype).requires_grad_()
    return Sample((normal(dtype, device, rows, n), weights, -1, dtype))


def _dropout_gradient(n: int, dtype: torch.dtype, device: str) -> Sample:
    return Sample((normal(dtype, device, n), torch.rand(n, device=device) < 0.7, 1.25))


def _spectrum(n: int, dtype: torch.dtype, device: str, *, batch: int = 3) -> Sample:
    """It must be Hermitian, as any two rows of real numbers are."""
    return Sample((normal(dtype, device, batch, 2, n + 1),))


def _pairs(n: int, dtype: torch.dtype, device: str) -> Sample:
    return Sample((normal(dtype, device, n),), {"r": 2})


def _labels(n: int, dtype: torch.dtype, device: str, *, rows: int = 2) -> Sample:
    """Each row names two of n classes. The list ends at the first -1."""
    targets = torch.full((rows, n + 2), -1, device=device)
    targets[:, 0], targets[:, 1] = 0, n
    return Sample((normal(dtype, device, rows, n + 2), targets))


def _alignment(n: int, dtype: torch.dtype, device: str, *, batch: int = 2) -> Sample:
    """Targets a quarter as long as their inputs, so that each has an alignment."""
    frames, count = min(n, 4 * _SIDE) + 4, min(n, 4 * _SIDE) // 4 + 1
    scores = torch.randn(frames, batch, 5, device=device).log_softmax(-1)
    targets = torch.randint(1, 5, (batch, count), device=device)
    return Sample((scores.to(dtype).requires_grad_(), targets, [frames] * batch, [count] * batch))


def _matrices(n: int, symmetric: bool = False) -> Tensor:
    """Near the identity, so well conditioned; with singular values and eigenvalues well apart."""
    side = min(n, _SIDE)
    spread = torch.linspace(-0.5, 0.5, side, dtype=torch.float64).exp()
    noise = torch.randn(min(-(-n // side), 8), side, side, dtype=torch.float64) / math.sqrt(side)
    turn = torch.linalg.matrix_exp((noise - noise.mT) / 8)
    left = turn if symmetric else turn + noise / (16 * side)
    return torch.matmul(left * spread, torch.linalg.inv(left))


def _sides(a: Tensor) -> Tensor:
    return torch.randn(*a.shape[:-1], 3, dtype=a.dtype)


def _reflectors(a: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.geqrf(a))


# From a well-conditioned batch of matrices to an op's arguments. The first that matches is used.
_FACTORISATIONS: dict[str, Callable[[Tensor], tuple[Any, ...]]] = {
    r"cholesky_inverse": lambda a: (torch.linalg.cholesky(a),),
    r"cholesky_solve": lambda a: (_sides(a), torch.linalg.cholesky(a)),
    r"lu_unpack": lambda a: tuple(torch.linalg.lu_factor(a)),
    r"lu_solve": lambda a: (_sides(a), *torch.linalg.lu_factor(a)),
    r"linalg\.lu_solve": lambda a: (*torch.linalg.lu_factor(a), _sides(a)),
    r"linalg\.ldl_solve": lambda a: (*torch.linalg.ldl_factor(a), _sides(a)),
    r"linalg\.householder_product": _reflectors,
    r"ormqr": lambda a: (*_reflectors(a), _sides(a)),
    r"triangular_solve": lambda a: (_sides(a), a.triu()),
    r"linalg\.tensorinv": lambda a: (a[0].unflatten(0, (1, -1)),),
    r"linalg\.tensorsolve": lambda a: (a[0], _sides(a)[0, :, 0]),
    r"linalg\.(solve(_ex|_triangular)?|lstsq)": lambda a: (a, _sides(a)),
    r"(linalg\.)?(cholesky(_ex)?|lu(_factor(_ex)?)?|ldl_factor(_ex)?|qr|geqrf|svd(vals)?|cond"
    r"|eig(vals)?h?|inv(_ex)?|pinv(erse)?|det|s?logdet|matrix_rank)(\.hermitian)?": lambda a: (a,),
}


def _factorised(name: str, pattern: str, n: int, dtype: torch.dtype, device: str) -> Sample:
    symmetric = bool(re.search(r"cholesky|ldl|eig(vals)?h|hermitian", name))
    options = {"upper": True} if "solve_triangular" in name else {}
    options |= {"hermitian": True} if "hermitian" in name else {}

    def placed(_: int, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x.to(device)
        return x.to(device, dtype).contiguous().requires_grad_()

    return Sample(_FACTORISATIONS[pattern](_matrices(n, symmetric)), options).map(placed)


def of(op: Op) -> dict[str, Recipe]:
    name = op.name.removeprefix("nn.functional.")
    if op.arity == 2:
        options = cache(lambda dtype: next(iter(op.samples(dtype, "cpu"))).kwargs)
        shared = partial(_broadcast, options)
        return {"shared left": partial(shared, True), "shared right": partial(shared, False)}
    if pattern := next((x for x in _FACTORISATIONS if re.fullmatch(x, name)), None):
        return {"matrices": partial(_factorised, name, pattern)}
    if fnmatchcase(name, "???_pool?d"):
        window = partial(_window, int(name[-2]))
        # A maximum wins only a part of the windows that it lies in.
        overlap = 2500 if name.startswith("max") else 600
        return {"window": partial(window, 1), "overlap": partial(window, overlap)}
    if name.startswith("_segment_reduce."):
        segments = partial(_segments, name.partition(".")[2])
        return {reduce: partial(segments, reduce) for reduce in ("sum", "mean", "max")}
    if name.startswith("max_unpool"):
        return {"pooled": partial(_unpooled, int(name[len("max_unpool")]))}
    return next((found for glob, found in _BY_NAME.items() if fnmatchcase(name, glob)), {})


_BY_NAME: dict[str, dict[str, Recipe]] = {
    "scaled_dot_product_attention": {
        "causal mask": partial(_attention, "causal"),
        "masked": partial(_attention, "open"),
        "causal": partial(_attention, ""),
    },
    "torch.ops.aten._flash_attention_forward": {"causal": partial(_fused_attention, True)},
    "torch.ops.aten._efficient_attention_forward": {"causal": partial(_fused_attention, False)},
    "__getitem__": {"rows": _looked_up},
    "_upsample_*_aa": {"resize": _resize},
    "embedding_bag": {mode: partial(_bags, mode) for mode in ("sum", "mean", "max")},
    "as_strided_scatter": {"rows": partial(_strided, True)},
    "as_strided*": {"rows": partial(_strided, False)},
    "resize_": {"smaller": partial(_shrunk, False)},
    "resize_as_": {"smaller": partial(_shrunk, True)},
    "_softmax_backward_data": {"rows": _softmax_gradient},
    "native_dropout_backward": {"mask": _dropout_gradient},
    "max_pool2d_with_indices_backward": {"image": _pooled},
    "fft.hfft2": {"rows": _spectrum},
    "fft.irfft2": {"rows": _spectrum},
    "ctc_loss": {"frames": _alignment},
    "combinations": {"pairs": _pairs},
    "multilabel_margin_loss": {"classes": _labels},
}
