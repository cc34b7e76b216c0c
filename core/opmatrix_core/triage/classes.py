"""The class of one failure. Each rule returns its evidence, or nothing where it has none."""

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from opmatrix_core import same_case
from opmatrix_core.nouns import DEPTHS, Model, Target
from opmatrix_core.policy import DEFAULT
from opmatrix_core.same_case import GROWTH
from opmatrix_core.triage.sightings import WHOLE, Dossier, Sighting, Trial

Z_95 = 1.959964
CHANCE = 0.01


class Class(StrEnum):
    """Listed most urgent first."""

    NEW = "new"
    UNCLASSIFIED = "unclassified"
    ARCH = "arch-specific"
    CUDA = "cuda-specific"
    HOST = "host-specific"
    FLAKY = "flaky"
    INFRASTRUCTURE = "infrastructure"
    BROKEN = "already-broken"
    KNOWN = "known"
    FIXED = "fixed"

    @property
    def rank(self) -> int:
        return list(Class).index(self)

    @property
    def open(self) -> bool:
        """Whether the change under test may be to blame."""
        return self.rank <= Class.CUDA.rank


class Rate(Model):
    """How often the same inputs fail, with the 95% Wilson interval."""

    failed: int
    runs: int
    low: float
    high: float

    def __str__(self) -> str:
        return (
            f"{self.failed} of {self.runs} runs ({self.failed / self.runs:.0%};"
            f" 95% interval {self.low:.0%} to {self.high:.0%})"
        )


def rate(failed: int, runs: int) -> Rate:
    centre = (failed + Z_95**2 / 2) / (runs + Z_95**2)
    spread = Z_95 * math.sqrt(failed * (runs - failed) / runs + Z_95**2 / 4) / (runs + Z_95**2)
    low, high = max(0.0, centre - spread), min(1.0, centre + spread)
    return Rate(failed=failed, runs=runs, low=low, high=high)


class Label(NamedTuple):
    kind: Class
    evidence: str
    rate: Rate | None = None


def classify(dossier: Dossier, issue: str = "") -> list[Label]:
    """Every label that the evidence supports. The first is the failure's class."""
    if not dossier.now.finding.failing:
        return list(_fixed(dossier))
    labels = [Label(Class.KNOWN, f"Linked to {issue}.")] if issue else []
    labels += [*_mishap(dossier.now)] or [
        *_repeated(dossier),
        *_against_baseline(dossier),
        *_against_peers(dossier),
    ]
    return sorted(labels, key=lambda label: label.kind is Class.UNCLASSIFIED)


def _run(old: Sighting, now: Sighting) -> str:
    place = old.place
    run = f"commit {place.commit[:12]}" if place.commit else f"job {place.job}"
    return run if place.target == now.place.target else f"{run} on {place.target}"


def _names(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))


def _deeper(one: Sighting, other: Sighting) -> bool:
    return DEPTHS.index(one.place.depth) > DEPTHS.index(other.place.depth)


def _fixed(dossier: Dossier) -> Iterator[Label]:
    now, old = dossier.now, dossier.baseline
    if not old or not old.finding.failing or old.finding.infrastructure or old.finding.passed_once:
        return
    if old.place.judge == now.place.judge and all(
        _mended(f, old, now) for f in old.finding.failing
    ):
        yield Label(Class.FIXED, f"Failed on the baseline ({_run(old, now)}), and passes now.")


def _mended(family: str, old: Sighting, now: Sighting) -> bool:
    if family not in now.finding.passing:
        return False
    fault, later = old.finding.runs.get(family), now.finding.runs.get(family)
    if fault and later and DEFAULT.is_fault(fault.outcome):
        by_case = fault.outcome.figures and later.outcome.figures
        return same_case.fixed(fault, later) and bool(by_case or not _deeper(old, now))
    # A run that looked less far, or ran out of memory on the large cases, proves no fix.
    as_closely = now.finding.unseen.get(family, 0) <= old.finding.unseen.get(family, 0)
    return as_closely and not _deeper(old, now)


def _mishap(now: Sighting) -> Iterator[Label]:
    if reason := now.finding.infrastructure:
        host = f" on {now.place.host}" if now.place.host else ""
        yield Label(Class.INFRASTRUCTURE, f"{reason}{host}.")
    elif now.finding.no_result:
        yield Label(
            Class.UNCLASSIFIED, "It gave no result, and nothing shows the machine at fault."
        )


def _by_host(trials: Sequence[Trial]) -> list[Trial]:
    hosts: dict[str, Trial] = {}
    for host, passed, failed in trials:
        so_far = hosts.get(host, Trial(host, 0, 0))
        hosts[host] = Trial(host, so_far.passed + passed, so_far.failed + failed)
    return [trial for trial in hosts.values() if trial.passed or trial.failed]


def _repeated(dossier: Dossier) -> Iterator[Label]:
    """One case that comes and goes says nothing of a cell's other failing families."""
    families = dossier.now.finding.failing
    labels = {name: label for name in families if (label := _repeats(dossier, name))}
    kinds = {label.kind for label in labels.values()}
    agreed = len(labels) == len(families) and len(kinds) == 1
    for name, label in labels.items():
        evidence = label.evidence + (f" ({name} inputs)" if len(families) > 1 else "") + "."
        yield Label(label.kind if agreed else Class.UNCLASSIFIED, evidence, label.rate)
    if dossier.uncounted:
        why = "not judged, too close to the limit, or run on another build or by another judge"
        yield Label(Class.UNCLASSIFIED, f"Replays that do not count ({why}): {dossier.uncounted}.")
    if kinds - {Class.UNCLASSIFIED} and (rest := families.keys() - labels.keys()):
        yield Label(Class.UNCLASSIFIED, f"No replay covers its failures on {_names(rest)} inputs.")


def _repeats(dossier: Dossier, family: str) -> Label | None:
    place, finding = dossier.now
    first = finding.attempts or Trial(place.host, 0, 1)
    hosts = _by_host([first, *dossier.trials.get(family, ())])
    if mixed := [trial for trial in hosts if trial.passed and trial.failed]:
        found = rate(sum(t.failed for t in mixed), sum(t.failed + t.passed for t in mixed))
        where = _names(trial.host for trial in mixed)
        how = "Retried in one CI run" if finding.attempts else f"Replayed on {where}"
        text = f"{how}: the same inputs fail in {found}"
        if steady := [trial for trial in hosts if trial not in mixed]:
            text += "".join(
                f"; on {t.host}, in {t.failed} of {t.failed + t.passed}" for t in steady
            )
        # A host on which it has never passed is not excused by one on which it has.
        stuck = any(trial.failed > 1 for trial in steady) or place.host in (t.host for t in steady)
        return Label(Class.UNCLASSIFIED if stuck else Class.FLAKY, text, found)
    bad = [trial for trial in hosts if trial.failed]
    good = [trial for trial in hosts if trial.passed]
    failed = sum(trial.failed for trial in bad)
    always = f"The same inputs fail in {failed} of {failed} runs"
    always += f" on {names}" if (names := _names(trial.host for trial in bad)) else ""
    if good:
        passed = sum(trial.passed for trial in good)
        text = f"{always}, and pass in {passed} of {passed} on {_names(t.host for t in good)}"
        # Were it a flake, this is the chance that every failure would fall on those hosts.
        chance = 1 / math.comb(failed + passed, failed)
        return Label(Class.HOST if chance <= CHANCE else Class.UNCLASSIFIED, text)
    if failed > 1:
        return Label(Class.UNCLASSIFIED, f"{always}: no sign of flakiness", rate(failed, failed))
    return None


def _against_baseline(dossier: Dossier) -> Iterator[Label]:
    if dossier.baseline is None:
        yield Label(Class.UNCLASSIFIED, "The baseline has no result for it on this target.")
    else:
        yield _compared(dossier.now, dossier.baseline)


def _compared(now: Sighting, old: Sighting) -> Label:
    baseline = f"the baseline ({_run(old, now)})"
    faults, before = now.finding.failing, old.finding.failing
    broke = faults.keys() & old.finding.passing
    if old.place.judge != now.place.judge:
        doubt = f"Another judge, {old.place.judge}, measured {baseline}."
    elif worse := [family for family in broke if _broke(family, old, now)]:
        where = "" if WHOLE in worse else f" on {_names(worse)} inputs"
        return Label(Class.NEW, f"Passed{where} on {baseline}.")
    elif broke:
        doubt = f"Found on {_names(broke)} inputs, but no case that {baseline} ran has got worse."
    elif old.finding.passed_once:
        doubt = f"Passed on a retry on {baseline}."
    elif not faults.keys() <= before.keys():
        doubt = f"These inputs were not judged on {baseline}."
    elif any(fault.symptom != before[name].symptom for name, fault in faults.items()):
        doubt = f"Failed in another way on {baseline}."
    elif any(fault.moved(before[name].site) for name, fault in faults.items()):
        doubt = f"Failed in another assertion on {baseline}."
    elif grown := [name for name in faults if _outgrew(name, old, now)]:
        where = "" if WHOLE in grown else f" on {_names(grown)} inputs"
        doubt = f"The error{where} is over {GROWTH:g} times that on {baseline}."
    else:
        return Label(Class.BROKEN, f"Fails the same way on {baseline}.")
    return Label(Class.UNCLASSIFIED, doubt)


def _broke(family: str, old: Sighting, now: Sighting) -> bool:
    was, fault = old.finding.runs.get(family), now.finding.runs.get(family)
    if not (was and fault and DEFAULT.is_fault(fault.outcome)):
        return not _deeper(now, old)
    by_case = was.outcome.figures and fault.outcome.figures
    return same_case.got_worse(was, fault) and bool(by_case or not _deeper(now, old))


def _outgrew(family: str, old: Sighting, now: Sighting) -> bool:
    was, fault = old.finding.runs.get(family), now.finding.runs.get(family)
    by_case = was and fault and same_case.got_worse(was, fault)
    return bool(by_case) or now.finding.failing[family].outgrew(old.finding.failing[family].size)


def _code(sighting: Sighting) -> tuple[str, ...]:
    """Two targets can be compared only where they ran the same code."""
    target = sighting.place.target
    release = target.backend_version.partition("+")[0]  # 2.11.0+cu128 and +cu130 are one release
    return (target.backend, release, target.evidence, sighting.place.commit, sighting.place.judge)


def _against_peers(dossier: Dossier) -> Iterator[Label]:
    now = dossier.now
    here, families = now.place.target, now.finding.families
    passing = [p for p in dossier.peers if families <= p.finding.passing and not _deeper(now, p)]
    code = _code(now)
    good = [peer.place.target for peer in passing if _code(peer) == code]
    bad = [here] + [
        peer.place.target
        for peer in dossier.peers
        if not families.isdisjoint(peer.finding.failing) and _code(peer) == code
    ]
    same_arch = [target for target in good if target.arch == here.arch]
    bad_cudas = {target.cuda for target in bad if target.arch == here.arch}
    if same_arch and here.cuda and all(t.cuda and t.cuda not in bad_cudas for t in same_arch):
        passes = _names(target.cuda for target in same_arch)
        text = f"On {here.arch}, fails with CUDA {_names(bad_cudas)} and passes with {passes}."
        yield Label(Class.CUDA, text)
    elif not same_arch and (others := [t for t in good if _differs_in_arch_alone(t, here, bad)]):
        text = (
            f"Fails on {_names(t.arch for t in bad)}; passes on {_names(t.arch for t in others)}."
        )
        yield Label(Class.ARCH, text)
    elif here in good:
        text = "Another run on this target passes, but may have had other inputs."
        yield Label(Class.UNCLASSIFIED, text)
    elif passing:
        archs = _names(peer.place.target.arch for peer in passing)
        yield Label(Class.UNCLASSIFIED, f"Passes on {archs}, where more than one thing differs.")


def _differs_in_arch_alone(good: Target, here: Target, bad: Sequence[Target]) -> bool:
    same_cuda = good.cuda == here.cuda or "cpu" in (good.arch, here.arch)
    return same_cuda and all(target.arch != good.arch for target in bad)
