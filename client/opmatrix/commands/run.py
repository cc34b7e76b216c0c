"""opmatrix run"""

import click

from opmatrix import failing, hosting, options, submitting
from opmatrix.client import Client
from opmatrix.local import service_url
from opmatrix_core.jobs import JobRequest
from opmatrix_core.settings import Settings


@click.command("run")
@submitting.job_options
@failing.options
@hosting.runner_options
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
            job = submitting.wait(client, client.submit(request))
        else:
            from opmatrix import embedded, running

            hosting.show_warnings()
            hosting.stop_on_signals()
            job = running.run(embedded.own(settings), request, runners, case_seconds)
        submitting.report(client, job, as_json)
        cancelled = job.state == "cancelled"
        raise SystemExit(1 if cancelled else failing.exit_code(client, job, fail_on, baseline))
