"""A lack of memory is neither a fault nor a pass, whichever step it strikes."""

import itertools
from dataclasses import replace

import pytest
import torch

from opmatrix_kernels.devices import errors
from opmatrix_kernels.op import Sample, Unjudgeable
from opmatrix_kernels.oracle import float64
from tests.kernels.judge.judging import DEVICES, judgements, op_of, op_on
from tests.kernels.judge.planted import double, vector, with_backward

NO_MEMORY = torch.OutOfMemoryError("CUDA out of memory.")
LARGE = 1000


def failing(error, when=lambda x: x.numel() >= LARGE, fn=double):
    def kernel(x):
        if when(x):
            raise error
        return fn(x)

    return kernel


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("error", "verdict"),
    [(None, "valid"), (torch.OutOfMemoryError("CUDA out of memory."), "inconclusive")],
)
def test_an_allowance_that_has_no_memory_leaves_its_case_unjudged(
    monkeypatch, device, error, verdict
):
    def cancelling(x):
        return (x * 1.1 + 8) - 8

    def starving(*arguments):
        raise error

    if error:
        monkeypatch.setattr(float64, "evaluate", starving)
    op = op_on(cancelling, lambda x: cancelling(x), lambda: [torch.randn(64)])
    assert judgements(op, device, depth="quick")["forward"].verdict == verdict


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("starved", ["op", "oracle"])
def test_losing_the_large_cases_withholds_valid(device, starved, monkeypatch):
    fn = failing(NO_MEMORY) if starved == "op" else double
    if starved == "oracle":
        real = float64.Reference.of

        def short(reference, sample, *rest):
            if sample.size >= LARGE:
                raise NO_MEMORY
            return real(reference, sample, *rest)

        monkeypatch.setattr(float64.Reference, "of", short)
    for found in judgements(op_of(fn, double, vector), device).values():
        assert found.verdict == "inconclusive"
        assert "more free memory" in found.summary


def test_a_commoner_reason_does_not_hide_a_lack_of_memory():
    lengths = (3, 4, 5, 6, 7, 8, LARGE)
    unjudgeable = failing(Unjudgeable("too short"), lambda x: len(x) < 6)
    op = op_on(failing(NO_MEMORY, fn=unjudgeable), double, None)
    op = replace(
        op, samples=lambda dtype, _: [Sample((torch.randn(n, dtype=dtype),)) for n in lengths]
    )
    assert judgements(op, depth="quick")["forward"].verdict == "inconclusive"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("factor", "verdict"), [(2, "valid"), (3, "wrong")])
def test_a_case_is_judged_once_memory_is_free_again(device, factor, verdict):
    calls = itertools.count()
    kernel = failing(NO_MEMORY, lambda x: next(calls) == 0, lambda x: x * factor)
    op = op_on(kernel, double, lambda: vector(64))
    assert judgements(op, device, depth="quick")["forward"].verdict == verdict


@pytest.mark.parametrize(("full", "verdict"), [(True, "inconclusive"), (False, "unsupported")])
def test_a_vague_library_error_is_a_refusal_only_on_a_card_with_room(monkeypatch, full, verdict):
    monkeypatch.setattr(errors, "_card_is_full", lambda: full)
    error = RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
    op = op_on(failing(error), double, lambda: vector(LARGE))
    assert judgements(op, depth="quick")["forward"].verdict == verdict


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("factor", "verdict"), [(2, "valid"), (3, "limited")])
def test_a_gradient_that_never_fits_costs_the_forward_pass_nothing(device, factor, verdict):
    def forward(x):
        return x * (factor if x.numel() >= LARGE else 2)

    kernel = with_backward(forward, lambda grad, x: failing(NO_MEMORY)(grad))
    found = judgements(op_of(kernel, double, vector), device)
    assert (found["forward"].verdict, found["backward"].verdict) == (verdict, "inconclusive")
