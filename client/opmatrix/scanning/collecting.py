"""From what the tracer has gathered to a report."""

import linecache
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from typing import Any

from opmatrix.scanning.report import (
    Divergence,
    Hazard,
    LayerRange,
    ScanReport,
    Unjudged,
    Unsafe,
    place,
)
from opmatrix_core.repro import allowed_error
from opmatrix_kernels.devices.selection import target_of
from opmatrix_kernels.scan.ledger import SPOILT, Ledger, Record
from opmatrix_kernels.scan.sites import Site
from opmatrix_kernels.scan.tracing import Tracer


def report_of(tracer: Tracer) -> ScanReport:
    options, ledger, comparison = tracer.options, tracer.ledger, tracer.comparison
    judged = [one.judged for one in ledger.records if one.judged.share]
    notes = [f"Not compared with float32: {error}" for error in comparison.errors]
    if options.compare and not notes and not comparison.differences:
        notes = ["Not compared with float32: no nn.Module ran."]
    errors = tracer.lookout.errors.items()
    notes += [
        f"The scan could not look into {count:,} of the calls: {why}" for why, count in errors
    ]
    return ScanReport(
        dtypes=list(options.dtypes),
        targets=list(dict.fromkeys(map(target_of, sorted(ledger.devices, key=str)))),
        rank=tracer.rank if tracer.rank is not None else _launched_rank(),
        watch=options.watch,
        first_step=options.from_step,
        last_step=tracer.last_step,
        calls=tracer.calls if options.watch else sum(one.count for one in ledger.records),
        judged=len(judged),
        share=round(sum(share * one.judged.share for one, share in ledger.shares()), 12),
        partly=sum(one.partly for one in judged),
        passed_over=ledger.passed_over,
        hazards=[
            Hazard(**asdict(x), **_at(x.site), phase=x.site.phase)
            for x in tracer.lookout.findings.all()
        ],
        unsafe=_unsafe([one for one in ledger.records if one.judged.faulty]),
        marginal=_unsafe([one for one in ledger.records if one.judged.marginal]),
        unjudged=_unjudged(ledger),
        ranges=[LayerRange(**one._asdict()) for one in tracer.ranges.all()],
        divergences=[Divergence(**one._asdict()) for one in comparison.differences],
        notes=notes,
    )


def _launched_rank() -> int | None:
    """Returns the rank that torchrun has set, if there are several."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return int(rank) if rank.isdigit() and size.isdigit() and int(size) > 1 else None


def _at(site: Site) -> dict[str, Any]:
    return {
        "forward_op": site.op,
        "file": site.line[0],
        "line": site.line[1],
        "code": linecache.getline(*site.line).strip(),
        "caller": place(site.caller) if site.caller != site.line else "",
    }


def _unsafe(records: Sequence[Record]) -> list[Unsafe]:
    by_line: dict[Hashable, list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda one: -one.judged.measurement.excess):
        by_line[record.op, record.dtype, record.site._replace(module="")].append(record)
    return list(map(_worst, by_line.values()))


def _worst(records: Sequence[Record]) -> Unsafe:
    """Remedies are tried on one call of a line, and that is the one to show."""
    worst = next((one for one in records if one.judged.remedies is not None), records[0])
    measurement = worst.judged.measurement
    element = measurement.worst
    assert element
    return Unsafe(
        **_at(worst.site),
        op=worst.op,
        dtype=worst.dtype,
        direction=worst.site.direction,
        modules=list(dict.fromkeys(x.site.module for x in (worst, *records) if x.site.module)),
        inputs=worst.inputs,
        calls=sum(record.count for record in records),
        got=element.got,
        expected=element.expected,
        allowed=allowed_error(element.explained, element.strict),
        excess=measurement.excess,
        remedies=worst.judged.remedies or [],
    )


def _unjudged(ledger: Ledger) -> list[Unjudged]:
    groups: dict[tuple[str, str], list[tuple[Record, float]]] = defaultdict(list)
    for record, share in ledger.shares():
        if record.judged.reason:
            op = "later ops" if record.judged.reason == SPOILT else record.op
            groups[op, record.judged.reason].append((record, share))
    found = [
        Unjudged(
            op=op,
            reason=reason,
            calls=sum(one.count for one, _ in group),
            share=sum(share * (1 - one.judged.share) for one, share in group),
            where=place(group[0][0].site.line),
        )
        for (op, reason), group in groups.items()
    ]
    return sorted(found, key=lambda one: (-one.share, -one.calls))
