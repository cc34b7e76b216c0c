"""A user's own claims, read from TOML or CSV."""

import csv
import io
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Annotated, Literal

from packaging.version import Version
from pydantic import Field, ValidationError

from opmatrix_core import spelling
from opmatrix_core.audit.claimed_cells import ClaimedCell
from opmatrix_core.audit.coverage import OWN_TEST
from opmatrix_core.errors import OpmatrixError, TooLarge
from opmatrix_core.gates.conditions import locate
from opmatrix_core.nouns import DIRECTIONS, Direction, Dtype, Target
from opmatrix_core.outcomes import Claim, Skip, Tolerance
from opmatrix_core.requests import Line, Request

MAX_BYTES = 4 * 2**20
MAX_ROWS = 50_000

_COLUMNS = (
    *("op", "dtype", "supported", "forward", "backward", "direction"),
    *("arch", "cuda", "backend", "skip", "atol", "rtol"),
)
_HEADINGS = {
    **{name + plural: name for name in _COLUMNS for plural in ("", "s")},
    **dict.fromkeys(("sm", "gpu", "card", "device"), "arch"),
    "operator": "op",
}
_NARROWING = {"arch", "sm", "cuda", "version", "backend", "capability"}
_YES = ("yes", "y", "true", "1", "1.0", "x", "supported")
_NO = ("no", "n", "false", "0", "0.0", "unsupported")

Error = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Row(Request):
    """One claim. An empty selector admits every target."""

    place: Line = ""  # "line 3", to point a finding at
    op: Line  # a name or a glob
    dtype: Dtype
    direction: Direction | None = None
    supported: bool
    arch: Annotated[str, Field(pattern=r"^(|cpu|cuda|sm_\d{2,3}\+?)$")] = ""
    cuda: Annotated[str, Field(pattern=r"^(\d{1,2}(\.\d{1,2})?\+?)?$")] = ""
    backend: Line = ""
    skip: Literal["", "skip", "xfail"] = ""
    atol: Error = 0
    rtol: Error = 0

    @property
    def claim(self) -> Claim:
        skips = [Skip(test=OWN_TEST, kind=self.skip)] if self.skip else []
        tolerance = Tolerance(test=OWN_TEST, atol=self.atol, rtol=self.rtol)
        tolerances = [tolerance] if self.atol or self.rtol else []
        return Claim(supported=self.supported, skips=skips, tolerances=tolerances)

    def admits(self, target: Target) -> bool:
        point = locate(target)
        if self.arch.endswith("+"):
            arch = "sm" in point and point["sm"] >= Version(self.arch[3:-1])
        else:
            arch = self.arch in ("", target.arch) or (self.arch == "cuda" and "sm" in point)
        if self.cuda.endswith("+"):
            cuda = "cuda" in point and point["cuda"] >= Version(self.cuda[:-1])
        else:
            cuda = not self.cuda or spelling.version_matches(self.cuda, target.cuda)
        return arch and cuda and self.backend in ("", target.backend)

    @property
    def precision(self) -> tuple[int, ...]:
        """Where rows overlap, the one that says most exactly what it is about decides."""
        exact_arch = bool(self.arch) + (self.arch not in ("", "cuda") and "+" not in self.arch)
        selectors = exact_arch + bool(self.cuda) + bool(self.backend) + bool(self.direction)
        return not spelling.is_glob(self.op), selectors


class Table:
    """Rows, looked up by cell."""

    def __init__(self, rows: Sequence[Row], ops: Collection[str]) -> None:
        self._rows: dict[tuple[str, Dtype], list[Row]] = defaultdict(list)
        found = {text: spelling.find_ops(text, ops) for text in {row.op for row in rows}}
        for row in rows:
            for op in found[row.op]:
                self._rows[op, row.dtype].append(row)

    def row_for(self, cell: ClaimedCell) -> Row | None:
        """The most exact row about the cell; of equals, the last."""
        rows = reversed(self._rows.get((cell.op, cell.dtype), []))
        about = (r for r in rows if r.direction in (None, cell.direction) and r.admits(cell.target))
        return max(about, key=lambda row: row.precision, default=None)


def read(text: str, toml: bool) -> list[Row]:
    rows: list[Row] = []
    said: dict[tuple[object, ...], Row] = {}
    for place, fields in _toml_records(text) if toml else _csv_records(text):
        try:
            rows += (new := list(_rows(place, fields)))
        except OpmatrixError as error:
            raise OpmatrixError(f"{place.capitalize()}: {error}") from error
        except ValidationError as error:
            field = str(error.errors()[0]["loc"][0])
            raise OpmatrixError(
                f'{place.capitalize()}: {field} is "{fields.get(field)}".'
                f" {error.errors()[0]['msg']}."
            ) from error
        if len(rows) > MAX_ROWS:
            raise TooLarge(f"A table may hold {MAX_ROWS:,} claims. Use globs, or split it.")
        for row in new:
            key = (row.op, row.dtype, row.direction, row.arch, row.cuda, row.backend)
            if (first := said.setdefault(key, row)).supported != row.supported:
                raise OpmatrixError(f"{place.capitalize()} contradicts {first.place}. Keep one.")
    if not rows:
        raise OpmatrixError("The table holds no claim. Each needs op, dtype and supported.")
    return rows


def _toml_records(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise OpmatrixError(f"The table is not valid TOML: {error}.") from error
    entries = document.pop("claim", None) or document.pop("claims", [])
    if document or not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
        raise OpmatrixError("Put each claim under a [[claim]] heading, and nothing outside them.")
    for number, entry in enumerate(entries, 1):
        fields = {}
        for key, value in entry.items():
            if key == "cuda" and isinstance(value, float):
                raise OpmatrixError(f'Claim {number}: write cuda = "{value}", in quotes.')
            parts = value if isinstance(value, list) else [value]
            fields[_column(key, f"Claim {number}")] = ", ".join(map(str, parts)).strip()
        yield f"claim {number}", fields


def _csv_records(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The header is the first line that names op and dtype, and it shows the delimiter."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])
            if {"op", "dtype"} <= {_HEADINGS.get(name.strip().lower()) for name in header}:
                yield from _below(header, lines[start + 1 :], start + 1, delimiter)
                return
    raise OpmatrixError("The table has no header. Start it with the line: op,dtype,supported")


def _below(
    header: list[str], lines: list[str], offset: int, delimiter: str
) -> Iterator[tuple[str, dict[str, str]]]:
    records = list(_records(header, lines, offset, delimiter))
    # A column with no value says nothing, whatever its heading.
    used = [any(values[i] for _, values in records) for i in range(len(header))]
    pairs = zip(header, used, strict=True)
    columns = [_column(name, f"Line {offset}") if filled else "" for name, filled in pairs]
    if repeated := next((name for name in columns if name and columns.count(name) > 1), ""):
        raise OpmatrixError(f'Line {offset}: there are two "{repeated}" columns. Keep one.')
    if records and (empty := next((name for name in ("op", "dtype") if name not in columns), "")):
        raise OpmatrixError(f"The {empty} column is empty. Every claim needs an op and a dtype.")
    for place, values in records:
        fields = {name: value for name, value in zip(columns, values, strict=False) if name}
        if any(fields.values()):  # and not just a remark
            yield place, fields


def _records(
    header: list[str], lines: list[str], offset: int, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    """Yields each line's place and its values, padded so that every column has one."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            values = [value.strip() for value in record]
            if not any(values) or next(filter(None, values)).startswith("#") or record == header:
                continue
            place = f"line {offset + reader.line_num}"
            if any(values[len(header) :]):
                raise OpmatrixError(f"{place.capitalize()} has more values than there are columns.")
            yield place, values + [""] * (len(header) - len(values))
    except csv.Error as error:
        raise OpmatrixError(f"Line {offset + reader.line_num}: {error}.") from error


def _column(heading: str, place: str) -> str:
    """Returns the column that a heading means, or an empty string for a column of remarks."""
    name = heading.strip().lower()
    if name in _HEADINGS:
        return _HEADINGS[name]
    # To pass over "arhc" or "min cuda" would silently widen the claims.
    words = re.findall(r"[a-z]+", name)
    if get_close_matches(name, _COLUMNS, cutoff=0.75) or _NARROWING.intersection(words):
        raise OpmatrixError(f'{place}: "{heading}" is none of {", ".join(_COLUMNS)}. Rename it.')
    return ""


def _rows(place: str, fields: Mapping[str, str]) -> Iterator[Row]:
    if missing := next((name for name in ("op", "dtype") if not fields.get(name)), ""):
        raise OpmatrixError(f"{missing} is missing.")
    skip = fields.get("skip", "").lower()
    shared = {
        "place": place,
        "cuda": _from(_number(fields.get("cuda", "")), spelling.cuda),
        "backend": (fields.get("backend") and spelling.backend(fields["backend"])) or "",
        "skip": "skip" if skip in _YES else "" if skip in _NO else skip,
        **{name: _number(fields.get(name, "")) or 0 for name in ("atol", "rtol")},
    }
    for direction, supported in _support(fields):
        for op in _list(fields["op"]):
            for dtype in _list(fields["dtype"]):
                for arch in _list(fields.get("arch", "")) or [""]:
                    about = {"op": op, "dtype": spelling.dtype(dtype), "arch": _from(arch, _arch)}
                    said = {"direction": direction, "supported": supported}
                    yield Row.model_validate(shared | about | said)


def _support(fields: Mapping[str, str]) -> list[tuple[str | None, bool]]:
    """Reads the claim from `supported` and `direction`, or from `forward` and `backward`."""
    direction = fields.get("direction", "").lower()
    answers: dict[str | None, str] = {way: fields.get(way, "") for way in DIRECTIONS}
    if fields.get("supported"):
        way = None if direction in ("", "both") else direction
        answers[way] = answers.get(way) or fields["supported"]
    given = {way: answer.lower() for way, answer in answers.items() if answer}
    if not given:
        raise OpmatrixError("supported is missing. Write yes or no.")
    if odd := next((answer for answer in given.values() if answer not in _YES + _NO), ""):
        raise OpmatrixError(f'"{odd}" is neither yes nor no.')
    return [(way, answer in _YES) for way, answer in given.items()]


def _number(text: str) -> str:
    """No error or version is in the thousands, so a comma within digits is a decimal one."""
    return "" if text.lower() in ("-", "n/a") else re.sub(r"(?<=\d),(?=\d)", ".", text)


def _list(text: str) -> list[str]:
    return [part.strip() for part in re.split(r"[,;]", text) if part.strip()]


def _arch(text: str) -> str:
    return "cuda" if text.lower() in ("cuda", "gpu") else spelling.arch(text)


def _from(text: str, spell: Callable[[str], str]) -> str:
    """Spell a value, keeping "and later" (`sm_80+`, `>=11.0`) as a final plus."""
    if text.lower() in ("", "*", "any", "all"):
        return ""
    bare = text.removeprefix(">=").removesuffix("+")
    return spell(bare.strip()) + ("+" if bare != text else "")
