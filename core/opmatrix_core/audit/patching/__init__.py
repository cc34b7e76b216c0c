"""An audit's plain findings as a diff of PyTorch's OpInfo table.

A claim changes only for the op, dtype, direction and device that a finding is about.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from opmatrix_core.audit import source
from opmatrix_core.audit.findings import Finding, Kind
from opmatrix_core.audit.patching import dtypes, gates, skips
from opmatrix_core.audit.patching.edits import Editor, NotPlain
from opmatrix_core.audit.source import Entry, Module
from opmatrix_core.cells import Cell
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.formats import FORMATS
from opmatrix_core.gates.conditions import Point, locate
from opmatrix_core.nouns import Evidence, Model, Verdict


class Table(NamedTuple):
    modules: list[Module]
    sms: list[int]  # those that it has a gate for
    release: str  # "2.13"; empty if the checkout does not say


def read(checkout: Path) -> Table:
    """Reads the table from PyTorch's repository, a site-packages folder or the torch folder."""
    prefix = "torch/" if (checkout / "torch" / source.MAIN).exists() else ""
    package = checkout / prefix
    try:
        modules = list(source.read(package, prefix))
        common_cuda = (package / source.INTERNAL / "common_cuda.py").read_text(encoding="utf-8")
    except OSError as error:
        cause = f"cannot read {error.filename} ({error.strerror})"
        raise OpmatrixError(f"{checkout} is no checkout of PyTorch: {cause}.") from None
    except SyntaxError as error:
        raise OpmatrixError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
    said = (
        x.read_bytes() for x in (checkout / "version.txt", package / "version.py") if x.exists()
    )
    release = re.search(rb"\d+\.\d+", next(said, b""))
    return Table(modules, gates.named_sms(common_cuda), release[0].decode() if release else "")


class Left(Model):
    finding: Finding
    reason: str


class Patch(Model):
    diff: str
    settled: list[Finding]  # once the diff is applied
    left: list[Left]  # findings of the plain kinds that need a person all the same


def is_plain(finding: Finding) -> bool:
    """Whether the table is at fault, and not the kernel."""
    refuses = finding.kind is Kind.RAISES and finding.verdict is Verdict.UNSUPPORTED
    plain = refuses or finding.kind in (Kind.UNCLAIMED, Kind.STALE_SKIP)
    # The table has no claim for a mode such as tf32, apart from that of the dtype.
    return plain and not FORMATS[finding.dtype].mode


def write(table: Table, findings: Sequence[Finding], cells: Iterable[Cell]) -> Patch:
    """`cells` are all the results of these ops, from which the gates come."""
    plain = list(filter(is_plain, findings))
    cells = _nearest(cells, table.release)
    counting = {(cell.op, cell.dtype, cell.direction, cell.target) for cell in cells}
    current = [x for x in plain if (x.op, x.dtype, x.direction, x.target) in counting]
    reasons = {id(x): "a result from a build nearer to this table stands" for x in plain}
    reasons |= {id(x): "this table has no such entry" for x in current}
    diff = ""
    for module in table.modules:
        editor = Editor(module)
        for entry in module.entries:
            if own := [finding for finding in current if finding.op in entry.ops]:
                about = [cell for cell in cells if cell.op in entry.ops]
                reasons |= _Amendment(editor, entry, table.sms, about).make(own)
        diff += editor.diff()
    left = [Left(finding=one, reason=reasons[id(one)]) for one in plain if reasons[id(one)]]
    return Patch(diff=diff, settled=[one for one in plain if not reasons[id(one)]], left=left)


def _nearest(cells: Iterable[Cell], release: str) -> list[Cell]:
    """For each cell and arch, the results from the table's own release, or else from the newest."""

    def nearness(cell: Cell) -> tuple[bool, Version]:
        version = locate(cell.target).get("version", Version("0"))
        return f"{version.major}.{version.minor}" == release, version

    alike: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.target.evidence is Evidence.RAN:
            alike[cell.op, cell.dtype, cell.direction, cell.target.arch].append(cell)
    return [c for same in alike.values() for c in same if nearness(c) == max(map(nearness, same))]


class _Amendment:
    """The edits to one entry."""

    def __init__(self, editor: Editor, entry: Entry, sms: Collection[int], cells: list[Cell]):
        self._editor, self._entry, self._sms, self._cells = editor, entry, sms, cells
        self._reasons: dict[int, str] = {}

    def make(self, findings: list[Finding]) -> dict[int, str]:
        """Edits the entry. Returns, by each finding's `id`, why it was left: empty if settled."""
        alike: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
        for one in findings:
            alike[one.kind, one.test, one.dtype, one.direction, one.target.device].append(one)
        agreed = []
        for group in alike.values():
            if {one.op for one in group} == set(self._entry.ops):
                agreed += group
            else:
                self._leave(group, "other ops share its entry, and have no such finding")
        self._dtypes([one for one in agreed if one.kind is not Kind.STALE_SKIP])
        self._skips([one for one in agreed if one.kind is Kind.STALE_SKIP])
        return {id(one): self._reasons.get(id(one), "") for one in findings}

    def _dtypes(self, findings: list[Finding]) -> None:
        wanted: dict[dtypes.Scope, dict[str, str]] = defaultdict(dict)
        for one in findings:
            try:
                if gate := self._gate(one):
                    wanted[one.target.device, one.direction][FORMATS[one.dtype].torch] = gate
            except NotPlain as error:
                self._leave([one], str(error))
        try:
            if wanted:
                dtypes.edit(self._editor, self._entry, wanted)
        except NotPlain as error:
            self._leave(findings, str(error))

    def _gate(self, finding: Finding) -> str | None:
        """Returns the condition under which to list the dtype, or None if the table agrees."""
        device, adding = finding.target.device, finding.kind is Kind.UNCLAIMED
        barred = not dtypes.has_backward(self._entry) or FORMATS[finding.dtype].quantised
        if finding.direction == "backward" and barred:
            raise NotPlain("OpInfo rules its gradient out, whatever the dtypes")
        old = dtypes.gate_of(self._entry, (device, finding.direction), FORMATS[finding.dtype].torch)
        works, fails = self._sides(finding)
        if (here := locate(finding.target)) in (fails if adding else works):
            raise NotPlain("another machine of that arch has the opposite result")
        if device == "cpu":
            return new if (new := gates.ALWAYS if adding else gates.NEVER) != old else None
        if gates.admits(old, here) is adding:
            return None
        return gates.fitting([*works, here] if adding else works, fails, self._sms, old)

    def _sides(self, finding: Finding) -> tuple[list[Point], list[Point]]:
        """Where the op may be listed, and where it refuses the dtype."""
        works, fails = [], []
        for cell in self._alike(finding):
            said = cell.judge()
            claimed = bool(cell.claim and cell.claim.supported and said.runs)
            if said.verdict is Verdict.UNSUPPORTED:
                fails.append(locate(cell.target))
            elif said.verdict is Verdict.VALID or claimed:
                works.append(locate(cell.target))
        return works, fails

    def _skips(self, findings: list[Finding]) -> None:
        stale: dict[skips.Stale, list[Finding]] = defaultdict(list)
        for one in findings:
            same = (s for c in self._alike(one) if c.claim for s in c.claim.skips)
            if any(skip.test == one.test and skip.passes is False for skip in same):
                self._leave([one], "the test still fails on another target")
            else:
                stale[one.test, one.target.device, FORMATS[one.dtype].torch].append(one)
        try:
            done, why = (
                skips.edit(self._editor, self._entry, stale),
                "its entry has no such plain skip",
            )
        except NotPlain as error:
            done, why = set(), str(error)
        self._leave([one for key in stale.keys() - done for one in stale[key]], why)

    def _alike(self, finding: Finding) -> list[Cell]:
        """The results of its dtype, direction and device."""
        about = finding.dtype, finding.direction, finding.target.device
        return [
            cell
            for cell in self._cells
            if (cell.dtype, cell.direction, cell.target.device) == about
        ]

    def _leave(self, findings: list[Finding], reason: str) -> None:
        for one in findings:
            self._reasons.setdefault(id(one), reason)
