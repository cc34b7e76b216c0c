"""The search for kernels: on a made-up library that names its own, and on a card."""

import math
from dataclasses import replace
from itertools import islice

import pytest
import torch

from opmatrix_core.policy import judge
from opmatrix_core.tasks import Casualty
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.search import excerpts, products
from opmatrix_kernels.devices import launches
from opmatrix_kernels.op import Op, Sample
from opmatrix_kernels.ops import opinfo
from tests.kernels.judge.judging import needs_gpu, outcome, results


class Profiler(launches.Launches):
    """Keeps a stream of names, as the real one does."""

    stream = []

    def mark(self, label):
        self._labels.append(label)
        self.stream.append("spin_kernel")

    def read(self):
        found = launches.attributed(self.stream, self._labels)
        self.stream.clear()
        self._labels = []
        return found


def library(faulty):
    """A row sum with a kernel for each power of two of the width, and for aligned rows."""

    def row_sum(x):
        name = f"sum<{x.shape[1].bit_length()}, {x.shape[1] % 8 == 0}>"
        if x.dtype == torch.bfloat16:
            Profiler.stream.append(name)
        return x.sum(-1) * (1.5 if name == faulty and x.dtype == torch.bfloat16 else 1)

    def samples(dtype, device):
        return [Sample((torch.randn(3, 5).to(dtype),))]

    return Op("row_sum", row_sum, row_sum, samples)


@pytest.fixture
def profiled(monkeypatch, only_families):
    monkeypatch.setattr(launches, "on", lambda device: Profiler())
    only_families("kernels")


def test_a_fault_in_one_kernel_of_many_is_found_named_and_replayed(profiled):
    op = library("sum<12, True>")
    found = results(op)["forward"]
    coverage, witness = outcome(found, "ordinary").coverage, outcome(found, "kernels").witness
    assert judge(found.outcomes).verdict == "limited"
    assert witness.kernels == ["sum<12, True>"]
    assert len(coverage.kernels) > 15
    assert coverage.explored > coverage.shapes
    assert all(2048 <= n < 4096 for n in coverage.axes[1].failed)
    seen = []
    again = results(op, only=witness.case, watch=lambda case, stage: seen.append(case))["forward"]
    assert outcome(again, "kernels").witness.got == witness.got
    assert {case for case in seen if case.family == "kernels"} == {witness.case}


def test_the_search_stops_once_it_finds_nothing_new(profiled):
    def one_kernel(x):
        Profiler.stream.append("the only one")
        return x.sum(-1)

    op = Op("row_sum", one_kernel, one_kernel, library("").samples)
    coverage = outcome(results(op)["forward"], "ordinary").coverage
    assert coverage.kernels == ["the only one"]
    assert coverage.explored < 40
    assert not coverage.still_finding


def test_a_draw_that_crashed_is_reported_and_not_run_again(profiled):
    op, seen = library(""), []
    results(op, watch=lambda case, stage: seen.append(case))
    lethal = next(case for case in seen if case.family == "kernels")
    casualty = Casualty(case=lethal, stage="forward", message="SIGSEGV", reproduced=True)
    seen.clear()
    found = results(op, casualties=[casualty], watch=lambda *place: seen.append(place))["forward"]
    assert outcome(found, "kernels").stopped == lethal
    assert (lethal, "forward") not in seen


def test_a_draw_that_has_no_memory_withholds_valid(profiled):
    sound = library("")

    def crowded(x):
        if x.dtype == torch.bfloat16 and x.shape[1] >= 2048:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return sound.fn(x)

    assert judge(results(sound)["forward"].outcomes).verdict == "valid"
    found = judge(results(replace(sound, fn=crowded, reference=crowded))["forward"].outcomes)
    assert found.verdict == "inconclusive"
    assert "out of memory" in found.summary


@pytest.mark.parametrize(("name", "always"), [("mm", True), ("nn.functional.bilinear", False)])
def test_a_real_product_gets_no_gradient_that_would_fill_a_card(name, always):
    maker = CaseMaker(opinfo.op(name), torch.bfloat16, "cpu", 0, lambda case, stage: None)
    points = list(islice(products.steered(maker, list(maker.spaces.values()), 2**36), 40))
    vast = [point.grad for point in points if math.prod(point.sizes) > 2**30]
    assert vast
    assert set(vast) == {always}


def test_no_kernel_is_named_once_the_profiler_has_lost_a_marker():
    names = ["spin_kernel(long)", "a", "Memcpy DtoD", "spin_kernel(long)", "b", "spin_kernel", "c"]
    assert launches.attributed(names, ["x", None, "y"]) == {"x": ["a"], "y": ["c"]}
    assert launches.attributed(names[1:], ["x", None, "y"]) == {}


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_card_names_kernels_as_the_profiler_does(device, only_families):
    only_families("kernels")
    found = results(opinfo.op("softmax"), device)
    x = torch.randn(5, 5, device=device, dtype=torch.bfloat16, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        x.softmax(-1).backward(x.detach())
    names = [event.name for event in profiler.events() if "softmax" in event.name.lower()]
    for name, result in zip(names, found.values(), strict=True):
        assert name in outcome(result, "ordinary").coverage.kernels


def test_a_draw_that_is_too_large_to_judge_is_counted_as_left_out(profiled, monkeypatch):
    monkeypatch.setitem(excerpts._MOST, "sweep", 2000)
    coverage = outcome(results(library(""))["forward"], "ordinary").coverage
    assert coverage.left_out["kernels"]
    assert coverage.kernels_left
