"""How much a fault matters: how large its error is, and how unusual the inputs that it needs."""

import math

from opmatrix_core.outcomes import ORDINARY, Harm, Outcome, Rarity

# An error of about 1% on inputs that models meet weighs as much as a total loss on extreme ones.
_WEIGHTS: dict[Rarity, float] = {"ordinary": 1, "realistic": 0.8, "extreme": 0.01}
_EXTREME_FAMILIES = {"special_values", "every_input", "every_pair", "large_scale", "small_scale"}


def of(outcome: Outcome) -> Harm:
    """Returns the harm of a faulty family. If none was measured, its witness gives an estimate."""
    if outcome.harm and not outcome.crashed:
        return outcome.harm
    error = 1.0
    if (witness := outcome.witness) and not outcome.crashed and witness.expected:
        share = abs(witness.got / witness.expected - 1)
        error = min(share, 1) if math.isfinite(share) else 1
    unusual: Rarity = "extreme" if outcome.family in _EXTREME_FAMILIES else "realistic"
    return Harm(error=error, inputs="ordinary" if outcome.family == ORDINARY else unusual)


def weight(harm: Harm | None) -> float:
    """Returns a number from 0 to 1, which is higher the more harmful the fault is."""
    return harm.error * _WEIGHTS[harm.inputs] if harm else 0


def in_words(harm: Harm) -> str:
    percent = 100 * harm.error
    size = "less than 0.001%" if percent < 0.001 else f"{percent:.2g}%"
    loss = "the result is lost" if harm.error > 0.99 else f"the result is off by {size}"
    return f"{loss}, on {harm.inputs} inputs"
