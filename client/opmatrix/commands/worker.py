"""opmatrix worker"""

import contextlib
import logging

import click

from opmatrix import hosting
from opmatrix.local import service_url
from opmatrix_core.settings import DEFAULT_PORT, Settings

log = logging.getLogger("opmatrix_worker")


@click.command("worker")
@hosting.device_options
@hosting.runner_options
@click.option("--name", default="", metavar="HOST", help="This host's name in the fleet.")
def command(
    devices: list[str], backends: list[str], runners: int | None, case_seconds: float, name: str
) -> None:
    """Serve this host's cards and CPU to the service at OPMATRIX_URL.

    It needs a worker's OPMATRIX_TOKEN, and the service's OPMATRIX_BROKER_URL. SIGTERM and Ctrl-C
    hand its work back.
    """
    from opmatrix_service import logs
    from opmatrix_worker import sizing
    from opmatrix_worker.devices import named
    from opmatrix_worker.host import Host
    from opmatrix_worker.service import Service

    settings = Settings.from_env()
    logs.configure(settings)
    log.setLevel(logging.INFO)
    hosting.stop_on_signals()
    url = service_url(settings) or f"http://127.0.0.1:{DEFAULT_PORT}"
    service = Service(url, settings)
    if not (service.local or settings.broker_url):
        log.warning("OPMATRIX_BROKER_URL is not set, so new work is only noticed at a heartbeat.")
    host = Host(settings, sizing.runners(named(devices), runners), backends, name, case_seconds)
    with contextlib.suppress(KeyboardInterrupt), host:
        host.join(service)
        host.work()
        for worker in host.workers:
            log.info("ready", extra={"facts": {"worker": worker.id, "device": str(worker.pool)}})
        host.wait()
