"""Give the program the gradients that it would get without a scan.

Under any dispatch mode, autograd differentiates a product by another formula, which rounds
differently. The scan watches that formula run, and then swaps in the result of the usual one.
"""

from contextlib import suppress
from typing import Any

from torch import Tensor

from opmatrix_kernels import private

Gradients = tuple[Tensor | None, ...]


def keep_usual(product: Tensor) -> None:
    """Call this once autograd has given the product its node."""
    if product.grad_fn is not None:
        product.grad_fn.register_hook(_usual)


def _usual(watched: Gradients, upstream: Gradients) -> Gradients:
    node: Any = private.running_node()
    # A checkpoint raises if it is asked for the node's saved tensors a second time.
    with private.without_modes(), suppress(RuntimeError):
        # The scan follows an inf or a NaN by the tensor that holds it, so that one must stay.
        if watched[0] is not None and watched[0].isfinite().all():
            return (node(*upstream),)
    return watched
