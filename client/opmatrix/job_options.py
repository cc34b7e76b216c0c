"""The options with which `submit` and `run` describe a job."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import click

from opmatrix import options
from opmatrix.api.base import build
from opmatrix_core import spelling, workloads
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.jobs import JobRequest, Labels
from opmatrix_core.nouns import DEPTHS

# The request's fields, by the names of their options.
_SELECTORS = {
    "op": "ops",
    "dtype": "dtypes",
    "arch": "archs",
    "cuda": "cuda",
    "backend": "backends",
    "backend_version": "backend_versions",
    "target": "targets",
}
_OTHERS = ("depth", "seed", "priority", "host", "reuse", "idempotency_key")

_options = options.together(
    options.selectors,
    click.option(
        "--depth",
        type=click.Choice(DEPTHS, case_sensitive=False),
        default="standard",
        show_default=True,
        help="How closely to look.",
    ),
    click.option(
        "--workload",
        metavar="FILE",
        help="Judge only the calls that `scan --save` wrote there, or a shipped workload's.",
    ),
    click.option("--seed", type=int, help="For other random inputs."),
    click.option(
        "--priority", type=int, help="Higher runs first. Default: 10 for a few ops, or 0."
    ),
    click.option("--only-host", "host", metavar="HOST", help="Run on this host alone."),
    click.option("--reuse", is_flag=True, help="Take earlier results where nothing has changed."),
    click.option("--idempotency-key", metavar="KEY", help="Sent again, gives the same job."),
    click.option("--commit", metavar="SHA", help="Label: the commit under test."),
    click.option("--branch", metavar="NAME", help="Label: its branch."),
    click.option("--pull-request", metavar="NUMBER", help="Label: results never become current."),
    click.option("--run-url", metavar="URL", help="Label: the CI run."),
)


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that describe a job, and passes them on as `request`."""

    @functools.wraps(command)
    def with_request(*arguments: Any, **given: Any) -> Any:
        labels = build(Labels, **{name: given.pop(name) for name in Labels.model_fields})
        fields = {field: given.pop(option) or None for option, field in _SELECTORS.items()}
        fields |= {name: given.pop(name) for name in _OTHERS}
        if (name := given.pop("workload")) is not None:
            fields["workload"] = _workload(name, fields["dtypes"] or ())
        return command(*arguments, request=build(JobRequest, labels=labels, **fields), **given)

    return _options(with_request)


def _workload(name: str, dtypes: Iterable[str]) -> workloads.Workload:
    """Loads a workload, and keeps only its calls in these dtypes, if any are given."""
    whole, wanted = workloads.load(name), set(map(spelling.dtype, dtypes))
    if not (calls := [call for call in whole.calls if not wanted or call.dtype in wanted]):
        held = ", ".join(sorted({call.dtype for call in whole.calls}))
        raise OpmatrixError(f"{name} has no call in that dtype. It has calls in: {held}.")
    return whole.model_copy(update={"calls": calls})
