"""What a failed test says beyond its first line: how far off it was, and which assertion failed."""

import math
import re

from opmatrix_core.nouns import digest

_NUMBER = r"[-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?)"
_REAL = r"[-+]?(?:nan|inf|\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)"
# As torch.testing, NumPy, pytest.approx, unittest and GoogleTest print it.
_DIFFERENCE = re.compile(
    rf"absolute difference(?: among violations)?: *({_NUMBER})|\(({_NUMBER}) difference\)"
    rf"|difference between [^\n]{{1,300}}? is ({_NUMBER})|(nan|inf) location mismatch",
    re.IGNORECASE,
)
# As in `assert 0.02 < 0.001`. Whole numbers count things, and have no size of error.
_COMPARISON = re.compile(
    rf"(?:assert|Error:) (?:[\w.]+\()?({_REAL})[^\s,]*(?:, [^)\n]*\))?"
    rf" (?:[<>]=?|[!=]=|not (?:less|greater) than(?: or equal to)?) (?:[\w.]+\()?({_REAL})"
)
# pytest marks the failing line of each frame. Python's own tracebacks name the frame's function.
MARKED = re.compile(r"^>[ \t]+(\S.*)", re.MULTILINE)
_FRAME = re.compile(r" in test(?!_wrapper\n)\w*\n[ \t]+(\S.*)")  # less a decorator of PyTorch's
_LOCATION = re.compile(r"\w\.[a-z]+:(\d+)\b")


def size(message: str, detail: str) -> float:
    """The largest difference that it reports: infinite for NaN, and 0 if it reports none."""
    for text in (message, detail):
        if found := _DIFFERENCE.search(text):
            return _finite_or_inf(float(next(filter(None, found.groups()))))
    found = _COMPARISON.search(message)
    return _finite_or_inf(float(found[1]) - float(found[2])) if found else 0


def site(message: str, detail: str) -> str:
    """Identifies the assertion that failed, for `elsewhere` to compare. Empty if it is unknown."""
    if marked := MARKED.search(detail):
        line = marked[1].strip()
        alike = [earlier.strip() for earlier in detail[: marked.start()].splitlines()].count(line)
        return digest(f"{line}\n{alike}")
    if frame := _FRAME.search(detail):
        return digest(f"{frame[1].strip()}\n0")
    # With no source text there is only the line's number, which an edit can change by itself.
    located = _LOCATION.search(detail) or _LOCATION.search(message)
    return f"{located[1]} {digest(_LOCATION.sub('', message))}" if located else ""


def elsewhere(one: str, other: str) -> bool:
    """Whether two sites are known to be different assertions."""
    return bool(one and other) and set(one.split()).isdisjoint(other.split())


def _finite_or_inf(value: float) -> float:
    return math.inf if math.isnan(value) else abs(value)
