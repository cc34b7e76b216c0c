"""opmatrix scan"""

import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import click

from opmatrix import options
from opmatrix.output import print_json
from opmatrix_core.errors import OpmatrixError


@click.command("scan")
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENT...]")
@click.option("--arch", help="Also look the ops up in the matrix, for one such as sm_80 or A100.")
@options.names("--dtype", help="Judge the calls in these. By default, bf16 and fp16.")
@click.option("--steps", type=click.IntRange(1), help="Stop after this many optimizer steps.")
@click.option("--memory", type=click.IntRange(1), metavar="MIB", help="For the oracle, per call.")
@options.as_json
def command(
    script: Path,
    arguments: tuple[str, ...],
    arch: str | None,
    dtype: list[str],
    steps: int | None,
    memory: int | None,
    as_json: bool,
) -> None:
    """Run SCRIPT, and judge each distinct ATen call that it makes, forward and backward.

    Exits 0 if they are safe, 1 if one is not or nothing was judged, and 2 if the script fails.
    """
    if not find_spec("torch"):
        raise OpmatrixError("Scanning needs PyTorch. Install opmatrix where the script runs.")
    from opmatrix.scanning import scan
    from opmatrix.scanning.scripts import output_to_stderr, run_script

    found = scan(arch, dtype or ("bf16", "fp16"), memory and memory << 20)
    with output_to_stderr() if as_json else nullcontext(), found:
        finished = run_script(script, arguments, steps)
    if as_json:
        print_json(found.report)
    else:
        found.report.show()
    if not finished:
        raise OpmatrixError(f"{script} failed, so the report covers only what ran before that.")
    sys.exit(0 if found.report.safe else 1)
