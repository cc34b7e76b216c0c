"""Questions and their answers, which the CLI, the pages and the JSON all show."""

import re
import shlex
from collections.abc import Iterator, Sequence

from opmatrix_core import allowances, cards, judges, lineage
from opmatrix_core.cells import Cell, Provenance, Where
from opmatrix_core.coverage import Coverage
from opmatrix_core.matrix import (
    NO_GRADIENT,
    Mark,
    brief,
    concern,
)
from opmatrix_core.nouns import Direction, Dtype, Evidence, Model, Target, Verdict
from opmatrix_core.outcomes import Claim, Onset, Outcome, Witness
from opmatrix_core.policy import DEFAULT, Judgement, Policy
from opmatrix_core.requests import Line, Request
from opmatrix_core.spelling import DEFAULT_BACKEND, dtype

_MEANINGS = {
    Evidence.PTX: "this arch's code ran, but on a newer card. That does not prove the arch itself.",
    Evidence.COMPILED: "it was only compiled for this arch, which says nothing about its values.",
    Evidence.REPORTED: "an imported CI report says so, by that test's own tolerances.",
}


class Question(Request):
    op: Line
    dtype: Line = "bf16"
    arch: Line
    direction: Direction = "forward"
    backend: Line = ""  # eager torch, or the one backend that has the op
    cuda: Line = ""
    backend_version: Line = ""
    policy: Line = DEFAULT.name


class Finding(Judgement):
    """The verdict on one target."""

    target: Target
    provenance: Provenance
    witness: Witness | None = None  # of the worst failing family
    allowed: float | None = None  # the error that the policy allows the witness
    onset: Onset | None = None
    remedies: list[str] = []
    notes: list[str] = []
    allowances: dict[str, int] = {}  # how many cases needed each
    repro: str = ""  # the id that `opmatrix repro` takes
    old_judge: bool = False  # another opmatrix measured it
    merged: bool = False  # some of its families come from earlier runs
    coverage: Coverage | None = None
    outcomes: list[Outcome] = []
    claim: Claim | None = None

    @property
    def account(self) -> str:
        """The summary with the worst element, for a list that has one line for each cell."""
        if not (witness := self.witness):
            return self.summary
        values = f"got {witness.got:g}, expected {witness.expected:g}"
        where = f"in {witness.tensor}, for inputs {witness.inputs}"
        return f"{self.summary.removesuffix('.')}. Worst: {values} {where}."

    @property
    def caveats(self) -> Iterator[str]:
        """What to know of how the verdict came about."""
        origin = self.provenance
        built = self.verdict is not Verdict.UNSUPPORTED or self.target.evidence is Evidence.REPORTED
        if built and (meaning := _MEANINGS.get(self.target.evidence)):
            yield f"Evidence: {meaning}"
        if origin.shipped:
            day = f"{origin.at:%Y-%m-%d}"
            yield f"Shipped with opmatrix, measured on {day}. Your own run of it replaces it."
        if self.old_judge:
            yield (
                f"Measured by an old judge, {origin.judge}. Today's, {judges.installed()}, has"
                " other cases or allowances."
            )
        if not origin.labels.mainline:
            yield f"From the {lineage.branch(origin.labels)}: the main line has no result yet."
        if origin.depth == "quick" and self.verdict is Verdict.VALID and not self.merged:
            yield (
                "From a quick run, which tries small samples only."
                " Most faults need --depth standard."
            )


class Elsewhere(Model):
    """The verdict on a target that was not asked about. It is a hint, and no answer."""

    target: Target
    verdict: Verdict
    summary: str
    no_gradient: bool = False
    shipped: bool = False
    old_judge: bool = False


class Answer(Model):
    """`verdict` is that of the first finding: the worst of those that have most to say."""

    verdict: Verdict
    summary: str
    op: str
    dtype: Dtype
    direction: Direction
    arch: str
    backend: str
    policy: str
    evidence: Evidence | None = None
    shipped: bool = False
    findings: list[Finding] = []  # one for each target of the arch
    elsewhere: list[Elsewhere] = []  # where the findings leave it open; the worst first
    advice: str = ""  # what to do next


def called(target: Target) -> str:
    """Returns the card's everyday name, or else the arch. A run from PTX goes by its arch."""
    about_card = target.arch != "cpu" and target.evidence is not Evidence.PTX
    return (about_card and cards.short_name(target.card)) or target.arch


def arch_title(arch: str) -> str:
    """Such as "sm_80 (A100, A30, A800)"."""
    names = cards.names(arch)
    return f"{arch} ({', '.join(names[:3] + ['...'] * (len(names) > 3))})" if names else arch


def find_out(where: Where, arch: str) -> str:
    """The command that measures those ops, on a host that has the arch."""
    backends = [] if where.backend == [DEFAULT_BACKEND] else where.backend
    named = {"op": where.op, "dtype": where.dtype, "arch": [arch], "backend": backends}
    named |= {"cuda": where.cuda, "backend-version": where.backend_version}
    words = (w for option, names in named.items() for one in names for w in (f"--{option}", one))
    return f"opmatrix run {shlex.join(words)}"


def sources(marks: Sequence[Mark | Elsewhere]) -> list[str]:
    """Labels for results that are not one's own, or not by today's judge."""
    flags = {"shipped": [m.shipped for m in marks], "old judge": [m.old_judge for m in marks]}
    return [name if all(of) else f"partly {name}" for name, of in flags.items() if any(of)]


def word(said: Judgement | Mark | Elsewhere) -> str:
    """What a table shows for a cell."""
    return NO_GRADIENT if said.no_gradient else said.verdict


def in_order(target: Target) -> tuple[object, ...]:
    """Sorts the CPU first, then sm_90 before sm_100 and CUDA 12.9 before 12.10."""

    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d{1,9}", text)]

    strength = list(Evidence).index(target.evidence)
    versions = (numbers(target.cuda), numbers(target.backend_version))
    return (numbers(target.arch), target.backend, strength, *versions, target.card, target.key)


def finding(cell: Cell, policy: Policy = DEFAULT) -> Finding:
    judgement = cell.judge(policy)
    failing = cell.outcomes_of(judgement.failing)
    worst = failing[0] if failing else Outcome(family="")
    # A crash or a refusal is not shown by the worst element of the cases that did run.
    witness = worst.witness if policy.fails(worst) and not worst.crashed else None
    return Finding(
        **judgement.__dict__,
        target=cell.target,
        provenance=cell.provenance,
        witness=witness,
        allowed=(1 if witness.strict else policy.margin) * witness.explained if witness else None,
        onset=worst.onset if policy == DEFAULT else None,
        remedies=worst.remedies,
        notes=[
            *dict.fromkeys(note for outcome in cell.outcomes for note in outcome.notes),
            *allowances.notes(cell.outcomes),
        ],
        allowances=allowances.needed(cell.outcomes),
        repro=cell.witness_id(worst.family) if failing and cell.has_scripts else "",
        old_judge=judges.is_old(cell.provenance.judge),
        merged=bool(cell.sources),
        coverage=next((o.coverage for o in cell.outcomes if o.coverage), None),
        outcomes=cell.outcomes,
        claim=cell.claim,
    )


def answer(
    question: Question, cells: Sequence[Cell], policy: Policy = DEFAULT, others: Sequence[Cell] = ()
) -> Answer:
    """Answer an already spelt question from the current cells of the targets that it admits.

    `others` are the op's cells on other targets, of any backend, where none of those ran natively.
    """
    findings = sorted((finding(cell, policy) for cell in cells), key=_precedence)
    first = findings[0] if findings else None
    alike = [cell for cell in others if cell.target.backend == question.backend]
    return Answer(
        verdict=first.verdict if first else Verdict.UNTESTED,
        summary=first.summary if first else "Nothing has run there.",
        op=question.op,
        dtype=dtype(question.dtype),
        direction=question.direction,
        arch=question.arch,
        backend=question.backend,
        policy=policy.name,
        evidence=first.target.evidence if first else None,
        shipped=bool(first and first.provenance.shipped),
        findings=findings,
        elsewhere=_elsewhere(alike, policy) if _is_open(findings) else [],
        advice=_advice(question, findings, others),
    )


def _elsewhere(cells: Sequence[Cell], policy: Policy) -> list[Elsewhere]:
    """Lists the native runs if there are any, since scores of compile targets would bury them."""
    ran = [cell for cell in cells if cell.target.evidence is Evidence.RAN]
    briefs = [brief(cell, policy) for cell in ran or cells]
    briefs.sort(key=lambda one: (one.mark.concern, in_order(one.target)))
    return [Elsewhere.model_validate(one.mark.__dict__ | {"target": one.target}) for one in briefs]


def _is_mute(found: Finding) -> bool:
    """Weak evidence that found no fault, and so has nothing to hold against a run."""
    return found.verdict is Verdict.INCONCLUSIVE and found.target.evidence is not Evidence.RAN


def _is_open(findings: Sequence[Finding]) -> bool:
    """Whether the question is still unanswered, so that only a native run could settle it."""
    return all(_is_mute(found) and not found.no_gradient for found in findings)


def _precedence(found: Finding) -> tuple[object, ...]:
    """One's own runs by today's judge come first, and a report stands beside any measurement."""
    reported = found.target.evidence is Evidence.REPORTED
    source = (_is_mute(found), reported, found.provenance.shipped, found.old_judge)
    return (*source, found.verdict.rank, concern(found), in_order(found.target))


def _source(found: Finding) -> str:
    if found.target.evidence is Evidence.REPORTED:
        return "an imported report"
    return "a shipped result" if found.provenance.shipped else "a result of an old judge"


def _advice(question: Question, findings: Sequence[Finding], others: Sequence[Cell]) -> str:
    if _is_open(findings):
        fields = question.model_dump(include={"op", "dtype", "backend", "cuda", "backend_version"})
        where = Where.model_validate({name: [value] for name, value in fields.items() if value})
        here = {cell.target.backend for cell in others if cell.target.arch == question.arch}
        backends = " and ".join(sorted(here - {question.backend}))
        aside = f"There are results for --backend {backends}. " if backends else ""
        return f"{aside}Find out, on a host that has it: {find_out(where, question.arch)}"
    first, *rest = findings
    ran = any(found.target.evidence is Evidence.RAN for found in findings)
    differing = [f for f in rest if f.verdict != first.verdict and not (ran and _is_mute(f))]
    if worse := [found for found in differing if found.verdict.rank < first.verdict.rank]:
        return f"Beside it, {_source(worse[0])} says {worse[0].verdict}."
    if differing:
        return "Targets differ, and the worst comes first. Narrow with --cuda or --backend-version."
    return ""
