"""opmatrix run"""

import click

from opmatrix import host_setup, job_checks, job_progress, options
from opmatrix.client import Client
from opmatrix.job_options import job_options
from opmatrix.local_service import service_url
from opmatrix_core.jobs import JobRequest
from opmatrix_core.settings import Settings


@click.command("run")
@job_options
@job_checks.options
@host_setup.runner_options
@options.as_json
def command(
    request: JobRequest,
    fail_on: list[str],
    baseline: str | None,
    runners: int | None,
    case_seconds: float,
    as_json: bool,
) -> None:
    """Run ops on this machine and print their verdicts. No server has to be running.

    It uses the GPU if there is one, and otherwise the CPU. After an interruption, the same command
    carries on. If `opmatrix up` is running or OPMATRIX_URL is set, the job goes there.
    """
    settings = Settings.from_env()
    url = service_url(settings)
    with Client(url, settings=settings) as client:
        if url:
            job = job_progress.wait(client, client.submit(request))
        else:
            from opmatrix import embedded, local_job

            host_setup.show_warnings()
            host_setup.stop_on_signals()
            job = local_job.run(embedded.own(settings), request, runners, case_seconds)
        job_progress.report(client, job, as_json)
        raise SystemExit(job_checks.exit_code(client, job, fail_on, baseline))
