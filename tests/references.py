"""The manual's generated pages, and the shipped answers that it shows. To update them:

python -m tests.references
"""

import inspect
import re
import shlex
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from click.testing import CliRunner

from opmatrix.cli import main
from opmatrix.options import as_json, policy, selectors, together
from opmatrix_core import current, workloads
from opmatrix_core.allowances import REASONS
from opmatrix_core.answers import in_order
from opmatrix_core.families import DESCRIPTIONS
from opmatrix_core.faults import group
from opmatrix_core.formats import BLOCKS, FORMATS
from opmatrix_core.nouns import Evidence
from opmatrix_core.policy import POLICIES
from opmatrix_core.settings import Settings
from opmatrix_core.spelling import DEFAULT_BACKEND
from opmatrix_kernels.cases import families
from opmatrix_kernels.judge.allowances import ALLOWANCES
from opmatrix_service.app import API, create_app
from opmatrix_service.db.store import Store
from opmatrix_service.results.archive import Archive

DOCS = Path(__file__).parents[1] / "docs"
MANUAL = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
SHIPPED = DOCS.parent / "service" / "opmatrix_service" / "shipped"
MARK = "<!-- The rest is written by `python -m tests.references`. -->\n"
SELECTORS = ["op", "dtype", "direction", "arch", "cuda", "backend", "backend_version", "target"]


def contexts(command=main, name="opmatrix", parent=None):
    context = click.Context(command, parent, info_name=name)
    if parent:
        yield context
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from contexts(command.get_command(context, child), child, context)


def options(context):
    given = (option for option in context.command.params if isinstance(option, click.Option))
    return list(filter(None, (option.get_help_record(context) for option in given)))


def table(headings, rows):
    lines = [headings, *([" ".join(text.split()) for text in row] for row in rows)]
    written = ["| " + " | ".join(text.replace("|", r"\|") for text in row) + " |" for row in lines]
    return "\n".join([written[0], "|---" * len(headings) + "|", *written[1:]])


def commands():
    def described(records):
        return table(["Option", "Meaning"], ([f"`{flag}`", text] for flag, text in records))

    common = together(selectors, policy, as_json)(click.Command("common"))
    shared = options(click.Context(common))
    parts = ["## Shared options", described(shared), "## Commands"]
    for context in contexts():
        arguments = context.command.collect_usage_pieces(context)[1:]
        parts.append(f"### `{' '.join([context.command_path, *arguments])}`")
        parts.append(inspect.cleandoc(context.command.help).replace("\b\n", ""))
        if own := [record for record in options(context) if record not in shared]:
            parts.append(described(own))
        if also := [f"`{record[0].split()[0]}`" for record in options(context) if record in shared]:
            parts.append(f"Shared options: {', '.join(also)}.")
    return parts


def routes():
    with TemporaryDirectory() as home, closing(Store(Settings(Path(home)))) as store:
        api = create_app(store).openapi()
    by_tag = {}
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            summary = route.get("description", route["summary"]).split("\n\n")[0]
            by_tag.setdefault(route["tags"][0], []).append(
                [
                    f"`{method.upper()} {path.removeprefix(API)}`",
                    route["security"][0]["token"][0],
                    summary,
                    fields(route, api["components"]["schemas"]),
                ]
            )
    parts = ["## Routes"]
    for tag, rows in by_tag.items():
        parts += [f"### {tag.capitalize()}", table(["Route", "Role", "Does", "Fields"], rows)]
    return parts


def fields(route, schemas):
    """Those of the query and of a JSON body. The required ones are bold."""
    found = {p["name"]: p["required"] for p in route.get("parameters", []) if p["in"] == "query"}
    if body := route.get("requestBody", {}).get("content", {}).get("application/json"):
        model = schemas[body["schema"]["$ref"].rpartition("/")[2]]
        found |= {name: name in model.get("required", []) for name in model["properties"]}
    selects = found.keys() >= set(SELECTORS)
    own = [name for name in found if not (selects and name in SELECTORS)]
    named = [f"**`{name}`**" if found[name] else f"`{name}`" for name in own]
    return ", ".join(named + ["selectors"] * selects)


def shipped_faults():
    """Those of eager PyTorch in bf16, by target."""
    cells = (cell for file in sorted(SHIPPED.glob("*.opmatrix")) for cell in Archive(file))
    wanted = ("bf16", DEFAULT_BACKEND, Evidence.RAN)
    ours = (c for c in cells if (c.dtype, c.target.backend, c.target.evidence) == wanted)
    by_target = defaultdict(list)
    for fault in group(current.cells(ours)):
        by_target[fault.target].append(fault)
    return {target: by_target[target] for target in sorted(by_target, key=in_order, reverse=True)}


def fault_row(fault):
    worst = fault.members[0]
    ops = defaultdict(list)
    for member in sorted(fault.members, key=lambda one: (one.op, one.direction == "backward")):
        ops[member.op].append(member.direction)
    cells = ", ".join(f"`{op}` {' and '.join(ways)}" for op, ways in ops.items())
    example = f"{worst.family} inputs"
    if witness := worst.witness:
        example = f"{witness.got:.4g} for {witness.expected:.4g}, on {example}"
    kernel = ", ".join(f"`{name}`" for name in fault.kernel.split(", "))
    return [
        f"{kernel} {fault.cause}",
        cells,
        example,
        "; ".join(fault.remedies),
        f"`{worst.repro}`",
    ]


def faults():
    headings = ["Fault", "Cells", "The most harmful", "What works", "Id"]
    parts = []
    for target, found in shipped_faults().items():
        cells = {(member.op, member.direction) for fault in found for member in fault.members}
        parts.append(f"## {target.card}, torch {target.backend_version}")
        parts.append(f"There are {len(found)} faults in {len(cells)} cells.")
        parts.append(table(headings, map(fault_row, found)))
    return parts


def tables():
    def family(name):
        inputs, _, fault = DESCRIPTIONS[name].partition(": ")
        depth = families.at("exhaustive")[name].DEPTH
        return [f"`{name}`", depth, inputs, fault[:1].upper() + fault[1:]]

    def number_format(row):
        infinities = "yes" if row.infinities else "no"
        return [f"`{row.name}`", str(row.bits), f"{row.tiny:.3g}", f"{row.largest:.5g}", infinities]

    return [
        "## Families",
        table(
            ["Family", "From depth", "Its inputs", "The fault that it exposes"],
            map(family, sorted(DESCRIPTIONS)),
        ),
        "## Allowances",
        table(
            ["Allowance", "Reason", "Kept with `allowances=False`"],
            ([f"`{x.name}`", REASONS[x.name], "no" if x.narrow else "yes"] for x in ALLOWANCES),
        ),
        "## Policies",
        table(
            ["Policy", "Excess allowed", "Drift allowed (ULP)"],
            ([f"`{x.name}`", f"{x.margin:g}", f"{x.drift:g}"] for x in POLICIES.values()),
        ),
        "## Formats",
        table(
            ["Format", "Significant bits", "Smallest normal number", "Largest", "Has infinity"],
            map(number_format, FORMATS.values()),
        ),
        "## Block formats",
        table(
            ["Format", "Elements", "Elements in a block", "Scale"],
            (
                [f"`{x.name}`", f"`{x.element.name}`", str(x.size), f"`{x.scale.name}`"]
                for x in BLOCKS.values()
            ),
        ),
        "## Workloads",
        table(
            ["Workload", "Distinct calls"],
            ([f"`{name}`", str(len(x.calls))] for name, x in workloads.shipped().items()),
        ),
    ]


PAGES = {"cli.md": commands, "http.md": routes, "faults.md": faults, "tables.md": tables}


def written(name):
    head = (DOCS / name).read_text().partition(MARK)[0]
    return head + MARK + "\n" + "\n\n".join(PAGES[name]()) + "\n"


def first_words(text):
    return [line.split()[0] for line in text.splitlines() if line.strip()]


def answered(text):
    """With today's answer to each question in it. A block picks its lines by their first words."""

    def answer(block):
        command, wanted = block[1], first_words(block[2])
        with TemporaryDirectory() as home:
            only_shipped = {"OPMATRIX_HOME": home, "OPMATRIX_SHIPPED": None, "OPMATRIX_URL": None}
            said = CliRunner().invoke(main, shlex.split(command), env=only_shipped).output
        lines = [x for x in said.splitlines() if set(first_words(x)) & set(wanted)]
        shown = "\n".join(lines)
        assert first_words(shown) == wanted, f"opmatrix {command} now prints:\n{said}"
        return f"```console\n$ opmatrix {command}\n{shown}\n```"

    return re.sub(r"```console\n\$ opmatrix ((?:ask|matrix|gate) .*)\n((?s:.*?))```", answer, text)


if __name__ == "__main__":
    for page in PAGES:
        (DOCS / page).write_text(written(page))
    for path in MANUAL:
        path.write_text(answered(path.read_text()))
