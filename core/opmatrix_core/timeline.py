"""One cell's runs in the order of their builds, and the run in which it went bad."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from opmatrix_core import current, lineage, same_case
from opmatrix_core.cells import Cell, Provenance, Where
from opmatrix_core.nouns import Direction, Dtype, Model, Target, Verdict
from opmatrix_core.policy import DEFAULT, Policy
from opmatrix_core.requests import Line
from opmatrix_core.same_case import Run

BAD = (Verdict.CRASHED, Verdict.WRONG, Verdict.LIMITED, Verdict.UNSUPPORTED)


class TimelineQuery(Where):
    policy: Line = DEFAULT.name


class Moment(Model):
    target: Target
    provenance: Provenance
    verdict: Verdict  # of that run alone
    summary: str
    counts: bool  # whether the current verdict may rest on it
    aside: str = ""  # why not


class Timeline(Model):
    """Follows one arch and backend through upgrades, since those are when most cells go bad."""

    op: str
    dtype: Dtype
    direction: Direction
    verdict: Verdict  # on the newest build
    first_bad: Moment | None = None  # it has been bad ever since
    last_good: Moment | None = None  # before that, the last run to pass a case that then failed
    runs: list[Moment]  # oldest build first


def timelines(history: Iterable[Cell], policy: Policy = DEFAULT) -> list[Timeline]:
    lines: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in sorted(history, key=lineage.order):
        t = cell.target
        place = t.arch, t.backend, t.evidence, t.card, t.settings
        lines[cell.op, cell.dtype, *place, cell.direction].append(cell)
    return [_timeline(lines[key], policy) for key in sorted(lines)]


def turn(runs: Sequence[Cell], now: Cell, policy: Policy = DEFAULT) -> tuple[Cell | None, ...]:
    """The last good run and the first bad one, of a cell that is bad `now`."""
    judgement, first_bad = now.judge(policy), None
    if judgement.verdict in BAD:
        for cell in sorted(runs, key=lineage.order, reverse=True):
            if _aside(cell, now):
                continue
            if cell.judge(policy).verdict in BAD:
                first_bad = cell
            elif first_bad and _did_better(cell, first_bad, policy):
                return cell, first_bad
    return None, first_bad


def _timeline(runs: list[Cell], policy: Policy) -> Timeline:
    counting = [cell for cell in runs if current.counts(cell.provenance)]
    counting = [cell for cell in counting if cell.provenance.labels.mainline] or counting
    now = current.merge(c for c in counting if current.key(c) == current.key(counting[-1]))
    moments = {id(cell): _moment(cell, _aside(cell, now), policy) for cell in runs}
    last_good, first_bad = turn(runs, now, policy) if now else (None, None)
    return Timeline(
        op=runs[0].op,
        dtype=runs[0].dtype,
        direction=runs[0].direction,
        verdict=now.judge(policy).verdict if now else Verdict.UNTESTED,
        first_bad=moments.get(id(first_bad)),
        last_good=moments.get(id(last_good)),
        runs=list(moments.values()),
    )


def _did_better(earlier: Cell, bad: Cell, policy: Policy) -> bool:
    passed = {o.family: Run(o, earlier.provenance.seed) for o in earlier.outcomes if o.judged}
    faults = [o for o in bad.outcomes if policy.is_fault(o)]
    if not faults:  # it refuses
        return bool(passed)
    return any(
        o.family in passed and same_case.got_worse(passed[o.family], Run(o, bad.provenance.seed))
        for o in faults
    )


def _aside(cell: Cell, now: Cell | None) -> str:
    origin, today = cell.provenance, (now or cell).provenance
    reasons = {
        "its card went bad": origin.suspect,
        "a replay": origin.replay,
        "a workload": origin.workload,
        "reused": origin.reused_from,
        lineage.branch(origin.labels): origin.labels.pull_request
        or (today.labels.mainline and not origin.labels.mainline),
        f"another judge, {origin.judge}": origin.judge != today.judge,
    }
    return next((text for text, holds in reasons.items() if holds), "")


def _moment(cell: Cell, aside: str, policy: Policy) -> Moment:
    judgement = cell.judge(policy)
    return Moment(
        target=cell.target,
        provenance=cell.provenance,
        verdict=judgement.verdict,
        summary=judgement.summary,
        counts=not aside,
        aside=aside,
    )
