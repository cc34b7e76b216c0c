"""What sets a fault off. Scores of faults in different kernels come down to a few of these."""

from collections import Counter
from enum import StrEnum

from opmatrix_core.faults import Cause, Fault, Member
from opmatrix_core.outcomes import ORDINARY


class Trigger(StrEnum):
    ORDINARY = "Ordinary inputs"
    CONTRIBUTIONS = "Many contributions to one element"
    LENGTH = "A long sum, or a long axis"
    STEPS = "Many steps of an optimizer"
    LAYOUT = "A tensor that is not contiguous"
    EXTREME = "Extreme values"
    OTHER = "Particular shapes, values or ways of calling"


# By a cause, the unit of an onset, a family or a remedy.
_SHOWN_BY = {
    **dict.fromkeys(
        ("indices", "ratio", "contributions", "deterministic algorithms"), Trigger.CONTRIBUTIONS
    ),
    **dict.fromkeys(
        ("length", "long", "long_and_wide", "halves", "flat", "two_lengths"), Trigger.LENGTH
    ),
    Cause.PARTIAL_SUMS: Trigger.LENGTH,
    Cause.LAYOUT: Trigger.LAYOUT,
    "steps": Trigger.STEPS,
    "layouts": Trigger.LAYOUT,
}


def of(fault: Fault) -> Trigger:
    """Ordinary inputs if they do anywhere, and else that of most of its cells."""
    found = Counter(_of_cell(member, fault.cause) for member in fault.members)
    if Trigger.ORDINARY in found:
        return Trigger.ORDINARY
    # Readers hide extreme faults, so one is called that only if it is so in every cell.
    usual = (trigger for trigger, _ in found.most_common() if trigger is not Trigger.EXTREME)
    return next(usual, Trigger.EXTREME)


def _of_cell(member: Member, cause: Cause) -> Trigger:
    if member.family == ORDINARY:
        return Trigger.ORDINARY
    if member.harm.inputs == "extreme":
        return Trigger.EXTREME
    signs = (cause, member.onset.unit if member.onset else "", member.family, *member.remedies)
    return next((_SHOWN_BY[sign] for sign in signs if sign in _SHOWN_BY), Trigger.OTHER)
