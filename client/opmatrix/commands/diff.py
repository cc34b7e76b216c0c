"""opmatrix diff"""

import click

from opmatrix import job_checks, options
from opmatrix.client import Client
from opmatrix.output import print_json, say
from opmatrix.report_formats import format_option, one_form, print_report
from opmatrix_core import reports
from opmatrix_core.diff import BASELINE
from opmatrix_core.errors import NotFound


@click.command("diff")
@click.argument("a")
@click.argument("b")
@options.selectors
@job_checks.fail_on(*job_checks.CHANGES)
@format_option
@options.policy
@options.as_json
def command(
    a: str, b: str, fail_on: list[str], format: str, as_json: bool, **filters: object
) -> None:
    """Show what changed from A to B, worst first.

    A side is a job's id, a commit, an arch, a library version, `main`, or pairs such as
    arch=sm_90,version=2.13. A can also be `baseline`: the main line as it stood before B ran.
    """
    one_form(format, as_json)
    with Client() as client:
        result = client.diff(a, b, shipped=not fail_on, **filters)
    if fail_on and not (result.compared or result.other_judge) and a != BASELINE:
        raise NotFound(f'"{a}" and "{b}" have no cell in common, so nothing could fail.')
    if as_json:
        print_json(result)
    else:
        print_report(reports.of_diff(result), format)
    if fail_on and not result.compared:
        say(f"Nothing could be checked. {reports.extent(result)}", err=True)
        raise SystemExit(1)
    if any(kind in fail_on for kind in result.counts):
        raise SystemExit(1)
