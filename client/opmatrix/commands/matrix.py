"""opmatrix matrix"""

from pathlib import Path
from typing import Any

import click

from opmatrix import options, report_formats
from opmatrix.api.base import build
from opmatrix.client import Client
from opmatrix.output import print_json, say
from opmatrix.printing import print_matrix, print_omissions
from opmatrix_core import spelling
from opmatrix_core.answers import arch_title, find_out
from opmatrix_core.cells import Cell
from opmatrix_core.matrix import LARGEST_PAGE, Matrix, MatrixQuery
from opmatrix_core.nouns import Verdict
from opmatrix_core.policy import DEFAULT


class _Unpaged(Client):
    """Goes through every page of the matrix."""

    def matrix(self, **filters: Any) -> Matrix:
        pages = [Client.matrix(self, **page) for page in self._pages(filters)]
        rows = [row for page in pages for row in page.rows]
        return pages[0].model_copy(update={"rows": rows, "limit": len(pages) * LARGEST_PAGE})

    def matrix_cells(self, **filters: Any) -> list[Cell]:
        return [cell for page in self._pages(filters) for cell in Client.matrix_cells(self, **page)]

    def _pages(self, filters: dict[str, Any]) -> list[dict[str, Any]]:
        first = Client.matrix(self, **filters | {"limit": 1})
        offsets = range(first.offset, max(first.total, first.offset + 1), LARGEST_PAGE)
        return [filters | {"limit": LARGEST_PAGE, "offset": offset} for offset in offsets]


@click.command("matrix")
@options.selectors
@click.option("--backward", "direction", flag_value="backward", help="Only gradients.")
@click.option("--forward", "direction", flag_value="forward", help="Only the ops themselves.")
@options.names("--verdict", help=f"Ops with such a cell: {', '.join(Verdict)}.")
@click.option("--search", metavar="TEXT", help="Part of a name, a glob, or such as F.gelu.")
@click.option("--hide-extreme", is_flag=True, help="Leave out faults that need extreme inputs.")
@click.option("--job", metavar="ID", help="That job's results, in place of the current ones.")
@click.option("--shipped/--own", default=None, help="By default, shipped where you have none.")
@options.policy
@click.option("--limit", type=int, help="Ops to show. Default: 100 in a table, and otherwise all.")
@click.option("--offset", type=int, help="Ops to skip.")
@click.option(
    "--html",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write a static copy of the pages there, to publish.",
)
@report_formats.format_option
@options.as_json
def command(html: Path | None, format: str, as_json: bool, **filters: Any) -> None:
    """Verdicts by op and target, the most harmful faults first."""
    for_tools = format != "text"
    if sum((for_tools, as_json, bool(html))) > 1:
        raise click.UsageError("Choose one of --json, --format and --html.")
    whole = filters["limit"] is None and (for_tools or as_json or html)
    with _Unpaged() if whole else Client() as client:
        if html:
            from opmatrix_service.pages.publishing import publish

            say(f"Wrote {publish(html, client, filters)}")
        elif for_tools:
            from opmatrix_core import reports

            policy = spelling.policy(filters["policy"] or DEFAULT.name)
            report = reports.of_cells(client.matrix_cells(**filters), policy)
            print_omissions(Client.matrix(client, **filters | {"limit": 1}), err=True)
            report_formats.print_report(report, format)
        elif as_json:
            print_json(client.matrix(**filters))
        else:
            _print(client, build(MatrixQuery, **filters))


def _print(client: Client, query: MatrixQuery) -> None:
    found = client.matrix(**query.model_dump())
    for arch in found.untested:
        say(f"untested   Nothing that matches has run on {arch_title(arch)}.")
        say(f"  Find out, on a host that has it: {find_out(query, arch)}\n")
    if found.untested and not found.targets:
        found = client.matrix(**query.elsewhere().model_dump())
        if not found.total:
            return
        say("Known on other targets, which is a hint and no verdict:\n")
    print_matrix(found)
