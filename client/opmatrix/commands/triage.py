"""opmatrix triage"""

import shlex
import sys
from datetime import datetime
from typing import Any

import click

from opmatrix import host_setup, job_progress, options
from opmatrix.client import Client
from opmatrix.local_service import service_url
from opmatrix.output import coloured, one_line, print_json, print_table, say
from opmatrix_core.jobs import Job
from opmatrix_core.phrases import counted
from opmatrix_core.settings import Settings
from opmatrix_core.triage.classes import Class
from opmatrix_core.triage.groups import Group, Triage
from opmatrix_core.triage.requests import Scope

scope_options = options.together(
    click.option("--job", metavar="ID", help="One job or upload, in place of the main line."),
    click.option("--commit", metavar="SHA", help="Every run of a commit."),
    click.option("--pull-request", metavar="NUMBER", help="A pull request's latest commit."),
    click.option("--baseline", metavar="ID", help="A job or a commit. By default, the main line."),
    options.as_json,
)
group_options = options.together(click.argument("id"), scope_options)
run_options = options.together(
    click.option("--no-wait", is_flag=True, help="Only queue the jobs."), host_setup.runner_options
)

# Past this many, the text counts the groups that are left.
LISTED = 40


@click.group("triage", invoke_without_command=True)
@scope_options
@click.option("--format", type=click.Choice(["text", "markdown"]), default="text")
@click.option(
    "--check", is_flag=True, help="Exit 1 unless all has run and nothing needs attention."
)
@click.pass_context
def command(ctx: click.Context, /, as_json: bool, format: str, check: bool, **scope: Any) -> None:
    """Failures grouped by cause, each with a class and the evidence for it."""
    if ctx.invoked_subcommand:
        given = {name: value for name, value in scope.items() if value}
        ctx.default_map = {ctx.invoked_subcommand: {"as_json": as_json, **given}}
        return
    with Client() as client:
        triage = client.triage(**scope)
    if as_json:
        print_json(triage)
    elif format == "markdown":
        from opmatrix_core.triage.markdown import markdown

        click.echo(markdown(triage).encode(), nl=False)
    else:
        _print_triage(triage, scope)
    sys.exit(int(check and not triage.clear))


@command.command()
@group_options
def show(id: str, as_json: bool, **scope: Any) -> None:
    """A group, with every failure in it."""
    with Client() as client:
        group = client.group(id, **scope)
    _report(group, as_json)
    if not as_json:
        say(f"\n{group.detail}\n" if group.detail else "")
        rows = (
            [m.kind, m.place.subject, m.place.target, m.place.host, m.place.job, m.repro]
            for m in group.members
        )
        print_table(["class", "what", "where", "host", "job", "repro"], rows)


@command.command()
@group_options
@click.argument("text", metavar="ISSUE")
def link(**given: Any) -> None:
    """Mark a group as known, with an issue's URL or name."""
    _act("link", **given)


@command.command()
@group_options
def unlink(**given: Any) -> None:
    """Take a group's issue away."""
    _act("unlink", **given)


@command.command()
@group_options
@click.argument("text")
def note(**given: Any) -> None:
    """Add a note to a group."""
    _act("note", **given)


@command.command()
@group_options
@click.option("--until", type=click.DateTime(["%Y-%m-%d"]), required=True, help="Its last day.")
@click.option("--reason", "text", default="", help="Kept as a note.")
def mute(until: datetime, **given: Any) -> None:
    """Set a group aside until a date, or until its failure changes."""
    _act("mute", until=until.date(), **given)


@command.command()
@group_options
def unmute(**given: Any) -> None:
    """End a mute."""
    _act("unmute", **given)


@command.command()
@group_options
@click.option("--times", type=int, default=10, show_default=True, help="Runs on each host.")
@run_options
def replay(id: str, times: int, as_json: bool, **given: Any) -> None:
    """Run the failing cases again with the same inputs, to see whether they are flaky.

    Each runs on its own host, and on one other if there is one.
    """
    scope = _scope(given)
    with _client() as client:
        if _see_through(client, client.replay(id, times, **scope), as_json, **given):
            _report(client.group(id, **scope), as_json)


@command.command()
@group_options
@run_options
def rerun(id: str, as_json: bool, **given: Any) -> None:
    """Run a group's ops again in full, and triage the new results."""
    scope = _scope(given)
    with _client() as client:
        jobs = client.rerun(id, **scope)
        if not _see_through(client, jobs, as_json, **given):
            return
        found = [client.triage(job=job.id, baseline=scope["baseline"]) for job in jobs]
    if as_json:
        print_json(found)
        return
    for job, triage in zip(jobs, found, strict=True):
        _print_triage(triage, {"job": job.id, "baseline": scope["baseline"]})


def _scope(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given.pop(name) for name in Scope.model_fields}


def _client() -> Client:
    return Client(service_url(Settings.from_env()))


def _see_through(
    client: Client,
    jobs: list[Job],
    as_json: bool,
    no_wait: bool,
    runners: int | None,
    case_seconds: float,
) -> bool:
    """Whether it waited. With no service to take the jobs, they run here."""
    count = counted(len(jobs), "job")
    if no_wait and as_json:
        print_json(jobs)
    elif no_wait:
        say(f"Queued {count}. `opmatrix triage` shows the results as they come.")
    elif client.url:
        say(f"Waiting for {count}.", err=True)
        for job in jobs:
            job_progress.wait(client, job)
    else:
        from opmatrix import embedded, queued_jobs

        say(f"Running {count} on this machine.", err=True)
        host_setup.show_warnings()
        host_setup.stop_on_signals()
        queued_jobs.finish(embedded.own(client.settings), jobs, runners, case_seconds)
    return not no_wait


def _act(kind: str, id: str, as_json: bool, **fields: Any) -> None:
    with Client() as client:
        _report(client.act(id, kind, **fields), as_json)


def _report(group: Group, as_json: bool) -> None:
    if as_json:
        print_json(group)
    else:
        _print_group(group, group.evidence)


def _print_triage(triage: Triage, scope: dict[str, Any]) -> None:
    if not (triage.checked or triage.groups or triage.unfinished):
        say(f"There are no results of {triage.scope} to triage.")
        say("Get some with `opmatrix run` or `opmatrix import-junit`; or see --job and --commit.")
        return
    say(f"{triage.headline} {triage.basis}")
    if not triage.groups:
        return
    say(f"Causes: {triage.tally}.")
    for group in triage.groups[:LISTED]:
        say()
        _print_group(group, group.gist)
    if len(triage.groups) > LISTED:
        say(f"\n{len(triage.groups) - LISTED:,} more, none of them more urgent: see --json.")
    given = (f" --{k.replace('_', '-')} {shlex.quote(v)}" for k, v in scope.items() if v)
    say(f"\nNext: opmatrix triage show|replay|rerun|link|note|mute ID{''.join(given)}")


def _print_group(group: Group, evidence: list[str]) -> None:
    tones = {Class.NEW: "wrong", Class.FIXED: "valid"}
    kind = coloured(group.kind, tones.get(group.kind, "limited" if group.open else ""))
    click.echo(f"{kind}   {one_line(group.title)[:200]}   [{group.id}]")
    lines = [f"{group.extent}: {group.examples}", group.symptom[:400], *evidence]
    lines += ["Replays are under way."] if group.replaying else []
    lines += [f"Muted until {group.muted_until}."] if group.muted_until else []
    lines += [f"Note: {note.text}" for note in group.notes]
    for line in filter(None, lines):
        say(f"  {one_line(line)}")
