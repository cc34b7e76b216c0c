import subprocess
from textwrap import dedent

import pytest

from opmatrix_core.audit import findings, patching, source
from opmatrix_core.audit.claimed_cells import claimed_cell
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.outcomes import Claim, Skip
from opmatrix_core.policy import DEFAULT
from tests.fleets import cell, gpu
from tests.made_up import put

HEAD = """\
from torch.testing._internal.common_dtype import floating_types, floating_types_and
from torch.testing._internal.common_cuda import SM53OrLater, SM80OrLater
"""
YES, NO = Claim(supported=True), Claim(supported=False)
TEST = "TestUnaryUfuncs.test_reference_numerics_large"
SKIP = "DecorateInfo(skip, 'TestUnaryUfuncs', 'test_reference_numerics_large'"
STALE = Claim(supported=True, skips=[Skip(test=TEST, kind="skip", passes=True)])
FAILING = Claim(supported=True, skips=[Skip(test=TEST, kind="skip", passes=False)])


@pytest.fixture
def table(tmp_path):
    def write(entry, newline="\n"):
        file = tmp_path / "torch" / source.MAIN
        file.parent.mkdir(parents=True, exist_ok=True)
        gates = (f"SM{sm}OrLater = None\n" for sm in (53, 70, 75, 80, 89, 90))
        file.with_name("common_cuda.py").write_text("".join(gates))
        file.write_text(f"{HEAD}op_db = [\n{dedent(entry)},\n]\n", "utf-8", newline=newline)
        return file

    return write


@pytest.fixture
def patched(table, tmp_path):
    """The entry after the patch, and the reasons for what is left."""

    def run(entry, *cells, newline="\n"):
        file = table(entry, newline)
        found = findings.audit(
            [claimed_cell(c, DEFAULT) for c in cells], {c.op for c in cells}
        ).findings
        written = patching.write(patching.read(tmp_path), found, cells)
        if written.diff:
            subprocess.run(["git", "apply"], input=written.diff.encode(), cwd=tmp_path, check=True)
        assert not patching.write(patching.read(tmp_path), found, cells).diff
        run.imports, _, text = file.read_text("utf-8").partition("op_db = [\n")
        return text.removesuffix(",\n]\n"), [left.reason for left in written.left]

    return run


def cuda(listed):
    return f"OpInfo('add', dtypes=floating_types(), dtypesIfCUDA=floating_types_and({listed}), supports_autograd=False)"  # noqa: E501


@pytest.mark.parametrize(
    ("before", "fleet", "gate"),
    [
        ("", [(75, "unsupported", NO), (80, "valid", NO)], "SM80OrLater"),
        ("", [(90, "valid", NO)], "SM90OrLater"),
        ("", [(75, "unsupported", NO), (86, "valid", NO)], "SM80OrLater"),
        ("torch.bfloat16", [(70, "unsupported", YES), (75, "limited", YES)], "SM75OrLater"),
        (
            "*[torch.bfloat16] if SM53OrLater or TEST_WITH_ROCM else []",
            [(70, "unsupported", YES), (80, "valid", YES)],
            "SM80OrLater or TEST_WITH_ROCM",
        ),
    ],
)
def test_the_gate_sits_on_the_oldest_card_that_works(patched, before, fleet, gate):
    cells = (cell(state, gpu(sm), claim=claim) for sm, state, claim in fleet)
    assert patched(cuda(before), *cells) == (cuda(f"*[torch.bfloat16] if {gate} else []"), [])
    assert gate.split()[0] in patched.imports


def test_a_gate_names_the_cuda_version_where_that_decides(patched):
    cells = cell("unsupported", gpu(80, "11.8"), claim=NO), cell("valid", gpu(80, "12.4"), claim=NO)
    gate = "SM80OrLater and _get_torch_cuda_version() >= (12, 4)"
    assert patched(cuda(""), *cells)[0] == cuda(f"*[torch.bfloat16] if {gate} else []")
    assert "_get_torch_cuda_version" in patched.imports


def test_a_stricter_gate_for_backward_leaves_forward_as_it_was(patched):
    """The situation of pytorch/pytorch#60922."""
    cells = [
        cell(state, gpu(sm), op="einsum", direction="backward", claim=YES)
        for sm, state in ((53, "unsupported"), (70, "valid"))
    ]
    entry = "OpInfo('einsum',\n       dtypes=floating_types_and(torch.half, torch.bfloat16){})"
    gated = "floating_types_and(torch.half, *[torch.bfloat16] if SM70OrLater else [])"
    after = entry.format(f",\n       backward_dtypesIfCUDA={gated}")
    assert patched(entry.format(""), *cells) == (after, [])


@pytest.mark.parametrize(
    ("entry", "cells", "reason"),
    [
        (
            cuda("torch.bfloat16"),
            [cell("valid", gpu(80), claim=YES), cell("unsupported", gpu(90), claim=YES)],
            "none of PyTorch's gates fits",
        ),
        ("OpInfo('add', dtypes=a if b else c)", [cell("valid", claim=NO)], "not a plain list"),
        ("OpInfo('mul', dtypes=floating_types())", [cell("valid", claim=NO)], "no such entry"),
        (
            "*(OpInfo('add', variant_test_name=v, dtypes=floating_types()) for v in ('a', 'b'))",
            [cell("valid", op="add.a", claim=NO)],
            "other ops share its entry",
        ),
        (
            f"OpInfo('add', skips=[{SKIP}, device_type='cuda')])",
            [cell("valid", gpu(90), claim=STALE), cell("valid", gpu(80), claim=FAILING)],
            "still fails on another target",
        ),
        (
            f"OpInfo('add', skips=[{SKIP}, active_if=IS_WINDOWS)])",
            [cell("valid", claim=STALE)],
            "no such plain skip",
        ),
        (
            cuda(""),
            [cell("valid", gpu(90, version="2.11.0"), claim=NO), cell("unsupported", gpu(90))],
            "a build nearer to this table",
        ),
    ],
)
def test_what_is_not_plain_is_left_with_its_reason(patched, entry, cells, reason):
    after, [left] = patched(entry, *cells)
    assert after == entry
    assert reason in left


def test_a_wrong_kernel_is_no_reason_to_change_the_table(patched):
    entry = cuda("torch.bfloat16")
    assert patched(entry, cell("wrong", gpu(90), claim=YES)) == (entry, [])


BOTH = [cell("valid", claim=STALE), cell("valid", gpu(90), claim=STALE)]
ONLY = f"{SKIP}, dtypes=(torch.bfloat16,))"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("before", "cells", "after"),
    [
        (f"skips=(\n  é,\n  # Why.\n  {ONLY},\n), x=1", BOTH, "skips=(\n  é,\n), x=1"),
        (f"skips=(\n  # Why.\n  {ONLY},\n  b,\n)", BOTH, "skips=(\n  # Why.\n  b,\n)"),
        (f"skips=({ONLY}, b)", BOTH, "skips=(b,)"),
        (f"skips=({ONLY},), x=1", BOTH, "x=1"),
        (
            f"skips=[{SKIP}, dtypes=[torch.half, torch.bfloat16])]",
            BOTH,
            f"skips=[{SKIP}, dtypes=[torch.half])]",
        ),
        (f"skips=[{ONLY}]", BOTH[:1], f"skips=[{ONLY[:-1]}, device_type='cuda')]"),
    ],
)
def test_a_skip_loses_just_what_was_shown_to_be_stale(patched, before, cells, after, newline):
    done = patched(f"OpInfo('add', {before})", *cells, newline=newline)
    assert done == (f"OpInfo('add', {after})", [])


def test_the_command_prints_the_diff_alone(cli, sqlite_store, table, tmp_path):
    table(cuda(""))
    put(sqlite_store, cell("valid", gpu(90), claim=NO), cell("valid", gpu(80), claim=NO))
    for checkout, path in ((tmp_path, "a/torch/testing"), (tmp_path / "torch", "a/testing")):
        result = cli("audit", "--patch", checkout, "--arch", "sm_90")
        assert result.stdout.startswith(f"--- {path}")
        assert "SM80OrLater else" in result.stdout
        assert "Findings that this settles: 1" in result.stderr


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    with pytest.raises(OpmatrixError, match="is no checkout of PyTorch"):
        patching.read(tmp_path)
