"""`--fail-on`: when a finished job should fail the build."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from opmatrix.options import F, together
from opmatrix.output import say
from opmatrix_core.nouns import Verdict

if TYPE_CHECKING:
    from opmatrix.client import Client
    from opmatrix_core.jobs import Job

CHANGES = ("regression", "found", "grew")
VERDICTS = ("crashed", "wrong", "limited", "unsupported", "inconclusive")


def fail_on(*choices: str) -> Callable[[F], F]:
    """The option, for a command that can fail on any of `choices`."""

    def check(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
        choice = click.Choice(choices, case_sensitive=False)
        parts = (part.strip() for value in values for part in value.split(","))
        return [choice.convert(part, option, ctx) for part in parts]

    help = f"Exit 1 on any of: {', '.join(choices)}."
    return click.option("--fail-on", multiple=True, callback=check, metavar="KIND", help=help)


options: Callable[[Any], Any] = together(
    fail_on(*CHANGES, "fault", *VERDICTS),
    click.option(
        "--baseline",
        metavar="SIDE",
        help="What --fail-on compares with, as in `opmatrix diff`. By default, the main line.",
    ),
)


def exit_code(
    client: "Client", job: "Job", fail_on: Sequence[str] = (), baseline: str | None = None
) -> int:
    """Says why on stderr, which leaves stdout to the results."""
    if job.state == "cancelled":
        return 1
    found = reasons(client, job, fail_on, baseline)
    for reason in found:
        say(reason, err=True)
    return int(bool(found))


def reasons(
    client: "Client", job: "Job", fail_on: Sequence[str], baseline: str | None = None
) -> list[str]:
    """Why the job fails its check. None if it passes."""
    found = []
    if fail_on and (job.abandoned or job.state != "finished" or not job.total):
        found.append("The job did not get a result for every op.")
    if changes := set(fail_on) & set(CHANGES):
        found += _changes(client, job, changes, baseline)
    if verdicts := set(fail_on) - set(CHANGES):
        found += _verdicts(client, job, verdicts)
    return found


def _changes(client: "Client", job: "Job", kinds: set[str], baseline: str | None) -> list[str]:
    from opmatrix_core.diff import BASELINE
    from opmatrix_core.errors import NotFound
    from opmatrix_core.reports import extent

    result = client.diff(baseline or BASELINE, f"job={job.id}", shipped=False, like_for_like=True)
    unchecked = []
    if not (result.compared or result.other_judge) and baseline:
        raise NotFound(f'The baseline "{baseline}" has no result for these ops and archs.')
    if not result.compared:
        unchecked.append(
            f"There is no baseline for any cell, so nothing could be checked. {extent(result)}"
            " Run these ops on the main line with this opmatrix, or import its export."
        )
    elif left := result.only_in_b + result.other_judge:
        count = f"{left:,} of {left + result.compared:,} cells"
        judge = " by the same judge" if result.other_judge else ""
        say(f"{count} have no baseline{judge} yet, so they cannot regress.", err=True)
    return unchecked + [
        f"{c.kind}: {c.op}, {c.dtype} {c.direction}, {c.after.target.arch}. {c.detail}"
        for c in result.changes
        if c.kind in kinds
    ]


def _verdicts(client: "Client", job: "Job", wanted: set[str]) -> list[str]:
    from opmatrix_core.judges import is_old

    if "fault" in wanted:
        wanted |= {verdict for verdict in Verdict if verdict.faulty}
    found = [(cell.judge(), cell.provenance.judge) for cell in client.cells(job=job.id)]
    counts = Counter(
        (said.verdict, f", by the old judge {judge}" if is_old(judge) else "")
        for said, judge in found
        if said.verdict in wanted and not said.no_gradient
    )
    return [f"Cells that are {verdict}{by}: {count:,}." for (verdict, by), count in counts.items()]
