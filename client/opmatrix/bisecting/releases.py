"""Releases of torch, each in an environment that uv makes once and that is then kept."""

import math
import re
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from uv import find_uv_bin

from opmatrix_core.errors import OpmatrixError
from opmatrix_core.phrases import counted

_RELEASE = r"\s*v?(\d{1,3}\.\d{1,3}(?:\.\d{1,3})?)?\s*"
_WHEELS = ("--only-binary", ":all:")


class Unresolvable(OpmatrixError):
    """The index has nothing that fits this Python and this machine."""


class Releases:
    """Those in a span such as 2.9..2.16. uv finds them, so its settings for indexes apply."""

    def __init__(self, span: str, home: Path) -> None:
        low, high = _bounds(span)
        self.folder = home / "releases"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = f"Cannot make {self.folder}: {error.strerror}."
            raise OpmatrixError(f"{cause} Set OPMATRIX_HOME to a folder with room.") from None
        self.versions: list[str] = []
        while newest := self._newest(",".join(filter(None, (low, high)))):
            self.versions.insert(0, newest)
            high = f"<{newest.partition('+')[0]}"
        if len(self.versions) < 2:
            raise OpmatrixError(
                f"To bisect takes two releases of torch. For this Python and this machine, {span}"
                f" has {' '.join(self.versions) or 'none'}. Give a wider span."
            )

    def plan(self) -> list[str]:
        """What a bisection will download, in sentences."""
        lines = [f"Releases of torch: {', '.join(self.versions)}."]
        if kept := [version for version in self.versions if self._place(version).exists()]:
            lines.append(f"Already installed: {', '.join(kept)}.")
        if missing := [version for version in self.versions if version not in kept]:
            tries = min(len(missing), 2 + math.ceil(math.log2(len(self.versions) - 1)))
            lines.append(
                f"Expect to download up to {tries} of them, and more if some cannot run the case."
                f" torch {missing[-1]} takes {self._size(missing[-1])}."
                f" They are kept in {self.folder}."
            )
        return lines

    def python(self, version: str, say: Callable[[str], None]) -> Path:
        """The interpreter of that release's environment, which appears whole or not at all."""
        place = self._place(version)
        if not place.exists():
            say(f"Installing torch {version}: {self._size(version)}, less what uv has cached.")
            with TemporaryDirectory(dir=self.folder, prefix=".") as scratch:
                draft = Path(scratch, "draft")
                self._uv("venv", "--relocatable", "--python", sys.executable, str(draft))
                self._uv("pip", "install", *_WHEELS, "--python", str(draft), f"torch=={version}")
                if not place.exists():  # another bisection may have been quicker
                    draft.rename(place)
        return place / "bin" / "python"

    def _place(self, version: str) -> Path:
        return self.folder / f"torch-{version}-{sys.implementation.cache_tag}"

    def _newest(self, bounds: str) -> str | None:
        try:
            pinned = self._resolve(f"torch{bounds}", "--no-deps", "--prerelease", "disallow")
        except Unresolvable:
            return None
        return str(re.findall(r"^torch==(\S+)", pinned, re.MULTILINE)[0])

    def _size(self, version: str) -> str:
        lock = tomllib.loads(self._resolve(f"torch=={version}", "--format", "pylock.toml"))
        sizes = [package.get("wheels", [{}])[0].get("size") for package in lock["packages"]]
        count = counted(len(sizes), "package")
        if not all(sizes):
            return f"{count}, of a size that the index does not give"
        return f"{sum(sizes) / 1e9:.2f} GB in {count}"

    def _resolve(self, requirement: str, *options: str) -> str:
        fitting = (*_WHEELS, "--python", sys.executable)
        return self._uv("pip", "compile", "-", *fitting, *options, input=requirement)

    def _uv(self, *arguments: str, input: str = "") -> str:
        # In its own folder, so that the pins of the user's project do not apply.
        ran = subprocess.run(
            [find_uv_bin(), "--quiet", "--color", "never", *arguments],
            cwd=self.folder,
            input=input,
            capture_output=True,
            encoding="utf-8",
        )
        if ran.returncode:
            kind = Unresolvable if "No solution found" in ran.stderr else OpmatrixError
            raise kind(f"uv could not get torch: {' '.join(ran.stderr.split())}")
        return ran.stdout


def _bounds(span: str) -> tuple[str, str]:
    """Returns the span as a pip requirement. An upper end such as 2.16 includes 2.16.1."""
    if not (ends := re.fullmatch(rf"{_RELEASE}\.\.\.?{_RELEASE}", span)) or not ends[1]:
        raise OpmatrixError(
            f'"{span}" is no span of releases. Write 2.9..2.16, or 2.9.. for all later.'
        )
    if not ends[2]:
        return f">={ends[1]}", ""
    low, high = ([int(part) for part in end.split(".")] for end in ends.groups())
    if low[: len(high)] > high:
        raise OpmatrixError(f"Put the older release first: {ends[2]}..{ends[1]}.")
    return f">={ends[1]}", f"<={ends[2]}" if len(high) == 3 else f"<{high[0]}.{high[1] + 1}"
