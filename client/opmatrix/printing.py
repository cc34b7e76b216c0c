"""Answers, matrices and jobs, as a terminal shows them."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence

import click

from opmatrix.output import coloured, one_line, say
from opmatrix_core import coverage, harm, reasons
from opmatrix_core.answers import Answer, Finding, arch_title, called, in_order, sources, word
from opmatrix_core.jobs import Job
from opmatrix_core.matrix import NO_GRADIENT, Mark, Matrix, Row
from opmatrix_core.nouns import DIRECTIONS, Target, Verdict
from opmatrix_core.phrases import counted
from opmatrix_core.policy import DEFAULT

LISTED = 10


def print_answer(answer: Answer) -> None:
    subject = f"{answer.op}, {answer.dtype} {answer.direction}"
    if not answer.findings:
        _headline(answer.verdict, f"{subject}, {arch_title(answer.arch)}, {answer.backend}")
        say(f"  {answer.summary}")
    for found in answer.findings:
        _headline(found.verdict, f"{subject}, {found.target}")
        for line in details(found):
            say(f"  {one_line(line)}")
    if answer.elsewhere:
        say(f"Known on other targets, which is a hint and no verdict on {answer.arch}:")
    for other in answer.elsewhere[:LISTED]:
        where = one_line(", ".join([str(other.target), *sources([other])]))
        click.echo(f"  {coloured(word(other), word(other))} on {where}")
        say(f"    {one_line(other.summary)}")
    if more := answer.elsewhere[LISTED:]:
        say(f"  And {len(more):,} more, which --json lists.")
    if answer.policy != DEFAULT.name:
        say(f"Judged by the policy {answer.policy}.")
    if answer.advice:
        say(answer.advice)


def print_matrix(matrix: Matrix, command: str = "") -> None:
    """`command` shows another page, where that is not the command that is running."""
    if not matrix.rows:
        print_omissions(matrix)
        past_the_end = f"There are only {matrix.total} ops. Try a lower --offset."
        say(past_the_end if matrix.total else "No results match. Make some with `opmatrix run`.")
        return
    if not _print_grid(matrix):
        _print_list(matrix)
    _print_reasons(matrix)
    tally = [*matrix.counts.items(), (f"with {NO_GRADIENT}", matrix.no_gradient)]
    counts = ", ".join(f"{count:,} {label}" for label, count in tally if count)
    say(f"\n{counted(matrix.total, 'op')}: {counts} (policy {matrix.policy}).")
    if matrix.shipped:
        say("Results that shipped with opmatrix stand in where you have none.")
    print_omissions(matrix)
    end = matrix.offset + len({row.op for row in matrix.rows})
    if matrix.offset or end < matrix.total:
        more = f" Next page: {command}--offset {end}" if end < matrix.total else ""
        say(f"Ops {matrix.offset + 1} to {end} are shown, the most harmful first.{more}")


def print_omissions(matrix: Matrix, err: bool = False) -> None:
    """How it differs from all that was asked for."""
    if matrix.hidden:
        say(f"Hidden: {matrix.hidden:,} with no fault but on extreme inputs.", err)
    if count := matrix.without_kernel:
        say(f"Hidden: {count:,} fp8 rows with no kernel. --verdict unsupported shows them.", err)
    if matrix.near:
        say("No op has that in its name. These are spelt nearly so.", err)


def print_job(job: Job, err: bool = False) -> None:
    took = ""
    if job.ended:
        took = f" in {(job.ended - job.created).total_seconds():.1f} s"
    targets = counted(len(job.targets), "target")
    say(f"Job {job.id}: {job.standing}{took}, {job.tally} on {targets}.", err)
    for note in filter(None, [job.waiting, *job.notes]):
        say(one_line(note), err)
    for task in job.abandoned[:LISTED]:
        say(
            one_line(f"No result for {task.op} in {task.dtype} on {task.target}: {task.reason}"),
            err,
        )
    if len(job.abandoned) > LISTED:
        say(f"And {len(job.abandoned) - LISTED} more: opmatrix jobs show {job.id} --json", err)


def _headline(verdict: Verdict, text: str) -> None:
    click.echo(f"{coloured(verdict, verdict)}   {one_line(text)}")


def details(found: Finding) -> Iterator[str]:
    yield found.summary
    if measured := reasons.measured_harm(found.outcomes, found.harm):
        yield f"Harm: at worst {harm.in_words(measured)}"
    if witness := found.witness:
        values = f"got {witness.got:g}, expected {witness.expected:g}"
        yield f"Worst: {values} (allowed error {found.allowed:.3g})"
        index = f" at {witness.index}" if witness.index else ""
        yield f"Where: {witness.tensor}{index}, for inputs {witness.inputs}"
        if witness.kernels:
            yield f"Kernel: {coverage.named(witness.kernels[:3])}"
    if onset := found.onset:
        yield f"Onset: right at {onset.passes:g}, wrong at {onset.size:g} ({onset.unit})"
    if found.remedies:
        yield f"Works: {'; '.join(found.remedies)}"
    yield from coverage.in_words(found.coverage) if found.coverage else ()
    if found.allowances:
        needed = (f"{name} ({counted(n, 'case')})" for name, n in found.allowances.items())
        yield f"Allowances needed: {', '.join(needed)}"
    yield from (f"Note: {note}" for note in found.notes)
    yield from found.caveats
    if found.repro:
        yield f"Reproduce: opmatrix repro {found.repro}"


def _print_reasons(matrix: Matrix) -> None:
    """Prints what is wrong in each of the first few faulty rows."""
    faulty = [row for row in matrix.rows if row.worst.verdict.faulty]
    names = _short_names(matrix.targets)
    if faulty:
        say()
    for row in faulty[:LISTED]:
        mark = row.worst
        where = f"{row.op}, {row.dtype} {mark.direction} on {names[mark.target]}"
        say(one_line(f"{where}: {mark.summary}"))
    if more := faulty[LISTED:]:
        say(f"`opmatrix ask` gives the reasons for the other {len(more):,}.")


def _word(mark: Mark | None) -> str:
    return "." if mark is None else word(mark)


def _print_grid(matrix: Matrix) -> bool:
    """A column for each target and direction, if the terminal has room for that."""
    used = {(mark.target, mark.direction) for row in matrix.rows for mark in row.cells}
    columns = [(key, way) for key in matrix.targets for way in DIRECTIONS if (key, way) in used]
    names = _short_names(matrix.targets)
    above = ["", "", *(names[key] for key, _ in columns)]
    lines = [above, ["op", "dtype", *(way for _, way in columns)]]
    for row in matrix.rows:
        marks = {(mark.target, mark.direction): mark for mark in row.cells}
        lines.append([one_line(row.op), row.dtype, *(_word(marks.get(key)) for key in columns)])
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    if len(columns) > 4 and sum(widths) > shutil.get_terminal_size((160, 24)).columns:
        return False
    for line in lines:
        padded = (coloured(w, w) + " " * (n - len(w)) for w, n in zip(line, widths, strict=True))
        click.echo("".join(padded).rstrip())
    say()
    for key in dict.fromkeys(key for key, _ in columns):
        target = matrix.targets[key]
        name = "" if names[key] == target.arch else f"{names[key]}: "
        own = [mark for row in matrix.rows for mark in row.cells if mark.target == key]
        say(one_line(", ".join([f"{name}{target}", *sources(own)])))
    return True


def _print_list(matrix: Matrix) -> None:
    for row in matrix.rows:
        say(one_line(f"{row.op}, {row.dtype}"))
        for way in DIRECTIONS:
            for said, targets in _grouped(row, way, matrix).items():
                padding = " " * (14 - len(said))
                where = "" if said == NO_GRADIENT else one_line(_brief(targets))
                click.echo(f"  {way:<10}{coloured(said, said)}{padding}{where}".rstrip())


def _grouped(row: Row, direction: str, matrix: Matrix) -> dict[str, list[Target]]:
    groups: dict[str, list[Target]] = {}
    for mark in sorted(row.cells, key=lambda mark: mark.verdict.rank):
        if mark.direction == direction:
            groups.setdefault(_word(mark), []).append(matrix.targets[mark.target])
    return groups


def _brief(targets: Sequence[Target]) -> str:
    archs: dict[str, list[str]] = {}
    for target in sorted(targets, key=lambda t: in_order(t.model_copy(update={"arch": ""}))[:-1]):
        library = f"{target.backend} {target.backend_version}".strip()
        cuda = f", CUDA {target.cuda}" if target.cuda else ""
        archs.setdefault(f"{target.evidence}, {library}{cuda}", []).append(target.arch)
    return "; ".join(f"{' '.join(names)} ({setting})" for setting, names in archs.items())


def _short_names(targets: dict[str, Target]) -> dict[str, str]:
    """The card or else the arch, numbered where several targets share it."""
    shared = Counter(map(called, targets.values()))
    seen: Counter[str] = Counter()
    names = {}
    for key, target in targets.items():
        seen[name := called(target)] += 1
        names[key] = one_line(name) + (f"#{seen[name]}" if shared[name] > 1 else "")
    return names
