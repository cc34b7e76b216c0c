import random

import pytest

from opmatrix_core import current
from opmatrix_core.figures import Figures, State, pack
from opmatrix_core.nouns import DEPTHS
from opmatrix_core.outcomes import Outcome
from tests.made_up import bad, cell, good


def verdict(*history):
    return current.merge(history).judge().verdict


def test_a_later_run_as_deep_replaces_a_fault():
    assert verdict(cell(good(), bad()), cell(good(), good("duplicates"))) == "valid"


@pytest.mark.parametrize(
    "later",
    [
        lambda: cell(good(), depth="quick"),
        lambda: cell(good(), good("duplicates"), depth="quick"),
        lambda: cell(good()),
        lambda: cell(good(), good("duplicates", judged=30, unjudged=11, reason="out of memory")),
        lambda: cell(good(), good("duplicates"), replay=True),
        lambda: cell(good(), good("duplicates"), suspect=True),
        lambda: cell(good(), good("duplicates"), labels={"pull_request": "7"}),
        lambda: cell(good(), good("duplicates"), labels={"branch": "my-fix"}),
    ],
    ids=["quick", "shallower", "partial", "unjudged", "replay", "suspect", "pull", "branch"],
)
def test_a_run_that_looked_less_closely_hides_no_fault(later):
    found = cell(good(), bad())
    merged = current.merge([found, later()])
    assert merged.judge().verdict == "limited"
    assert merged.witness_id("duplicates") == found.witness_id("duplicates")


@pytest.mark.parametrize(
    ("repeatable", "build", "expected"),
    [(False, "a", "limited"), (False, "b", "valid"), (True, "a", "valid")],
)
def test_a_fault_whose_results_vary_is_cleared_only_by_another_build(repeatable, build, expected):
    case = bad().witness.case
    failed, passed = (pack([(case, Figures(x, 1))]) for x in (State.FAILED, State.PASSED))
    found = cell(good(), bad(repeatable=repeatable, figures=failed), build="a")
    assert verdict(found, cell(good(), good("duplicates", figures=passed), build=build)) == expected


def test_runs_of_a_fault_whose_results_vary_do_not_pile_up():
    racy = (bad(repeatable=False), good("duplicates"))
    history = [cell(good(), racy[i % 3 > 0], build="a") for i in range(30)]
    assert len(current.standing(history)) == 2


def test_a_quick_run_that_finds_a_fault_shows_it():
    assert verdict(cell(good(), good("long")), cell(bad("ordinary"), depth="quick")) == "wrong"


def test_a_quick_pass_after_a_quick_failure_does_not_hide_the_deep_one():
    quick = [cell(outcome, depth="quick") for outcome in (bad("ordinary"), good())]
    deep = cell(bad("ordinary"), at=quick[0].provenance.at.replace(year=2025))
    assert verdict(deep, *quick) == "wrong"


def test_an_op_that_stops_running_is_unsupported_whatever_once_passed():
    refused = Outcome(family="ordinary", refused=5, refusal="not implemented")
    assert verdict(cell(good(), good("long")), cell(refused)) == "unsupported"


def test_a_family_that_a_new_judge_drops_stops_counting():
    assert verdict(cell(good(), bad(), judge="1"), cell(good(), judge="2")) == "valid"


def test_a_pull_request_alone_is_never_current_but_a_branch_fills_in():
    assert current.merge([cell(labels={"pull_request": "7"})]) is None
    assert verdict(cell(labels={"branch": "develop"})) == "valid"


def test_keeping_only_what_stands_loses_nothing_in_any_order():
    draw = random.Random(0)

    def outcome(family):
        unjudged = draw.choice([0, 0, 5])
        return draw.choice([good, bad])(family, judged=41 - unjudged, unjudged=unjudged)

    for _ in range(200):
        history = [
            cell(
                *map(outcome, draw.sample(["ordinary", "long", "tiny"], draw.randint(1, 3))),
                depth=draw.choice(DEPTHS),
                labels={"branch": draw.choice(["main", "main", "side"])},
            )
            for _ in range(draw.randint(1, 7))
        ]
        kept = []
        for arriving in draw.sample(history, len(history)):
            kept = current.standing([*kept, arriving])
        assert current.merge(kept) == current.merge(history)
