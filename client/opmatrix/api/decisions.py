"""Gates, audits, diffs and histories.

Each method imports its own models, since every command's start-up passes through this module.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opmatrix.api.base import Base, File, build, opened
from opmatrix_core.errors import OpmatrixError, TooLarge

if TYPE_CHECKING:
    from opmatrix_core.audit.findings import Audit
    from opmatrix_core.audit.table import Row
    from opmatrix_core.diff import Diff
    from opmatrix_core.gates.inference import Gate
    from opmatrix_core.timeline import Timeline


class Decisions(Base):
    def gate(
        self, op: str, dtype: object = "bf16", direction: str = "forward", **options: object
    ) -> Gate:
        """`GateQuery`: also `backend`, `works`, `device`, `shipped` and `policy`."""
        from opmatrix_core.gates.inference import Gate, GateQuery

        query = build(GateQuery, op=op, dtype=str(dtype), direction=direction, **options)
        if self.url:
            return self.call("GET", "gates", query, Gate)
        from opmatrix_service.queries.gates import gate

        return gate(self.store, query)

    def audit(self, claims: File | None = None, **filters: object) -> Audit:
        """`AuditQuery`. `claims` is a TOML or CSV table to check in place of OpInfo."""
        from opmatrix_core.audit.findings import Audit, AuditQuery, TableAudit

        if claims is None:
            method, query = "GET", build(AuditQuery, **filters)
        else:
            method, query = "POST", build(TableAudit, claims=_read_table(Path(claims)), **filters)
        if self.url:
            return self.call(method, "audit", query, Audit)
        from opmatrix_service.queries.audits import audit

        return audit(self.store, query)

    def diff(self, a: str, b: str, **filters: object) -> Diff:
        """`DiffQuery`."""
        from opmatrix_core.diff import Diff, DiffQuery

        query = build(DiffQuery, a=a, b=b, **filters)
        if self.url:
            return self.call("GET", "diff", query, Diff)
        from opmatrix_service.queries.diffs import diff

        return diff(self.store, query)

    def timelines(self, **filters: object) -> list[Timeline]:
        """`TimelineQuery`: each cell's runs, and the one in which it went bad."""
        from opmatrix_core.timeline import Timeline, TimelineQuery

        query = build(TimelineQuery, **filters)
        if self.url:
            return self.call("GET", "timelines", query, list[Timeline])
        from opmatrix_service.queries.timelines import history

        return history(self.store, query)


def _read_table(path: Path) -> list[Row]:
    from opmatrix_core.audit import table

    with opened(path) as source:
        data = source.read(table.MAX_BYTES + 1)
    if len(data) > table.MAX_BYTES:
        raise TooLarge(f"{path} is over {table.MAX_BYTES // 2**20} MiB. Use globs, or split it.")
    try:
        return table.read(data.decode("utf-8-sig"), toml=path.suffix.lower() == ".toml")
    except UnicodeDecodeError:
        raise OpmatrixError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or TOML.") from None
