"""Patches are applied to a copy of the installed table, which is then imported and audited."""

import importlib.util
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.testing._internal import common_cuda

from opmatrix_core.audit import findings, patching, source
from opmatrix_core.audit.claimed_cells import claimed_cell
from opmatrix_core.formats import FORMATS
from opmatrix_core.nouns import DIRECTIONS
from opmatrix_core.policy import DEFAULT
from opmatrix_kernels.ops.claims import claim
from opmatrix_kernels.ops.opinfo import infos
from tests.fleets import CPU, cell, gpu

INSTALLED = Path(torch.__file__).parent
SPECIAL = f"{source.INTERNAL}/opinfo/definitions/special.py"
BF16 = torch.bfloat16


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "distributed", "generated")
    shutil.copytree(
        INSTALLED / source.INTERNAL, tmp_path / "torch" / source.INTERNAL, ignore=ignored
    )
    return tmp_path


def imported(checkout, file, sm=0):
    """The ops of one file of the copy, as a machine with that card would see them."""
    spec = importlib.util.spec_from_file_location("copied", checkout / "torch" / file)
    gates = {f"SM{n}OrLater": sm >= n for n in (53, 60, 70, 75, 80, 89, 90)} if sm else {}
    with patch.dict(vars(common_cuda), gates):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return {info.full_name: info for info in module.op_db}


def results(tables, states):
    """`states` has a state for each op, dtype, direction and target. `tables` are by target."""
    return [
        cell(state, target, op, dtype, way, claim(tables[target][op], device, stored, way))
        for (op, dtype, way, target), state in states.items()
        for device, stored in [(target.device, getattr(torch, FORMATS[dtype].torch))]
    ]


def plain(cells):
    found = findings.audit([claimed_cell(one, DEFAULT) for one in cells], {one.op for one in cells})
    return list(filter(patching.is_plain, found.findings))


def apply(checkout, diff):
    subprocess.run(["git", "apply", "-"], input=diff.encode(), cwd=checkout, check=True)


def claims(table):
    return {
        (op, device, way, dtype)
        for op, info in table.items()
        for device in ("cpu", "cuda")
        for way, listed in zip(
            DIRECTIONS, (info.supported_dtypes, info.supported_backward_dtypes), strict=True
        )
        for dtype in listed(device)
    }


def test_a_patched_table_has_no_plain_finding_left_and_no_other_claim_changed(checkout):
    states = {
        ("lu_unpack", "bf16", "forward", CPU): "valid",
        ("lu_unpack", "bf16", "backward", CPU): "unsupported",
        ("add", "bf16", "backward", CPU): "unsupported",
        ("abs", "fp16", "forward", CPU): "unsupported",
        ("abs", "fp16", "backward", CPU): "unsupported",
        ("isclose", "bf16", "forward", CPU): "valid",
        ("linalg.det", "fp16", "forward", CPU): "wrong",
    }
    before = results({CPU: infos()}, states)
    found = plain(before)
    assert {one.kind for one in found} == {"unclaimed", "raises", "stale-skip"}
    written = patching.write(patching.read(checkout), found, before)
    assert (written.settled, written.left) == (found, [])

    apply(checkout, written.diff)
    table = imported(checkout, source.MAIN)
    assert plain(results({CPU: table}, states)) == []
    assert claims(table) ^ claims(infos()) == {
        ("lu_unpack", "cpu", "forward", BF16),
        ("add", "cpu", "backward", BF16),
        ("abs", "cpu", "forward", torch.float16),
        ("abs", "cpu", "backward", torch.float16),
    }
    for device, dtype in (("cuda", BF16), ("cpu", torch.float16)):
        kept, had = (claim(x["isclose"], device, dtype, "backward") for x in (table, infos()))
        assert {skip.test for skip in kept.skips} == {skip.test for skip in had.skips}


def test_a_dtype_is_listed_for_exactly_the_cards_where_it_works(checkout):
    fleet = {gpu(sm): sm for sm in (70, 75, 80, 90)}
    states = {
        (op, "bf16", "forward", target): "valid" if sm >= 80 else "unsupported"
        for op in ("special.i0e", "special.bessel_j0")  # the table claims it of the first only
        for target, sm in fleet.items()
    }

    def audited():
        return results({t: imported(checkout, SPECIAL, sm) for t, sm in fleet.items()}, states)

    before = audited()
    found = plain(before)
    assert len(found) == 4
    written = patching.write(patching.read(checkout), found, before)
    assert written.diff.count("*[torch.bfloat16] if SM80OrLater else []") == 2
    apply(checkout, written.diff)
    assert plain(audited()) == []


def test_every_claim_points_to_the_line_that_makes_it():
    def line(place):
        path, number = place.rsplit(":", 1)
        return (INSTALLED.parent / path).read_text().splitlines()[int(number) - 1].strip()

    found = [claim(info, "cpu", BF16, "backward") for info in infos().values()]
    assert all(one.place for one in found if one)
    assert line(claim(infos()["lu_unpack"], "cuda", BF16, "forward").place).startswith("dtypes=")
    backward = claim(infos()["to_sparse"], "cuda", BF16, "backward")
    assert line(backward.place).startswith("backward_dtypesIfCUDA=")
    skips = claim(infos()["special.entr"], "cpu", BF16, "backward").skips
    assert skips and all(line(skip.place).startswith("DecorateInfo(") for skip in skips)
    assert all(skip.place.startswith(f"torch/{SPECIAL}:") for skip in skips)
