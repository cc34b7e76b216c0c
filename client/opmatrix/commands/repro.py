"""opmatrix repro"""

from pathlib import Path

import click

from opmatrix import options
from opmatrix.client import Client
from opmatrix.output import print_json, say
from opmatrix_core.errors import OpmatrixError


@click.command("repro")
@click.argument("id")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the script to this file, and not to standard output.",
)
@options.as_json
def command(id: str, output: Path | None, as_json: bool) -> None:
    """Write a script that shows a fault, and needs only torch.

    ID is the one that `ask` prints. The script exits with 1 while the fault is there.
    """
    with Client() as client:
        script = client.repro(id)
    if output:
        try:
            output.write_text(script, encoding="utf-8")
        except OSError as error:
            raise OpmatrixError(f"Cannot write {output}: {error.strerror}.") from None
    if as_json:
        print_json({"id": id, "script": script})
    elif output:
        say(f"Wrote {output}. Run it with python.")
    else:
        click.echo(script, nl=False)
