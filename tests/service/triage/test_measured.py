"""Jobs go through planning, leases and deliveries. Only the measuring is made up."""

import itertools
from collections import Counter

import pytest

from opmatrix_core.errors import Conflict
from opmatrix_core.nouns import DTYPES
from opmatrix_core.outcomes import Outcome, Point
from opmatrix_core.protocol import Finished
from tests.made_up import CPU, GPU, Device, bad, cell, finished, good, put

RIGHT = (good(), good("duplicates"))
WRONG = (good(), bad())


@pytest.fixture
def device(store):
    return Device(store)


@pytest.fixture
def run(client, device):
    def run(depth="standard", dtypes=("bf16",), labels=None, **outcomes):
        job = client.submit(ops=list(outcomes), dtypes=list(dtypes), depth=depth, labels=labels)
        device.drain(lambda task: finished(task, *outcomes[task.op]))
        return job.id

    return run


def kinds(triage):
    return {group.members[0].place.op: group.kind for group in triage.groups}


def replaying(*results):
    """Answers each replay with the next of these, where True is a pass."""
    turns = itertools.cycle(results)
    return lambda task: finished(task, (good if next(turns) else bad)(task.only.family))


def test_a_job_is_compared_with_the_main_line_before_it(client, run):
    run(add=RIGHT, mul=WRONG, matmul=WRONG)
    job = run(add=WRONG, mul=WRONG, matmul=RIGHT, softmax=WRONG, index_select=RIGHT)
    expected = {"add": "new", "softmax": "unclassified", "mul": "already-broken", "matmul": "fixed"}
    assert kinds(client.triage(job=job)) == kinds(client.triage()) == expected
    run(add=WRONG)
    assert kinds(client.triage(job=job)) == expected


def test_one_bug_over_many_cells_is_one_row_that_leads_to_a_reproducer(client, run):
    crash = Outcome(family="ordinary", crashed=1, crash="RuntimeError: no tile for width 31")
    job = run(dtypes=DTYPES[:3], add=WRONG, mul=[crash], matmul=[crash])
    shared, own = client.triage(job=job).groups
    assert (len(shared.members), len(own.members)) == (12, 6)
    assert client.witness(own.members[0].repro).outcome.witness.got == 512


def test_a_refusal_or_an_unjudged_run_is_a_failure_only_where_it_used_to_work(client, run):
    refuses = [Outcome(family="ordinary", refused=3, refusal="not implemented")]
    unjudged = [Outcome(family="ordinary", unjudged=1, reason="the backend failed: KeyError")]
    run(add=RIGHT, mul=RIGHT)
    job = run(add=refuses, mul=unjudged, matmul=refuses, softmax=unjudged)
    assert kinds(client.triage(job=job)) == {"add": "new", "mul": "unclassified"}


def test_a_quick_run_neither_fixes_a_deep_failure_nor_hides_a_regression(client, run):
    run(add=WRONG, mul=RIGHT)
    assert not client.triage(job=run(depth="quick", add=RIGHT, mul=RIGHT)).groups
    assert kinds(client.triage()) == {"add": "unclassified"}
    assert kinds(client.triage(job=run(mul=WRONG))) == {"mul": "new"}


def test_an_op_that_passes_on_another_arch_is_specific_to_this_one(client, store):
    cpu = CPU.model_copy(update={"backend_version": GPU.backend_version})
    put(store, cell(*WRONG, job="j"), cell(*RIGHT, target=cpu, job="j"))
    (group,) = client.triage(job="j").groups
    assert group.kind == "arch-specific"
    assert "Fails on sm_90; passes on cpu." in group.evidence


def test_shipped_results_are_neither_triaged_nor_a_baseline(client, run, ship):
    ship(cell(*WRONG), cell(*WRONG, op="mul"))
    assert client.ask("mul", "bf16", arch="sm_90").verdict == "limited"
    assert (client.triage().checked, client.triage().groups) == (0, [])
    assert kinds(client.triage(job=run(add=WRONG))) == {"add": "unclassified"}


def test_a_job_that_has_not_finished_is_not_all_clear(client, device):
    job = client.submit(ops=["add", "mul"])
    assert client.triage(job=job.id).headline == "2 tasks have not run."
    device.drain()
    assert client.triage(job=job.id).clear
    assert not client.triage(job=client.submit(ops=["add"], archs=["sm_80"]).id).clear


@pytest.mark.parametrize(
    ("own", "other", "kind", "words"),
    [
        ([True, False], [True, False], "flaky", "11 of 21 runs (52%; 95% interval 32% to 72%)"),
        ([False], [True], "host-specific", "11 of 11 runs on a, and pass in 10 of 10 on b"),
        ([False], [False], "new", "21 of 21 runs on a, b: no sign of flakiness"),
    ],
)
def test_replays_on_two_hosts_decide_the_class(client, store, device, run, own, other, kind, words):
    run(add=RIGHT)
    job = run(add=WRONG)
    second = Device(store, host="b")
    before = client.cells()
    (group,) = client.triage(job=job).groups
    started = client.replay(group.id, job=job)
    assert Counter(each.request.host for each in started) == {"a": 20, "b": 20}
    assert client.group(group.id).replaying
    # Each of the two directions has its own replays, which take turns.
    ran = device.drain(replaying(*own)) + second.drain(replaying(*other))
    assert [task.only for task in ran] == [bad().witness.case] * 40
    after = client.group(group.id, job=job)
    assert (after.kind, after.replaying) == (kind, False)
    assert words in " ".join(after.evidence)
    assert client.cells() == before


def test_a_replay_is_of_the_full_size_and_not_of_the_witness_that_barely_fails(client, run):
    curve = [Point(size=256, excess=1), Point(size=1024, excess=5), Point(size=4099, excess=85)]
    (group,) = client.triage(job=run(add=[good(), bad(curve=curve)])).groups
    assert {job.request.only.size for job in client.replay(group.id, times=2)} == {4099}


@pytest.mark.parametrize(
    ("excess", "repeatable", "flaky"), [(3.96, True, False), (3.96, False, True), (3, True, True)]
)
def test_a_steady_kernel_that_barely_passes_its_replay_is_not_flaky(
    client, device, run, excess, repeatable, flaky
):
    (group,) = client.triage(job=run(add=WRONG)).groups
    client.replay(group.id, times=2)
    passes = {"excess": excess, "repeatable": repeatable}
    device.drain(lambda task: finished(task, good(task.only.family).model_copy(update=passes)))
    after = client.group(group.id)
    assert (after.kind == "flaky") == flaky
    assert ("too close to the limit" in " ".join(after.evidence)) != flaky


def test_a_replay_on_another_build_counts_for_nothing(client, store, device, run):
    (group,) = client.triage(job=run(add=WRONG)).groups
    client.replay(group.id, times=2)
    Device(store, build="b2").drain(replaying(True))
    after = client.group(group.id)
    assert (after.kind, after.members[0].rate) == (group.kind, None)
    assert "another build or by another judge): 2." in after.evidence[0]
    with pytest.raises(Conflict, match="same build and judge"):
        client.replay(group.id)


def test_a_rerun_keeps_its_labels_and_is_not_excused_by_the_run_that_it_repeats(
    client, device, run
):
    run(add=RIGHT, mul=RIGHT)
    job = run(add=WRONG, mul=RIGHT, labels={"run_url": "https://ci.example/1"})
    for _ in range(2):
        (again,) = client.rerun(client.triage(job=job).groups[0].id, job=job)
        assert (again.request.ops, again.request.labels.run_url) == (
            ["add"],
            "https://ci.example/1",
        )
        device.drain(lambda task: finished(task, *WRONG))
        job = again.id
        assert kinds(client.triage(job=job)) == {"add": "new"}


def test_a_lost_worker_is_infrastructure_only_once_its_work_has_run(client, device):
    job = client.submit(ops=["add"]).id
    device.lease()
    device.restart()
    assert not client.triage(job=job).groups
    device.drain()
    (group,) = client.triage(job=job).groups
    assert (group.kind, group.title) == ("infrastructure", "A worker was lost")


def test_an_op_that_takes_its_worker_down_every_time_is_not_excused(client, device):
    job = client.submit(ops=["add"]).id
    while device.lease():
        device.restart()
    assert kinds(client.triage(job=job)) == {"add": "unclassified"}


def test_a_task_that_met_a_full_disk_is_infrastructure_and_can_be_rerun(client, device):
    job = client.submit(ops=["add"], seed=5).id
    full = "OSError: No space left on device"
    device.drain(
        lambda task: Finished(op=task.op, dtype=task.dtype, results=[], seconds=0, error=full)
    )
    (group,) = client.triage(job=job).groups
    assert (group.kind, group.rerunnable) == ("infrastructure", True)
    client.rerun(group.id)
    assert [(task.op, task.seed) for task in device.drain()] == [("add", 5)]
    assert client.triage().groups == []
