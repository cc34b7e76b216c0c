"""Gates, audits, diffs and transfers, in process and over HTTP."""

import csv
import io
import json
import random
import subprocess
import sys

import httpx
import pytest

from opmatrix import Client, job_checks
from opmatrix_core import lazy_cells
from opmatrix_core.cells import WitnessRef
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.opinfo_names import NAMES
from opmatrix_core.outcomes import Claim
from opmatrix_core.reports import extent
from opmatrix_core.settings import Settings
from opmatrix_service.results import cells
from tests import made_up
from tests.fleets import CPU, cell, gpu, toolkit
from tests.made_up import Device, bad, finished, good, put

YES = Claim(supported=True)


@pytest.fixture(params=["in process", "over HTTP"])
def either(request, monkeypatch):
    if request.param == "over HTTP":
        monkeypatch.setenv("OPMATRIX_URL", request.getfixturevalue("server"))


def changes(result):
    return [(change.op, change.kind) for change in result.changes]


def test_each_direction_has_its_gate_and_the_next_run_can_be_submitted(sqlite_store, cli, either):
    for sm, backward in ((70, "unsupported"), (90, "valid")):
        put(sqlite_store, cell("valid", gpu(sm)), cell(backward, gpu(sm), direction="backward"))
    Device(sqlite_store, gpu(86))
    assert cli("gate", "torch.add", "--format", "python").stdout == "True\n"
    assert cli("gate", "add", "--backward", "--format", "c").stdout.endswith("_ARCH__ >= 900\n")
    text = cli("gate", "add", "--dtype", "bfloat16", "--backward").stdout
    assert text.startswith("Valid: SM90 or later\n")
    assert "Gap: SM70 fails, SM90 works; not known: SM72 to SM89." in text

    shown = json.loads(cli("gate", "add", "--backward", "--submit", "--json").stdout)
    with Client() as client:
        assert client.job(shown["job"]["id"]).targets == [gpu(86)]


def test_a_gate_with_no_results_gives_no_code(cli):
    assert cli("gate", "add").exit_code == 1
    assert cli("gate", "add", "--format", "pytest").exit_code == 2
    assert "Did you mean" in cli("gate", "layernorm").stderr


def test_the_http_api_answers_plain_requests(sqlite_store, server):
    put(sqlite_store, cell("valid", CPU), cell("wrong", gpu(90), claim=YES))

    def get(path):
        return httpx.get(f"{server}/api/v1/{path}", trust_env=False)

    assert get("gates?op=add&dtype=bf16").json()["python"] == "False"
    assert get("audit").json()["counts"] == {"wrong": 1}
    assert get("diff?a=cpu&b=H100").json()["counts"] == {"regression": 1}
    assert get("diff?a=cpu&b=sm_80").status_code == 404
    upload = httpx.post(f"{server}/api/v1/import", content=get("export").content, trust_env=False)
    assert upload.status_code == 401


def test_an_audit_takes_opinfos_claims_or_a_table(sqlite_store, cli, either, tmp_path):
    put(sqlite_store, cell("unsupported", claim=YES), cell("valid", gpu(90), op="mul", claim=YES))
    assert "raises   add, bf16 forward" in cli("audit").stdout
    assert cli("audit", "--fail-on", "raises").exit_code == 1
    assert cli("audit", "--fail-on", "wrong,limited").exit_code == 0

    table = tmp_path / "claims.csv"
    table.write_text("op,dtype,supported\n*,bf16,no\n", encoding="utf-8-sig")
    rows = csv.DictReader(io.StringIO(cli("audit", "--claims", table, "--format", "csv").stdout))
    assert [(row["finding"], row["op"]) for row in rows] == [("unclaimed", "mul")]

    table.write_text("op;dtype;supported;cuda;atol\nmul;bf16;no;11,8+;n/a\n")
    assert cli("audit", "--claims", table, "--fail-on", "unclaimed").exit_code == 1
    table.write_text("op,dtype,supported\nmul,bf16,yes\nmatmull,bf16,yes\n")
    assert 'Line 3: No op is called "matmull"' in cli("audit", "--claims", table).stderr


def test_a_side_is_a_job_a_commit_a_version_or_a_target(store):
    old, new = gpu(90, version="2.12.1"), gpu(90, version="2.13.0")
    put(store, cell("valid", old, job="aaaa11", commit="c0ffee1"))
    put(store, cell("wrong", new, job="bbbb22", commit="decade2", day=1))
    with Client(settings=store.settings) as client:
        for a, b in (
            ("aaaa", "bbbb22"),
            ("c0ffee", "commit:decade2"),
            ("2.12", "torch==2.13"),
            (old.key, "arch=H100, version=2.13"),
            ("baseline", "bbbb"),
        ):
            assert changes(client.diff(a, b)) == [("add", "regression")], (a, b)
            if a != "baseline":
                assert changes(client.diff(b, a)) == [("add", "improved")], (a, b)


def test_a_word_that_could_mean_two_things_is_refused(sqlite_store, cli):
    put(sqlite_store, cell("valid", gpu(90, cuda="12.4", version="12.4.0")))
    assert "version=12.4 or cuda=12.4" in cli("diff", "12.4", "H100").stderr
    assert 'No results for "nothing"' in cli("diff", "nothing", "H100").stderr
    assert "not understood" in cli("diff", "acrh=H100", "H100").stderr


def test_a_baseline_is_the_deepest_word_of_the_main_line_before_the_job(store):
    put(
        store,
        cell("valid", day=0),
        cell("limited", op="mul", day=0),
        *(cell("quick", op=op, day=1) for op in ("add", "mul")),
        cell("limited", day=2, pull_request="7"),
        cell("limited", day=3, branch="experiment"),
        cell("limited", day=3, job="first try", commit="bad"),
        *(cell("limited", op=op, day=4, job="abcd", commit="bad") for op in ("add", "mul")),
        cell("limited", day=5),
    )
    with Client(settings=store.settings) as client:
        assert changes(client.diff("baseline", "abcd")) == [("add", "regression")]


def test_diff_fails_a_build_only_when_asked_and_history_names_the_run(sqlite_store, cli, either):
    put(sqlite_store, cell("valid", commit="c0ffee"), cell("limited", day=1, commit="decade"))
    assert "valid -> limited" in cli("diff", "c0ffee", "decade").stdout
    assert cli("diff", "c0ffee", "decade").exit_code == 0
    failed = cli("diff", "c0ffee", "decade", "--fail-on", "regression", "--format", "markdown")
    assert (failed.exit_code, "| regression | add |" in failed.stdout) == (1, True)
    assert cli("diff", "decade", "c0ffee", "--fail-on", "regression").exit_code == 0
    assert "First bad: 2026-01-02 00:00, job d00001, commit decade" in cli("history", "add").stdout


def test_fail_on_regression_compares_a_job_with_the_main_line(sqlite_store, capsys):
    device = Device(sqlite_store)

    def run(*outcomes, **labels):
        job = client.submit(ops=["add"], labels=labels)
        device.drain(lambda task: finished(task, *outcomes))
        return client.job(job.id)

    with Client() as client:
        first = run(good(), good("duplicates"))
        assert job_checks.exit_code(client, first, ["fault"]) == 0
        assert job_checks.exit_code(client, first, ["regression", "fault"]) == 1
        assert "no baseline for any cell" in capsys.readouterr().err
        for _ in range(2):
            pull = run(good(), bad(), pull_request=7)
            assert job_checks.exit_code(client, pull, ["regression"]) == 1
        assert job_checks.exit_code(client, pull, ["wrong"]) == 0
        assert job_checks.exit_code(client, pull, []) == 0
        merged, again = run(good(), bad()), run(good(), bad())
        assert job_checks.exit_code(client, merged, ["regression"]) == 1
        assert job_checks.exit_code(client, again, ["regression"]) == 0
        assert job_checks.exit_code(client, again, ["regression"], baseline=first.id) == 1
        assert job_checks.exit_code(client, again, ["fault"]) == 1


def test_reused_results_bear_the_new_commit_and_repeat_no_old_regression(sqlite_store):
    device = Device(sqlite_store)
    with Client() as client:
        for commit, second in (("aaaa", good("duplicates")), ("bbbb", bad())):
            client.submit(ops="add", labels={"commit": commit})
            device.drain(lambda task, second=second: finished(task, good(), second))
        pull = client.submit(ops="add", labels={"commit": "cccc", "pull_request": 7}, reuse=True)
        assert device.drain() == []
        result = client.diff("baseline", "commit=cccc")
        assert (client.job(pull.id).reused, result.compared, result.changes) == (1, 2, [])
        assert "Not run, but reused from earlier jobs on the same build: 2." in extent(result)


def test_decisions_are_the_same_however_few_ops_are_opened_at_once(store, monkeypatch):
    draw = random.Random(0)
    states = ("valid", "limited", "wrong", "unsupported")
    for day, target in enumerate((CPU, gpu(90), gpu(90))):
        ops = draw.sample(sorted(NAMES)[:12], 9)
        origin = {"day": day, "job": f"job{day}", "claim": YES}
        put(store, *(cell(draw.choice(states), target, op=op, **origin) for op in ops))

    def decisions():
        with Client(settings=store.settings) as client:
            return [client.audit(), client.diff("cpu", "H100"), client.diff("baseline", "job2")]

    together = decisions()
    assert all(each.counts for each in together)
    monkeypatch.setattr(lazy_cells, "OPS_AT_ONCE", 2)
    assert decisions() == together


def test_an_export_from_one_home_is_imported_in_another(cli, either, tmp_path):
    far = Client(url="", settings=Settings(tmp_path / "far"))
    with far:
        put(far.store, cell("limited", gpu(90)))
        far.export(tmp_path / "out")
    assert json.loads(cli("import", tmp_path / "out", "--json").stdout)["new"] == 1
    assert "new results: 0, already here: 1" in cli("import", tmp_path / "out").stdout
    assert json.loads(cli("export", tmp_path / "out", "--json").stdout)["results"] == 1
    with Client() as client:
        assert client.ask("add", "bf16", "H100").verdict == "limited"


def test_an_export_destroys_no_other_file_and_leaves_no_scraps(sqlite_store, cli, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (notes := folder / "notes").write_text("mine")
    assert "nothing to export" in cli("export", folder / "new").stderr
    put(sqlite_store, cell("valid"))
    assert "is no export" in cli("export", notes).stderr
    assert "Cannot write" in cli("export", folder / "missing" / "new").stderr
    assert "not an opmatrix export" in cli("import", notes).stderr
    assert (list(folder.iterdir()), notes.read_text()) == ([notes], "mine")


def test_shipped_results_answer_until_one_has_ones_own(sqlite_store, ship):
    ship(made_up.cell(good(), bad(), op="index_select"))
    with Client() as client:
        answer = client.ask("index_select", "bf16", "H100")
        assert (answer.verdict, answer.shipped) == ("limited", True)
        exhibit = cells.witness(sqlite_store, WitnessRef(id=answer.findings[0].repro))
        assert exhibit.outcome.witness.program
        assert client.gate("index_select").shipped

        put(sqlite_store, cell("valid", gpu(90), op="index_select"))
        assert client.ask("index_select", "bf16", "H100").verdict == "valid"
        gate = client.gate("index_select")
        assert (gate.python, gate.shipped) == ("True", False)


def test_ones_own_toolkit_adds_to_the_shipped_compile_matrix(sqlite_store, ship):
    states = {(75, "11.8"): "unsupported", (75, "12.9"): "valid", (80, "11.8"): "valid"}
    ship(*(cell(state, toolkit(*at), op="atomicAdd") for at, state in states.items()))
    put(sqlite_store, cell("valid", toolkit(75, "12.8"), op="atomicAdd"))
    with Client() as client:
        assert client.gate("atomicAdd").prose == "SM80 or later; or CUDA 12.8 or later"
        assert client.gate("atomicAdd", shipped=False).python == "True"


def test_shipped_results_are_never_a_baseline_or_part_of_an_export(
    sqlite_store, ship, cli, tmp_path
):
    ship(cell("valid", gpu(90, version="2.11.0")))
    put(sqlite_store, cell("wrong", gpu(90), day=1, job="abcd"))
    with Client() as client:
        assert client.diff("2.11", "abcd").shipped
        assert client.diff("baseline", "abcd").compared == 0
        assert client.export(tmp_path / "out").results == 1
        with pytest.raises(OpmatrixError, match="No results"):
            client.diff("main", "2.11", shipped=False)
    assert cli("diff", "2.11", "abcd", "--fail-on", "regression").exit_code == 2


def test_a_shipped_answer_needs_no_torch_and_says_where_it_is_from(ship):
    ship(made_up.cell(good(), bad(), op="index_select", direction="backward"))
    script = "import sys; sys.modules['torch'] = None; from opmatrix.cli import main; main()"
    question = ["ask", "index_select", "--dtype", "bf16", "--arch", "H100", "--backward"]
    done = subprocess.run([sys.executable, "-c", script, *question], text=True, capture_output=True)
    assert done.stdout.startswith("limited")
    for fact in ("shipped", "Test GPU", "CUDA 13.0", "torch 2.11", "2026-01-01"):
        assert fact in done.stdout.replace("Shipped", "shipped")
