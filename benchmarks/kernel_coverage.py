"""What share of real training steps' bf16 kernels has a standard run judged?

On a GPU, after `opmatrix run`: python benchmarks/kernel_coverage.py

A kernel counts as met if its whole name is in the coverage of some bf16 cell of this card's arch.
It counts as bf16 if its name says so, or if it is one of cuBLAS's nvjet products, whose names give
no dtype. Time is the kernel's time on the card, in one step of each model.
"""

import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

import opmatrix
from opmatrix_core.coverage import short
from opmatrix_core.matrix import LARGEST_PAGE

BF16 = re.compile("bf16|bfloat16|nvjet", re.IGNORECASE)


def kernels_of(step) -> Counter[str]:
    """Microseconds, by kernel."""
    step()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profiler.events():
        if BF16.search(event.name):
            times[event.name] += event.device_time
    return times


def report(steps: dict[str, Counter[str]], judged: set[str]) -> None:
    every = sum(steps.values(), Counter())
    for name, times in (steps | {"all": every}).items():
        met = judged & times.keys()
        share = sum(times[kernel] for kernel in met) / times.total()
        print(f"{name:10} {len(met):4} of {len(times):4} kernels, {share:6.1%} of their time")
    print("The longest that were missed:")
    for kernel in [kernel for kernel, _ in every.most_common() if kernel not in judged][:20]:
        print(f"  {every[kernel] / every.total():6.2%} {short(kernel)}")


def main() -> None:
    from steps import HELD_OUT

    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    with opmatrix.Client() as client:
        cells = client.matrix_cells(arch=arch, dtype="bf16", limit=LARGEST_PAGE)
    covered = (outcome.coverage for cell in cells for outcome in cell.outcomes)
    judged = {kernel for coverage in covered if coverage for kernel in coverage.kernels}
    print(f"{len(judged):,} kernels were judged on {arch}.")
    torch.manual_seed(0)
    report({name: kernels_of(make()) for name, make in HELD_OUT.items()}, judged)


if __name__ == "__main__":
    main()
