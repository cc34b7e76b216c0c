"""Run a callable forward and backward on private copies of a sample."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels import trees
from opmatrix_kernels.devices.host_copies import nearest, placed, storage_of
from opmatrix_kernels.op import Sample
from opmatrix_kernels.private import is_zero_tensor, run_backward

# The upstream gradient of each output that gets one, by position.
Upstream = Mapping[int, Tensor]
_NUMBER = int | float
_PLACE = str | torch.device


def is_packed(tensor: Tensor) -> bool:
    """Contiguous, and the whole of its storage."""
    dense = tensor.layout == torch.strided and tensor.is_contiguous()
    return dense and tensor.untyped_storage().nbytes() == tensor.nbytes


def needs_strides(tensor: Tensor) -> bool:
    """Whether it takes strides or an offset to find its values. A sparse tensor has neither."""
    return tensor.layout == torch.strided and not is_packed(tensor)


def packed(tensor: Tensor) -> Tensor:
    """The same values in the plainest layout. It may be the tensor itself."""
    if not needs_strides(tensor):
        return tensor
    values = moved(nearest(tensor), lambda x: x.clone(memory_format=torch.contiguous_format))
    return placed(values, tensor.device).requires_grad_(tensor.requires_grad)


def moved(tensor: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """PyTorch cannot index or transpose every format of one byte, so their codes are moved."""
    return move(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(tensor.dtype)


def convert(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Map the values elementwise, keeping strides and offset: they are part of the case."""
    if not needs_strides(tensor):
        return change(tensor.detach())
    changed = change(storage_of(tensor))
    return changed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def copied(tensor: Tensor, dtype: torch.dtype | None = None, device: str | None = None) -> Tensor:
    """`dtype` applies to floating tensors only."""
    own = tensor.dtype
    dtype = dtype if dtype and own.is_floating_point else own
    widens = tensor.is_cuda and not device and own is torch.float16 and dtype is not own
    if widens and (host := nearest(tensor)).is_cpu:  # a card would drop the sign of a NaN
        return convert(host, lambda x: x.type(dtype).to(tensor.device, non_blocking=True))
    if not device or (device == "cpu" and tensor.is_cpu):
        return convert(tensor, Tensor.clone if dtype is own else lambda x: x.type(dtype))
    source = nearest(tensor) if device == "cpu" else tensor
    return convert(source, lambda x: x.to(device, dtype, copy=True))


def fresh(
    sample: Sample, dtype: torch.dtype | None = None, device: str | None = None, grad: bool = True
) -> Sample:
    """A copy that an op may overwrite, in another dtype or on another device."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return copied(leaf, dtype, device).requires_grad_(grad and leaf.requires_grad)
        if dtype and isinstance(leaf, torch.dtype) and leaf.is_floating_point:
            return dtype
        if device and isinstance(leaf, _PLACE) and str(leaf).startswith("cuda"):
            return device
        return leaf

    return sample.with_leaves([copy(leaf) for leaf in sample.leaves])


def invoke(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's code. An error from below this frame is theirs, and any other is ours."""
    return fn(*args, **kwargs)


def forward(fn: Callable[..., Any], sample: Sample) -> list[Tensor]:
    """Whatever `fn` returns, as a flat list of dense, real tensors."""
    returned = fn(*sample.args, **sample.kwargs)
    outputs = []
    for leaf in trees.leaves(returned):
        if isinstance(leaf, _NUMBER):
            leaf = torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        if isinstance(leaf, Tensor):
            dense = _dense(leaf)
            outputs.append(
                torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
            )
    return outputs


def differentiable(sample: Sample) -> list[int]:
    """The positions among the sample's tensors whose gradient is judged."""
    return [i for i, tensor in enumerate(sample.tensors) if tensor.requires_grad]


def backward(outputs: Sequence[Tensor], sample: Sample, upstream: Upstream) -> list[Tensor]:
    """A gradient for each differentiable input; zeros where autograd gives none."""
    inputs = [tensor for tensor in sample.tensors if tensor.requires_grad]
    used = [outputs[i] for i in upstream]
    weights = [
        weight
        if (weight.dtype, weight.device) == (output.dtype, output.device)
        else copied(weight, output.dtype, str(output.device))
        for weight, output in zip(upstream.values(), used, strict=True)
    ]
    # torch.autograd.grad imports sympy to check shapes, which takes longer than a small op's run.
    gradients = run_backward(
        tuple(used), tuple(weights), False, False, tuple(inputs), True, accumulate_grad=False
    )
    return [
        torch.zeros(x.shape, dtype=x.dtype, device=x.device) if grad is None else _dense(grad)
        for x, grad in zip(inputs, gradients, strict=True)
    ]


def graph(results: Iterable[Any]) -> set[Any]:
    """The autograd nodes behind the tensors among these results."""
    waiting, seen = [x.grad_fn for x in results if isinstance(x, Tensor)], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def _dense(tensor: Tensor) -> Tensor:
    if is_zero_tensor(tensor):
        return tensor.clone()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()
