"""opmatrix audit"""

from pathlib import Path

import click

from opmatrix import job_checks, options
from opmatrix.client import Client
from opmatrix.output import one_line, print_json, say
from opmatrix.report_formats import format_option, one_form, print_report
from opmatrix_core import reports
from opmatrix_core.audit.findings import Kind

_LISTED = 10


@click.command("audit")
@click.option(
    "--claims",
    type=click.Path(path_type=Path),
    help="Your own TOML or CSV table, to check in place of OpInfo.",
)
@click.option(
    "--patch",
    "checkout",
    metavar="CHECKOUT",
    type=click.Path(path_type=Path),
    help="Print a diff of the OpInfo table in this checkout of PyTorch, for the plain findings.",
)
@options.selectors
@click.option("--job", metavar="ID", help="Use this job's results, and not the current ones.")
@job_checks.fail_on("any", *(kind.value for kind in Kind))
@format_option
@options.policy
@options.as_json
def command(
    claims: Path | None,
    checkout: Path | None,
    fail_on: list[str],
    format: str,
    as_json: bool,
    **filters: object,
) -> None:
    """Compare claims of support with results."""
    one_form(format, as_json)
    if checkout:
        if claims or fail_on or format != "text":
            raise click.UsageError("--patch does not go with --claims, --fail-on or --format.")
        _print_patch(checkout, as_json, filters)
        return
    with Client() as client:
        result = client.audit(claims, **filters)
    if as_json:
        print_json(result)
    else:
        print_report(reports.of_audit(result), format)
        for claim in result.untested[:_LISTED]:
            say(f"No result bears on {claim}.", err=format != "text")
    if any("any" in fail_on or kind in fail_on for kind in result.counts):
        raise SystemExit(1)


def _print_patch(checkout: Path, as_json: bool, filters: dict[str, object]) -> None:
    """The diff alone goes to standard output."""
    with Client() as client:
        patch = client.patch(checkout, **filters)
    if as_json:
        print_json(patch)
        return
    click.echo(patch.diff.encode(), nl=False)
    if patch.diff:
        say(f"Findings that this settles: {len(patch.settled):,}. They come from:", err=True)
        for target in dict.fromkeys(finding.target for finding in patch.settled):
            say(one_line(str(target)), err=True)
    else:
        say("There is nothing to patch.", err=True)
    for left in patch.left:
        one = left.finding
        about = f"{one.kind} {one.op}, {one.dtype} {one.direction}, {one.target.arch}"
        say(one_line(f"Left for you: {about}: {left.reason}. {one.place}"), err=True)
