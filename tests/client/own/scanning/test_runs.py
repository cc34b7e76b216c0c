"""A scan fits round real runs, and leaves their results alone."""

import ctypes
import json
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from opmatrix import OpmatrixError, scan
from opmatrix_core.workloads import Workload
from tests.kernels.judge.judging import DEVICES, needs_gpu

BF16, FP16 = torch.bfloat16, torch.float16


class Run:
    """Its data overflows in fp16 at step `bad`."""

    def __init__(self, device="cpu", bad=0, dtype=FP16):
        torch.manual_seed(0)
        layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 16)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.device, self.bad, self.dtype, self.step = device, bad, dtype, 0

    def __call__(self, steps):
        for self.step in range(1, steps + 1):
            for _ in range(2):
                x = torch.randn(8, 16, device=self.device) * (1e5 if self.step == self.bad else 1)
                with torch.autocast(self.device, self.dtype):
                    y = checkpoint(self.model, x, use_reentrant=False)
                y.float().square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return [*self.model.state_dict().values(), torch.rand(3, device=self.device)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"watch": True}, {"from_step": 3}], ids=str)
def test_a_run_gives_the_same_bits(device, options):
    with scan(**options) as found:
        scanned = Run(device)(6)
    assert all(map(torch.equal, Run(device)(6), scanned))
    assert found.report.safe and found.report.last_step == 6, found.report


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("product", [torch.prod, torch.cumprod])
def test_a_product_keeps_its_usual_gradient(product, watch):
    x = torch.linspace(0.8, 1.2, 256).reshape(8, 32).to(BF16).requires_grad_()
    (usual,) = torch.autograd.grad(product(x, 1).sum(), x)
    with scan(watch=watch):
        (scanned,) = torch.autograd.grad(product(x, 1).sum(), x)
    assert torch.equal(scanned, usual)


@pytest.mark.parametrize("device", DEVICES)
def test_a_watch_stops_at_the_first_hazard_and_before_the_weights_are_spoilt(device):
    run = Run(device, bad=21)
    with pytest.raises(AssertionError, match="non-finite"), scan(watch=True) as found:
        run(100)
    hazard = found.report.hazards[0]
    assert (run.step, hazard.step, hazard.modules, hazard.op) == (
        21,
        21,
        ["0 (Linear)"],
        "_to_copy",
    )
    assert all(x.isfinite().all() for x in run.model.parameters())


def test_a_watch_waits_for_a_warm_up_and_then_sees_the_weights_stall():
    weight = nn.Parameter(torch.randn(64, dtype=BF16))
    optimizer = torch.optim.SGD([weight], 0.1)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 2.0 ** -abs(2 * n - 12))
    with pytest.raises(AssertionError, match="lost-update"), scan(watch=True) as found:
        for _ in range(30):
            weight.grad = torch.randn_like(weight)
            optimizer.step()
            rates.step()
    assert 7 < found.report.hazards[0].step <= 12


def test_a_watch_looks_closely_when_the_gradients_grow_faint():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(AssertionError, match="underflow"), scan(watch=True) as found:
        for step in range(1, 30):
            with torch.autocast("cpu", FP16):
                loss = model(torch.randn(4, 8)).float().mean()
            (loss * (1 if step < 12 else 1e-6)).backward()
            optimizer.step()
    assert found.report.hazards[0].step == 13


@pytest.mark.parametrize("device", DEVICES)
def test_a_watch_goes_back_to_a_product_that_it_had_not_measured(device):
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(8, 8, device=device))])
    with pytest.raises(AssertionError), scan(watch=True) as found:
        for step in range(1, 30):
            x = weight.bfloat16() * (1e20 if step == 12 else 1)
            y = x @ x
            for _ in range(300):
                y = (y + 1) * 0.5
            y.softmax(-1).sum().backward()
            optimizer.step()
    assert [(one.code, one.step) for one in found.report.hazards] == [("y = x @ x", 12)]


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("options", [{"watch": True}, {"steps": 20}], ids=str)
def test_a_run_that_skips_every_step_is_stopped(options, scaled):
    model = nn.Linear(8, 8)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 2.0**8)
    with suppress(AssertionError), scan(**options) as found:
        for step in range(1, 200):
            with torch.autocast("cpu", FP16):
                loss = model(torch.ones(4, 8) * (1 if step < 10 else 1e6)).float().mean()
            if scaled:
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            elif loss.isfinite():
                loss.backward()
                optimizer.step()
    assert [one.step for one in found.report.hazards] == [10]
    assert step == 10 if scaled else step < 100 or "steps" in options


@pytest.mark.parametrize("watch", [True, False])
def test_inference_mode_hides_no_call(watch):
    def step():
        with torch.inference_mode():
            x = torch.arange(4096.0).view(1, 2, 64, 32).sin().to(BF16)
            x = nn.functional.scaled_dot_product_attention(x, x, x) @ x.mT
            return (x.float() * 1e5).half(), x

    with suppress(AssertionError), scan(watch=watch) as found:
        scanned = step()[1]
        assert torch.equal(scanned, step()[1])
    assert [one.op for one in found.report.hazards] == ["_to_copy"] and not found.report.notes


def test_an_op_that_takes_functions_is_named():
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.randn(1, 2, 128, 16, dtype=BF16)
    with scan() as found, pytest.warns(UserWarning):
        flex_attention(x, x, x).sum()
    assert found.report.verdict == "inconclusive"
    assert [one.op for one in found.report.unjudged] == ["flex_attention"]


def test_only_the_steps_that_are_asked_for_are_scanned():
    with scan(from_step=3, steps=2) as before:
        (run := Run(bad=5))(100)
    assert (before.report.safe, before.report.first_step, run.step) == (True, 3, 4)
    with scan(from_step=5, steps=1) as found:
        Run(bad=5)(100)
    assert found.report.hazards[0].step == 5
    with scan(from_step=9) as never:
        Run()(2)
    assert not never.report.safe and "did not reach step 9" in str(never.report)


def test_an_optimizer_that_steps_its_base_class_counts_once():
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD([weight := nn.Parameter(torch.ones(3))])
    optimizer, taken = Logged([weight]), 0
    with scan(steps=3):
        while taken := taken + 1:
            optimizer.step()
    assert taken == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"from_step": 0}, "counted from 1"),
        ({"ignore": "overflow"}, "Did you mean near-overflow"),
        ({"watch": True, "record": True}, "no list of calls"),
    ],
)
def test_a_bad_option_is_refused_before_the_step(options, words):
    with pytest.raises(OpmatrixError, match=words):
        scan(**options)


def test_a_step_that_is_mostly_unjudged_is_not_valid():
    @torch.library.custom_op("opmatrix_test::product", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    x = torch.randn(64, 64, dtype=BF16)
    with scan() as found:
        product(x @ x, x)
    assert (found.report.verdict, found.report.share) == ("inconclusive", pytest.approx(0.5))
    with scan() as found:
        product(x[:2], x[:, :2]) + (x @ x)[:2, :2]
    assert found.report.safe and "opmatrix_test::product" in str(found.report)
    with scan() as found:
        product(x.half() * 200, x.half() * 200)
    assert found.report.hazards[0].op == "opmatrix_test::product"


def test_a_kernel_that_writes_through_a_pointer_is_named_and_watched():
    def extension(x):
        out = torch.empty_like(x)
        ctypes.memset(out.data_ptr(), 255, out.nbytes)  # all ones is NaN
        return out

    with scan() as found:
        extension(torch.ones(8, dtype=BF16)).sum()
    (hazard,) = found.report.hazards
    assert (hazard.op, hazard.code) == ("a kernel outside PyTorch", "out = torch.empty_like(x)")
    assert hazard.op in [one.op for one in found.report.unjudged]


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_region_runs_compiled_and_is_named_and_watched(device):
    @torch.compile
    def region(x, weight):
        return ((x @ weight).exp() + 1).log()

    x, weight = torch.randn(2, 64, 64, device=device, dtype=BF16)
    with scan() as found:
        scanned = region(x / 8, weight)
    assert torch.equal(scanned, region(x / 8, weight))
    assert found.report.safe and [one.op for one in found.report.unjudged] == ["a compiled region"]
    with pytest.raises(AssertionError, match="non-finite: a compiled region"), scan(watch=True):
        region(x * 64, weight)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_triton_kernel_is_named_and_watched(device):
    import triton

    global tl
    import triton.language as tl

    @triton.jit
    def squared(source, target):
        places = tl.arange(0, 64)
        tl.store(target + places, tl.load(source + places) * tl.load(source + places))

    for size in 1, 300:
        with scan() as found:
            x = torch.full((64,), size, device=device, dtype=FP16)
            squared[(1,)](x, out := torch.empty_like(x))
            out.float().sum()
        assert "the Triton kernel squared" in [one.op for one in found.report.unjudged]
        assert [one.op for one in found.report.hazards] == ["the Triton kernel squared"] * (
            size > 1
        )


DISTRIBUTED = """
import torch
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

distributed.init_process_group("gloo")
mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))


def train(model, rate, shift=-1):
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            (model(torch.randn(8, 32)).float().square() - shift).sqrt().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded(model):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


train(nn.parallel.DistributedDataParallel(mlp()), 1e-5)
train(sharded(mlp()), 1e-5)
train(sharded(mlp().bfloat16()), 1e-5)
train(nn.parallel.DistributedDataParallel(mlp()), 1e-5, [-1, 1][distributed.get_rank()])
"""


def test_under_torchrun_each_rank_writes_its_own_report(tmp_path):
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = ["--local-addr=127.0.0.1", "-m", "opmatrix", "scan", "train.py", "--report", "a.json"]
    done = subprocess.run([*launch, *command], cwd=tmp_path, capture_output=True, text=True)
    for rank in 0, 1:
        report = json.loads((tmp_path / f"a.rank{rank}.json").read_text())
        found = {one["kind"]: one for one in report["hazards"]}
        assert (report["rank"], report["share"], report["notes"]) == (rank, 1, []), done.stdout
        assert {kind: one["step"] for kind, one in found.items()} == {
            "lost-update": 5,
            "non-finite": 7,
        }, done.stdout
        assert sorted(found["lost-update"]["tensors"])[:2] == ["0.bias", "0.weight"]
        assert ("already held" in found["non-finite"]["summary"]) == (rank == 0), done.stdout


def test_the_transformers_trainer_is_scanned(tmp_path):
    import transformers

    def trained(dtype, **options):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=100, gradient_accumulation_steps=2, gradient_checkpointing=True,
            bf16=dtype != BF16, use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": x, "labels": x} for x in torch.randint(64, (32, 8))]
        model = transformers.LlamaForCausalLM(config).to(dtype)
        with scan(from_step=2, steps=1, **options) as found:
            transformers.Trainer(model, arguments, train_dataset=data).train()
        return found.report

    report = trained(torch.float32, compare=True)
    assert report.safe and report.divergences and not report.notes, report
    with pytest.raises(AssertionError, match=r"(?s)lost-update.*model\.layers\.0"):
        trained(BF16, watch=True)


def test_the_command_saves_a_workload_and_reports(cli, tmp_path):
    (script := tmp_path / "tiny.py").write_text(
        "import os, torch; os.chdir('/'); torch.nn.Linear(24, 8).half()(torch.ones(3, 24).half())"
    )
    names = [tmp_path / f"report.{suffix}" for suffix in ("html", "json", "txt")]
    reports = [part for name in names for part in ("--report", name)]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        done = cli("scan", script, "--save", "model.json", *reports)
    assert (done.exit_code, done.stdout) == (0, names[2].read_text())
    assert json.loads(names[1].read_text())["verdict"] == "valid"
    assert names[0].read_text().startswith("<!doctype html>")
    workload = Workload.model_validate_json((tmp_path / "model.json").read_text())
    assert workload.name == "tiny" and "addmm" in [call.op for call in workload.calls]
    for bad in "report.pdf", tmp_path / "missing" / "report.html":
        refused = cli("scan", script, "--report", bad)
        assert (refused.exit_code, refused.stdout) == (2, "") and str(bad) in refused.stderr
