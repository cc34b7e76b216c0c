"""Run a fault's script under several builds of torch, until a change between two is found."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from opmatrix.bisecting.releases import Releases, Unresolvable
from opmatrix_core import bisection, repro
from opmatrix_core.bisection import Bisection, Build, State
from opmatrix_core.cells import Exhibit
from opmatrix_core.errors import OpmatrixError
from opmatrix_worker import devices

Say = Callable[[str], None]

_STATES: dict[int, State] = {repro.RIGHT: "right", repro.WRONG: "wrong"}
# Runs a script that needs opmatrix. The build's own packages come first, and torch must be one.
_WITH_OUR_PACKAGES = """
import importlib.util, runpy, site, sys
if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError("No module named 'torch'")
for folder in sys.argv[2:]:
    site.addsitedir(folder)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def over_interpreters(exhibit: Exhibit, named: Sequence[str], say: Say) -> Bisection:
    if len(named) < 2:
        raise OpmatrixError("Give --python for at least two interpreters, the oldest first.")
    commands = {name: [_interpreter(name)] for name in named}
    return _search(exhibit, named, commands.__getitem__, say, thorough=True)


def plan(exhibit: Exhibit, span: str, home: Path, say: Say) -> Releases:
    """Says what will be downloaded, unless it is already plain that no download could help."""
    repro.of(exhibit.cell, exhibit.outcome)
    target = exhibit.cell.target
    if target.arch != "cpu" and not devices.cards():
        raise OpmatrixError(f"The fault was found on {target.card}, and this machine has no GPU.")
    releases = Releases(span, home)
    for line in releases.plan():
        say(line)
    return releases


def over_releases(exhibit: Exhibit, releases: Releases, say: Say) -> Bisection:
    def command(version: str) -> list[str]:
        return [str(releases.python(version, say)), "-I"]  # PYTHONPATH might hold another torch

    # Each try may cost gigabytes, so there is no search for a fault that nothing points to.
    return _search(exhibit, releases.versions, command, say, thorough=False)


def _interpreter(name: str) -> str:
    """Links stay unresolved, since a virtual environment's python is one."""
    path = os.path.expanduser(name)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        raise OpmatrixError(f"{name} is neither a Python interpreter nor a virtual environment.")
    return os.path.abspath(found)


def _search(
    exhibit: Exhibit,
    names: Sequence[str],
    command: Callable[[str], list[str]],
    say: Say,
    thorough: bool,
) -> Bisection:
    text = repro.of(exhibit.cell, exhibit.outcome)
    builds = [Build(name=name) for name in names]
    found_in = exhibit.cell.target.backend_version.partition("+")[0]
    likely = next((i for i, name in enumerate(names) if name.partition("+")[0] == found_in), None)
    elsewhere = False
    with TemporaryDirectory() as folder:
        (script := Path(folder, "fault.py")).write_text(text, encoding="utf-8")
        arguments = [str(script)]
        if not repro.program(exhibit.outcome):
            arguments = ["-c", _WITH_OUR_PACKAGES, *arguments, *filter(os.path.isabs, sys.path)]
        while (i := bisection.next_to_try(builds, likely, thorough)) is not None:
            try:
                builds[i], differs = _try(names[i], [*command(names[i]), *arguments], folder)
                elsewhere |= differs
            except (Unresolvable, OSError) as error:
                builds[i] = Build(name=names[i], state="skipped", detail=str(error))
            say(f"{builds[i].state:7}  {builds[i]}: {builds[i].detail}")
    return bisection.conclude(exhibit.id, builds, elsewhere)


def _try(name: str, command: list[str], folder: str) -> tuple[Build, bool]:
    """Runs the script under one build. Also says whether this is another kind of machine."""
    ran = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    version = re.search(r"^torch (\S+)$", ran.stderr, re.MULTILINE)
    # A Python that cannot start exits with 1 too, so the script must have had the last word.
    ended = version and ran.stdout.endswith(f"{repro.LAST_LINES.get(ran.returncode)}\n")
    state = _STATES.get(ran.returncode, "skipped") if ended else "skipped"
    errors = re.findall(
        rf"^(?:[\w.]+(?:Error|Exception)\b|{repro.CANNOT_RUN}).*", ran.stderr, re.MULTILINE
    )
    values = re.findall(r"^got .*", ran.stdout, re.MULTILINE)
    silent = "it runs" if state == "right" else "it crashes or hangs" if ended else "no script ran"
    detail = [silent, *errors, *values][-1]
    build = Build(name=name, version=version[1] if version else "", state=state, detail=detail)
    return build, repro.ANOTHER_MACHINE in ran.stdout
