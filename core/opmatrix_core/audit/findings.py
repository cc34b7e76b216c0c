"""Where claims and results disagree, and the edit that would settle each case."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import StrEnum
from functools import cached_property

from pydantic import Field

from opmatrix_core import answers
from opmatrix_core.audit import coverage
from opmatrix_core.audit.claimed_cells import ClaimedCell
from opmatrix_core.audit.table import MAX_ROWS, Row, Table
from opmatrix_core.cells import Cell, CellQuery
from opmatrix_core.formats import FORMATS
from opmatrix_core.nouns import Direction, Dtype, Model, Target, Verdict
from opmatrix_core.outcomes import ORDINARY, Claim, Skip, Tolerance
from opmatrix_core.policy import DEFAULT, Policy
from opmatrix_core.requests import Line

# An override is far too loose at this many times the measured error...
LOOSE = 10
# ...and this many times it still leaves room for other seeds and cards.
HEADROOM = 2


class AuditQuery(CellQuery):
    policy: Line = DEFAULT.name


class TableAudit(AuditQuery):
    """An audit of one's own table, in place of OpInfo's claims."""

    claims: list[Row] = Field(min_length=1, max_length=MAX_ROWS)


class Kind(StrEnum):
    """Listed worst first."""

    WRONG = "wrong"  # claimed, and wrong on ordinary inputs
    RAISES = "raises"  # claimed, and refuses or crashes
    LIMITED = "limited"  # claimed, and wrong in some family
    UNCLAIMED = "unclaimed"  # valid, and claimed to be unsupported
    STALE_SKIP = "stale-skip"
    LOOSE_TOLERANCE = "loose-tolerance"


class Finding(Model):
    kind: Kind
    op: str
    dtype: Dtype
    direction: Direction
    target: Target
    verdict: Verdict
    evidence: str
    edit: str
    place: str = ""  # of the claim: a file and line of PyTorch's, or a row of one's own table
    test: str = ""  # the one whose skip or tolerance it is about
    repro: str = ""  # the id that `opmatrix repro` takes


class Audit(Model):
    source: str  # "OpInfo" or "table"
    policy: str
    findings: list[Finding]
    counts: dict[Kind, int]
    claims: int  # the cells that have both a claim and a result
    undecided: int  # of those, the ones whose result neither confirms nor refutes the claim
    skips_not_covered: int  # skips of tests that check more than our runs do
    untested: list[str] = []  # rows of a table that no result bears on
    shipped: bool = False


def audit(
    cells: Iterable[ClaimedCell],
    ops: Collection[str],
    rows: Sequence[Row] = (),
    policy: Policy = DEFAULT,
) -> Audit:
    """Check the claims in `rows` or, with none, those that came with the cells of these `ops`."""
    table = Table(rows, ops)
    findings: list[Finding] = []
    used: set[Row | None] = set()
    claims = undecided = not_covered = 0
    shipped = False
    for cell in cells:
        row = table.row_for(cell)
        claim = (row.claim if row else None) if rows else cell.claim
        if claim and not coverage.for_another_device(claim):
            check = _Check(cell, claim, policy, row)
            findings += check.findings()
            used.add(row)
            claims += 1
            undecided += check.undecided
            not_covered += check.skips_not_covered
            shipped |= cell.shipped
    findings.sort(key=_worst_first)
    return Audit(
        source="table" if rows else "OpInfo",
        policy=policy.name,
        findings=findings,
        counts=dict(Counter(found.kind for found in findings)),
        claims=claims,
        undecided=undecided,
        skips_not_covered=not_covered,
        untested=list(
            dict.fromkeys(f"{r.place}: {r.op}, {r.dtype}" for r in rows if r not in used)
        ),
        shipped=shipped,
    )


class _Check:
    """One claim against one result."""

    def __init__(self, cell: ClaimedCell, claim: Claim, policy: Policy, row: Row | None) -> None:
        self.cell, self.claim, self.policy, self.row = cell, claim, policy, row
        # The PyTorch tests that we can speak for all check forward values.
        applies = claim.supported and (row is not None or cell.direction == "forward")
        self.skips = claim.skips if applies else []
        self.tolerances = claim.tolerances if applies else []

    @cached_property
    def whole(self) -> Cell:
        return self.cell.open()

    @cached_property
    def found(self) -> answers.Finding:
        return answers.finding(self.whole, self.policy)

    @property
    def undecided(self) -> bool:
        unknown = self.cell.verdict in (Verdict.INCONCLUSIVE, Verdict.UNTESTED)
        return unknown and not self.cell.no_gradient

    @property
    def skips_not_covered(self) -> int:
        return sum(coverage.is_stale(skip) is None for skip in self.skips)

    def findings(self) -> Iterator[Finding]:
        verdict = self.cell.verdict
        if self.claim.supported and (verdict.faulty or verdict is Verdict.UNSUPPORTED):
            yield self._refuted()
        if verdict is not Verdict.VALID:
            return
        if not self.claim.supported:
            yield self._finding(Kind.UNCLAIMED, self._evidence(), self._claim_edit(add=True))
        yield from map(self._stale, filter(coverage.is_stale, self.skips))
        yield from filter(None, map(self._loose, self.tolerances))

    def _refuted(self) -> Finding:
        found = self.found
        if found.verdict is Verdict.UNSUPPORTED:
            return self._finding(Kind.RAISES, self._evidence(), self._claim_edit(add=False))
        if found.verdict is Verdict.WRONG:
            # PyTorch's own check of its table fails for a dtype that runs and is not listed.
            otherwise = "Until then" if self.row else "Or, once it refuses the dtype"
            kind, edit = Kind.WRONG, f"Fix the kernel. {otherwise}: {self._claim_edit(add=False)}"
        elif found.runs is False or any(outcome.crashed for outcome in found.outcomes):
            kind, edit = Kind.RAISES, "Fix the kernel, or say which inputs the claim leaves out."
        else:
            sample = f"add a sample like the {found.failing[0]} case"
            kind, edit = Kind.LIMITED, f"Fix or document the limit, and {sample}."
        edit += f" Works: {'; '.join(found.remedies)}." if found.remedies else ""
        # That check runs the op's own samples, and so sees only what stops those.
        stopped = kind is Kind.RAISES and found.runs is False
        return self._finding(
            kind, self._evidence() if stopped else found.account, edit, found.repro
        )

    def _stale(self, skip: Skip) -> Finding:
        if self.row:
            edit = f"Remove the {skip.kind} in {self.row.place}."
            return self._finding(Kind.STALE_SKIP, self.found.summary, edit, about=skip)
        word = "skipped" if skip.kind == "skip" else "expected to fail"
        evidence = f"{skip.test} is {word}, yet its own inputs give what its reference gives."
        edit = (
            f"Remove the {skip.kind} of {skip.test} for {self._dtype} on {self.cell.target.arch}."
        )
        return self._finding(Kind.STALE_SKIP, f"{evidence} {self.found.summary}", edit, about=skip)

    def _loose(self, override: Tolerance) -> Finding | None:
        dtype = self.cell.dtype
        ordinary = next(o for o in self.whole.outcomes if o.family == ORDINARY)
        # A result that happens to be exact on our samples may still round on others.
        relative = max(ordinary.ulp, 0.5) * coverage.EPSILON[dtype]
        absolute = max(ordinary.abs_error or relative, coverage.DEFAULT_ATOL)
        loose = {
            "atol": override.atol >= LOOSE * absolute,
            "rtol": override.rtol >= max(LOOSE * relative, coverage.DEFAULT_RTOL[dtype] * HEADROOM),
        }
        if not any(loose.values()) or not coverage.compares_values(override.test):
            return None
        named = {"*.*": "Every test", coverage.OWN_TEST: "Your test"}
        tests = named.get(override.test, override.test)
        evidence = (
            f"{tests} allows atol {override.atol:g} and rtol {override.rtol:g}. The worst error on"
            f" ordinary inputs is {ordinary.abs_error:.3g}, or {ordinary.ulp:.3g} ULP."
        )
        if not self.row and all(coverage.within_defaults(o, dtype) for o in self.whole.outcomes):
            edit = f"Try without the override for {self._dtype} on {self.cell.target.device}."
        else:
            needed = {"atol": absolute, "rtol": relative}
            tighter = (f"{name} {HEADROOM * needed[name]:.2g}" for name in loose if loose[name])
            edit = f"Try {' and '.join(tighter)}" + (f" in {self.row.place}." if self.row else ".")
        return self._finding(Kind.LOOSE_TOLERANCE, evidence, edit, about=override)

    def _evidence(self) -> str:
        hiding = [
            "every test" if skip.test == "*.*" else skip.test
            for skip in self.claim.skips
            if coverage.guards_claims(skip.test)
        ]
        hidden = f" (A skip or expected failure of {hiding[0]} hides this.)" if hiding else ""
        return self.found.summary + hidden

    def _claim_edit(self, add: bool) -> str:
        target, direction = self.cell.target, self.cell.direction
        on = target.arch + (f" with CUDA {target.cuda}" if target.cuda else "")
        if self.row:
            state = "supported" if add else "unsupported"
            return f"In {self.row.place}, mark {direction} as {state} on {on}."
        table = "backward_dtypes" if direction == "backward" else "dtypes"
        if self.cell.target.device == "cuda":
            table += f"IfCUDA for {on}; `opmatrix gate` gives the condition"
        return f"Add {self._dtype} to {table}." if add else f"Remove {self._dtype} from {table}."

    @property
    def _dtype(self) -> str:
        return f"torch.{FORMATS[self.cell.dtype].torch}"

    def _finding(
        self,
        kind: Kind,
        evidence: str,
        edit: str,
        repro: str = "",
        about: Skip | Tolerance | None = None,
    ) -> Finding:
        return Finding(
            kind=kind,
            op=self.cell.op,
            dtype=self.cell.dtype,
            direction=self.cell.direction,
            target=self.cell.target,
            verdict=self.cell.verdict,
            evidence=evidence,
            edit=edit,
            place=self.row.place if self.row else (about or self.claim).place,
            test=about.test if about and not self.row else "",
            repro=repro,
        )


def _worst_first(found: Finding) -> tuple[object, ...]:
    subject = found.op, found.dtype, found.direction != "forward"
    return list(Kind).index(found.kind), subject, answers.in_order(found.target)
