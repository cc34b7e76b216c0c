import gzip
import json

from opmatrix_core.matrix import brief
from opmatrix_core.policy import DEFAULT, POLICIES
from opmatrix_service.results import archive, shipped


def test_the_shipped_marks_are_what_judging_the_shipped_results_gives():
    files = list(shipped.FOLDER.glob("*.opmatrix"))
    assert files
    for file in files:
        kept = json.loads(gzip.decompress(file.with_suffix(shipped.MARKS).read_bytes()))
        same = kept == shipped.marks(archive.Archive(file))  # pytest's diff would take minutes
        assert same, "Write them again: python benchmarks/ship.py"


def test_a_kept_mark_is_the_one_that_its_cell_gets(monkeypatch):
    monkeypatch.delenv("OPMATRIX_SHIPPED")
    files = shipped.holding(lambda target: True)
    for policy in (DEFAULT, POLICIES["lenient-1"]):
        for op in ("index_select", "__hfma"):
            judged = [brief(cell, policy) for cell in shipped.cells(op, files)]
            assert judged
            assert shipped.briefs(op, files, policy) == judged
