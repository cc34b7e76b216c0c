"""Makes exports into the results that ship with the package.

    python benchmarks/ship.py [EXPORT...] [--without OP...]

A result replaces the shipped one of its cell, and the rest stay. With no export it only writes the
marks again, which is needed after a change to how results are judged or worded.
"""

import argparse
import gzip
import json
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

from opmatrix_core import current, judges
from opmatrix_core.anonymity import anonymous
from opmatrix_core.answers import called
from opmatrix_core.cells import Cell
from opmatrix_core.nouns import Evidence, Target
from opmatrix_service.results import archive, shipped


def file_for(target: Target) -> Path:
    """The dtypes and releases of one device share a file, where what they repeat is packed once."""
    place = called(target) if target.evidence is Evidence.RAN else target.evidence
    return shipped.FOLDER / f"{place}-{target.backend}.opmatrix".lower().replace(" ", "-")


def by_cell(files: list[Path]) -> dict[current.Key, list[Cell]]:
    runs = defaultdict(list)
    for file in files:
        for cell in archive.Archive(file):
            runs[current.key(cell)].append(anonymous(cell) if cell.provenance.host else cell)
    return {key: kept for key, history in runs.items() if (kept := current.standing(history))}


def add(exports: list[Path], without: list[str]) -> None:
    """Writes only the files that get a result, since git keeps every version of a file whole."""
    files: dict[Path, dict[current.Key, list[Cell]]] = defaultdict(dict)
    for key, runs in by_cell(exports).items():
        if runs[0].op not in without:
            files[file_for(runs[0].target)][key] = runs
    for file, new in files.items():
        old = by_cell([file] if file.exists() else [])
        cells = [cell for _, runs in sorted((old | new).items()) for cell in runs]
        with file.open("w+b") as out:
            archive.write(out, cells, zipfile.ZIP_LZMA)
        print(f"{file.name}: {file.stat().st_size:,} bytes")
        kinds = Counter((c.dtype, c.target.backend_version, c.provenance.judge) for c in cells)
        for (dtype, version, judge), count in sorted(kinds.items()):
            print(f"  {count:6,} {dtype} {version}{' (old judge)' * judges.is_old(judge)}")


def main(exports: list[Path], without: list[str]) -> None:
    if exports:
        add(exports, without)
    for file in shipped.FOLDER.glob(f"*{shipped.MARKS}"):
        file.unlink()
    for file in shipped.FOLDER.glob("*.opmatrix"):
        marks = json.dumps(shipped.marks(archive.Archive(file))).encode()
        file.with_suffix(shipped.MARKS).write_bytes(gzip.compress(marks, mtime=0))
    print(f"In all: {sum(file.stat().st_size for file in shipped.FOLDER.iterdir()):,} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="*", type=Path)
    parser.add_argument("--without", nargs="*", default=[], help="ops to leave as they are")
    main(**vars(parser.parse_args()))
