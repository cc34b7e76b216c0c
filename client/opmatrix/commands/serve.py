"""opmatrix serve"""

from functools import partial

import click

from opmatrix import options
from opmatrix.local_service import advertised
from opmatrix_core.settings import Settings


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@options.port
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning"]),
    default="info",
    show_default=True,
    help="debug logs every request.",
)
def command(host: str, port: int, log_level: str) -> None:
    """Run the service, without workers. Beyond loopback, reads need a token too."""
    from opmatrix_service import logs, server

    settings = Settings.from_env()
    logs.configure(settings, log_level)
    server.serve(settings, host, port, partial(advertised, settings, "serve"))
