"""The offered op that stands for an ATen call.

Which ATen op runs depends on the device: attention has five. An offered op is the same on all, and
leaves that choice to the target.
"""

from collections.abc import Callable
from typing import Any

import torch

from opmatrix_core.opinfo_names import NAMES
from opmatrix_kernels.op import Sample, is_index
from opmatrix_kernels.ops.aten import Kind, kinds_of, name_of
from opmatrix_kernels.private import OpOverload, schema_of

Named = dict[str, Any]  # arguments by their names in the schema, defaults included
Offered = tuple[str, Sample]

_F = "nn.functional."
_REDUCTIONS = ("none", "mean", "sum")
# These take ATen's arguments as they are, and so does a pointwise op of the same name.
_ALIKE = {
    **{
        name: name
        for name in """
            mm bmm addmm baddbmm mv addmv dot sum mean prod amax amin cumsum cumprod logsumexp var
            var_mean std std_mean cat stack roll flip tril triu repeat masked_fill constant_pad_nd
            topk sort argmax argmin gather index_select index_add scatter_add
        """.split()  # noqa: SIM905
    },
    **{
        name: _F + name
        for name in """
            relu gelu silu mish leaky_relu hardtanh hardswish hardsigmoid softplus glu avg_pool2d
            avg_pool3d pixel_shuffle pixel_unshuffle
        """.split()  # noqa: SIM905
    },
    "_adaptive_avg_pool2d": _F + "adaptive_avg_pool2d",
    "max_pool2d_with_indices": _F + "max_pool2d",
    "max_pool3d_with_indices": _F + "max_pool3d",
    "native_layer_norm": _F + "layer_norm",
    "_fused_rms_norm": _F + "rms_norm",
    "im2col": _F + "unfold",
    "linalg_vector_norm": "linalg.vector_norm",
    "_safe_softmax": "torch.ops.aten._safe_softmax.default",
}


def offered(func: OpOverload, args: tuple[Any, ...], kwargs: Named) -> Offered | None:
    name = name_of(func)
    if translate := _TRANSLATIONS.get("attention" if is_attention(func) else name):
        defaults = {argument.name: argument.default_value for argument in schema_of(func).arguments}
        return translate(defaults | dict(zip(defaults, args, strict=False)) | kwargs)
    pointwise = Kind.POINTWISE in kinds_of(func) and "backward" not in name
    same = name if pointwise and name in NAMES else None
    if op := _ALIKE.get(name, same):
        stated = {key: x for key, x in kwargs.items() if x is not torch.preserve_format}
        return _call(op, *args, **stated | {"out": None})
    return None


def is_attention(func: OpOverload) -> bool:
    return name_of(func).startswith("_scaled_dot_product_") and "backward" not in name_of(func)


def _call(op: str, *args: Any, **kwargs: Any) -> Offered:
    return op, Sample(args, {name: x for name, x in kwargs.items() if x is not None})


def _picked(op: str, names: str) -> Callable[[Named], Offered]:
    """An op that takes some of the arguments, in this order."""
    return lambda given: _call(op, *(given[name] for name in names.split()))


def _attention(given: Named) -> Offered:
    query, key = given["query"], given["key"]
    return _call(
        _F + "scaled_dot_product_attention",
        *(query, key, given["value"]),
        attn_mask=given.get("attn_bias", given.get("attn_mask")),
        is_causal=given["is_causal"],
        scale=given["scale"],
        enable_gqa=query.shape[1] != key.shape[1] or None,
    )


def _convolution(given: Named) -> Offered:
    options = ["stride", "padding", "dilation", "groups", *["output_padding"] * given["transposed"]]
    return _call(
        f"{_F}conv{'_transpose' * given['transposed']}{given['weight'].ndim - 2}d",
        *(given["input"], given["weight"], given["bias"]),
        **{name: given[name] for name in options},
    )


def _batch_norm(given: Named) -> Offered:
    tensors = (given[name] for name in ("input", "running_mean", "running_var", "weight", "bias"))
    return _call(_F + "batch_norm", *tensors, training=given.get("training", True))


def _softmax(op: str, given: Named) -> Offered:
    dtype = torch.float32 if given["half_to_float"] else None
    return _call(op, given["self"], given["dim"], dtype=dtype)


def _loss(op: str, given: Named) -> Offered:
    reduction = _REDUCTIONS[given["reduction"]]
    tensors = given["self"], given["target"]
    return _call(_F + op, *tensors, weight=given.get("weight"), reduction=reduction)


def _resize(mode: str, given: Named) -> Offered:
    op, size = f"{_F}interpolate.{mode}", given["output_size"]
    return _call(op, given["self"], size, mode=mode, align_corners=given.get("align_corners"))


def _divide(given: Named) -> Offered:
    mode = given.get("rounding_mode")
    op = f"div.{mode}_rounding" if mode else "div.no_rounding_mode"
    return _call(op, given["self"], given["other"], rounding_mode=mode)


def _extreme(op: str, given: Named) -> Offered:
    if "dim" in given:
        return _picked(f"{op}.reduction_with_dim", "self dim keepdim")(given)
    return _call(f"{op}.reduction_no_dim", given["self"])


def _by_position(indices: list[Any]) -> bool:
    """How many elements a mask selects is a matter of its values."""
    return all(x is None or is_index(x) for x in indices)


def _index(given: Named) -> Offered | None:
    indices = [slice(None) if x is None else x for x in given["indices"]]
    return _call("__getitem__", given["self"], indices) if _by_position(given["indices"]) else None


def _index_put(given: Named) -> Offered | None:
    """Without `accumulate`, the result depends on which indices repeat."""
    indices = given["indices"]
    if not (given["accumulate"] and _by_position(indices)) or any(x is None for x in indices):
        return None
    return _call("index_put", given["self"], indices, given["values"], accumulate=True)


_TRANSLATIONS: dict[str, Callable[[Named], Offered | None]] = {
    "attention": _attention,
    "convolution": _convolution,
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), _batch_norm),
    **dict.fromkeys(("_native_batch_norm_legit", "_batch_norm_with_update"), _batch_norm),
    "native_group_norm": _picked(_F + "group_norm", "input group weight bias eps"),
    "_softmax": lambda given: _softmax("softmax", given),
    "_log_softmax": lambda given: _softmax("log_softmax", given),
    "nll_loss_forward": lambda given: _loss("nll_loss", given),
    "nll_loss2d_forward": lambda given: _loss("nll_loss", given),
    "mse_loss": lambda given: _loss("mse_loss", given),
    "binary_cross_entropy_with_logits": lambda x: _loss("binary_cross_entropy_with_logits", x),
    "upsample_nearest2d": lambda given: _resize("nearest", given),
    "upsample_bilinear2d": lambda given: _resize("bilinear", given),
    "upsample_bicubic2d": lambda given: _resize("bicubic", given),
    "embedding": _picked(_F + "embedding", "weight indices"),
    "elu": _picked(_F + "elu", "self alpha"),
    "where": _picked("where", "self condition other"),
    "copy": _picked("copy_", "self src"),
    "_to_copy": lambda given: _call("to", given["self"], given["dtype"] or given["self"].dtype),
    "div": _divide,
    "max": lambda given: _extreme("max", given),
    "min": lambda given: _extreme("min", given),
    "index": _index,
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
}
