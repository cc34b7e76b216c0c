"""From a fault to its fix: a script, the build that broke it, a report, and a patch of claims.

Each method imports what it needs, since every command's start-up passes through this module.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from opmatrix.api.base import File
from opmatrix.api.decisions import Decisions
from opmatrix.api.results import Results
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.matrix import LARGEST_PAGE
from opmatrix_core.nouns import Verdict, digest
from opmatrix_core.spelling import DEFAULT_BACKEND

if TYPE_CHECKING:
    from opmatrix_core.audit.patching import Patch
    from opmatrix_core.bisection import Bisection


class Fixes(Results, Decisions):
    def repro(self, id: str) -> str:
        """A script that shows the fault, by the id in `Finding.repro`."""
        from opmatrix_core import repro

        exhibit = self.witness(id)
        return repro.of(exhibit.cell, exhibit.outcome)

    def issue(self, id: str) -> str:
        """The fault as a report in Markdown, with what the last `bisect` of it found."""
        from opmatrix_core import faults, issue
        from opmatrix_core.bisection import Bisection

        exhibit = self.witness(id)
        cell, outcome = exhibit.cell, exhibit.outcome
        faulty = [verdict for verdict in Verdict if verdict.faulty]
        others = self.matrix_cells(
            target=cell.target.key,
            verdict=faulty,
            limit=LARGEST_PAGE,
            # What a branch broke is in its own job, and never among the current cells.
            job=None if cell.provenance.labels.mainline else cell.provenance.job,
        )
        record = self._bisection_of(exhibit.id)
        bisection = Bisection.model_validate_json(record.read_bytes()) if record.exists() else None
        return issue.markdown(faults.around(cell, outcome, others), cell, outcome, bisection)

    def bisect(
        self,
        id: str,
        releases: str | None = None,
        pythons: Sequence[File] = (),
        say: Callable[[str], None] = lambda line: None,
    ) -> Bisection:
        """Over a span of `releases`, such as "2.9..2.16", or over interpreters, the oldest first.

        `say` is given the progress, and what will be downloaded.
        """
        from opmatrix import bisecting

        if (releases is None) == (not pythons):
            raise OpmatrixError("Give either --releases 2.9..2.16, or --python for each build.")
        exhibit = self.witness(id)
        if releases is None:
            found = bisecting.over_interpreters(exhibit, list(map(str, pythons)), say)
        else:
            planned = bisecting.plan(exhibit, releases, self.settings.home, say)
            found = bisecting.over_releases(exhibit, planned, say)
        with suppress(OSError):  # the answer matters more than its mention in a report
            record = self._bisection_of(exhibit.id)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(found.model_dump_json(), encoding="utf-8")
        return found

    def patch(self, checkout: File, **filters: object) -> Patch:
        """`AuditQuery`: the audit's plain findings, as a diff of that checkout's OpInfo table."""
        from opmatrix_core.audit import patching

        table = patching.read(Path(checkout).expanduser())
        findings = self.audit(None, **filters).findings
        ops = sorted({finding.op for finding in findings if patching.is_plain(finding)})
        # A gate rests on every arch, and not just on those that were audited.
        wanted = {"op": ops, "backend": DEFAULT_BACKEND, "job": filters.get("job")}
        cells = self.matrix_cells(**wanted, limit=LARGEST_PAGE) if ops else []
        return patching.write(table, findings, cells)

    def _bisection_of(self, id: str) -> Path:
        return self.settings.home / "bisections" / f"{digest(id)}.json"
