"""opmatrix jobs"""

import sys
from typing import Any

import click

from opmatrix import job_progress, options
from opmatrix.client import Client
from opmatrix.output import print_json, print_table, say
from opmatrix.printing import print_job
from opmatrix_core.jobs import Job


@click.group("jobs", invoke_without_command=True)
@click.option("--active", is_flag=True, help="Only those that are not over.")
@click.option("--replays", is_flag=True, help="Also replays of single cases.")
@click.option("--commit", metavar="SHA", help="Only those of a commit, or of one that starts so.")
@click.option("--branch", metavar="NAME", help="Only those of a branch.")
@click.option("--pull-request", metavar="NUMBER", help="Only those of a pull request.")
@click.option("--limit", type=int, default=20, show_default=True, help="Jobs to show.")
@click.option("--offset", type=int, help="Jobs to skip.")
@options.as_json
@click.pass_context
def command(ctx: click.Context, /, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first, or follow or cancel one."""
    if ctx.invoked_subcommand:
        ctx.default_map = {ctx.invoked_subcommand: {"as_json": as_json}}
        return
    with Client() as client:
        jobs = client.jobs(**filters)
    if as_json:
        print_json(jobs)
    elif jobs:
        print_table(["job", "state", "tasks", "submitted", "what"], map(_row, jobs))
    else:
        say("No jobs match. Start one with `opmatrix submit` or `opmatrix run`.")


@command.command()
@click.argument("id")
@options.as_json
def show(id: str, as_json: bool) -> None:
    """A job, and its results once it is over."""
    with Client() as client:
        job_progress.report(client, client.job(id), as_json)


@command.command()
@click.argument("id")
@options.as_json
def wait(id: str, as_json: bool) -> None:
    """Until a job is over. Exits 1 if it was cancelled."""
    with Client() as client:
        job = job_progress.wait(client, client.job(id))
        job_progress.report(client, job, as_json)
    sys.exit(1 if job.state == "cancelled" else 0)


@command.command()
@click.argument("id")
@options.as_json
def cancel(id: str, as_json: bool) -> None:
    """Stop a job, and keep the results that it has so far."""
    with Client() as client:
        job = client.cancel(id)
    if as_json:
        print_json(job)
    else:
        print_job(job)


def _row(job: Job) -> list[str]:
    asked = job.request
    ops = " ".join(asked.ops[:3]) + (f" +{len(asked.ops) - 3}" if len(asked.ops) > 3 else "")
    what = [ops, *asked.dtypes, *asked.archs, "replay" if asked.only else asked.depth]
    when = f"{job.created.astimezone():%Y-%m-%d %H:%M}"
    return [job.id, job.standing, f"{job.done}/{job.total}", when, ", ".join(what)]
