"""A fault as a report, under the headings of PyTorch's template for bugs."""

import re
from collections.abc import Iterator

from opmatrix_core import harm, repro
from opmatrix_core.bisection import Bisection
from opmatrix_core.cells import Cell
from opmatrix_core.faults import Fault, Member
from opmatrix_core.nouns import Target
from opmatrix_core.outcomes import Onset, Outcome, Witness
from opmatrix_core.policy import DEFAULT
from opmatrix_core.reports import MARKDOWN_LIMIT, escaped

_KERNELS = 4  # the likeliest come first, and a name can fill a screen
_LISTED = 50  # of the cells that share the fault


def markdown(fault: Fault, cell: Cell, outcome: Outcome, bisection: Bisection | None = None) -> str:
    """`outcome` is the one whose script is shown. The first line is the issue's title."""
    script = _fenced(repro.of(cell, outcome), "python")
    own = next(m for m in fault.members if m.repro == cell.witness_id(outcome.family))
    target = cell.target
    where = "the CPU" if target.arch == "cpu" else f"CUDA ({target.arch})"
    backend = "" if target.backend == "torch" else f"{target.backend}: "
    before = [
        f"# {escaped(f'{backend}{fault.title} on {where}')}",
        "### 🐛 Describe the bug",
        _symptom(own, outcome, target),
    ]
    facts = "\n".join(f"- **{name}:** {text}" for name, text in _facts(own, bisection))
    after = [
        *_result(own, outcome),
        facts,
        *_others([member for member in fault.members if member is not own]),
        "### Versions",
        _fenced("\n".join(_versions(target))),
        "<!-- Add the output of `python -m torch.utils.collect_env` from that machine. -->",
    ]
    if sum(map(len, (*before, script, *after))) > MARKDOWN_LIMIT:
        command = escaped(f"opmatrix repro {own.repro} -o fault.py")
        script = f"The script is too long for an issue. Attach the file from: {command}"
    return "\n\n".join(filter(None, (*before, script, *after))) + "\n"


def _symptom(own: Member, outcome: Outcome, target: Target) -> str:
    # What stops the forward pass is the backward cell's fault too.
    program = repro.program(outcome)
    direction = "forward" if program and program.wrt is None else own.direction
    subject = f"In {own.dtype}, the {direction} pass of {_code(own.op)}"
    inputs = f"on {escaped(own.family)} inputs"
    if witness := own.witness:
        what = f"is wrong for the inputs {_code(witness.inputs)}"
    elif outcome.crashed:
        what = f"crashes {inputs}"
    else:
        what = f"is wrong {inputs}" if DEFAULT.fails(outcome) else f"raises an error {inputs}"
    return (
        f"{subject} {what}. This script shows it, on {escaped(target.card or target.arch)}. It"
        " exits with 1 while the fault is there, so it also works under `git bisect run`."
    )


def _result(own: Member, outcome: Outcome) -> list[str]:
    if not (witness := own.witness):
        return [_fenced(outcome.crash or outcome.mismatch or outcome.refusal)]
    allowed = repro.allowed_error(witness.explained, witness.strict)
    index = f" at {witness.index}" if witness.index else ""
    lines = [
        f"{witness.tensor}{index}",
        f"got       {witness.got:g}",
        f"expected  {witness.expected:g}",
    ]
    why = (
        "The expected value is the op in float64, on the same inputs after they were rounded. The"
        f" rounding that {own.dtype} needs explains an error of at most {allowed:.3g} here."
    )
    return [_fenced("\n".join(lines)), why]


def _facts(own: Member, bisection: Bisection | None) -> Iterator[tuple[str, str]]:
    if own.witness:
        yield "Harm", f"at worst, and over the whole tensor, {harm.in_words(own.harm)}."
    if own.onset:
        yield "Onset", f"{escaped(_onset(own.onset))}."
    if own.witness and own.witness.operator:
        operator = _code(f"aten::{own.witness.operator}")
        yield "Kernel", f"{operator}. With that op alone in float64, the value is right."
    if own.witness and own.witness.kernels:
        yield "On the card", "; ".join(map(_code, own.witness.kernels[:_KERNELS])) + "."
    if own.remedies:
        yield "Remedies that were tried and work", f"{escaped('; '.join(own.remedies))}."
    if bisection and any(build.state == "wrong" for build in bisection.builds):
        # The names of interpreters are paths on the user's machine.
        tried = (b for b in bisection.builds if b.state in ("right", "wrong"))
        yield "Builds", escaped("; ".join(f"{b.state} in {b.version}" for b in tried)) + "."


def _others(members: list[Member]) -> list[str]:
    if not members:
        return []
    rows = ["| Op | Dtype | Direction | Inputs | Result |", "|---|---|---|---|---|"]
    for one in members[:_LISTED]:
        inputs = one.witness.inputs if one.witness else one.family
        values = (one.op, one.dtype, one.direction, inputs, _values(one.witness))
        rows.append(f"| {' | '.join(map(escaped, values))} |")
    more = f"And {len(members) - _LISTED} more." if len(members) > _LISTED else ""
    return ["These fail in the same kernel and in the same way:", "\n".join(rows), more]


def _versions(target: Target) -> Iterator[str]:
    """Describes the target in the words of PyTorch's collect_env."""
    library = "PyTorch" if target.backend in ("torch", "compile") else target.backend
    yield f"{library} version: {target.backend_version}"
    if target.arch == "cpu":
        yield f"CPU: {target.card}"
    else:
        yield f"CUDA used to build {library}: {target.cuda}"
        yield f"GPU models and configuration: {target.card} ({target.arch})"
        yield f"Nvidia driver version: {target.driver}"
    if target.settings:
        yield f"Settings: {target.settings}"


def _onset(onset: Onset) -> str:
    return f"right at {onset.passes:g}, wrong at {onset.size:g} ({onset.unit})"


def _values(witness: Witness | None) -> str:
    return f"{witness.got:.4g} for {witness.expected:.4g}" if witness else "the same"


def _code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _fenced(text: str, language: str = "") -> str:
    """Makes a Markdown code block, with a fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text.rstrip("\n"))
    return f"{fence}{language}\n{printable}\n{fence}"
