"""Faulty cells, grouped into faults. Cells that share a kernel and a cause need one fix."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum

from opmatrix_core import harm
from opmatrix_core.cells import Cell
from opmatrix_core.nouns import Direction, Dtype, Model, Target, Verdict, digest
from opmatrix_core.outcomes import ORDINARY, Harm, Onset, Outcome, Witness
from opmatrix_core.policy import DEFAULT, Policy

# If one of these remedies works, it shows what the cause is.
CONTIGUOUS = "contiguous inputs and gradients"
FULL_PRECISION = "full-precision reductions"

Shown = tuple[Cell, Outcome]


class Cause(StrEnum):
    """What the evidence says is wrong. Each value completes a sentence about the kernel."""

    CRASH = "crashes"
    REFUSAL = "raises an error"
    FORM = "gives a result of the wrong shape or dtype"
    PARTIAL_SUMS = "rounds its partial sums"
    LAYOUT = "is wrong for a tensor that is not contiguous"
    NOT_FINITE = "gives NaN or infinity for a finite answer"
    BIAS = "rounds with a bias"
    VALUES = "gives wrong values"


class Member(Model):
    """A cell, with the family that shows the fault in it."""

    op: str
    dtype: Dtype
    direction: Direction
    verdict: Verdict
    family: str
    harm: Harm  # the greatest among the cell's families with this cause
    witness: Witness | None  # of a wrong value
    onset: Onset | None
    remedies: list[str]
    repro: str  # the id that `opmatrix repro` takes


class Fault(Model):
    id: str  # the same in every run on its target
    target: Target
    kernel: str  # the ATen ops that go wrong or, where no single one does, the cell's own op
    cause: Cause
    title: str
    harm: Harm  # the greatest among its members
    remedies: list[str]  # those that worked wherever any did
    members: list[Member]  # the most harmful first


def group(cells: Iterable[Cell], policy: Policy = DEFAULT) -> list[Fault]:
    """The most harmful first. A cell may show several faults, and two targets never share one."""
    shown = [(cell, outcome) for cell in cells for outcome in _telling(cell, policy)]
    faults = (_fault(alike, policy) for alike in _joined(shown, policy))
    return sorted(faults, key=lambda one: (-harm.weight(one.harm), one.title, one.id))


def around(cell: Cell, outcome: Outcome, others: Iterable[Cell]) -> Fault:
    """The fault that an outcome shows, with those of the other cells that share it."""
    own = cell.op, cell.dtype, cell.direction
    rest = (other for other in others if (other.op, other.dtype, other.direction) != own)
    shown = [(cell, outcome), *((other, x) for other in rest for x in _telling(other, DEFAULT))]
    return _fault(_joined(shown, DEFAULT)[0], DEFAULT)


def _joined(shown: list[Shown], policy: Policy) -> list[list[Shown]]:
    """Groups outcomes with one target and cause that share an ATen op or a card's kernel.

    The groups are in the order of their first members.
    """
    parents: dict[object, object] = {}

    def root(mark: object) -> object:
        while (parent := parents.setdefault(mark, mark)) != mark:
            mark = parent
        return mark

    marks = []
    for cell, outcome in shown:
        about = cell.target.key, _cause(cell, outcome, policy)
        marks.append((*about, _kernel(cell, outcome, policy)))
        kernel = next(iter(outcome.witness.kernels), "") if outcome.witness else ""
        if about[1] is Cause.PARTIAL_SUMS:  # one switch governs all of cuBLAS's kernels
            parents[root(about)] = root(marks[-1])
        # Nearly every op fills or copies. A formula can also be wrong round a sound kernel that
        # others use too, but then other remedies work.
        elif kernel and "elementwise" not in kernel and outcome.remedies:
            parents[root((*about, kernel, *outcome.remedies))] = root(marks[-1])
    groups: dict[object, list[Shown]] = defaultdict(list)
    for mark, one in zip(marks, shown, strict=True):
        groups[root(mark)].append(one)
    return list(groups.values())


def _fault(alike: list[Shown], policy: Policy) -> Fault:
    target, cause = alike[0][0].target, _cause(*alike[0], policy)
    names = sorted({_kernel(*one, policy) for one in alike})
    kernel = ", ".join([name for name in names if name.startswith("aten::")] or names)
    members = [_member(*one, policy) for one in alike]
    members.sort(key=lambda m: (-harm.weight(m.harm), m.op, m.dtype, m.direction))
    dtypes = " and ".join(sorted({one.dtype for one in members}))
    shared = f"The kernel of {kernel}" if ", " in kernel else kernel
    cures = [one.remedies for one in members if one.remedies] or [[]]
    return Fault(
        id=digest("\n".join((target.key, kernel, cause.name))),
        target=target,
        kernel=kernel,
        cause=cause,
        title=f"{shared} {cause} in {dtypes}",
        harm=members[0].harm,
        remedies=[name for name in cures[0] if all(name in others for others in cures)],
        members=members,
    )


def _member(cell: Cell, outcome: Outcome, policy: Policy) -> Member:
    cause = _cause(cell, outcome, policy)
    faulty = (one for one in cell.outcomes if policy.is_fault(one))
    alike = [outcome, *(one for one in faulty if _cause(cell, one, policy) is cause)]
    return Member(
        op=cell.op,
        dtype=cell.dtype,
        direction=cell.direction,
        verdict=cell.judge(policy).verdict,
        family=outcome.family,
        harm=max(map(harm.of, alike), key=harm.weight),
        witness=outcome.witness if policy.fails(outcome) and not outcome.crashed else None,
        onset=outcome.onset if policy == DEFAULT else None,
        remedies=outcome.remedies,
        repro=cell.witness_id(outcome.family),
    )


def _kernel(cell: Cell, outcome: Outcome, policy: Policy) -> str:
    # What stops the forward pass stops the backward cell too.
    if outcome.crashed or not policy.fails(outcome):
        return cell.op
    if outcome.witness and outcome.witness.operator:
        return f"aten::{outcome.witness.operator}"
    return cell.op if cell.direction == "forward" else f"{cell.op} backward"


def _cause(cell: Cell, outcome: Outcome, policy: Policy) -> Cause:
    if outcome.crashed:
        return Cause.CRASH
    if not policy.fails(outcome):
        return Cause.REFUSAL
    if not (witness := outcome.witness):
        return Cause.FORM
    failing = [one.family for one in cell.outcomes if policy.fails(one)]
    # This comes first, since another layout may merely pick another of cuBLAS's kernels.
    if FULL_PRECISION in outcome.remedies and witness.operator:
        return Cause.PARTIAL_SUMS
    if CONTIGUOUS in outcome.remedies or failing == ["layouts"]:
        return Cause.LAYOUT
    if math.isfinite(witness.expected) and not math.isfinite(witness.got):
        return Cause.NOT_FINITE
    if outcome.excess <= policy.margin and not outcome.mismatched:
        return Cause.BIAS
    return Cause.VALUES


def _telling(cell: Cell, policy: Policy) -> Iterator[Outcome]:
    """For each cause in the cell, the family that shows it best."""
    failing = cell.outcomes_of(cell.judge(policy).failing)
    # What is wrong on ordinary inputs fails in most other families too, for the same reason.
    plainly = any(map(policy.fails, cell.outcomes_of([ORDINARY])))
    seen: set[Cause] = set()
    for outcome in failing:
        shows = policy.fails(outcome) and (outcome.family == ORDINARY or not plainly)
        cause = _cause(cell, outcome, policy)
        # Where no remedy was tried, nothing shows that a wrong value has a cause of its own.
        vague = cause is Cause.VALUES and not outcome.remedies and seen - {Cause.CRASH}
        if (outcome.crashed or shows) and cause not in seen and not vague:
            seen.add(cause)
            yield outcome
