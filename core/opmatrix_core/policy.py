"""From outcomes to a verdict. Pure, so stored outcomes can be judged again without a GPU."""

from collections.abc import Sequence

from pydantic import Field

from opmatrix_core import harm
from opmatrix_core.nouns import Evidence, Model, Verdict
from opmatrix_core.outcomes import ORDINARY, Harm, Outcome, shortage
from opmatrix_core.phrases import counted

# The judge does not work out an excess exactly below this, so no policy can be stricter.
FLOOR = 3.0


class Policy(Model):
    name: str
    margin: float = Field(ge=FLOOR)  # allowed error, in units of half a ULP plus the allowances
    drift: float = Field(gt=0)  # allowed rounding bias, in ULPs

    def fails(self, outcome: Outcome) -> bool:
        return bool(
            outcome.mismatched or outcome.excess > self.margin or outcome.drift > self.drift
        )

    def may_have_been_lucky(self, outcome: Outcome) -> bool:
        """Whether another run of the same cases could well fail."""
        return outcome.repeatable is False and outcome.excess > max(FLOOR, 0.75 * self.margin)

    def barely_passes(self, outcome: Outcome) -> bool:
        """Allowances are found by random runs, which differ when a case is replayed by itself.

        So the very values that failed in their job may pass like this, which proves nothing.
        """
        return outcome.excess > FLOOR and not self.fails(outcome)

    def is_fault(self, outcome: Outcome) -> bool:
        """Whether the family has crashed or given wrong values."""
        return bool(outcome.crashed) or self.fails(outcome)


DEFAULT = Policy(name="default-1", margin=4, drift=0.25)
POLICIES = {
    policy.name: policy
    for policy in (
        DEFAULT,
        Policy(name="strict-1", margin=FLOOR, drift=0.25),
        Policy(name="lenient-1", margin=16, drift=1),
    )
}
WIDEST = max(policy.margin for policy in POLICIES.values())


class Judgement(Model):
    verdict: Verdict
    summary: str  # the reason, in a sentence or two
    policy: str
    failing: list[str] = []  # the families at fault, worst first
    runs: bool | None = None  # whether ordinary cases ran (or compiled) at all; None if unknown
    no_gradient: bool = False
    waived: bool = False  # there may be a gradient, but it was not to be judged
    harm: Harm | None = None  # the greatest among the families that are wrong or crash
    extreme: bool = False  # each of its faults needs extreme inputs


def severity(outcome: Outcome) -> tuple[bool, bool, bool, bool, bool, bool, float]:
    """Sorts the most telling failure last."""
    return (
        outcome.family == ORDINARY,
        not outcome.crashed,
        not (outcome.harm and outcome.harm.inputs == "extreme"),
        bool(outcome.onset),
        outcome.family == "shapes",  # a shape that fails on normal values fails on the others too
        not outcome.mismatched,
        outcome.excess,
    )


def judge(
    outcomes: Sequence[Outcome], evidence: Evidence = Evidence.RAN, policy: Policy = DEFAULT
) -> Judgement:
    """Judge one op, dtype and direction on one target, given one outcome for each family."""
    ordinary = next((o for o in outcomes if o.family == ORDINARY), Outcome(family=ORDINARY))
    verdict, summary, failing = _decide(ordinary, outcomes, evidence, policy)
    ran = any(o.judged or o.unjudged for o in outcomes)
    stopped = bool(ordinary.refused or ordinary.crashed) or verdict is Verdict.UNSUPPORTED
    harms = [harm.of(o) for o in failing if policy.is_fault(o)]
    return Judgement(
        verdict=verdict,
        summary=summary,
        policy=policy.name,
        failing=[outcome.family for outcome in failing],
        runs=False if stopped else True if ran else None,
        no_gradient=verdict is Verdict.INCONCLUSIVE and _no_gradient(ordinary),
        waived=ordinary.waived,
        harm=max(harms, key=harm.weight, default=None),
        extreme=bool(harms) and not ordinary.refused and all(h.inputs == "extreme" for h in harms),
    )


def _decide(
    ordinary: Outcome, outcomes: Sequence[Outcome], evidence: Evidence, policy: Policy
) -> tuple[Verdict, str, list[Outcome]]:
    crashed = [o for o in outcomes if o.crashed]
    crash = f"Crashed on {crashed[0].family} inputs: {crashed[0].crash}" if crashed else ""
    # As with wrong values, a crash that only a stress family causes is a limit of the op.
    if ordinary.crashed or (crashed and not ordinary.judged):
        return Verdict.CRASHED, crash, crashed
    refused = [o for o in outcomes if o.refused]
    if refused and not any(o.judged or o.unjudged for o in outcomes):
        how = "Does not compile" if evidence is Evidence.COMPILED else "Refused"
        return Verdict.UNSUPPORTED, f"{how}: {refused[0].refusal}", []
    failing = sorted(filter(policy.fails, outcomes), key=severity, reverse=True)
    faulty = [*failing, *(o for o in crashed if o not in failing)]
    if policy.fails(ordinary):
        return Verdict.WRONG, f"Wrong {_where(ordinary, policy)}. {crash}".strip(), faulty
    right = f"Right on {counted(ordinary.judged, 'ordinary case')}. " if ordinary.judged else ""
    if failing:
        others = ", ".join(o.family + _with(o) for o in failing[1:])
        also = f" Also fails in: {others}." if others else ""
        summary = f"{right}Wrong {_where(failing[0], policy)}.{also} {crash}"
        return Verdict.LIMITED, summary.strip(), faulty
    if crashed:
        return Verdict.LIMITED, f"{right}{crash}", crashed
    if ordinary.refused:
        summary = f"{right}Refuses {counted(ordinary.refused, 'ordinary case')}: {ordinary.refusal}"
        return Verdict.LIMITED, summary, [ordinary]
    return (*_without_fault(ordinary, outcomes, evidence, policy), [])


def _without_fault(
    ordinary: Outcome, outcomes: Sequence[Outcome], evidence: Evidence, policy: Policy
) -> tuple[Verdict, str]:
    if not outcomes:
        return Verdict.UNTESTED, "Nothing has run there."
    if _no_gradient(ordinary):
        return Verdict.INCONCLUSIVE, "The op has no gradient."
    judged = sum(o.judged for o in outcomes)
    if judged and evidence is Evidence.COMPILED:
        return Verdict.INCONCLUSIVE, "It compiles. It did not run, so its values are unknown."
    if judged and evidence is Evidence.REPORTED:
        return Verdict.INCONCLUSIVE, "An imported CI run reports a pass, by its own tolerances."
    # A few judgeable corners say little about the op.
    if not ordinary.judged or 4 * ordinary.judged < ordinary.unjudged:
        return Verdict.INCONCLUSIVE, f"Not judged: {ordinary.reason or 'no ordinary case ran'}"
    if ordinary.coverage and ordinary.coverage.stuck:
        return Verdict.INCONCLUSIVE, f"Right on {counted(judged, 'case')}, but at one shape only."
    summary = f"Right on {counted(judged, 'case')}"
    summary += f" in {len(outcomes)} families." if len(outcomes) > 1 else ", all of them ordinary."
    for outcome in outcomes:
        if sweep := outcome.sweep:
            summary += (
                f" That covers every one of {sweep.inputs:,} inputs: worst error"
                f" {outcome.ulp:.3g} ULP, {sweep.correctly_rounded / sweep.inputs:.4%}"
                " correctly rounded."
            )
    if unjudged := [o for o in outcomes if o.unjudged]:
        summary += f" Not judged: {counted(sum(o.unjudged for o in unjudged), 'case')}"
        summary += f" ({unjudged[0].reason})."
    # Declining a stressful input with an error is a stated limit, not a wrong value.
    if declined := [o.family for o in outcomes if o.refused]:
        summary += f" Raises an error on some inputs in: {', '.join(declined)}."
    if evidence is Evidence.PTX:
        return Verdict.INCONCLUSIVE, f"{summary} That was this arch's code, but on a newer card."
    # The cases that a crowded machine loses are the large ones, where a fault is likeliest.
    if lacked := max((shortage(o.reason) for o in unjudged), default=""):
        return Verdict.INCONCLUSIVE, f"{summary} Run it again with more {lacked}."
    if close := next(filter(policy.may_have_been_lucky, outcomes), None):
        return Verdict.INCONCLUSIVE, (
            f"{summary} But its results vary from run to run, and on {close.family} inputs they"
            " came close to the limit."
        )
    return Verdict.VALID, summary


def _no_gradient(ordinary: Outcome) -> bool:
    return ordinary.no_gradient and not ordinary.judged


def _with(outcome: Outcome) -> str:
    return f" with {outcome.option}" if outcome.option else ""


def _where(outcome: Outcome, policy: Policy) -> str:
    text = f"on {outcome.family} inputs{_with(outcome)}"
    # An onset is found under the default policy, and says nothing of another one.
    if (onset := outcome.onset) and policy == DEFAULT:
        side = "from" if onset.size > onset.passes else "below"
        text += f", {side} about {onset.size:g} ({onset.unit})"
    if outcome.mismatch:
        return f"{text}: {outcome.mismatch}"
    if outcome.drift > policy.drift and outcome.excess <= policy.margin:
        return f"{text}: rounding is biased by {outcome.drift:.2f} ULP"
    if outcome.family == ORDINARY and (witness := outcome.witness):
        return f"{text}: {witness.got:.4g} in place of {witness.expected:.4g}"
    return text
