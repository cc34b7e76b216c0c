"""A cell's line in a list, and its place there."""

import math
import random

import pytest

from opmatrix_core import harm, reasons
from opmatrix_core.matrix import concern, is_extreme
from opmatrix_core.outcomes import Harm, Onset, Outcome
from tests.made_up import bad, cell, good


def witnessed(got, expected, **fields):
    witness = bad().witness.model_copy(update={"got": got, "expected": expected})
    return bad("long", **{"witness": witness, "onset": None} | fields)


@pytest.mark.parametrize(
    ("outcome", "line"),
    [
        (witnessed(512, 815.926), "512 for 816 on long inputs."),
        (witnessed(1.0, 1.00391), "1 for 1.004 on long inputs."),
        (witnessed(math.nan, -2e-9, mismatch="nan in place"), "NaN for -2e-09 on long inputs."),
        (witnessed(1, 1, mismatch="shape [2] for [3]"), "Wrong on long inputs: shape [2] for [3]"),
        (witnessed(1, 2, excess=1, drift=0.5), "Rounding is biased by 0.50 ULP on long inputs."),
        (good("odd_sizes", crashed=1, crash="SIGSEGV"), "Crashes on odd_sizes inputs: SIGSEGV"),
        (
            witnessed(0, 3, onset=Onset(size=2**-20, passes=1, unit="scale")),
            "0 for 3 once the scale falls to 9.54e-07.",
        ),
        (
            witnessed(1, 2, harm=Harm(error=0.37, inputs="realistic")),
            "1 for 2 on long inputs. At worst the result is off by 37%.",
        ),
    ],
)
def test_a_reason_leads_with_the_fault(outcome, line):
    faulty = cell(good(), outcome)
    assert reasons.of_cell(faulty, faulty.judge()) == line


def test_cells_sort_by_harm_and_only_wholly_extreme_ones_can_be_hidden():
    rng = random.Random(0)
    ranked = []
    for _ in range(300):
        harms = [
            Harm(
                error=rng.choice((0, 1, rng.random())), inputs=rng.choice(("realistic", "extreme"))
            )
            for _ in range(rng.randint(1, 3))
        ]
        said = cell(good(), *(bad(f"f{n}", harm=one) for n, one in enumerate(harms))).judge()
        extreme = all(one.inputs == "extreme" for one in harms)
        assert is_extreme(concern(said)) == extreme
        ranked.append((concern(said), (extreme, -max(map(harm.weight, harms)))))
    assert [wanted for _, wanted in sorted(ranked)] == sorted(wanted for _, wanted in ranked)
    refused = cell(Outcome(family="ordinary", refused=1)).judge()
    assert max(ranked)[0] < concern(refused) < concern(cell().judge())
