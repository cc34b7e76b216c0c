"""Runs the shipped results of an old judge again, as far as this machine has their targets.

    python benchmarks/remeasure.py cpu|cuda FOLDER [--backend NAME...] [--case-timeout SECONDS]

Each job is exported to the folder as soon as it is over, for `ship.py`. Results that the folder
already holds are not run again, so the work can be spread over several sittings. Those that ran out
of memory or time are, and they then have the card nearly to themselves. Run nothing else on the
machine meanwhile, because a case that waits too long for a core is lost as if it had hung.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opmatrix import Client
from opmatrix.local_service import running_url
from opmatrix_core import judges, lineage
from opmatrix_core.cells import Cell
from opmatrix_core.nouns import Evidence, Target
from opmatrix_core.outcomes import HUNG, shortage
from opmatrix_core.settings import Settings
from opmatrix_service.results import archive, shipped

Place = tuple[str, ...]
Work = dict[tuple[str, str], dict[Place, set[str]]]  # by dtype and depth, the ops of each place


def place(target: Target) -> Place:
    return *lineage.line(target), target.backend_version


def needs(target: Target) -> str:
    return "cpu" if target.evidence is Evidence.COMPILED else target.device


def finished(export: Path) -> set[tuple[Place, str, str]]:
    tasks, again = set(), set()
    for cell in archive.Archive(export):
        tasks.add(task := (place(cell.target), cell.dtype, cell.op))
        if is_due(cell):
            again.add(task)
    return tasks - again


def is_due(cell: Cell) -> bool:
    lacking = any(shortage(outcome.reason) for outcome in cell.outcomes)
    return lacking or judges.is_old(cell.provenance.judge)


def waiting(device: str, folder: Path) -> dict[tuple[str, bool], Work]:
    """By backend, since each takes its own share of a card's memory.

    Ops that hang are apart too, because a kernel that spins slows every other runner on its card.
    """
    done = {task for file in folder.glob("*.opmatrix") for task in finished(file)}
    hangs: dict[tuple[str, str, str, Place, str], bool] = defaultdict(bool)
    for file in shipped.FOLDER.glob("*.opmatrix"):
        for cell in archive.Archive(file):
            target, origin = cell.target, cell.provenance
            due = is_due(cell) and (place(target), cell.dtype, cell.op) not in done
            if due and needs(target) == device:
                task = target.backend, cell.dtype, origin.depth, place(target), cell.op
                hangs[task] |= device == "cuda" and any(HUNG in x.crash for x in cell.outcomes)
    work: dict[tuple[str, bool], Work] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    for (backend, dtype, depth, where, op), hung in sorted(hangs.items()):
        work[backend, hung][dtype, depth][where].add(op)
    return work


@contextmanager
def served(*options: str) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as home:
        os.environ["OPMATRIX_HOME"] = home
        command = [sys.executable, "-m", "opmatrix", "up", "--port", "0", *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as up:
            try:
                while up.poll() is None:
                    time.sleep(0.25)
                    if url := running_url(Settings.from_env(), "up"):
                        client = Client(url, Path(home, "token").read_text().strip())
                        if any(worker.targets for worker in client.fleet().workers):
                            break
                else:
                    sys.exit("`opmatrix up` did not start.")
                yield client
            finally:
                up.send_signal(signal.SIGINT)


def recall_faults(client: Client, backend: str, device: str) -> None:
    """The service tries a fault's own cases again, which a new judge's search may not draw."""
    files = shipped.holding(lambda target: (target.backend, needs(target)) == (backend, device))
    with tempfile.NamedTemporaryFile() as known:
        archive.write(known, (c for file in files for c in file if c.judge().verdict.faulty))
        known.flush()
        client.import_(known.name)


def run(client: Client, work: Work, folder: Path) -> None:
    offered = {place(x): x.key for worker in client.fleet().workers for x in worker.targets}
    jobs = []
    for (dtype, depth), places in work.items():
        alike = defaultdict(list)
        for where in places.keys() & offered.keys():
            alike[tuple(sorted(places[where]))].append(offered[where])
        for ops, targets in alike.items():
            asked = {"ops": ops, "dtypes": [dtype], "depth": depth, "targets": targets}
            jobs.append(client.submit(**asked, priority=-len(jobs)))
    for job in jobs:
        job = client.wait(job.id)
        client.export(folder / f"{job.id}.opmatrix", job=job.id, anonymous=True)
        what = f"{job.targets[0].backend} {job.request.dtypes[0]}, {job.total:,} tasks"
        seconds = (job.ended - job.started).total_seconds()
        print(f"{what}: {job.standing} in {seconds:.0f} s", flush=True)


def main(device: str, folder: Path, backend: list[str], case_timeout: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    work = waiting(device, folder)
    for name in backend or sorted({name for name, _ in work}):
        for hangs, seconds in ((False, case_timeout), (True, case_timeout / 3)):
            if (name, hangs) in work:
                options = "--device", device, "--backend", name, "--case-timeout", str(seconds)
                with served(*options) as client:
                    recall_faults(client, name, device)
                    run(client, work[name, hangs], folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", nargs="*", default=[], help="in this order")
    parser.add_argument("--case-timeout", type=float, default=180)
    main(**vars(parser.parse_args()))
