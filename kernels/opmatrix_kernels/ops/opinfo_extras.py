"""What OpInfo's samples do not say: which ops may not be stretched, and what others compute.

This is all about inputs and definitions. Nothing here changes how a result is judged.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opmatrix_kernels.op import Domain, Op, Sample
from opmatrix_kernels.ops import recipes


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """The output of ATen's fused attention ops, which have no float64, by its formula."""
    if options.get("cu_seqlens_q") is not None:
        raise NotImplementedError("no definition for packed sequences")
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    rows, columns = query.shape[2], key.shape[2]
    mask = options.get("bias")
    # Flash attention aligns its causal mask at the bottom right, as mask type 2 does.
    if kind := options.get("custom_mask_type", 2 * options.get("is_causal", False)):
        mask = torch.ones(rows, columns, dtype=torch.bool, device=query.device)
        mask = mask.tril(columns - rows if kind == 2 else 0)
    output = functional.scaled_dot_product_attention(
        query, key, value, mask, options["dropout_p"], scale=options.get("scale")
    )
    return output.transpose(1, 2)


def _first_output(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: fn(*args, **kwargs)[0]


def _singular(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tensor]:
    """A vector's sign is free, and so are the vectors past the last singular value."""
    left, values, right = fn(*args, **kwargs)
    count = values.shape[-1]
    right = right if fn is torch.svd else right.mT
    return [left[..., :count].abs(), values, right[..., :count].abs()]


def _eigen(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tensor]:
    """The order of the values is free, and so is each vector's phase."""
    found = fn(*args, **kwargs)
    values, *vectors = [found] if isinstance(found, Tensor) else found
    order = values.real.argsort(dim=-1, stable=True)
    ordered = (x.abs().take_along_dim(order.unsqueeze(-2), -1) for x in vectors)
    return [values.take_along_dim(order, -1), *ordered]


# These have many right answers, so what the answers share is compared.
_INVARIANTS = {
    **dict.fromkeys(("svd", "linalg.svd"), _singular),
    **dict.fromkeys(("linalg.eig", "linalg.eigh", "linalg.eigvals"), _eigen),
}
# Their reference is not in ATen, where the oracle could follow it.
_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "jiterator_unary": lambda x: x * x + x,
    "jiterator_binary": lambda x, y, alpha=1: x + alpha * y,
    "jiterator_binary_return_by_ref": lambda x, y: x + y,
    "jiterator_2inputs_2outputs": lambda x, y: (x + y, x - y),
    "jiterator_4inputs_with_extra_args": (
        lambda a, b, c, d, alpha=1, beta=1: alpha * a + beta * b + c + d
    ),
}
_PROBABILITY = Domain(0, 1)
_DOMAINS: dict[str, dict[int, Domain]] = {
    "nn.functional.binary_cross_entropy": {0: _PROBABILITY, 1: _PROBABILITY},
    "nn.functional.binary_cross_entropy_with_logits": {1: _PROBABILITY},
    "nn.functional.batch_norm": {2: Domain(low=0)},  # a running variance
}
# Where windows overlap, the values at a repeated index must be equal. A degree is a loop's count.
_FIXED = {"*max_unpool*": 0, "special.*polynomial*": 1}
# Their kernels trust that shapes, offsets or indices fit together, or they read the raw storage,
# or their cost is exponential. They grow by their recipes alone.
_RIGID = (
    "as_strided*",
    "resize_*",
    "_segment_reduce.*",
    "_softmax_backward_data",
    "_upsample_*_aa",
    "fft.hfft2",
    "fft.irfft2",
    "lu_unpack",
    "combinations",
    "nn.functional.multilabel_margin_loss",
    "max_pool2d_with_indices_backward",
    "native_dropout_backward",
    "nn.functional.ctc_loss",
    "nn.functional.embedding_bag",
    "nn.functional.max_unpool*",
    "torch.ops.aten._*_attention_forward",
)


# Factorisations and solvers need matrices that are well conditioned, definite or triangular, which
# redrawn or stretched ones are not.
_STRUCTURED = re.compile(
    r"(linalg\.)?(cholesky|lu$|lu_factor|lu_solve|ldl|qr|geqrf|ormqr|householder|svd|eig|lstsq|cond"
    r"|solve|triangular_solve|tensorsolve|inv|pinv|tensorinv|det|s?logdet|matrix_rank)"
)


def _with_matrices(
    samples: Callable[[torch.dtype, str], Iterable[Sample]], dtype: torch.dtype, device: str
) -> Iterator[Sample]:
    """OpInfo has only vectors and scalars for this op, and so never its matrix product."""
    yield from samples(dtype, device)
    yield Sample(tuple(recipes.normal(dtype, device, rows, 5) for rows in (3, 4)))


def amended(op: Op) -> Op:
    if op.name in _INVARIANTS:
        invariant = partial(_INVARIANTS[op.name], op.fn)
        op = replace(op, fn=invariant, reference=invariant)
    if op.name.endswith("_attention_forward") and op.name.startswith("torch.ops."):
        op = replace(op, fn=_first_output(op.fn), reference=_fused_attention)
    if op.name == "inner":
        op = replace(op, samples=partial(_with_matrices, op.samples))
    if _STRUCTURED.match(op.name):
        return replace(op, resizable=False, fixed=frozenset(range(4)), recipes=recipes.of(op))
    return replace(
        op,
        reference=_DEFINITIONS.get(op.name, op.reference),
        domains=_DOMAINS.get(op.name, op.domains),
        resizable=not any(fnmatchcase(op.name, pattern) for pattern in _RIGID),
        recipes=recipes.of(op),
        fixed=frozenset(i for glob, i in _FIXED.items() if fnmatchcase(op.name, glob)),
    )


def _copies(dtype: torch.dtype, device: str) -> Iterator[Sample]:
    """To and from each other dtype, with values that all of them hold."""
    for other in (
        dtype,
        torch.bool,
        torch.uint8,
        torch.int64,
        torch.half,
        torch.float,
        torch.double,
    ):
        values = torch.rand(2, 5, 7, device=device) * 100
        for to, source in ((dtype, other), (other, dtype)):
            yield Sample((values[0].to(to), values[1].to(source).requires_grad_(source == to)))


def _copy(destination: Tensor, source: Tensor) -> Tensor:
    return destination.clone().copy_(source)


# Data movement that OpInfo has no entry for.
EXTRA_OPS = {"copy_": Op("copy_", _copy, _copy, _copies)}
