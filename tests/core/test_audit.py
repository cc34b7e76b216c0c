import pytest

from opmatrix_core.audit import findings, table
from opmatrix_core.audit.claimed_cells import claimed_cell
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.outcomes import Claim, Outcome, Skip, Tolerance
from opmatrix_core.policy import DEFAULT
from tests.fleets import CPU, cell, gpu
from tests.made_up import bad, good

YES, NO = Claim(supported=True), Claim(supported=False)
NUMERICS = "TestUnaryUfuncs.test_reference_numerics_large"


def audit(cells, rows=()):
    return findings.audit([claimed_cell(c, DEFAULT) for c in cells], {c.op for c in cells}, rows)


def kinds(*cells, rows=()):
    return [finding.kind for finding in audit(cells, rows).findings]


def skipping(test, **more):
    return Claim(supported=True, skips=[Skip(test=test, kind="skip", **more)])


def allowing(atol=0, rtol=0, test="*.*"):
    return Claim(supported=True, tolerances=[Tolerance(test=test, atol=atol, rtol=rtol)])


def test_addmm_works_on_ampere_but_is_claimed_unsupported():
    """The situation of pytorch/pytorch#50440."""
    states = {70: "unsupported", 75: "unsupported", 80: "valid", 86: "valid"}
    result = audit([cell(state, gpu(sm), op="addmm", claim=NO) for sm, state in states.items()])
    assert [(f.kind, f.target.arch) for f in result.findings] == [
        ("unclaimed", "sm_80"),
        ("unclaimed", "sm_86"),
    ]
    assert result.findings[0].edit.startswith("Add torch.bfloat16 to dtypesIfCUDA for sm_80")


def test_a_wrong_backward_claim_is_found_with_the_skip_that_hid_it():
    """The situation of pytorch/pytorch#60922."""
    claim, old = skipping("TestCommon.test_dtypes"), gpu(53, "10.2")
    forward = cell("valid", old, op="einsum", claim=claim)
    backward = cell("unsupported", old, op="einsum", direction="backward", claim=claim)
    [finding] = audit([forward, backward]).findings
    assert (finding.kind, finding.direction) == ("raises", "backward")
    assert "TestCommon.test_dtypes hides this" in finding.evidence
    assert finding.edit.startswith("Remove torch.bfloat16 from backward_dtypesIfCUDA")


@pytest.mark.parametrize(
    ("state", "claimed", "unclaimed"),
    [
        ("valid", [], ["unclaimed"]),
        ("limited", ["limited"], []),
        ("wrong", ["wrong"], []),
        ("unsupported", ["raises"], []),
        ("crashed", ["raises"], []),
        ([Outcome(family="ordinary", judged=5, refused=1)], ["raises"], []),
        ("inconclusive", [], []),
        ("no gradient", [], []),
    ],
)
def test_claims_are_checked_in_both_directions(state, claimed, unclaimed):
    assert kinds(cell(state, claim=YES)) == claimed
    assert kinds(cell(state, claim=NO)) == unclaimed


def test_a_wrong_value_is_shown_and_no_skip_is_blamed_for_what_its_test_never_tries():
    claim = skipping("TestCommon.test_dtypes")
    crash = Outcome(family="layouts", crashed=1, crash="misaligned address")
    cells = [cell([bad("ordinary")], claim=claim), cell([good(), crash], op="mul", claim=claim)]
    wrong, raises = audit(cells).findings
    assert "got 512, expected 1024" in wrong.evidence
    assert (wrong.repro, "upcast to float32" in wrong.edit) == (
        cells[0].witness_id("ordinary"),
        True,
    )
    assert (raises.kind, "hides" in raises.evidence) == ("raises", False)


def test_a_skip_is_stale_only_if_its_own_comparison_passes():
    assert kinds(cell("valid", claim=skipping(NUMERICS, passes=True))) == ["stale-skip"]
    assert kinds(cell("valid", claim=skipping(NUMERICS, passes=False))) == []
    result = audit([cell("valid", claim=skipping("TestCommon.test_out"))])
    assert (result.findings, result.skips_not_covered) == ([], 1)


def test_an_entry_for_another_device_claims_nothing():
    claim = skipping("*.*", reason="Only runs on cuda")
    assert audit([cell("unsupported", claim=claim)]).claims == 0


@pytest.mark.parametrize(
    ("claim", "loose"),
    [
        (allowing(atol=0.5), True),
        (allowing(rtol=0.1), True),
        (allowing(atol=0.05, rtol=0.02), False),
        (allowing(atol=0.5, test="TestInductorOpInfo.test_comprehensive"), False),
    ],
)
def test_a_tolerance_is_loose_only_far_above_an_error_that_we_measured(claim, loose):
    assert kinds(cell("valid", claim=claim)) == ["loose-tolerance"] * loose


CSV = """op,dtype,supported,direction,arch,cuda,skip,atol
torch.add,bfloat16,no,,,,,
add,bf16,yes,forward,sm_80+,11.0+,skip,0.5
F.silu,"bf16, fp16",yes,,H100,,,
"""
TOML = """
[[claim]]
op = "torch.add"
dtype = "bfloat16"
supported = false

[[claim]]
op = "add"
dtype = "bf16"
forward = true
arch = ">=8.0"
cuda = "11.0+"
skip = true
atol = 0.5

[[claim]]
op = "F.silu"
dtype = ["bf16", "fp16"]
supported = true
arch = "sm_90"
"""


def said(rows):
    return [row.model_dump(exclude={"place"}) for row in rows]


def test_the_most_exact_row_of_ones_own_table_decides():
    cells = [
        cell("valid", CPU),
        cell("unsupported", gpu(75)),
        cell("unsupported", gpu(80, "10.2")),
        cell("valid", gpu(100)),
        cell("wrong", gpu(90), op="nn.functional.silu"),
    ]
    result = audit(cells, table.read(CSV, toml=False))
    assert [(f.kind, f.target.arch) for f in result.findings] == [
        ("wrong", "sm_90"),
        ("unclaimed", "cpu"),
        ("stale-skip", "sm_100"),
        ("loose-tolerance", "sm_100"),
    ]
    assert result.findings[1].edit == "In line 2, mark forward as supported on cpu."
    assert result.untested == ["line 4: F.silu, fp16"]


def test_toml_and_csv_say_the_same():
    assert said(table.read(TOML, toml=True)) == said(table.read(CSV, toml=False))


@pytest.mark.parametrize(
    "saved",
    [
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", ",Remarks\n"),
        "".join(f",{line},\n" for line in CSV.splitlines()),
        CSV.replace("\n", ",\n").replace(",\n", ",operator\n", 1),
        CSV.replace("\n", ",Remarks\n") + ",,,,,,,,to be continued\n",
        "Claims of our kernels\n\n" + CSV + ",,,,,,,\n# the end\n",
        CSV.replace(",", ";").replace("0.5", "0,5"),
        CSV.replace(",", "\t").replace("\t fp16", ", fp16"),
        CSV.replace(",", ", ").replace("op, dtype", "Op, DType").replace("yes", "TRUE"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(saved):
    assert said(table.read(saved, toml=False)) == said(table.read(CSV, toml=False))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("op,dtype,supported\n", "no claim"),
        ("op,dtype,supported,arhc\nadd,bf16,yes,cpu", 'Line 1: "arhc" is none of'),
        ("op,dtype,supported,min_sm\nadd,bf16,yes,80", '"min_sm" is none of'),
        ("op,dtype,supported\n,bf16,yes", "The op column is empty"),
        ("op,dtype,supported\nadd,bf61,yes", "Line 2: No dtype"),
        ("op,dtype,supported\nadd,bf16,maybe", 'Line 2: "maybe" is neither'),
        ("op,dtype,supported\nadd,bf16,", "Line 2: supported is missing"),
        ("op,dtype,supported\nadd,bf16,fp16,yes", "Line 2 has more values"),
        ("op,dtype,supported,atol\nadd,bf16,yes,-1", 'Line 2: atol is "-1"'),
        ("op,dtype,supported\nadd,bf16,yes\nadd,bfloat16,no", "Line 3 contradicts line 2"),
        ("[[claim]]\nop = ", "not valid TOML"),
        ("[[claim]]\nop = 'add'\ncuda = 12.10", "in quotes"),
        ("[[clam]]\nop = 'add'", r"under a \[\[claim\]\]"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(text, message):
    with pytest.raises(OpmatrixError, match=message):
        table.read(text, toml=text.startswith("["))
