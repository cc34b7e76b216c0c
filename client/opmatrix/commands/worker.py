"""opmatrix worker"""

import contextlib
import logging
import signal
from dataclasses import replace

import click

from opmatrix import host_setup
from opmatrix.local_service import listening_url
from opmatrix_core.settings import Settings

log = logging.getLogger("opmatrix_worker")


@click.command("worker")
@host_setup.device_options
@host_setup.runner_options
@click.option("--name", default="", metavar="HOST", help="This host's name in the fleet.")
def command(
    devices: list[str], backends: list[str], runners: int | None, case_seconds: float, name: str
) -> None:
    """Serve this host's cards and CPU to the service at OPMATRIX_URL.

    It needs a worker's OPMATRIX_TOKEN, and the service's OPMATRIX_BROKER_URL if that has one.
    SIGTERM or Ctrl-C lets the running shards finish. SIGQUIT or a second Ctrl-C hands them back.
    """
    from opmatrix_service import logs
    from opmatrix_worker import sizing
    from opmatrix_worker.devices import named
    from opmatrix_worker.host import Host

    settings = Settings.from_env()
    logs.configure(settings)
    log.setLevel(logging.INFO)
    host_setup.stop_on_signals()
    url = listening_url(settings)
    host = Host(settings, sizing.runners(named(devices), runners), backends, name, case_seconds)

    def shut_down(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        log.info("warm shutdown: finishing the running shards. Ctrl-C again hands them back.")
        host.shut_down()

    with contextlib.suppress(KeyboardInterrupt), host:
        host.join(replace(settings, url=url))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, shut_down)
        host.work()
        for node in host.nodes:
            log.info("ready", extra={"facts": {"worker": node.id, "device": str(node)}})
        host.wait()
