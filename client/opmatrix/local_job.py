"""One job on this machine: start what it needs, submit it or take it up again, and wait."""

import contextlib
from pathlib import Path

from opmatrix import embedded, job_progress
from opmatrix.client import Client
from opmatrix.output import say
from opmatrix_core.errors import NotFound, OpmatrixError
from opmatrix_core.jobs import Job, JobRequest
from opmatrix_core.nouns import digest
from opmatrix_core.settings import Settings
from opmatrix_worker import devices, needs
from opmatrix_worker.host import Host, NoDevice


def run(settings: Settings, typed: JobRequest, runners: int | None, case_seconds: float) -> Job:
    """Runs the job here. If the cards prove unusable, as with CPU-only PyTorch, it uses the CPU."""
    request = needs.spelt(typed)
    chosen = needs.devices(request, [] if request.archs == ["cpu"] else devices.cards())
    while True:
        counts = dict.fromkeys(chosen, runners) if runners else needs.runners(request, chosen)
        try:
            with (
                Host(settings, counts, request.backends, case_seconds=case_seconds) as host,
                embedded.serving(host, settings) as url,
                Client(url, None, settings) as client,
            ):
                return _see_through(client, host, needs.pinned(request, host.offers()))
        except NoDevice as error:
            if request.archs or devices.CPU in chosen:
                raise
            say(f"{error} Running on the CPU.", err=True)
            chosen = [devices.CPU]


def _see_through(client: Client, host: Host, request: JobRequest) -> Job:
    note = client.settings.home / "unfinished" / digest(request.model_dump_json())
    build = digest(" ".join(sorted(f"{offer.build} {offer.judge}" for offer in host.offers())))
    job = _resume(client, note, build) or _submit(client, request, note, build)
    host.work(job.id)
    try:
        job = job_progress.wait(client, job, lambda now: _check(client, host, now))
    except KeyboardInterrupt:
        say(f"Stopping. The same command takes job {job.id} up again.", err=True)
        raise
    note.unlink(missing_ok=True)
    return job


def _resume(client: Client, note: Path, build: str) -> Job | None:
    with contextlib.suppress(FileNotFoundError, NotFound):
        name, _, its_build = note.read_text().partition(" ")
        job = client.job(name)
        if not job.over and its_build != build:
            say(f"Starting afresh, since the build has changed since job {job.id}.", err=True)
            client.cancel(job.id)
        elif not job.over:
            say(f"Resuming job {job.id}: {job.done:,} of {job.total:,} tasks are done.", err=True)
            return job
    return None


def _submit(client: Client, request: JobRequest, note: Path, build: str) -> Job:
    job = client.submit(request)
    note.parent.mkdir(exist_ok=True)
    note.write_text(f"{job.id} {build}")
    return job


def _check(client: Client, host: Host, job: Job) -> None:
    """No other worker is coming, so a job that waits for one would wait for ever."""
    host.check()
    if job.state != "waiting":
        return
    ours = [w for w in client.fleet().workers if w.id in {node.id for node in host.nodes}]
    for worker in ours:
        if worker.quarantine:
            raise OpmatrixError(
                f"{worker.device} is quarantined: {worker.quarantine}. Once `opmatrix probe`"
                f" passes, run `opmatrix workers --readmit {worker.id}`."
            )
    if set(job.targets) - {target for worker in ours for target in worker.targets}:
        raise OpmatrixError("A library or the driver has changed during the job. Run it again.")
