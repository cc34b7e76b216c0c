"""opmatrix gate"""

import click

from opmatrix import options
from opmatrix.client import Client
from opmatrix.output import one_line, print_json, say
from opmatrix.report_formats import one_form
from opmatrix_core import formats
from opmatrix_core.gates import report
from opmatrix_core.gates.inference import Gate
from opmatrix_core.jobs import Job


@click.command("gate")
@click.argument("op")
@click.option(
    "--dtype", default="bf16", metavar="NAME", show_default=True, help=f"{formats.LISTED}."
)
@click.option("--backward", is_flag=True, help="The gate of the gradient.")
@click.option("--backend", metavar="NAME", help="torch (the default), compile, cupy, jax or cuda.")
@click.option(
    "--works",
    type=click.Choice(("valid", "runs")),
    help="What counts as working. The default is valid, unless nothing ran natively.",
)
@click.option("--device", type=click.Choice(("cuda", "cpu")), help="By default, GPUs if any ran.")
@click.option("--shipped/--no-shipped", default=True, help="Fill gaps with the shipped results.")
@click.option(
    "--format",
    type=click.Choice(("text", "prose", "python", "pytest", "c")),
    default="text",
    help="Print just the condition, in one form.",
)
@click.option("--submit", is_flag=True, help="Submit the run that would settle the most.")
@options.policy
@options.as_json
def command(
    op: str, dtype: str, backward: bool, format: str, submit: bool, as_json: bool, **given: object
) -> None:
    """Find the simplest condition under which an op works."""
    one_form(format, as_json)
    with Client() as client:
        gate = client.gate(op, dtype, "backward" if backward else "forward", **given)
        job = client.submit(gate.next.job) if submit and gate.next else None
    if as_json:
        print_json(gate.model_dump(mode="json") | ({"job": job} if submit else {}))
    else:
        for line in _report(gate) if format == "text" else [report.form(gate, format)]:
            say(line)
        if submit:
            say(_submitted(job), err=format != "text")
    if gate.condition is None:
        raise SystemExit(1)


def _report(gate: Gate) -> list[str]:
    subject = f"{gate.op}, {gate.dtype} {gate.direction}, backend {gate.backend}"
    subject += ", on the CPU" if gate.device == "cpu" else ""
    remarks = [subject, *report.remarks(gate)]
    remarks += [f"{report.suggestion(gate.next)} Use --submit."] if gate.next else []
    lines = [report.headline(gate), *(f"  {one_line(line)}" for line in remarks)]
    return lines + [f"\n{code}" for code in report.code(gate)]


def _submitted(job: Job | None) -> str:
    if job is None:
        return "No run would narrow this gate, so nothing was submitted."
    return f"Submitted job {job.id}. {job.waiting}".strip()
