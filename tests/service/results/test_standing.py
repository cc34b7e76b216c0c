"""Which result stands, through runs, builds, judges, imports and pruning."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from opmatrix import Client, job_checks
from opmatrix_core import judges, reports
from opmatrix_service.pruning import prune
from opmatrix_service.results import archive
from tests.library import Build, case, run, under_every_seed
from tests.made_up import CPU, bad, cell, good, put

BY_SEED = [case(seed=1)]
ALWAYS = under_every_seed()


@pytest.fixture
def client(sqlite_store):
    """`test_histories.py` takes these rules to Postgres."""
    with Client() as client:
        yield client


def verdict(client, **filters):
    return client.ask("add", "bf16", "cpu", **filters).verdict


def changes(client, a, b):
    return [change.kind for change in client.diff(a, b).changes]


def classes(client, **scope):
    return [group.kind for group in client.triage(**scope).groups]


def check(client, job, *kinds):
    return job_checks.exit_code(client, job, kinds or ["regression"])


@pytest.mark.parametrize("depth", ["quick", "standard"])
def test_a_fault_stands_until_its_own_case_passes(client, depth):
    build = Build("a", [case("long", seed=1)])
    run(client, build, seed=1)
    second = run(client, build, depth=depth)
    prune(client.store, days=0)
    assert verdict(client) == "limited"
    assert client.witness(
        client.ask("add", "bf16", "cpu").findings[0].repro
    ).outcome.witness.program
    assert check(client, second, "fault") == 1
    assert "fixed" not in classes(client)
    mended = run(client, Build("b"), depth=depth)
    assert (verdict(client), classes(client)) == ("valid", ["fixed"])
    assert changes(client, "baseline", mended.id) == ["improved"]


def test_a_pass_from_another_host_under_another_seed_clears_nothing(client, settings, tmp_path):
    first = run(client, Build("a", BY_SEED), seed=1)
    with Client(settings=replace(settings, home=tmp_path / "other")) as other:
        second = run(other, Build("b"))
        other.export(tmp_path / "other.opmatrix")
    client.import_(tmp_path / "other.opmatrix")
    assert verdict(client) == "wrong"
    assert changes(client, first.id, second.id) == ["unchecked"]
    assert "fixed" not in classes(client, job=second.id)


def test_a_pull_request_cannot_shake_off_its_fault_with_another_seed(client):
    run(client, Build("a"), seed=1)
    for seed in (1, 0):
        assert check(client, run(client, Build("b", BY_SEED), seed=seed, pull_request="7")) == 1


def test_another_seed_on_the_same_build_finds_a_fault_but_no_regression(client):
    build = Build("a", BY_SEED)
    run(client, build)
    pull = run(client, build, seed=1, pull_request="7")
    assert changes(client, "baseline", pull.id) == ["found"]
    assert (check(client, pull), check(client, pull, "found")) == (0, 1)
    assert classes(client, job=pull.id) == ["unclassified"]


def test_a_broken_build_regresses_whatever_its_seed(client):
    run(client, Build("a"))
    pull = run(client, Build("b", ALWAYS), seed=1, pull_request="7")
    assert (check(client, pull), classes(client, job=pull.id)) == (1, ["new"])


def test_an_error_that_only_lost_its_allowance_is_neither_a_regression_nor_a_fix(client):
    run(client, Build("a", version="2.13.0", honest={case(): 50}))
    run(client, Build("b", [case()], version="2.16.0"))
    assert changes(client, "2.13", "2.16") == ["found"]
    assert changes(client, "2.16", "2.13") == ["changed"]


def test_a_standing_fault_regresses_when_its_error_grows(client):
    run(client, Build("a", ALWAYS))
    for error, status in ((60, 0), (5000, 1)):
        pull = run(client, Build(f"b{error}", ALWAYS, error=error), pull_request="7")
        assert check(client, pull) == status


def test_an_error_that_grows_within_what_is_allowed_is_listed_only_with_a_reason(client):
    for name, error in (("0", 0), ("1", 0.01), ("2", 0.05)):
        run(client, Build(name, honest={case(): error}, version=f"2.1{name}.0"))
    assert changes(client, "2.10", "2.11") == []
    (grew,) = client.diff("2.11", "2.12").changes
    assert "one case of ordinary inputs, the error grew from 0.5 to 2.5 ULP" in grew.detail


def test_a_job_starts_over_when_its_build_changes_under_it(client):
    old, new = Build("a"), Build("b", ALWAYS)
    device = old.device(client.store, slots=2)
    job = client.submit(ops=["add", "mul", "matmul"])
    lease = device.lease()
    device.deliver(lease, [old.finish(lease.tasks[0])])
    assert len(new.device(client.store).drain(new.finish)) == 3
    found = client.cells(job=job.id, direction="forward")
    assert [(c.provenance.build, c.judge().verdict) for c in found] == [("b", "wrong")] * 3
    assert client.job(job.id).state == "finished"


def test_a_queued_job_follows_its_workers_to_a_new_version_unless_it_named_the_old(client):
    Build("a").device(client.store)
    jobs = [client.submit(ops="add", backend_versions=named) for named in ([], ["2.13"])]
    upgraded = Build("b", version="2.16.0")
    assert [task.target for task in upgraded.device(client.store).drain()] == [upgraded.target]
    assert [client.job(job.id).state for job in jobs] == ["finished", "waiting"]


def test_a_job_goes_only_to_workers_of_one_build_and_prefers_todays_judge(client):
    build = Build("a")
    devices = [
        build.device(client.store, host="old", judge="earlier"),
        build.device(client.store, host="new"),
    ]
    client.submit(ops=["add", "mul"])
    assert [len(device.drain(build.finish)) for device in devices] == [0, 2]


def test_nothing_is_reused_across_builds_though_the_job_came_first(client):
    run(client, Build("a"))
    job = client.submit(ops="add", reuse=True, labels={"pull_request": "7"})
    broken = Build("b", ALWAYS)
    broken.device(client.store).drain(broken.finish)
    assert (client.job(job.id).reused, check(client, client.job(job.id))) == (0, 1)


@pytest.mark.parametrize("version", ["2.13.0", "2.14.0a0+git{0}{0}"])
def test_running_an_old_commit_again_does_not_make_it_the_newest(client, version):
    sound = Build("a", version=version.format("aaaa"))
    broken = Build("c", ALWAYS, version=version.format("cccc"))
    for build in (sound, broken, sound):
        run(client, build, commit=build.name * 4)
    (line,) = client.timelines(op="add", direction="forward")
    assert verdict(client) == line.verdict == "wrong"
    assert [m.provenance.labels.commit for m in (line.last_good, line.first_bad)] == [
        "aaaa",
        "cccc",
    ]
    assert classes(client) == ["new"]
    assert [each.verdict for each in client.gate("add").observations] == ["wrong"]

    run(client, Build("d", version=version.format("dddd")), commit="dddd")
    run(client, broken, commit="cccc")
    assert (verdict(client), classes(client)) == ("valid", ["fixed"])
    assert client.gate("add").python == "True"


def test_an_older_nightly_still_answers_when_it_is_named(client):
    for day, faults in (("01", ALWAYS), ("02", ())):
        run(client, Build(day, faults, version=f"2.14.0.dev202603{day}"))
    assert [len(client.cells()), len(client.matrix().targets)] == [2, 1]
    assert verdict(client, backend_version="2.14.0.dev20260301") == "wrong"
    assert changes(client, "2.14.0.dev20260301", "2.14.0.dev20260302") == ["improved"]


def test_code_that_is_put_back_is_the_newest_and_code_that_lay_there_is_not(client):
    for name, faults in (("a", ()), ("b", ALWAYS), ("a", ())):
        run(client, Build(name, faults))
    assert verdict(client) == "wrong"
    run(client, Build("a", installed=datetime.now(UTC)))
    assert verdict(client) == "valid"


def test_a_pass_speaks_only_for_its_own_build(client):
    run(client, Build("a"))
    run(client, Build("b"), depth="quick")
    (found,) = client.ask("add", "bf16", "cpu").findings
    assert [outcome.family for outcome in found.outcomes] == ["ordinary"]
    assert check(client, run(client, Build("c", under_every_seed("long")), pull_request="7")) == 1


@pytest.mark.parametrize("judges", [("earlier", None), (None, "earlier")])
def test_an_old_judges_false_alarm_does_not_outlive_todays_verdict(client, judges):
    for judge in judges:
        run(
            client,
            Build("a", ALWAYS if judge else ()),
            judge,
            depth="standard" if judge else "quick",
        )
    (found,) = client.ask("add", "bf16", "cpu").findings
    assert (found.verdict, found.old_judge, classes(client)) == ("valid", False, [])


def test_results_of_different_judges_are_not_compared_and_say_so(client, capsys):
    run(client, Build("a"))
    pull = run(client, Build("a", ALWAYS), "earlier", pull_request="7")
    result = client.diff("baseline", pull.id)
    assert (result.compared, result.other_judge, result.counts) == (0, 2, {"changed": 1})
    assert check(client, pull, "regression", "fault") == 1
    said = capsys.readouterr().err
    assert "different judges" in said
    assert "wrong, by the old judge earlier" in said
    assert "Another judge" in client.triage(job=pull.id).groups[0].evidence[0]
    assert all(mark.old_judge for mark in client.matrix(job=pull.id).rows[0].cells)


def test_no_result_is_from_the_future(client, tmp_path):
    next_year = datetime.now(UTC) + timedelta(days=365)
    ahead = cell(good(), good("long"), target=CPU, at=next_year, judge=judges.installed())
    with (file := tmp_path / "ahead.opmatrix").open("w+b") as out:
        archive.write(out, [ahead])
    assert [client.import_(file).new for _ in range(2)] == [1, 0]
    assert client.history()[0].provenance.at <= datetime.now(UTC)
    run(client, Build("b", ALWAYS))
    prune(client.store, days=0)
    assert verdict(client) == "wrong"


def test_pruning_keeps_baselines_and_last_good_runs(client):
    for commit, faults in (("9", ()), ("a", ()), ("b", ALWAYS)):
        run(client, Build(commit, faults), commit=commit * 4)
    assert prune(client.store, days=0)["results"] == 2
    assert check(client, run(client, Build("b", ALWAYS), commit="bbbb")) == 1
    for commit in "cde":
        run(client, Build(commit, ALWAYS), commit=commit * 4)
    prune(client.store, days=0)
    (line,) = client.timelines(op="add", direction="forward")
    assert [m.provenance.labels.commit for m in (line.last_good, line.first_bad)] == [
        "aaaa",
        "bbbb",
    ]


def test_nothing_to_compare_fails_every_check_and_says_why(client, cli, capsys):
    pull = run(client, Build("a"), pull_request="7")
    assert check(client, pull) == 1
    assert "no baseline for any cell" in capsys.readouterr().err
    done = cli("diff", "baseline", pull.id, "--fail-on", "regression")
    assert (done.exit_code, "no change" in done.output) == (1, False)
    assert "Nothing to compare" in done.stdout
    assert "<failure" in reports.render(reports.of_diff(client.diff("baseline", pull.id)), "junit")


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_a_plain_and_an_anonymous_export_of_one_run_are_one_run(client, settings, tmp_path, order):
    put(client.store, cell(good(), bad(), host="far", labels={"commit": "abc"}))
    with Client(settings=replace(settings, home=tmp_path / "other")) as other:
        ids = []
        for anonymous in order:
            client.export(tmp_path / "run.opmatrix", anonymous=anonymous)
            other.import_(tmp_path / "run.opmatrix")
            ids.append(other.ask("add", "bf16", "sm_90").findings[0].repro)
        assert [each.provenance.host for each in other.history()] == ["far"]
        assert all(other.witness(id).outcome.witness.program for id in ids)
