"""opmatrix signin"""

import click

from opmatrix import options
from opmatrix.client import Client
from opmatrix.local_service import listening_url
from opmatrix.output import print_json, say


@click.command("signin")
@options.as_json
def command(as_json: bool) -> None:
    """Print a link that signs one browser in to the dashboard, once."""
    with Client() as client:
        link = client.sign_in()
        address = listening_url(client.settings)
    if as_json:
        print_json({"url": address + link.path, "seconds": link.seconds})
    else:
        say(address + link.path)
        say(f"It works once, within {link.seconds / 60:g} minutes.", err=True)
