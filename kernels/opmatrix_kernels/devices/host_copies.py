"""Host copies of inputs that live on a GPU.

Runners take turns on a card, so each wait for it costs milliseconds: more than a small case's
whole oracle on the CPU. Inputs never change once made, so each keeps its copy from the start.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_COPIES = WeakTensorKeyDictionary()


def placed(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A packed host tensor on `device`, without waiting."""
    moved = tensor.to(device, non_blocking=True)
    if moved is not tensor:
        _COPIES[moved] = tensor
    return moved


def strided(storage: Tensor, shape: Iterable[int], stride: Iterable[int], offset: int) -> Tensor:
    """`as_strided`, of the host copy too."""
    layout = (tuple(shape), tuple(stride), offset)
    view = storage.as_strided(*layout)
    if storage in _COPIES:
        _COPIES[view] = _COPIES[storage].as_strided(*layout)
    return view


def nearest(tensor: Tensor) -> Tensor:
    """The host copy, where there is one. It must not be written to."""
    copy: Tensor = _COPIES.get(tensor, tensor) if tensor.is_cuda else tensor
    return copy.detach()


def storage_of(tensor: Tensor) -> Tensor:
    """All of a tensor's storage as a vector."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((count,), (1,), 0)


def fetch(tensors: Iterable[Tensor], largest: int) -> None:
    """Give host copies to the small ones among many tensors, in one transfer for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for x in tensors:
        plain = x.is_cuda and x.layout == torch.strided and not (x.is_conj() or x.is_neg())
        if plain and x not in _COPIES and x.untyped_storage().nbytes() <= largest * x.itemsize:
            by_dtype[x.dtype].append(x)
    for group in by_dtype.values():
        storages = list(map(storage_of, group))
        parts = torch.cat(storages).cpu().split([len(storage) for storage in storages])
        for x, part in zip(group, parts, strict=True):
            _COPIES[x] = part.clone().as_strided(x.shape, x.stride(), x.storage_offset())
