"""opmatrix workers"""

import click

from opmatrix import options
from opmatrix.client import Client
from opmatrix.output import one_line, print_json, print_table, say
from opmatrix_core.jobs import OPEN_JOBS, by_wait
from opmatrix_core.phrases import counted
from opmatrix_core.protocol import Fleet, Worker


@click.command("workers")
@click.option("--readmit", metavar="ID", help="End that worker's quarantine.")
@click.option("--targets", is_flag=True, help="Also list every target, with its key.")
@options.as_json
def command(readmit: str | None, targets: bool, as_json: bool) -> None:
    """The fleet's devices, and the work that waits for them."""
    with Client() as client:
        fleet = client.readmit(readmit) if readmit else client.fleet()
        jobs = [] if as_json else client.jobs(active=True, replays=True, limit=OPEN_JOBS + 1)
    if as_json:
        print_json(fleet)
        return
    if fleet.workers:
        _print_fleet(fleet, targets)
    else:
        say("No worker has registered. Start one with `opmatrix up` or `opmatrix worker`.")
    for why, waiting in by_wait(jobs).items():
        say(f"\n{counted(len(waiting), 'job')}: {one_line(why)}")
    if jobs[OPEN_JOBS:]:
        say(f"Only the newest {OPEN_JOBS} unfinished jobs were looked at: opmatrix jobs --active")


def _print_fleet(fleet: Fleet, targets: bool) -> None:
    print_table(["worker", "host", "device", "state", "busy", "backends"], map(_row, fleet.workers))
    for worker in fleet.workers:
        if worker.quarantine:
            say(one_line(f"{worker.id} is quarantined: {worker.quarantine}"))
    if targets:
        say()
        offered = dict.fromkeys(target for worker in fleet.workers for target in worker.targets)
        print_table(["key", "target"], ([target.key, target] for target in offered))
    if fleet.queue:
        say()
        backlogs = ([b.queued, b.running, b.workers, b.target] for b in fleet.queue)
        print_table(["queued", "running", "workers", "target"], backlogs)


def _row(worker: Worker) -> list[str]:
    state = "quarantined" if worker.quarantine else "online" if worker.online else "offline"
    backends = ", ".join(sorted({target.backend for target in worker.targets}))
    return [
        worker.id,
        worker.host,
        worker.device,
        state,
        f"{worker.leases}/{worker.slots}",
        backends,
    ]
