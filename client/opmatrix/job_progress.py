"""Waiting for a job in a terminal, and printing its results."""

from collections import Counter
from collections.abc import Callable

from opmatrix.client import Client
from opmatrix.output import one_line, print_json, say
from opmatrix.printing import LISTED, print_job, print_matrix
from opmatrix_core import workloads
from opmatrix_core.cells import Cell
from opmatrix_core.jobs import Job
from opmatrix_core.matrix import LARGEST_PAGE
from opmatrix_core.workloads.results import judged


def wait(client: Client, job: Job, watch: Callable[[Job], None] | None = None) -> Job:
    """Waits for the job, with progress on standard error. `watch` may raise to stop waiting."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    said = ""
    tenths = 0

    def show(now: Job) -> None:
        nonlocal said, tenths
        if watch:
            watch(now)
        if now.waiting and now.waiting != said:
            console.print(one_line(now.waiting))
        said = now.waiting
        status = _estimate(now.seconds_left) or now.state
        bar.update(task, completed=now.done, total=now.total or None, description=status)
        # A log gets a line for each tenth of a long job, in place of the bar.
        reached = 10 * now.done // max(now.total, 1)
        if not console.is_terminal and reached > tenths and (now.seconds_left or 0) > 10:
            tenths = reached
            console.print(f"{now.done:,} of {now.total:,} tasks, {status}")

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(job.state, total=None)
        return client.wait(job.id, watch=show)


def report(client: Client, job: Job, as_json: bool) -> None:
    """The job and, once it is over, its results."""
    if as_json:
        print_json(job)
        return
    if job.over and job.done > len(job.abandoned):
        print_matrix(client.matrix(job=job.id), command=f"opmatrix matrix --job {job.id} ")
        if workload := job.request.workload:
            _print_calls(workload, client.matrix_cells(job=job.id, limit=LARGEST_PAGE))
    print_job(job)
    if not job.over:
        say(f"Follow it with: opmatrix jobs wait {job.id}")


def _print_calls(workload: workloads.Workload, cells: list[Cell]) -> None:
    """For each target, how its calls fared, and the first few that were not right."""
    calls = judged(workload, cells)
    for key, target in {cell.target.key: cell.target for cell in cells}.items():
        results = [(result, one.call) for one in calls if (result := one.on(key))]
        counts = Counter(result for result, _ in results)
        tally = ", ".join(f"{count:,} {result}" for result, count in counts.items())
        say(one_line(f"Calls of {workload.name or 'the workload'} on {target}: {tally}."))
        for result, call in [pair for pair in results if pair[0] != "right"][:LISTED]:
            say(f"  {result:9}{one_line(str(call))}")
    if any(cell.judge().no_gradient for cell in cells):
        say('Here "no gradient" means that none of the workload\'s calls of that op has one.')
    if workload.left_out:
        say(f"Not in the workload, and so not judged: {', '.join(workload.left_out)}.")


def _estimate(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"about {seconds:.0f} s left" if seconds < 90 else f"about {seconds / 60:.0f} min left"
