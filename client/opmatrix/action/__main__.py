"""python -m opmatrix.action"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import httpx

from opmatrix import job_checks
from opmatrix.action import comments, github
from opmatrix.client import Client
from opmatrix.output import one_line, say
from opmatrix_core import reports
from opmatrix_core.diff import BASELINE, Diff, Kind
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.jobs import Job, Labels

_SCRIPTS = 50
# These would send the job to a fleet, whose workers do not have the build under test.
_ELSEWHERE = ("OPMATRIX_URL", "OPMATRIX_DATABASE_URL", "OPMATRIX_BROKER_URL")


def _folder(context: click.Context, option: click.Parameter, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise click.BadParameter("it may hold letters, digits, dots, hyphens and underscores")
    return Path(".opmatrix", name)


named = click.option("--name", "folder", required=True, callback=_folder)


@click.group()
def main() -> None:
    """The steps of the GitHub Action."""


@main.command()
@named
@click.option("--ops", "op", default="")
@click.option("--suite", "backend", default="")
@click.option("--dtypes", "dtype", default="")
@click.option("--arch", default="")
@click.option("--depth", default="")
@job_checks.fail_on(*job_checks.CHANGES, "fault", *job_checks.VERDICTS)
def check(folder: Path, fail_on: list[str], **selectors: str) -> None:
    """Run the ops. A later step fails the job, once the results have been kept."""
    run = github.Run.current()
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in (*folder.glob("*.py"), *folder.glob("results.opmatrix")):
        earlier.unlink()
    with TemporaryDirectory() as home:
        os.environ.update({"OPMATRIX_HOME": home} | dict.fromkeys(_ELSEWHERE, ""))
        try:
            text, details, failed = _checked(folder, run, selectors, fail_on)
        except OpmatrixError as error:
            text, details, failed = comments.of_error(folder.name, str(error)), "", True
    (folder / "comment.md").write_text(text, encoding="utf-8")
    github.append("GITHUB_STEP_SUMMARY", f"{text}\n{details}")
    github.append("GITHUB_OUTPUT", f"failed={str(failed).lower()}\n")
    click.echo(text.encode())


def _checked(
    folder: Path, run: github.Run, selectors: dict[str, str], fail_on: list[str]
) -> tuple[str, str, bool]:
    """The comment, every cell's verdict, and whether the check fails."""
    baseline, results = folder / "baseline.opmatrix", folder / "results.opmatrix"
    with Client() as client:
        try:
            client.import_(baseline)
        except OpmatrixError as error:
            say(f"There is no baseline. {error}")
        job = Job.model_validate_json(_opmatrix("run", *_options(selectors, run.labels), "--json"))
        diff = client.diff(BASELINE, f"job={job.id}", shipped=False, like_for_like=True)
        if run.labels.mainline and not diff.compared:  # this run is the first baseline
            fail_on = [kind for kind in fail_on if kind not in job_checks.CHANGES]
        reasons = job_checks.reasons(client, job, fail_on)
        scripts = _write_scripts(client, diff, folder)
        verdicts = reports.render(reports.of_cells(client.cells(job=job.id)), "markdown")
        if run.labels.mainline:
            _opmatrix("prune", "--days", "0")
        client.export(results)
    if run.labels.mainline:
        shutil.copyfile(results, baseline)
        github.append("GITHUB_OUTPUT", "baseline=true\n")
    return comments.of_diff(folder.name, run.id, diff, reasons, scripts), verdicts, bool(reasons)


def _options(selectors: dict[str, str], labels: Labels) -> list[str]:
    listed = {name: ",".join(text.split("\n")).strip(", \r") for name, text in selectors.items()}
    given = listed | labels.model_dump()
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]


def _opmatrix(*arguments: str) -> str:
    """Its progress goes to the log as it comes, and its refusal is raised."""
    command = [sys.executable, "-P", "-m", "opmatrix", *arguments]
    with TemporaryDirectory() as scratch, open(Path(scratch, "out"), "w+", encoding="utf-8") as out:
        last = ""
        with subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True) as process:
            for last in process.stderr or ():
                say(last.rstrip(), err=True)
        if process.returncode:
            raise OpmatrixError(last.removeprefix("Error: ").strip()[:2000])
        out.seek(0)
        return out.read()


def _write_scripts(client: Client, diff: Diff, folder: Path) -> list[str]:
    written = []
    faults = (c for c in diff.changes if c.repro and c.kind in (Kind.REGRESSION, Kind.FOUND))
    for change in list(faults)[:_SCRIPTS]:
        with suppress(OpmatrixError):  # a compile probe has none
            (folder / f"{change.repro}.py").write_text(client.repro(change.repro), encoding="utf-8")
            written.append(change.repro)
    return written


@main.command()
@named
def comment(folder: Path) -> None:
    """Put what `check` wrote on the pull request, if there is one."""
    if number := github.Run.current().labels.pull_request:
        try:
            github.comment(number, (folder / "comment.md").read_text(encoding="utf-8"))
        except httpx.HTTPError as error:
            # A fork's token cannot write, and that says nothing of the code.
            why = "It needs the permission pull-requests: write. The job's summary has the text."
            say(f"::warning title=opmatrix::No comment was made. {why} {one_line(str(error))}")


if __name__ == "__main__":
    main()
