"""Random histories, played against a small model of the rules for which result stands."""

import random
from dataclasses import dataclass, field, replace

import pytest

from opmatrix import Client, job_checks
from opmatrix_core.outcomes import Case
from opmatrix_service.pruning import prune
from tests.library import FAMILIES, VARIANTS, Build, case, run
from tests.reports import report

STEPS = 16
SEEDS = (0, 1, 2)
CASES = [case(f, v, s) for f in FAMILIES["standard"] for v in VARIANTS[:2] for s in SEEDS]


@dataclass
class Model:
    """The main line's one cell."""

    order: list[str] = field(default_factory=list)  # builds, as they were first run
    newest: int = -1
    judge: str | None = "none yet"  # None for today's
    families: set[str] = field(default_factory=set)  # those that have been judged
    faults: set[Case] = field(default_factory=set)
    passed: set[Case] = field(default_factory=set)  # at any time
    last: set[Case] = field(default_factory=set)  # all that the last run tried

    def ran(self, build, judge):
        self.order += [build.name] * (build.name not in self.order)
        place, failed = self.order.index(build.name), build.tried & set(build.faults)
        self.passed |= build.tried - failed
        if judge != self.judge:
            if self.judge is None:
                return  # an old judge has no say beside today's
            self.judge, self.newest, self.families, self.faults = judge, -1, set(), set()
        if place < self.newest:  # an older build adds only what nothing else has looked at
            self.faults |= {one for one in failed if one.family not in self.families}
        else:
            self.newest, self.faults, self.last = place, failed, set(build.tried)
        self.families |= {one.family for one in build.tried}

    @property
    def verdict(self):
        families = {one.family for one in self.faults}
        found = "wrong" if "ordinary" in families else "limited" if families else "valid"
        return found if self.order else "untested"


class History:
    def __init__(self, client, seed, folder):
        self.client, self.draw, self.folder = client, random.Random(seed), folder
        self.model, self.builds = Model(), []
        self.labelled, self.by_version = (self.draw.random() < 0.5 for _ in range(2))

    def step(self):
        steps = {self.main: 6, self.pull: 2, self.prune: 2, self.report: 1, self.transfer: 2}
        self.draw.choices(list(steps), list(steps.values()))[0]()
        self.check()

    def main(self):
        judge = "earlier" if self.draw.random() < 0.15 else None
        build = self._build()
        self._run(build, judge, commit=build.name * self.labelled)
        assert self.model.faults <= build.tried, "every standing fault is tried again"
        self.model.ran(build, judge)

    def pull(self):
        build, model = self._build(), self.model
        job = self._run(build, None, pull_request=str(self.draw.getrandbits(30)))
        failed = build.tried & set(build.faults)
        regressed = "regression" in self.client.diff("baseline", job.id).counts
        if regressed:
            assert failed & model.passed, "a regression is of a case that once passed"
        elif model.judge is None and not model.faults:
            assert not failed & model.last, "a case that passed last time has regressed"
        green = job_checks.exit_code(self.client, job, ["regression"]) == 0
        assert green == (model.judge is None and not regressed), "nothing to compare is no pass"

    def prune(self):
        prune(self.client.store, days=0)

    def report(self):
        result = self.draw.choice([None, "AssertionError: not close"])
        self.client.import_junit(report(test_out_add_cpu_bfloat16=result), arch="cpu")

    def transfer(self):
        """Into the same store it changes nothing, and into another it gives the same answer."""
        if not (count := len(self.client.history(limit=2000))):
            return
        file, home = self.folder / "all.opmatrix", self.folder / str(self.draw.getrandbits(60))
        self.client.export(file, anonymous=self.draw.random() < 0.5 and not self.labelled)
        assert (self.client.import_(file).new, len(self.client.history(limit=2000))) == (0, count)
        with Client(settings=replace(self.client.settings, home=home, database_url="")) as other:
            other.import_(file)
            assert measured(other) == self.model.verdict

    def check(self):
        client, expected = self.client, self.model.verdict
        assert measured(client) == expected
        if not self.model.order:
            return
        answer, matrix = client.ask("add", "bf16", "cpu"), client.matrix(direction="forward")
        ran = [key for key, target in matrix.targets.items() if target.evidence == "ran"]
        lines = client.timelines(op="add", direction="forward")
        assert answer.verdict == expected
        assert [mark.verdict for mark in matrix.rows[0].cells if mark.target in ran] == [expected]
        assert [line.verdict for line in lines if line.runs[0].provenance.build] == [expected]
        members = [m for group in client.triage().groups for m in group.members if m.place.op]
        assert sum(member.kind != "fixed" for member in members) == bool(self.model.faults)
        assert len(members) <= 1
        if self.model.faults:
            witness = client.witness(answer.findings[0].repro).outcome.witness
            assert witness.case in self.model.faults

    def _build(self):
        if not self.builds or self.draw.random() < 0.5:
            name = f"{len(self.builds):08x}"
            version = f"2.14.0a0+git{name}" if self.by_version else "2.13.0"
            self.builds.append(
                Build(name, self.draw.sample(CASES, self.draw.randrange(4)), version)
            )
            return replace(self.builds[-1], tried=set())
        return replace(self.draw.choice(self.builds), tried=set())

    def _run(self, build, judge, **labels):
        how = {"seed": self.draw.choice(SEEDS), "depth": self.draw.choice(list(FAMILIES))}
        return run(self.client, build, judge, **how, **labels)


def measured(client):
    findings = client.ask("add", "bf16", "cpu").findings
    (verdict,) = [f.verdict for f in findings if f.target.evidence == "ran"] or ["untested"]
    return verdict


@pytest.mark.parametrize(
    ("store", "seed"),
    [*(("sqlite", seed) for seed in range(8)), ("postgres", 8)],
    indirect=["store"],
)
def test_any_history_leaves_standing_what_the_rules_say(client, seed, tmp_path):
    history = History(client, seed, tmp_path)
    for _ in range(STEPS):
        history.step()
