import hashlib
import io
import json
import random
import zipfile
from pathlib import Path

import pytest

from opmatrix_core.errors import OpmatrixError, TooLarge
from opmatrix_core.jobs import Labels
from opmatrix_core.transfers import ExportQuery
from opmatrix_service.results import archive, cells, ingest, transfers
from opmatrix_service.results.selection import Selection
from tests.fleets import START
from tests.made_up import CPU, bad, cell, good, put

VERSION_1 = Path(__file__).parent / "version-1.opmatrix"


def packed(*results):
    file = io.BytesIO()
    archive.write(file, results)
    return file


def stored(store):
    with store.read() as db:
        return sorted(
            (each.open() for each in cells.every(db)), key=lambda each: each.provenance.at
        )


def exported(store, **filters):
    file = io.BytesIO()
    transfers.export(store, ExportQuery(**filters), file)
    return sorted(archive.Archive(file), key=lambda each: each.provenance.at)


def rewritten(file, change):
    """An export with its members changed, and a checksum that matches."""
    with zipfile.ZipFile(file) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(members)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in members.items():
            new.writestr(name, content)
        new.comment = bytes(80)
    body = out.getvalue()[:-80]
    return io.BytesIO(body + b"opmatrix sha256:" + hashlib.sha256(body).hexdigest().encode())


def test_results_arrive_whole_and_a_second_import_changes_nothing(store):
    since = {"labels": Labels(commit="abc"), "commit_since": START, "build_since": START}
    results = [
        cell(good(), bad(excess=float("inf")), host="far", build="b1", **since),
        cell(op="../ö/\\", target=CPU),
        cell(labels=Labels(pull_request="7")),
    ]
    assert transfers.import_(store, packed(*results)).new == 3
    assert transfers.import_(store, packed(*results)).new == 0
    assert stored(store) == exported(store) == results


def test_importing_old_results_does_not_replace_newer_ones(sqlite_store):
    old, new = cell(good(), bad()), cell(good(), good("duplicates"))
    put(sqlite_store, new)
    transfers.import_(sqlite_store, packed(old))
    with sqlite_store.read() as db:
        assert [each.judge().verdict for each in cells.own(db, Selection())] == ["valid"]


def test_a_later_export_withdraws_what_came_from_a_card_that_went_bad(store):
    sound, doubted = cell(good(), bad()), cell(good(), good("duplicates"))
    marked = doubted.provenance.model_copy(update={"suspect": True})
    first, second = (
        packed(sound, doubted),
        packed(doubted.model_copy(update={"provenance": marked})),
    )
    for file, verdict in ((first, "valid"), (second, "limited"), (first, "limited")):
        transfers.import_(store, file)
        with store.read() as db:
            assert [each.judge().verdict for each in cells.own(db, Selection())] == [verdict]


def test_an_export_takes_only_what_its_filters_admit(sqlite_store):
    results = [cell(job="aa11"), cell(job="aa11", target=CPU), cell(job="bb22", op="mul")]
    put(sqlite_store, *results)
    assert exported(sqlite_store, job=["aa", "aa11"]) == results[:2]
    assert exported(sqlite_store, arch=["H100"]) == [results[0], results[2]]
    with pytest.raises(OpmatrixError, match="nothing to export"):
        exported(sqlite_store, backend=["jax"])


def test_an_anonymous_export_names_no_host_and_keeps_pull_requests_apart(sqlite_store):
    labels = Labels(commit="secret", branch="secret", pull_request="secret", run_url="secret")
    put(sqlite_store, cell(host="secret", worker="secret", labels=labels))
    [result] = exported(sqlite_store, anonymous=True)
    assert "secret" not in result.model_dump_json()
    assert result.provenance.labels.pull_request


def test_any_changed_or_missing_byte_refuses_the_file(sqlite_store):
    data = packed(cell(), cell(op="mul")).getvalue()
    for place in [0, len(data) - 1, *random.Random(1).sample(range(len(data)), 100)]:
        flipped = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        for damaged in (flipped, data[:place]):
            with pytest.raises(OpmatrixError, match=r"damaged|not an opmatrix export"):
                transfers.import_(sqlite_store, io.BytesIO(damaged))
    assert stored(sqlite_store) == []


@pytest.mark.parametrize("content", [b'{"op": "mul"}\n', b"", b"\xff"])
def test_a_bad_last_result_leaves_none_of_the_earlier_ones(store, monkeypatch, content):
    monkeypatch.setattr(ingest, "BATCH", 1)
    monkeypatch.setattr(archive, "_PART", 1)
    file = packed(cell(), cell(), cell(op="mul"))
    file = rewritten(file, lambda members: members.update({"results/1.jsonl": content}))
    with pytest.raises(OpmatrixError, match="damaged"):
        transfers.import_(store, file)
    assert stored(store) == []


def test_a_newer_releases_file_says_to_upgrade(sqlite_store):
    manifest = json.dumps({"format": "opmatrix-export", "version": archive.VERSION + 1})
    file = rewritten(packed(cell()), lambda members: members.update({"manifest.json": manifest}))
    with pytest.raises(OpmatrixError, match="upgrade opmatrix"):
        transfers.import_(sqlite_store, file)


@pytest.mark.parametrize("limit", ["MAX_FILE", "MAX_UNPACKED"])
def test_what_is_too_large_is_neither_written_nor_read(sqlite_store, monkeypatch, limit):
    file = packed(cell())
    monkeypatch.setattr(archive, limit, 100)
    with pytest.raises(TooLarge):
        transfers.import_(sqlite_store, file)
    with pytest.raises(TooLarge):
        packed(cell())


def test_an_export_larger_than_its_buffer_loses_nothing(monkeypatch):
    monkeypatch.setattr(archive, "_BUFFER", 1000)
    results = [cell(op=op) for op in ("add", "mul") * 10]
    opened = archive.Archive(packed(*results))
    assert len(opened.manifest.parts["add"]) > 1
    assert list(opened.cells("add")) == results[::2]


@pytest.mark.parametrize("packing", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_ops_that_share_a_member_are_read_apart(packing):
    # The second result holds the first one's name too, as its job.
    results = [cell(op="add"), cell(op="addmm", job="add"), cell(op='ö"\\')]
    archive.write(file := io.BytesIO(), results, packing)
    opened = archive.Archive(file)
    assert len({name for names in opened.manifest.parts.values() for name in names}) == 1
    assert [opened.cells(one.op) for one in results] == [[one] for one in results]
    assert list(opened) == results


def test_a_version_2_export_still_opens(sqlite_store):
    """The file holds real results, and must never be written again."""
    with VERSION_1.with_name("version-2.opmatrix").open("rb") as file:
        assert transfers.import_(sqlite_store, file).new == 4
    results = {(c.op, c.direction): c for c in stored(sqlite_store)}
    assert results["index_select", "forward"].judge().verdict == "valid"
    backward = results["index_select", "backward"]
    assert backward.judge().verdict == "limited"
    assert any(o.witness and o.witness.program and o.figures for o in backward.outcomes)


def test_a_version_1_export_still_opens(sqlite_store):
    """The file holds real results, and must never be written again."""
    with VERSION_1.open("rb") as file:
        assert transfers.import_(sqlite_store, file).new == 6
    results = {(c.op, c.direction, c.target.arch): c for c in stored(sqlite_store)}
    assert results["__hfma", "forward", "sm_75"].judge().verdict == "unsupported"
    assert results["__hfma", "forward", "sm_80"].judge().runs
    assert results["index_select", "forward", "cpu"].judge().verdict == "valid"
    backward = results["index_select", "backward", "cpu"]
    assert (backward.judge().verdict, backward.claim.supported) == ("limited", True)
    assert any(o.witness and o.witness.program for o in backward.outcomes)
    with VERSION_1.open("rb") as file:
        assert archive.Archive(file).ops_with_id(backward.id) == ["index_select"]
