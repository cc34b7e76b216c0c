"""The judge on PyTorch's own ops."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from opmatrix_core import repro
from opmatrix_core.outcomes import Case
from opmatrix_core.policy import DEFAULT, POLICIES, judge
from opmatrix_kernels.ops import opinfo
from tests.kernels.judge.judging import DEVICES, TARGET, judgements, needs_gpu, outcome, results

F = "nn.functional."
# Faults of torch 2.11 to 2.13, each with a family that must find it.
ON_THE_CPU = [
    ("index_select", "backward", "contributions"),
    (F + "embedding", "backward", "contributions"),
    (F + "grid_sample", "backward", "positions"),
    (F + "layer_norm", "backward", "long"),
]
ON_A_GPU = [
    ("index_add", "forward", "contributions"),
    ("index_select", "backward", "contributions"),
    ("gather", "backward", "contributions"),
    (F + "interpolate.bicubic", "backward", "contributions"),
    (F + "grid_sample", "backward", "positions"),
    (F + "grid_sample", "backward", "long"),
    ("cumsum", "forward", "long"),
    (F + "scaled_dot_product_attention", "backward", "low_scores"),
]


@pytest.mark.parametrize(
    ("device", "name", "direction", "family"),
    [
        *(("cpu", *row) for row in ON_THE_CPU),
        *(pytest.param("cuda", *row, marks=needs_gpu) for row in ON_A_GPU),
    ],
)
def test_a_known_fault_is_found_and_its_script_shows_it(
    device, name, direction, family, tmp_path, only_families
):
    # Other families crash some of these kernels, which only a runner survives.
    only_families(family)
    result = results(opinfo.op(name), device)[direction]
    assert family in judge(result.outcomes).failing
    witness = outcome(result, family).witness
    script = tmp_path / "repro.py"
    script.write_text(repro.script(name, "bf16", direction, TARGET, witness))
    assert "opmatrix" not in "".join(x for x in script.read_text().splitlines() if x[:1] != "#")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ran.returncode
    assert ran.stdout.endswith("WRONG\n"), ran.stderr
    if device == "cpu":  # atomics on a GPU add in any order
        assert ran.stdout.startswith(f"got {witness.got}, expected {witness.expected:.6}"[:-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["add", "exp", "mv", "mul", F + "silu", "sigmoid", "tanh"])
def test_the_controls_are_valid(device, name):
    found = judgements(opinfo.op(name), device).values()
    assert [one.verdict for one in found] == ["valid", "valid"], [one.summary for one in found]


def test_a_limited_verdict_says_from_where_and_what_fixes_it():
    result = results(opinfo.op("index_select"))["backward"]
    failing = outcome(result, "contributions")
    assert 30 < failing.onset.passes < failing.onset.size <= 1.2 * failing.onset.passes < 2000
    witness = failing.witness
    assert abs(witness.got - witness.expected) >= 3 * DEFAULT.margin * witness.explained
    assert failing.remedies == ["upcast to float32"]
    assert failing.repeatable
    assert f"from about {failing.onset.size:g}" in judge(result.outcomes).summary
    replayed = results(opinfo.op("index_select"), only=failing.witness.case)["backward"]
    assert [(one.judged, one.witness.got) for one in replayed.outcomes] == [
        (1, failing.witness.got)
    ]
    assert judge(replayed.outcomes, policy=DEFAULT).verdict == "limited"
    onset = witness.case.model_copy(update={"size": failing.onset.size})
    mild = results(opinfo.op("index_select"), only=onset)["backward"].outcomes
    assert judge(mild, policy=DEFAULT).failing == ["contributions"]
    assert judge(mild, policy=POLICIES["lenient-1"]).failing == []


@pytest.mark.parametrize(
    ("name", "direction", "verdict", "words"),
    [
        ("argmax", "backward", "inconclusive", "no gradient"),
        ("rand_like", "forward", "inconclusive", "random output"),
        ("empty_like", "forward", "inconclusive", "uninitialised"),
        ("linalg.det", "forward", "unsupported", "BFloat16"),
        ("bitwise_and", "forward", "unsupported", "BFloat16"),
        ("copy_", "forward", "valid", "Right"),
    ],
)
def test_an_op_that_cannot_be_judged_says_why(name, direction, verdict, words):
    found = judgements(opinfo.op(name), depth="quick")[direction]
    assert found.verdict == verdict
    assert words in found.summary


@pytest.mark.parametrize("device", DEVICES)
def test_an_exhaustive_run_covers_every_input(device):
    found = results(opinfo.op("exp"), device, depth="exhaustive")
    for result in found.values():
        assert outcome(result, "every_input").sweep.inputs == 2**16
        assert "every one of 65,536 inputs" in judge(result.outcomes).summary
        assert outcome(result, "huge").judged == (2 if device == "cuda" else 1)
    assert outcome(found["forward"], "every_input").ulp < 0.51


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_gpu_covers_every_pair(device):
    forward = results(opinfo.op("mul"), device, depth="exhaustive")["forward"]
    assert outcome(forward, "every_pair").sweep.model_dump() == {
        "inputs": 2**32,
        "correctly_rounded": 2**32,
    }


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_fault_on_one_pair_is_found_where_the_oracle_is_fused(device, only_families):
    only_families("every_pair", depth="exhaustive")
    op = replace(opinfo.op("mul"), fn=lambda a, b: a * b + ((a == 96) & (b == -0.15625)))
    witness = outcome(results(op, device, depth="exhaustive")["forward"], "every_pair").witness
    assert (witness.got, witness.expected) == (-14, -15)


def test_an_op_that_addresses_storage_keeps_its_expanded_input_in_the_oracle():
    case = Case(family="layouts", variant="3 expanded inputs")
    result = results(opinfo.op("stft"), dtype="fp32", only=case)["backward"]
    assert [(one.judged, DEFAULT.fails(one)) for one in result.outcomes] == [(1, False)]


def test_a_clamp_may_round_its_bound():
    assert judgements(opinfo.op("logit"))["backward"].verdict == "valid"


@pytest.mark.parametrize("name", ["svd", "linalg.svd", "linalg.eig", "sinc", "grid_sampler_2d"])
def test_float32_is_not_blamed_for_a_free_sign_or_for_conditioning(name):
    found = judgements(opinfo.op(name), dtype="fp32", depth="quick")
    assert found["forward"].verdict == "valid"
    assert not found["backward"].verdict.faulty


def test_the_random_state_is_left_alone():
    before = torch.get_rng_state()
    results(opinfo.op("add"), depth="quick")
    assert torch.equal(torch.get_rng_state(), before)
