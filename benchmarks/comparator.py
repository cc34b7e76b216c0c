"""Times the fused comparator, and all 2^32 pairs of a binary op, beside plain PyTorch. Needs a GPU.

python benchmarks/comparator.py
"""

import time
from collections.abc import Callable
from functools import partial

import torch

from opmatrix_core.outcomes import Case
from opmatrix_kernels.cases.families import every_pair
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.judge import one_case
from opmatrix_kernels.judge.compare import compare
from opmatrix_kernels.numbers.formats import every_value
from opmatrix_kernels.op import Op, Sample

BF16 = torch.bfloat16
Binary = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    """The median wall time, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return sorted(times[1:])[repeats // 2]


def comparison(count: int) -> None:
    expected = torch.randn(count, dtype=torch.float64, device="cuda")
    got, spare = expected.to(BF16), torch.empty_like(expected)

    def plain() -> None:
        """Given two dtypes, `assert_close` would take three times as long."""
        torch.testing.assert_close(got, expected.to(BF16))

    theirs, ours = milliseconds(plain, 9), milliseconds(partial(compare, got, expected), 21)
    copy = 2 * expected.nbytes / milliseconds(partial(spare.copy_, expected), 21) / 1e9
    rate = (got.nbytes + expected.nbytes) / ours / 1e9
    print(
        f"compare {count:>11,}: assert_close {theirs:.3f} ms, ours {ours:.3f} ms,"
        f" {theirs / ours:.1f}x; {rate:.2f} TB/s, {rate / copy:.0%} of a copy's {copy:.2f}"
    )


def plain_pairs(fn: Binary) -> tuple[float, int]:
    """The same two figures: the worst error in ULPs, and the number correctly rounded."""
    values = every_value(BF16, "cuda")
    worst, right = [], []
    for rows in values.split(4096):
        got = fn(rows[:, None], values)
        expected = fn(rows[:, None].double(), values.double())
        ulp = (expected.view(torch.int64) & 0x7FF << 52).view(torch.float64).clamp_(min=2.0**-126)
        worst.append((got - expected).abs_().div_(ulp).nan_to_num_(0, 0).max() * 2**7)
        right.append(((got == expected.to(BF16)) | (got.isnan() & expected.isnan())).sum())
    return torch.stack(worst).max().item(), int(torch.stack(right).sum())


def our_pairs(maker: CaseMaker) -> int:
    """Each case as a job runs it."""
    case = Case(family="every_pair", variant="")
    plans = every_pair.plans(maker)
    found = [one_case.run(maker, plan, case).found["forward"] for plan in plans]
    return sum(one.elements - one.inexact for one in found)


def pairs(fn: Binary) -> None:
    def samples(dtype: torch.dtype, device: str) -> list[Sample]:
        return [Sample(tuple(torch.rand(2, 8, dtype=dtype, device=device)))]

    maker = CaseMaker(
        Op("binary", fn, fn, samples, arity=2), BF16, "cuda", 0, lambda case, stage: None
    )
    theirs, ours = (
        milliseconds(x, 3) for x in (partial(plain_pairs, fn), partial(our_pairs, maker))
    )
    print(
        f"2^32 pairs of {fn.__name__}: plain {theirs:.0f} ms, ours {ours:.0f} ms,"
        f" {theirs / ours:.1f}x; correctly rounded {plain_pairs(fn)[1]:,} and {our_pairs(maker):,}"
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for count in (1000, 2**20 + 3, 2**28):
        comparison(count)
    for fn in (torch.mul, torch.div, torch.atan2, torch.pow):
        pairs(fn)
