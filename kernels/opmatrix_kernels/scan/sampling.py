"""Look at a program's tensors cheaply, and without changing them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from opmatrix_kernels import private
from opmatrix_kernels.numbers.formats import TORCH_DTYPES, format_of
from opmatrix_kernels.ops.calls import moved

Values = NDArray[np.float32]

NARROW = frozenset(dtype for dtype in TORCH_DTYPES.values() if dtype.itemsize < 4)
SHORT_RANGE = frozenset(dtype for dtype in NARROW if format_of(dtype).largest < 2**16)
_FLOATING = frozenset((*TORCH_DTYPES.values(), torch.float64))


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """A dense tensor with a storage of its own, which a subclass that wraps others has not."""
    kind = type(value)
    plain = kind is Tensor or kind is nn.Parameter
    return plain and value.layout is torch.strided and not value.is_nested


def is_readable(value: Any) -> TypeGuard[Tensor]:
    """It has elements, and memory for them: FSDP frees that of tensors that still exist."""
    if not is_plain(value) or not (value.is_cuda or value.is_cpu):
        return False
    return bool(value.numel() and value.untyped_storage().data_ptr())


def has_values(value: Any) -> TypeGuard[Tensor]:
    """Readable and floating."""
    return isinstance(value, Tensor) and value.dtype in _FLOATING and is_readable(value)


def is_result(tensor: Tensor) -> bool:
    """A quicker `has_values`, for a plain tensor that has just been made."""
    dense = tensor.dtype in _FLOATING and tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.data_ptr() != 0


def widened(tensor: Tensor) -> Tensor:
    """Few ops have a kernel for 8-bit floats."""
    return tensor.bfloat16() if tensor.itemsize == 1 and tensor.is_floating_point() else tensor


def narrow_among(leaves: Sequence[Any]) -> list[torch.dtype]:
    """The narrow dtypes of a call's tensors, and those that it asks for."""
    kinds = (x.dtype if isinstance(x, Tensor) else x for x in leaves)
    return [x for x in kinds if isinstance(x, torch.dtype) and x in NARROW]


def recast(leaves: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """A call's arguments, with `dtype` in place of each narrow one."""
    return [
        x if not narrow_among([x]) else x.to(dtype) if isinstance(x, Tensor) else dtype
        for x in leaves
    ]


def span(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest element, or NaN twice."""
    low, high = widened(tensor).aminmax()
    return low.item(), high.item()


def peak(tensor: Tensor) -> float:
    """The largest magnitude, or NaN."""
    low, high = span(tensor)
    return max(high, -low)


def peaks(tensors: Sequence[Tensor]) -> list[float]:
    """Returns the `peak` of each tensor, and waits for a card only once."""
    if not tensors[0].is_cuda or len({(x.device, x.dtype) for x in tensors}) > 1:
        return list(map(peak, tensors))
    if len(tensors) == 1:
        return [torch.linalg.vector_norm(widened(tensors[0]), math.inf).item()]
    return list(torch.stack(private.foreach_norm(list(map(widened, tensors)), math.inf)).tolist())


def capturing() -> bool:
    """While a CUDA graph is being recorded, nothing runs."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def sampled(tensors: Sequence[Tensor], count: int = 1024) -> list[Values]:
    """Some elements of each, from the same places in tensors of one shape."""
    parts = [_some(x, count) for x in tensors]
    if len(parts) > 1 and parts[0].is_cuda and len({x.device for x in parts}) == 1:
        parts = list(torch.cat(parts).cpu().split([len(x) for x in parts]))  # one wait for all
    return [x.numpy(force=True) for x in parts]


def _some(tensor: Tensor, count: int) -> Tensor:
    if tensor.numel() <= count:
        return tensor.to(torch.float32, copy=True).reshape(-1)
    return moved(tensor, lambda x: x.take(_places(x.numel(), count, x.device))).float()


@lru_cache(256)
def _places(length: int, count: int, device: torch.device) -> Tensor:
    """Random, since an even stride can fall in one column."""
    places = np.random.default_rng(0).integers(length, size=count)
    return torch.from_numpy(np.sort(places)).to(device)
