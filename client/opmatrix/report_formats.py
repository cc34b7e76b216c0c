"""Printing a diff, an audit or a matrix in the format that was asked for."""

from typing import TYPE_CHECKING

import click

from opmatrix.output import coloured, one_line, say

if TYPE_CHECKING:
    from opmatrix_core.reports import Report

format_option = click.option(
    "--format",
    type=click.Choice(("text", "markdown", "junit", "csv")),
    default="text",
    help="Markdown suits a pull request's comment.",
)

_HEADS = {"edit": "Edit: ", "place": "Claimed in: "}
_SEVERE = {"failed": "wrong", "skipped": "limited", "passed": "valid"}


def one_form(format: str, as_json: bool) -> None:
    if as_json and format != "text":
        raise click.UsageError("Choose one of --json and --format.")


def print_report(report: "Report", format: str) -> None:
    from opmatrix_core.reports import render

    if format != "text":
        # As bytes, since these are UTF-8 whatever the terminal is.
        click.echo(render(report, format).encode(), nl=False)
        return
    say(report.summary)
    targets = {entry.target for entry in report.entries}
    if len(targets) == 1:
        say(f"On {targets.pop()}.")
    for entry in report.entries:
        subject = f"{entry.op}, {entry.dtype} {entry.direction}"
        subject += f", {entry.target}" if targets else ""
        details = dict(zip(report.columns, entry.details, strict=True))
        if "before" in details:
            subject += f": {details.pop('before')} -> {details.pop('after')}"
        click.echo(f"\n{coloured(entry.label, _SEVERE[entry.status])}   {one_line(subject)}")
        for name, text in details.items():
            if text:
                click.echo(f"  {_HEADS.get(name, '')}{one_line(text)}")
        if entry.repro:
            say(f"  Reproduce: opmatrix repro {entry.repro}")
