"""Times `check` on a few kernels.

    python benchmarks/own_code.py [--device cuda] [--runs 3]

Each figure is the least of the runs: CPU time with one thread, or wall time on a GPU.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import opmatrix


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def checks(device: str) -> dict[str, Callable[[], Any]]:
    check = partial(opmatrix.check, device=device)

    def norm(rows: int, width: int) -> object:
        return check(nn.RMSNorm(width, eps=1e-6), rms_norm, (torch.randn(rows, width),))

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias)

    def in_one_pass(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        variance = x.square().mean(-1, keepdim=True) - mean.square()
        return (x - mean) * (variance + 1e-5).rsqrt() * weight + bias

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value

    def in_float32(*given: Tensor) -> Tensor:
        return attention(*(x.float() for x in given)).to(given[0].dtype)

    def unshifted(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        weights = (query @ key.mT / query.shape[-1] ** 0.5).exp()
        return weights / weights.sum(-1, keepdim=True) @ value

    def stalling(x: Tensor) -> Tensor:
        return sum((part.sum() for part in x.split(64)), x.new_zeros(()))

    rows = torch.randn(32, 256), torch.randn(256), torch.randn(256)
    heads = tuple(torch.randn(3, 2, 4, 64, 32))
    return {
        "SiLU": partial(
            check, functional.silu, lambda x: x * x.sigmoid(), lambda n: torch.randn(n)
        ),
        "RMSNorm module, 8 x 64": partial(norm, 8, 64),
        "RMSNorm module, 1,024 x 1,024": partial(norm, 1024, 1024),
        "attention in float32": partial(check, in_float32, attention, heads),
        "PyTorch's LayerNorm": partial(check, layer_norm, layer_norm, rows),
        "LayerNorm in one pass": partial(check, in_one_pass, layer_norm, rows),
        "PyTorch's attention": partial(
            check, functional.scaled_dot_product_attention, attention, heads
        ),
        "attention with no shift": partial(check, unshifted, attention, heads),
        "a faulty sum": partial(check, stalling, torch.sum, lambda n: torch.randn(n)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    clock = time.process_time if options.device == "cpu" else time.perf_counter
    work = {f"check: {name}": run for name, run in checks(options.device).items()}
    for name, run in work.items():
        times = []
        for _ in range(options.runs):
            start = clock()
            report = run()
            times.append(clock() - start)
        print(
            f"{name:45}{min(times):8.3f} s",
            report.forward.verdict,
            report.backward.verdict,
            flush=True,
        )


if __name__ == "__main__":
    main()
