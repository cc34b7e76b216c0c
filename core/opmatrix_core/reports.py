"""A matrix, a diff or an audit as Markdown, JUnit XML or CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar
from xml.etree import ElementTree

from opmatrix_core import diff
from opmatrix_core.answers import word
from opmatrix_core.audit.findings import Audit
from opmatrix_core.cells import Cell
from opmatrix_core.matrix import NO_GRADIENT, concern
from opmatrix_core.nouns import Target, Verdict
from opmatrix_core.policy import DEFAULT, Policy
from opmatrix_core.reported import Status

K = TypeVar("K", bound=str)

# GitHub refuses a comment of more than 65,536 characters.
MARKDOWN_LIMIT = 60_000
SHIPPED = "Some are results that shipped with opmatrix."

_STATUS_OF_CHANGE: dict[diff.Kind, Status] = {
    diff.Kind.REGRESSION: "failed",
    diff.Kind.IMPROVED: "passed",
}
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]+")


@dataclass(frozen=True)
class Entry:
    label: str  # a verdict, or a kind of change or finding
    op: str
    dtype: str
    direction: str
    target: Target
    status: Status
    details: Sequence[str]  # one for each of the report's columns
    repro: str = ""


@dataclass(frozen=True)
class Report:
    title: str
    summary: str
    label: str  # the heading of `Entry.label`
    columns: Sequence[str]
    entries: Sequence[Entry]  # worst first
    fold: Sequence[str] = ()  # labels whose entries a comment counts and does not list
    void: bool = False  # nothing was checked, which is no pass


def of_cells(cells: Sequence[Cell], policy: Policy = DEFAULT) -> Report:
    judged = [(cell.judge(policy), cell) for cell in cells]
    judged.sort(key=lambda pair: (concern(pair[0]), pair[1].op))
    entries = [
        Entry(
            word(said),
            cell.op,
            cell.dtype,
            cell.direction,
            cell.target,
            "failed" if said.verdict.faulty else "passed" if said.verdict == "valid" else "skipped",
            [said.summary],
        )
        for said, cell in judged
    ]
    summary = f"{len(cells):,} cells: {tally(Counter(e.label for e in entries))}."
    summary += f" {SHIPPED}" if any(cell.provenance.shipped for cell in cells) else ""
    fold = (Verdict.VALID, NO_GRADIENT)
    return Report("opmatrix results", summary, "verdict", ["detail"], entries, fold)


def of_diff(result: diff.Diff) -> Report:
    entries = [
        Entry(
            change.kind,
            change.op,
            change.dtype,
            change.direction,
            change.after.target,
            _STATUS_OF_CHANGE.get(change.kind, "skipped"),
            [
                _word(change.before) if change.before else Verdict.UNTESTED,
                _word(change.after),
                change.detail,
            ],
            change.repro,
        )
        for change in result.changes
    ]
    summary = extent(result)
    for count, side in ((result.only_in_a, result.a), (result.only_in_b, result.b)):
        summary += f" {count:,} only in {side}." if count else ""
    summary += f" {SHIPPED}" if result.shipped else ""
    pairs = {(c.before.target, c.after.target) for c in result.changes if c.before}
    if len(sources := {old for old, new in pairs if old != new}) == 1:
        summary += f" Before is {sources.pop()}."
    title = f"opmatrix diff: {result.a} to {result.b}"
    columns = ["before", "after", "detail"]
    return Report(title, summary, "change", columns, entries, void=not result.compared)


def extent(result: diff.Diff) -> str:
    """What a diff rests on."""
    counts = tally(result.counts)
    said = f"{result.compared:,} cells compared: {counts or 'no change'}."
    if not result.compared:
        why = "" if result.other_judge else ": the sides have no cell in common"
        said = f"Nothing to compare{why}." + (f" {counts}." if counts else "")
    if result.other_judge:
        said += f" Not compared, since different judges measured them: {result.other_judge:,}."
    if result.reused:
        said += f" Not run, but reused from earlier jobs on the same build: {result.reused:,}."
    return said


def _word(reading: diff.Reading) -> str:
    return NO_GRADIENT if reading.no_gradient else reading.verdict


def of_audit(result: Audit) -> Report:
    entries = [
        Entry(f.kind, f.op, f.dtype, f.direction, f.target, "failed", details, f.repro)
        for f in result.findings
        for details in [(f.evidence, f.edit, f.place)]
    ]
    summary = f"{result.claims:,} claims checked: {tally(result.counts) or 'no finding'}."
    for count, text in (
        (result.undecided, "Claims that the results neither confirm nor refute"),
        (result.skips_not_covered, "Skips of tests that check more than these runs do"),
        (len(result.untested), "Claims with no result"),
    ):
        summary += f" {text}: {count:,}." if count else ""
    summary += f" {SHIPPED}" if result.shipped else ""
    title = f"opmatrix audit: {result.source}"
    return Report(title, summary, "finding", ["evidence", "edit", "place"], entries)


def tally(counts: Mapping[K, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items())


def render(report: Report, format: str) -> str:
    return _WRITERS[format](report)


def _markdown(report: Report) -> str:
    listed = [entry for entry in report.entries if entry.label not in report.fold]
    lines = [f"### {escaped(report.title)}", "", escaped(report.summary)]
    if listed:
        headings = _headings(report)
        lines += ["", f"| {' | '.join(headings)} |", "|" + "---|" * len(headings)]
    size = sum(map(len, lines))
    for shown, entry in enumerate(listed):
        line = f"| {' | '.join(escaped(value[:1000]) for value in _values(entry))} |"
        if (size := size + len(line) + 1) > MARKDOWN_LIMIT:
            lines += ["", f"{len(listed) - shown:,} more do not fit; `--format csv` lists all."]
            break
        lines.append(line)
    return "\n".join(lines) + "\n"


def _junit(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    statuses = Counter(entry.status for entry in report.entries)
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=_printable(report.title),
        tests=str(len(report.entries) + report.void or 1),
        failures=str(statuses["failed"] + report.void),
        errors="0",
        skipped=str(statuses["skipped"]),
    )
    names: Counter[tuple[str, str]] = Counter()
    for entry in report.entries:
        group = _printable(str(entry.target))
        name = _printable(f"{entry.op} {entry.dtype} {entry.direction}")
        names[group, name] += 1
        # CI systems merge cases that have one name.
        name += f" ({names[group, name]})" if names[group, name] > 1 else ""
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
        if entry.status != "passed":
            said = (f"{k}: {v}" for k, v in zip(report.columns, entry.details, strict=True))
            tag = "failure" if entry.status == "failed" else "skipped"
            message = _printable(f"{entry.label}; {'; '.join(said)}")
            ElementTree.SubElement(case, tag, message=message)
    if report.void:
        case = ElementTree.SubElement(suite, "testcase", classname="opmatrix", name="compared")
        ElementTree.SubElement(case, "failure", message=_printable(report.summary))
    elif not report.entries:
        # Many CI systems take a report with no case for a broken run.
        ElementTree.SubElement(suite, "testcase", classname="opmatrix", name="nothing to report")
    ElementTree.SubElement(suite, "system-out").text = _printable(report.summary)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _csv(report: Report) -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(_headings(report))
    writer.writerows([_inert(value) for value in _values(entry)] for entry in report.entries)
    return out.getvalue()


def _headings(report: Report) -> list[str]:
    return [report.label, "op", "dtype", "direction", "target", *report.columns]


def _values(entry: Entry) -> list[str]:
    return [entry.label, entry.op, entry.dtype, entry.direction, str(entry.target), *entry.details]


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)


def escaped(text: str) -> str:
    """Text that stays text in a comment: no markup, link, mention or reference to an issue."""
    plain = re.sub(r"([\\`*\[\]<>|~&$!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", _printable(text))
    # A backslash does not stop these, but a word joiner does.
    return re.sub(r"([@#]|:(?=//)|www(?=\.))", r"\1&#8288;", plain)


def _inert(text: str) -> str:
    """Spreadsheets run what starts with one of these, and some split a line at semicolons."""
    return re.sub(r"(^|;)(\s*[=+\-@])", r"\1'\2", _printable(text))


_WRITERS: dict[str, Callable[[Report], str]] = {"markdown": _markdown, "junit": _junit, "csv": _csv}
