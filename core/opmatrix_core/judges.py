"""The judge's identity: a digest of the code that makes cases and allows errors."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from opmatrix_core import formats, workloads
from opmatrix_core.nouns import digest

_NO_PART = ("scan", "builds.py")  # of the kernels' package: no stored result passes through these
_STRING = r'"""(?:[^"\\]++|\\.|"(?!""))*+"""|"(?:[^"\\\n]++|\\.)*+"|' + r"'(?:[^'\\\n]++|\\.)*+'"
# Splits source at its comments and its strings, within which nothing is a comment.
_PYTHON = re.compile(rf"(#[^\n]*|{_STRING})", re.DOTALL)
_CUDA = re.compile(rf"(//[^\n]*|/\*.*?\*/|{_STRING})", re.DOTALL)
_LANGUAGES = {".py": _PYTHON, ".cu": _CUDA, ".cuh": _CUDA}


@cache
def installed() -> str:
    """Identifies the installed judge. It only reads the source, so it needs no array library."""
    spec = importlib.util.find_spec("opmatrix_kernels")
    assert spec and spec.origin
    return of(Path(spec.origin).parent)


def of(package: Path) -> str:
    paths = [
        path
        for path in sorted(package.rglob("*"))
        if path.suffix in _LANGUAGES and path.relative_to(package).parts[0] not in _NO_PART
    ]
    calls = (path.read_text(encoding="utf-8") for path in workloads.shipped_files())
    return digest("\n".join(filter(None, (*map(_code, [*paths, Path(formats.__file__)]), *calls))))


def is_old(judge: str) -> bool:
    """Whether another opmatrix measured a result. A report has no judge."""
    return bool(judge) and judge != installed()


def _code(path: Path) -> str:
    """Strips comments, docstrings and blank lines. A syntax tree would differ between Pythons."""
    pieces = _LANGUAGES[path.suffix].split(path.read_text(encoding="utf-8"))
    kept, last = [], ":"  # a docstring opens a file or a block
    for code, piece in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        last = code.rstrip()[-1:] or last
        opens = last == ":" and piece.startswith('"""') and not code.rpartition("\n")[2].strip()
        is_text = piece.startswith(("'", '"')) and not opens
        kept += [code, piece] if is_text else [code]
        last = '"' if is_text else last
    return "\n".join(filter(None, map(str.rstrip, "".join(kept).splitlines())))
