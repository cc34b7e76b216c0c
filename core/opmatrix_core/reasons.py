"""A cell in one line that leads with its fault, for a list of many."""

import math
from collections.abc import Iterable

from opmatrix_core import harm
from opmatrix_core.cells import Cell
from opmatrix_core.outcomes import Harm, Onset, Outcome, Witness
from opmatrix_core.policy import DEFAULT, Judgement, Policy

# Families that vary shapes, and whose names do not read as kinds of input.
_WHERE = dict.fromkeys(("shapes", "kernels"), "at some shapes") | {
    "workloads": "at a model's shapes"
}


def of_cell(cell: Cell, said: Judgement, policy: Policy = DEFAULT) -> str:
    """Such as "512 for 816 once indices repeat 422 times." `said` is the cell's judgement."""
    if not said.harm:
        return said.summary
    failing = cell.outcomes_of(said.failing)
    faulty = [o for o in failing if policy.is_fault(o)]
    # They come with the most telling first, but a fault on extreme inputs speaks for no other.
    shown = min(faulty, key=lambda outcome: harm.of(outcome).inputs == "extreme")
    text = of_outcome(shown, policy)
    if measured := measured_harm(cell.outcomes, said.harm):
        words = harm.in_words(measured)  # its inputs are worth naming only where they are extreme
        text += f" At worst {words if measured.inputs == 'extreme' else words.partition(',')[0]}."
    return text


def of_outcome(outcome: Outcome, policy: Policy = DEFAULT) -> str:
    inputs = _WHERE.get(outcome.family, f"on {outcome.family} inputs")
    if outcome.crashed:
        return f"Crashes {inputs}: {outcome.crash}"
    # An onset is found under the default policy, and says nothing of another one.
    when = _since(outcome.onset, outcome.family) if outcome.onset and policy == DEFAULT else inputs
    if outcome.drift > policy.drift and outcome.excess <= policy.margin and not outcome.mismatched:
        return f"Rounding is biased by {outcome.drift:.2f} ULP {when}."
    witness = outcome.witness
    # A result of the wrong shape or dtype may have a worst element that is right.
    if witness and not (outcome.mismatch and _is_within(witness, policy)):
        return f"{in_place_of(witness.got, witness.expected)} {when}."
    return f"Wrong {when}: {outcome.mismatch}" if outcome.mismatch else f"Wrong {when}."


def measured_harm(outcomes: Iterable[Outcome], greatest: Harm | None) -> Harm | None:
    """Older results have none. Their guess from one element is fit to sort by, and not to show."""
    return greatest if any(o.harm == greatest for o in outcomes) else None


def _is_within(witness: Witness, policy: Policy) -> bool:
    return abs(witness.got - witness.expected) <= policy.margin * witness.explained


def _since(onset: Onset, family: str) -> str:
    size = _number(onset.size, 3)
    if onset.size < onset.passes:
        return f"once the {onset.unit} falls to {size}"
    if (family, onset.unit) == ("contributions", "indices"):
        return f"once indices repeat {size} times"
    if onset.unit.endswith("s"):
        return f"once there are {size} {onset.unit}"
    return f"once the {onset.unit} reaches {size}"


def in_place_of(got: float, expected: float) -> str:
    """Such as "512 for 816", with no more digits than it takes to tell them apart."""
    pairs = [(_number(got, digits), _number(expected, digits)) for digits in range(3, 10)]
    return " for ".join(next((pair for pair in pairs if pair[0] != pair[1]), pairs[0]))


def _number(value: float, digits: int) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:.{digits}g}"
