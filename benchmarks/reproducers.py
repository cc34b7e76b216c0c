"""Runs the script of every shipped fault of an arch, for the installed release of torch.

    python benchmarks/reproducers.py cpu|sm_90 [--op OP...] [--dtype DTYPE...] [--worst]

Each script should show its fault. Those that do not are listed, and the exit status is then 1.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch  # each script runs in a fork of this process, and so need not import it again

from opmatrix_core import repro
from opmatrix_service.results import shipped


def scripts(arch: str, op: list[str], dtype: list[str], worst: bool) -> Iterator[tuple[str, str]]:
    for archive in shipped.holding(lambda target: target.arch == arch):
        for cell in archive:
            target = cell.target
            installed = target.backend != "torch" or target.backend_version == torch.__version__
            wanted = cell.op in (op or [cell.op]) and cell.dtype in (dtype or [cell.dtype])
            if target.arch == arch and cell.has_scripts and installed and wanted:
                for outcome in cell.outcomes_of(cell.judge().failing[: 1 if worst else None]):
                    id = cell.witness_id(outcome.family)
                    yield f"{cell.op} {cell.dtype} {cell.direction} {id}", repro.of(cell, outcome)


def run(script: str) -> tuple[str, str]:
    """What the script concluded, and the end of what it printed."""
    environment, status = dict(os.environ), repro.CANNOT_TELL
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        try:
            exec(script, {"__name__": "__main__"})
        except SystemExit as end:
            status = end.code
        os.environ.clear()
        os.environ.update(environment)
        sys.stdout.flush()
        output.seek(0)
        return repro.LAST_LINES[status], " | ".join(output.read().splitlines()[-3:-1])


def main(processes: int, **wanted: object) -> None:
    found = dict(scripts(**wanted))
    counts: Counter[str] = Counter()
    print(f"{len(found):,} scripts", flush=True)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        for name, (said, printed) in zip(found, pool.map(run, found.values()), strict=True):
            counts[said] += 1
            if said != repro.LAST_LINES[repro.WRONG]:
                print(f"{said}: {name}: {printed}", flush=True)
    print(dict(counts))
    sys.exit(set(counts) != {repro.LAST_LINES[repro.WRONG]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch")
    parser.add_argument("--op", nargs="*", default=[])
    parser.add_argument("--dtype", nargs="*", default=[])
    parser.add_argument("--worst", action="store_true", help="only the script that `ask` names")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    main(**vars(parser.parse_args()))
