"""What the judge does around the comparison: casualties, the oracle's own gradient, families."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from opmatrix_core.families import DESCRIPTIONS
from opmatrix_core.outcomes import AHEAD, HUNG, KILLED, Case
from opmatrix_core.policy import judge
from opmatrix_core.tasks import Casualty
from opmatrix_kernels.cases import families
from opmatrix_kernels.cases.maker import BUDGET, CaseMaker
from opmatrix_kernels.judge import ahead
from opmatrix_kernels.op import Op, Sample
from opmatrix_kernels.ops import opinfo
from opmatrix_kernels.oracle import float64
from tests.kernels.judge.judging import DEVICES, judgements, op_of, op_on, results
from tests.kernels.judge.planted import double, vector, with_backward


def test_each_family_is_described_by_its_docstring():
    assert {name: x.__doc__ for name, x in families.at("exhaustive").items()} == DESCRIPTIONS


@pytest.mark.parametrize(
    ("stage", "reproduced", "verdicts"),
    [
        ("forward", True, ["crashed", "crashed"]),
        ("backward", True, ["valid", "crashed"]),
        ("forward", False, ["valid", "valid"]),
        ("oracle", True, ["valid", "valid"]),
    ],
)
def test_a_lethal_case_is_not_run_again_and_blames_only_its_stage(stage, reproduced, verdicts):
    case, seen = Case(family="ordinary", variant="1"), []
    casualty = Casualty(case=case, stage=stage, message="SIGSEGV", reproduced=reproduced)
    op = op_of(double, double, vector)
    found = judgements(op, depth="quick", casualties=[casualty], watch=lambda *a: seen.append(a))
    assert [one.verdict for one in found.values()] == verdicts
    assert (case, "backward") not in seen
    assert ((case, "forward") in seen) == (stage == "backward")


def test_a_formula_that_the_oracle_shares_is_not_called_valid():
    wrong = with_backward(torch.sin, lambda g, x: g * x.sin())
    found = judgements(op_of(wrong, wrong, vector), depth="quick")["backward"]
    assert found.verdict == "inconclusive"
    assert "finite differences" in found.summary


def test_hinges_within_one_rounding_of_their_kink_may_take_either_slope():
    def steps(x, target):
        terms = (1 - x[:, :1]) + x[:, 1:]
        return torch.where(terms > 0, terms, 0).sum() / x.numel()

    def inputs(n):
        return torch.tensor([[-0.67578125, -1.671875, 1.5]] * 3), torch.zeros(3, dtype=torch.long)

    op = op_of(steps, torch.nn.functional.multi_margin_loss, inputs)
    assert judgements(op, depth="quick")["backward"].verdict == "valid"


def test_a_kernel_as_long_as_its_input_is_not_grown_until_it_seems_to_hang():
    conv = partial(torch.nn.functional.conv1d, padding="same")
    op = op_of(conv, conv, lambda n: (torch.randn(1, 1, n), torch.randn(1, 1, n)))
    (growth,) = CaseMaker(op, torch.bfloat16, "cpu", 0, lambda case, stage: None).growths
    assert 2000 < growth.limit(BUDGET) < 8000


def test_a_reference_that_narrows_inside_still_gives_a_float64_oracle():
    x = torch.tensor([2.0**-30], dtype=torch.float64)
    values = float64.evaluate(lambda x: (x.float() + 1) - 1, Sample((x,)), mode=float64.Precise())
    assert values.outputs[0].item() == 2.0**-30


def quickly(fn, reference, inputs, dtype="bf16"):
    return judgements(op_on(fn, reference, inputs), dtype=dtype, depth="quick")["forward"].verdict


@pytest.mark.parametrize(("parts", "verdict"), [(1, "valid"), (2, "wrong")])
def test_a_nested_product_may_round_its_middle_result_but_no_part_of_it(parts, verdict):
    def bilinear(x, y, weight):
        pairs = zip(x.chunk(parts, 1), weight[0].chunk(parts), strict=True)
        middle = sum((a.float() @ b.float()).to(x.dtype).float() for a, b in pairs)
        return (middle.to(x.dtype).float() * y).sum(1, keepdim=True).to(x.dtype)

    def halves():
        x, y = torch.randint(1, 5, (16, 20_000)).float(), torch.randint(1, 5, (16, 256)).float()
        x[:, 10_000:] *= -1
        y[:, 128:] *= -1
        return x, y, torch.randint(1, 5, (1, 20_000, 256)).float()

    op = op_on(bilinear, F.bilinear, halves, waives_backward="it is not in question")
    assert judgements(op, depth="quick")["forward"].verdict == verdict


def test_a_norm_of_one_element_may_be_folded_into_a_float32_scale_and_shift():
    """With no variance the scale is 316, and magnifies one float32 rounding of the mean."""

    def folded(x, weight, bias):
        scale = torch.tensor(1e-5).rsqrt()
        shift = -x.float() * scale
        return ((x.double() * scale + shift).float() * weight + bias).to(x.dtype)

    def inputs():
        return 36_000 * torch.randn(50, 1), 36_000 * torch.randn(1), 36_000 * torch.randn(1)

    def reference(x, weight, bias):
        return F.layer_norm(x, [1], weight, bias)

    assert quickly(folded, reference, inputs) == "valid"
    assert quickly(lambda *given: folded(*given) + given[1] * 1e3, reference, inputs) == "wrong"


def test_a_margin_may_be_rounded_before_it_is_cut_off():
    def loss(x, target):
        terms = (x[:, 1:] - (x[:, :1] + 3.14)).relu()
        return terms.float().sum(1).to(x.dtype) / x.shape[1]

    def reference(x, target):
        return F.multi_margin_loss(x, target, margin=-3.14, reduction="none")

    def inputs():
        return torch.randn(300, 4), torch.zeros(300, dtype=torch.long)

    assert quickly(loss, reference, inputs) == "valid"
    assert quickly(lambda *given: loss(*given) * 1.25, reference, inputs) == "wrong"


@pytest.mark.parametrize(("name", "family"), [("diff", "shapes"), ("nextafter", "out_of_range")])
def test_a_result_past_the_largest_number_is_no_fault(name, family, only_families):
    only_families(family)
    assert judgements(opinfo.op(name), dtype="fp16")["forward"].verdict == "valid"


def test_a_product_may_flush_its_subnormal_terms():
    def flushing(a, b):
        terms = a[:, :, None] * b
        return torch.where(terms.abs() < 2.0**-126, 0, terms).sum(1)

    def inputs():
        return torch.tensor([[1.5, 0.4]]) * 2.0**-63, torch.full((2, 1), 2.0**-63)

    assert quickly(flushing, torch.mm, inputs, "fp32") == "valid"
    assert quickly(lambda a, b: 4 * flushing(a, b), torch.mm, inputs, "fp32") == "wrong"


def test_backward_may_start_from_a_rounded_complex_result():
    def turned(angle):
        return torch.view_as_real(torch.polar(torch.ones_like(angle), angle))

    def forward(angle):
        return turned(angle.float()).to(angle.dtype)

    def backward(grad, angle):
        cos, sin = forward(angle).float().unbind(-1)
        return (grad[:, 1] * cos - grad[:, 0] * sin).to(angle.dtype)

    op = op_on(with_backward(forward, backward), turned, lambda: (torch.randn(500),))
    found = results(op, dtype="fp16", depth="quick")["backward"].outcomes
    assert judge(found).verdict == "valid"
    assert "saved-output" in [one.allowance for one in found[0].allowed]


@pytest.mark.parametrize(
    ("stage", "message", "verdict"),
    [
        ("oracle", f"{HUNG} in 9 s", "inconclusive"),
        ("forward", f"{HUNG} in 9 s", "inconclusive"),
        ("forward", f"Killed (signal 9), {KILLED}", "inconclusive"),
        ("backward", f"{HUNG} in 9 s", "valid"),
        ("oracle", "Segmentation fault (signal 11)", "valid"),
    ],
)
def test_a_case_lost_to_a_busy_host_withholds_valid_among_other_reasons(stage, message, verdict):
    def partial_reference(x):
        if len(x) < 4:
            raise NotImplementedError("no float64 form")
        return double(x)

    def samples(dtype, device):
        return [Sample((torch.randn(n).to(dtype).requires_grad_(),)) for n in range(2, 8)]

    op = Op("double", double, partial_reference, samples)
    case = Case(family="ordinary", variant="5")
    lost = Casualty(case=case, stage=stage, message=message, reproduced=False)
    found = results(op, depth="quick", casualties=[lost])["forward"].outcomes
    assert found[0].unjudged == (2 if stage == "backward" else 3)
    assert judge(found).verdict == verdict


def test_a_later_loss_in_a_cases_forward_pass_does_not_undo_its_backward_crash():
    case = Case(family="ordinary", variant="1")
    casualties = [
        Casualty(case=case, stage="backward", message="hung", reproduced=True),
        Casualty(case=case, stage="forward", message="hung", reproduced=False),
    ]
    found = judgements(op_of(double, double, vector), depth="quick", casualties=casualties)
    assert [one.verdict for one in found.values()] == ["valid", "crashed"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nn.functional.gelu", "sort", "bernoulli", "masked.std"])
def test_cases_that_are_launched_together_give_what_they_give_alone(monkeypatch, device, name):
    def measured(devices):
        seen = set()
        monkeypatch.setattr(ahead, "DEVICES", devices)
        op = opinfo.op(name, device)
        found = results(op, device, depth="quick", watch=lambda case, _: seen.add(case))
        return found, AHEAD in seen

    monkeypatch.setattr(ahead, "_MOST", 5)
    alone, together = measured(()), measured((device,))
    assert (alone[1], together[1]) == (False, True)
    assert alone[0] == together[0]


def test_a_crash_among_cases_launched_together_does_not_cost_a_fault_its_remedies():
    def too_large(x):
        return x * (2 if x.dtype is torch.float32 else 2.5)

    lost = Casualty(case=AHEAD, stage="forward", message="Aborted (signal 6)", reproduced=False)
    found = results(op_of(too_large, double, vector), depth="quick", casualties=[lost])
    assert "upcast to float32" in found["forward"].outcomes[0].remedies


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_task_that_shuns_the_host_has_every_oracle_on_the_card(device):
    seen = set()

    def reference(x):
        seen.add(x.device.type)
        return double(x)

    found = judgements(op_of(double, reference, vector), device, shuns_host=True)
    assert [one.verdict for one in found.values()] == ["valid", "valid"]
    assert seen - {"meta"} == {"cuda"}


def test_a_wrong_value_beside_nan_is_judged_where_the_length_depends_on_the_values():
    def distinct(x):
        x = x.detach()
        return torch.cat([(x - x)[:1], x[(x - x) == 0]])

    def inputs():
        return (torch.tensor([torch.inf, 1, 2, 3]),)

    op = op_on(lambda x: 2 * distinct(x), distinct, inputs)
    assert judgements(op, depth="quick")["forward"].verdict == "wrong"
