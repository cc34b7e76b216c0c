"""Pieces of grouped and scaled matrix products."""

from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.calls import moved
from opmatrix_kernels.ops.definitions import DEFINITIONS, dequantised
from opmatrix_kernels.scan import sampling
from opmatrix_kernels.scan.piece import BYTES_PER_ELEMENT, Formula, Piece, most


def piece(name: str, given: dict[str, Any], result: Tensor, kernel: Formula, memory: int) -> Piece:
    """Rows and columns from all over the result, so that every group has its part."""
    a, b, offs = given["self"], given["mat2"], given.get("offs")
    rest = {key: x for key, x in given.items() if key not in ("self", "mat2", "out")}
    height, width = _written(given, result).shape[-2:]

    def fits(kept: int) -> bool:
        rows, columns = min(kept, height), min(kept, width)
        elements = a.numel() // a.shape[-2] * rows + b.numel() // b.shape[-1] * columns
        elements += result.numel() // result.shape[-2:].numel() * rows * columns
        return bool(elements * BYTES_PER_ELEMENT <= memory)

    def definition(a: Tensor, b: Tensor, **rest: Any) -> list[Tensor]:
        return [DEFINITIONS[name](a, b, **rest | {"out_dtype": result.dtype})]

    kept = most(max(height, width), fits)
    if kept >= max(height, width) and (height, width) == result.shape[-2:]:
        return Piece(Sample((a, b), rest), [result], definition, kernel, whole=True)
    rows, columns = (_spread(n, kept, result.device) for n in (height, width))
    if offs is not None and a.ndim != b.ndim:
        rest["offs"] = torch.searchsorted(rows if a.ndim == 2 else columns, offs.long()).int()
    if given.get("bias") is not None:
        rest["bias"] = given["bias"][..., columns]
    for key, operand, axis, places in (("scale_a", a, -2, rows), ("scale_b", b, -1, columns)):
        if key in given:
            rest[key] = _scales(given[key], operand, axis, places, grouped="grouped" in name)
    sample = Sample((_taken(a, -2, rows), _taken(b, -1, columns)), rest)
    return Piece(sample, [_taken(_taken(result, -2, rows), -1, columns)], definition)


def only_unset(given: dict[str, Any], result: Tensor) -> bool:
    """Whether all that is not finite lies past the last group, where the op writes nothing."""
    written = _written(given, result)
    return written is not result and bool(sampling.widened(written).isfinite().all())


def _written(given: dict[str, Any], result: Tensor) -> Tensor:
    if given.get("offs") is None or given["self"].ndim == given["mat2"].ndim:
        return result
    return result.narrow(given["self"].ndim - 2, 0, int(given["offs"][-1]))


def _spread(length: int, kept: int, device: torch.device) -> Tensor:
    count = min(kept, length)
    return torch.arange(count, device=device) * (length - 1) // max(count - 1, 1)


def _taken(tensor: Tensor, axis: int, places: Tensor) -> Tensor:
    return moved(tensor, lambda x: x.index_select(axis, places))


def _scales(scales: Any, operand: Tensor, axis: int, places: Tensor, grouped: bool) -> Any:
    """Returns the scales of the rows or columns that are kept."""
    length = operand.shape[axis]
    if isinstance(scales, list):
        if any(min(x.shape, default=1) > 1 for x in scales):
            raise NotImplementedError("block scales in this form cannot be cut")
        return [_scales(x, operand, axis, places, grouped) for x in scales]
    if scales.numel() == 1:
        return scales
    if grouped:
        return scales.reshape(-1, length)[:, places].reshape(*scales.shape[:-1], -1)
    shape = list(scales.shape)
    shape[axis] = length  # a block's scale, once for each of its rows
    return _taken(dequantised(scales.new_ones(shape), scales).float(), axis, places)
