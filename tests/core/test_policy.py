import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opmatrix_core.nouns import Evidence
from opmatrix_core.outcomes import Onset, Outcome
from opmatrix_core.policy import POLICIES, judge
from tests import made_up


def ordinary(**figures):
    return Outcome(family="ordinary", **{"judged": 5} | figures)


def long(**figures):
    return Outcome(family="long", **{"judged": 2} | figures)


@pytest.mark.parametrize(
    ("outcomes", "verdict", "words"),
    [
        ([], "untested", "Nothing has run"),
        ([ordinary(excess=4), long()], "valid", "Right on 7 cases in 2 families"),
        ([ordinary(excess=4.1)], "wrong", "on ordinary inputs"),
        ([ordinary(), long(unjudged=1, reason="out of memory")], "inconclusive", "free memory"),
        (
            [ordinary(), long(unjudged=1, reason="the oracle failed: hung: no progress in 9 s")],
            "inconclusive",
            "more time",
        ),
        ([ordinary(), long(excess=50, unjudged=1, reason="out of memory")], "limited", "long"),
        ([ordinary(), long(unjudged=1, reason="random output")], "valid", "Not judged: 1 case"),
        ([ordinary(), long(excess=3.9, repeatable=False)], "inconclusive", "from run to run"),
        ([ordinary(), long(excess=3.9, repeatable=True)], "valid", "Right on 7 cases"),
        ([ordinary(excess=3.9), long(excess=3, repeatable=False)], "valid", "Right on 7 cases"),
        ([ordinary(drift=0.5)], "wrong", "biased by 0.50 ULP"),
        ([ordinary(mismatched=1, mismatch="nan in place of 1")], "wrong", "nan in place of 1"),
        (
            [ordinary(), long(excess=50, onset=Onset(size=300, passes=260, unit="length"))],
            "limited",
            "from about 300 (length)",
        ),
        ([ordinary(refused=1, refusal="no 3-D")], "limited", "Refuses 1 ordinary case: no 3-D"),
        ([ordinary(), long(refused=1)], "valid", "Raises an error on some inputs in: long"),
        ([ordinary(judged=0, refused=5, refusal="no kernel")], "unsupported", "no kernel"),
        ([ordinary(crashed=1, crash="SIGSEGV")], "crashed", "SIGSEGV"),
        (
            [ordinary(), long(crashed=1, crash="SIGSEGV")],
            "limited",
            "Crashed on long inputs: SIGSEGV",
        ),
        (
            [ordinary(), long(crashed=1, crash="SIGSEGV", excess=9)],
            "limited",
            "long inputs. Crashed",
        ),
        ([ordinary(judged=1, unjudged=9, reason="random output")], "inconclusive", "random"),
        ([ordinary(judged=0, no_gradient=True)], "inconclusive", "no gradient"),
    ],
)
def test_outcomes_give_a_verdict_and_its_reason(outcomes, verdict, words):
    found = judge(outcomes)
    assert found.verdict == verdict
    assert words in found.summary


COUNT = st.integers(0, 3)
FIGURES = st.fixed_dictionaries(
    dict.fromkeys(("judged", "refused", "crashed", "unjudged", "mismatched"), COUNT)
    | {"excess": st.floats(0, 30), "drift": st.floats(0, 1)}
)


@settings(derandomize=True)
@given(FIGURES, FIGURES)
def test_only_a_native_run_is_valid_and_a_stricter_policy_never_passes_more(first, second):
    outcomes = [ordinary(**first), long(**second)]
    for evidence in set(Evidence) - {Evidence.RAN}:
        assert judge(outcomes, evidence).verdict != "valid"
    by_margin = sorted(POLICIES.values(), key=lambda policy: policy.margin)
    found = [judge(outcomes, policy=policy) for policy in by_margin]
    assert [one.policy for one in found] == [policy.name for policy in by_margin]
    passes = [one.verdict == "valid" for one in found]
    assert passes == sorted(passes)


def test_a_workload_with_no_gradient_does_not_say_that_the_op_has_none():
    none = Outcome(family="ordinary", no_gradient=True)
    assert made_up.cell(none).judge().summary == "The op has no gradient."
    assert "the workload's calls" in made_up.cell(none, workload=True).judge().summary
