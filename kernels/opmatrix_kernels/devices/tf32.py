"""Whether float32 products run in TF32. Left alone, cuDNN's do and cuBLAS's do not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opmatrix_core.formats import FORMATS, Dtype
from opmatrix_kernels.private import Mode, OpOverload, switch

OLDEST_SM = 80
_PRECISION: Any = switch("fp32_precision_getter", "fp32_precision_setter")
_PLACES = [(library, op) for library in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


def available(device: str) -> bool:
    return device == "cuda" and torch.cuda.get_device_capability() >= divmod(OLDEST_SM, 10)


@contextmanager
def as_named(dtype: Dtype) -> Iterator[None]:
    """Inside, fp32 is IEEE float32 in every library, and tf32 is allowed in each on a card."""
    if FORMATS[dtype].torch != "float32":
        yield
        return
    before = {place: _PRECISION.get(*place) for place in _PLACES}
    allowed = FORMATS[dtype].mode
    _set({place: "tf32" if allowed and place[0] == "cuda" else "ieee" for place in _PLACES})
    try:
        yield
    finally:
        _set(before)


def _set(precisions: dict[tuple[str, str], str]) -> None:
    """PyTorch has an older pair of switches too, and raises where they disagree with these."""
    high = "high" if precisions["cuda", "matmul"] == "tf32" else "highest"
    torch.set_float32_matmul_precision(
        "medium" if precisions["mkldnn", "matmul"] == "bf16" else high
    )
    switch("cudnn_allow_tf32").set(precisions["cuda", "conv"] == "tf32")
    for place, precision in precisions.items():
        _PRECISION.set(*place, precision)


def default_note(library: str) -> str:
    return (
        f"This is IEEE float32. By default {library} runs this op in TF32 on this card, with 11"
        " significant bits for 24. The dtype tf32 answers for that."
    )


def reaches_cudnn(call: Callable[[], object]) -> bool:
    """Whether the call convolves or runs a recurrent layer, which on a card is cuDNN's work."""
    with _Names() as called:
        call()
    return any("convolution" in name or "_rnn" in name for name in called.names)


class _Names(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.names.add(func.name())
        return func(*args, **kwargs or {})
