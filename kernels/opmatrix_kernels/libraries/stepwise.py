"""Ops that PyTorch fuses, and that CuPy and JAX define as a formula of array operations.

Each step of such a formula honestly rounds, which the judge can allow for only if its reference
takes the same steps. A norm is absent on purpose: a variance that cancels is a fault.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def sinc(x: Tensor) -> Tensor:
    angle = torch.where(x == 0, 1, math.pi * x)
    return torch.where(x == 0, 1, angle.sin() / angle)


def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    gap = torch.where(x == y, 0, x - y)  # equal infinities have none
    return torch.maximum(x, y) + (-gap.abs()).exp().log1p()


def _shifted(x: Tensor, dim: int) -> Tensor:
    return x - x.detach().amax(dim, keepdim=True)


def softmax(x: Tensor, dim: int) -> Tensor:
    weights = _shifted(x, dim).exp()
    return weights / weights.sum(dim, keepdim=True)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    shifted = _shifted(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * torch.erfc(-x * math.sqrt(0.5))


def elu(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, torch.where(x > 0, 0, x).expm1())


def mish(x: Tensor) -> Tensor:
    softplus = torch.where(x > 0, x, 0) + torch.where(x > 0, -x, x).exp().log1p()
    return x * softplus.tanh()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


REFERENCES: dict[str, Callable[..., Tensor]] = {
    "sinc": sinc,
    "logaddexp": logaddexp,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "nn.functional.gelu": gelu,
    "nn.functional.elu": elu,
    "nn.functional.silu": lambda x: x * x.sigmoid(),
    "nn.functional.mish": mish,
    "nn.functional.leaky_relu": lambda x: torch.where(x >= 0, x, 0.01 * x),
    "nn.functional.linear": linear,
}
