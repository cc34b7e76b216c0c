"""opmatrix submit"""

import sys

import click

from opmatrix import failing, options, submitting
from opmatrix.client import Client
from opmatrix.local import service_url
from opmatrix.output import say
from opmatrix_core.jobs import JobRequest
from opmatrix_core.settings import Settings


@click.command("submit")
@submitting.job_options
@click.option("--wait", is_flag=True, help="Until it is over, and then print its results.")
@failing.options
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
                job = submitting.wait(client, job)
            except KeyboardInterrupt:
                say(f"The job goes on. To stop it: opmatrix jobs cancel {job.id}", err=True)
                raise
        submitting.report(client, job, as_json)
        cancelled = job.state == "cancelled"
        sys.exit(1 if cancelled else failing.exit_code(client, job, fail_on, baseline))
