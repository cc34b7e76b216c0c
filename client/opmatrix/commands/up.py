"""opmatrix up"""

import contextlib

import click

from opmatrix import host_setup, options
from opmatrix.local_service import advertised, running_url
from opmatrix.output import say
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.settings import Settings


@click.command("up")
@options.port
@host_setup.device_options
@host_setup.runner_options
def command(
    port: int, devices: list[str], backends: list[str], runners: int | None, case_seconds: float
) -> None:
    """Run the service on loopback, and a worker for each card and for the CPU.

    Other commands with the same OPMATRIX_HOME need no URL or token. Ctrl-C stops it, and
    unfinished jobs go on at the next start.
    """
    from opmatrix import embedded
    from opmatrix_worker import sizing
    from opmatrix_worker.devices import named
    from opmatrix_worker.host import Host

    settings = Settings.from_env()
    if url := running_url(settings, "up"):
        raise OpmatrixError(f"opmatrix is already up, at {url}. Use that one, or stop it first.")
    host_setup.show_warnings()
    host_setup.stop_on_signals()
    host = Host(settings, sizing.runners(named(devices), runners), backends, "", case_seconds)
    with (
        contextlib.suppress(KeyboardInterrupt),
        host,
        embedded.serving(host, settings, port, lasting=True) as url,
        advertised(settings, "up", url),
    ):
        host.work()
        for node in host.nodes:
            say(str(node))
        say("To submit jobs from the dashboard, open the link that `opmatrix signin` prints.")
        say(f"opmatrix is up at {url}. Ctrl-C stops it.")
        host.wait()
