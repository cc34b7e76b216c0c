"""Running jobs that are queued in the embedded store, when no service is up to take them."""

from collections.abc import Sequence
from functools import partial

from opmatrix import embedded, job_progress
from opmatrix.client import Client
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.jobs import Job, JobRequest
from opmatrix_core.settings import Settings
from opmatrix_worker import devices, needs
from opmatrix_worker.host import Host


def finish(settings: Settings, jobs: Sequence[Job], runners: int | None, seconds: float) -> None:
    """`seconds` is what one case may take."""
    requests = [job.request for job in jobs]
    together = JobRequest(
        ops=sorted({op for request in requests for op in request.ops}),
        backends=sorted({name for request in requests for name in request.backends}),
        targets=sorted({key for request in requests for key in request.targets}),
    )
    chosen = needs.devices(together, devices.cards())
    counts = dict.fromkeys(chosen, runners) if runners else needs.runners(together, chosen)
    with (
        Host(settings, counts, together.backends, "", seconds) as host,
        embedded.serving(host, settings) as url,
        Client(url, None, settings) as client,
    ):
        stranded = []
        for job in jobs:
            host.work(job.id)
            try:
                job_progress.wait(client, job, partial(_give_up_if_waiting, host))
            except _Stranded:
                stranded.append(client.cancel(job.id))
    if stranded:
        raise OpmatrixError(
            f"Cancelled {len(stranded)} of {len(jobs)} jobs: this machine is not their host, or no"
            " longer has their target. With --no-wait they stay queued for a worker that does."
        )


class _Stranded(Exception):
    """No other worker is coming, so the job would wait for ever."""


def _give_up_if_waiting(host: Host, job: Job) -> None:
    host.check()
    if job.state == "waiting":
        raise _Stranded
