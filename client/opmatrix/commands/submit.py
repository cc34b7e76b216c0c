"""opmatrix submit"""

import sys

import click

from opmatrix import job_checks, job_progress, options
from opmatrix.client import Client
from opmatrix.job_options import job_options
from opmatrix.local_service import service_url
from opmatrix.output import say
from opmatrix_core.jobs import JobRequest
from opmatrix_core.settings import Settings


@click.command("submit")
@job_options
@click.option("--wait", is_flag=True, help="Until it is over, and then print its results.")
@job_checks.options
@options.as_json
def command(
    request: JobRequest, wait: bool, fail_on: list[str], baseline: str | None, as_json: bool
) -> None:
    """Queue a job. By default: every op in bf16, once on each target of eager torch.

    --fail-on implies --wait. Exits 1 if it fails so, or if the job is cancelled.
    """
    with Client(service_url(Settings.from_env())) as client:
        job = client.submit(request)
        if wait or fail_on:
            try:
                job = job_progress.wait(client, job)
            except KeyboardInterrupt:
                say(f"The job goes on. To stop it: opmatrix jobs cancel {job.id}", err=True)
                raise
        job_progress.report(client, job, as_json)
        sys.exit(job_checks.exit_code(client, job, fail_on, baseline))
