"""The export file: a zip with a manifest, and results as JSON lines.

Results are sorted by op and split among small members, so that one op can be read without the rest.
The zip's comment, and so the file's last bytes, is the SHA-256 of all that precedes it.
"""

import hashlib
import io
import json
import lzma
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import chain, islice
from typing import IO, NamedTuple, cast

from pydantic import ValidationError
from pydantic_core import to_json

from opmatrix_core.cells import Cell
from opmatrix_core.errors import OpmatrixError, TooLarge
from opmatrix_core.nouns import Model, Target
from opmatrix_service.results.encoding import as_text

FORMAT = "opmatrix-export"
VERSION = 3

MIB = 2**20
MAX_FILE = 256 * MIB
MAX_UNPACKED = 4096 * MIB
MAX_ITEM = 32 * MIB  # one result, or the manifest
_BUFFER = 128 * MIB  # results held back so that an op's lie together
_PART = MIB // 2  # a larger member packs better, and takes longer to read for one op
_PACKINGS = (zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA)

_MANIFEST = "manifest.json"
_IDS = "ids.json"
_ID_DIGITS = 10
_SEAL = b"opmatrix sha256:"
_SEAL_SIZE = len(_SEAL) + 64
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, KeyError, RuntimeError, ValueError),
)


class Manifest(Model):
    format: str = FORMAT
    version: int = VERSION
    created: datetime
    results: int
    targets: list[Target]
    backends: dict[str, list[str]]  # the ops of each
    parts: dict[str, list[str]]  # by op, the members that hold its results


class Written(NamedTuple):
    """A result that is JSON already, and so need not be opened."""

    id: str
    op: str
    target: Target
    text: str


def write(
    file: IO[bytes], results: Iterable[Cell | Written], packing: int = zipfile.ZIP_DEFLATED
) -> Manifest:
    """`file` must be empty, seekable and open for reading too.

    With `zipfile.ZIP_LZMA` as its `packing` it is much smaller, and much slower to write.
    """
    targets: set[Target] = set()
    backends: dict[str, set[str]] = defaultdict(set)
    ids: dict[str, list[str]] = defaultdict(list)
    with zipfile.ZipFile(file, "w", packing) as bundle:
        parts = _Parts(bundle, file)
        for each in results:
            targets.add(each.target)
            backends[each.target.backend].add(each.op)
            ids[each.op].append(each.id[:_ID_DIGITS])
            parts.add(each.op, each.text if isinstance(each, Written) else as_text(each))
        parts.flush()
        manifest = Manifest(
            created=datetime.now(UTC),
            results=sum(map(len, ids.values())),
            targets=sorted(targets, key=str),
            backends={backend: sorted(ops) for backend, ops in backends.items()},
            parts=parts.names,
        )
        bundle.writestr(_MANIFEST, manifest.model_dump_json())
        bundle.writestr(_IDS, json.dumps(ids))
        bundle.comment = bytes(_SEAL_SIZE)
    size = file.seek(0, os.SEEK_END)
    _check_size(size, sum(member.file_size for member in bundle.infolist()))
    seal = _seal(file, size - _SEAL_SIZE)
    file.seek(size - _SEAL_SIZE)
    file.write(seal)
    return manifest


def is_sealed(file: IO[bytes]) -> bool:
    """Whether it ends as an export does."""
    return _tail(file).startswith(_SEAL)


def verify(file: IO[bytes]) -> None:
    """Refuse a file unless every byte of it is as it was written."""
    size = file.seek(0, os.SEEK_END)
    _check_size(size, 0)
    if not is_sealed(file):
        raise OpmatrixError(
            "This is not an opmatrix export, or its end is missing."
            " Copy the file that `opmatrix export` wrote again, as it is."
        )
    if _tail(file) != _seal(file, size - _SEAL_SIZE):
        raise _damaged("its checksum does not match")


class Archive:
    """An open export. It reads no more of the file than it is asked for."""

    def __init__(self, file: IO[bytes] | os.PathLike[str]) -> None:
        with _refusing():
            self._bundle = zipfile.ZipFile(file)
            members = self._bundle.infolist()
            _check_size(0, sum(member.file_size for member in members))
            if any(member.compress_type not in _PACKINGS for member in members):
                raise _damaged("it is packed in another way than exports are")
            text = self._whole(_MANIFEST)
            _check_version(_Header.model_validate_json(text))
            self.manifest = Manifest.model_validate_json(text)
        self.name = self._bundle.filename or ""
        self.seal = self._bundle.comment.decode("ascii", "replace")  # it identifies the contents
        self._last: tuple[str, list[bytes]] = "", []  # the member that `cells` read last

    def cells(self, op: str) -> list[Cell]:
        quoted = to_json(op)  # a line without it need not be parsed
        with _refusing():
            names = dict.fromkeys(self.manifest.parts.get(op, []))
            lines = (line for name in names for line in self._remembered(name) if quoted in line)
            return [cell for cell in map(Cell.model_validate_json, lines) if cell.op == op]

    def __iter__(self) -> Iterator[Cell]:
        count = 0
        with _refusing():
            for name in dict.fromkeys(chain.from_iterable(self.manifest.parts.values())):
                for line in self._lines(name):
                    count += 1
                    yield Cell.model_validate_json(line)
        if count != self.manifest.results:
            raise _damaged(f"it holds {count} results and should hold {self.manifest.results}")

    def ops_with_id(self, start: str) -> list[str]:
        """The ops that may have a result whose id starts so."""
        with _refusing():
            ids = json.loads(self._whole(_IDS))
        return [op for op in ids if any(one.startswith(start[:_ID_DIGITS]) for one in ids[op])]

    def _remembered(self, name: str) -> list[bytes]:
        """Ops are mostly asked for in order, and neighbours share a member."""
        if (last := self._last)[0] != name:
            self._last = last = name, list(self._lines(name))
        return last[1]

    def _whole(self, name: str) -> bytes:
        with self._open(name) as member:
            return b"".join(islice(iter(member.read1, b""), MAX_ITEM // io.DEFAULT_BUFFER_SIZE))

    def _lines(self, name: str) -> Iterator[bytes]:
        with self._open(name) as member:
            while line := member.readline(MAX_ITEM):
                yield line

    def _open(self, name: str) -> io.BufferedReader:
        """A member's own `readline` is slow, and its `read` of LZMA has no bound on memory."""
        return io.BufferedReader(cast(io.RawIOBase, self._bundle.open(name)))


class _Header(Model):
    """What every version's manifest has."""

    format: str
    version: int


class _Parts:
    """Gathers results by op, and writes them out whenever it holds too many."""

    def __init__(self, bundle: zipfile.ZipFile, file: IO[bytes]) -> None:
        self.names: dict[str, list[str]] = defaultdict(list)
        self._bundle, self._file = bundle, file
        self._lines: dict[str, list[bytes]] = defaultdict(list)
        self._held = self._unpacked = 0

    def add(self, op: str, text: str) -> None:
        line = text.encode() + b"\n"
        if len(line) > MAX_ITEM:
            raise TooLarge(f"A result for {op} is over {MAX_ITEM // MIB} MiB. Leave it out.")
        self._lines[op].append(line)
        self._held += len(line)
        if self._held > _BUFFER:
            self.flush()

    def flush(self) -> None:
        part = bytearray()
        for number, (op, lines) in enumerate(sorted(self._lines.items()), 1):
            name = f"results/{len(self._bundle.filelist)}.jsonl"
            self.names[op].append(name)
            part += b"".join(lines)
            if len(part) >= _PART or number == len(self._lines):
                self._bundle.writestr(name, part)
                part.clear()
        self._unpacked += self._held
        self._lines.clear()
        self._held = 0
        _check_size(self._file.tell(), self._unpacked)


def _tail(file: IO[bytes]) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - _SEAL_SIZE, 0))
    return file.read()


def _seal(file: IO[bytes], size: int) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, size, MIB):
        digest.update(file.read(min(MIB, size - start)))
    return _SEAL + digest.hexdigest().encode()


def _check_size(packed: int, unpacked: int) -> None:
    if packed > MAX_FILE or unpacked > MAX_UNPACKED:
        raise TooLarge(
            f"An export may be {MAX_FILE // MIB} MiB, and {MAX_UNPACKED // MIB} MiB unpacked."
            " Export less at a time, with --job, --arch or --backend."
        )


def _check_version(header: _Header) -> None:
    if header.format != FORMAT:
        raise _damaged("its manifest is of another format")
    if header.version > VERSION:
        raise OpmatrixError(
            f"The export is of version {header.version}, and this opmatrix reads up to {VERSION}."
            " A newer release wrote it: upgrade opmatrix."
        )


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except _UNREADABLE as error:
        raise _damaged(str(error)) from error


def _damaged(cause: str) -> OpmatrixError:
    return OpmatrixError(f"The export is damaged ({cause}). Copy or export it again.")
