"""`scan` points at the wrong calls of a real step, and at nothing else."""

import json
import random
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from opmatrix import OpmatrixError, scan
from opmatrix.scanning.lookups import opinfo_names
from opmatrix_kernels.op import Sample
from opmatrix_kernels.scan import cuts
from opmatrix_kernels.scan.piece import BYTES_PER_ELEMENT
from opmatrix_kernels.scan.routines import aten
from tests import made_up
from tests.kernels.judge.judging import DEVICES, needs_gpu

BF16 = torch.bfloat16
GPU = [pytest.param("cuda", marks=needs_gpu)]


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(200, 64), nn.Linear(64, 200)
        layer = nn.TransformerEncoderLayer(64, 2, 128, dropout, "gelu", batch_first=True)
        self.body = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self.head(self.body(self.embed(tokens), mask, is_causal=True))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 32))

    def forward(self, ids):
        return self.table.index_select(0, ids) if ids.is_cuda else self.table[ids]


class Upsample(nn.Module):
    def forward(self, x):
        # The CPU's other modes sum in float32.
        mode = "bilinear" if x.is_cuda else "area"
        return F.interpolate(x, scale_factor=32, mode=mode)


def train(device, dtype, autocast, dropout=0.0, **optimizer):
    torch.manual_seed(0)
    model = Transformer(dropout).to(device, torch.float32 if autocast else dtype)
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer)
    for _ in range(2):
        tokens = torch.randint(200, (2, 16), device=device)
        with torch.autocast(device, dtype, enabled=autocast):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
    return [loss, *model.parameters(), torch.rand(3, device=device)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "autocast", "optimizer"),
    [
        (BF16, True, {}),
        (torch.float16, True, {}),
        (BF16, False, {"foreach": True}),
        (BF16, False, {"fused": True}),
    ],
)
def test_a_transformer_step_raises_no_false_alarm(device, dtype, autocast, optimizer):
    with scan() as found:
        train(device, dtype, autocast, lr=0.02, **optimizer)
    found.report.assert_safe()
    assert found.report.judged > 60
    assert not found.report.unjudged, found.report


@pytest.mark.parametrize("device", DEVICES)
def test_the_step_gives_the_same_bits(device):
    plain = train(device, BF16, False, dropout=0.1)
    with scan() as found:
        scanned = train(device, BF16, False, dropout=0.1)
    assert all(map(torch.equal, plain, scanned))
    assert {one.reason for one in found.report.unjudged} <= {"random output"}
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("memory", [None, 2**21], ids=["whole", "in pieces"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gather_with_many_repeats_is_pointed_at(device, memory, checkpointed):
    model = nn.Sequential(Lookup(), nn.Tanh()).to(device, BF16)
    ids = torch.arange(4096, device=device) % 4
    with scan(memory=memory) as found:
        out = checkpoint(model, ids, use_reentrant=False) if checkpointed else model(ids)
        out.float().sum().backward()
    assert len(found.report.unsafe) == 1, found.report
    (call,) = found.report.unsafe
    assert (call.direction, call.modules, call.file) == ("backward", ["0 (Lookup)"], __file__)
    assert "self.table[ids]" in call.code
    assert "upcast to float32" in call.remedies
    assert abs(call.got - call.expected) > call.allowed
    assert bool(found.report.partly) == bool(memory)
    with pytest.raises(AssertionError, match=f"test_kernels.py:{call.line}"):
        found.report.assert_safe()


@pytest.mark.parametrize("device", DEVICES)
def test_upsampling_32_times_is_pointed_at(device):
    x = torch.randn(2, 3, 4, 4, device=device, dtype=BF16, requires_grad=True)
    with scan() as found:
        Upsample()(x).float().square().mean().backward()
    (call,) = found.report.unsafe
    assert "scale_factor=32" in call.code and call.modules == ["Upsample"]
    assert "upcast to float32" in call.remedies


def test_the_worst_call_comes_first():
    table = torch.ones(1, 8, dtype=BF16, requires_grad=True)
    with scan() as found:
        few = table[torch.zeros(8, dtype=torch.int64)]
        some = table[torch.zeros(400, dtype=torch.int64)]
        many = table[torch.zeros(4000, dtype=torch.int64)]
        (few.sum() + some.sum() + many.sum()).backward()
    assert [(call.got, call.expected) for call in found.report.unsafe] == [(256, 4000), (256, 400)]


class Spoiling(TorchDispatchMode):
    """Stands in for a faulty kernel: the last element that an op gives is off."""

    def __init__(self, name, position=0):
        super().__init__()
        self.name, self.position = name, position

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if self.name in func.__name__:
            first = result[self.position] if isinstance(result, tuple) else result
            first[(-1,) * first.ndim] += 30
        return result


@pytest.mark.parametrize(("count", "size", "faulty"), [(1, 3, False), (1, 12, True), (99, 3, True)])
def test_only_a_few_slight_errors_are_let_pass(count, size, faulty):
    class Nudging(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            result[:count] += size * 2.0**-7
            return result

    x = torch.ones(100, dtype=BF16)
    with Nudging(), scan() as found:
        x * 1
    assert (bool(found.report.unsafe), bool(found.report.marginal)) == (faulty, not faulty)


def attention(device, heads=4, length=40, **options):
    shapes = [(2, n, length, 64) for n in (4, heads, heads)]
    q, k, v = (torch.randn(x, device=device, dtype=BF16, requires_grad=True) for x in shapes)
    out = F.scaled_dot_product_attention(q, k, v, enable_gqa=heads != 4, **options)
    out.backward(torch.randn_like(out))


def embedding():
    """Three axes have one length, and only one of them may be cut."""
    out = F.embedding(torch.arange(32 * 32).view(32, 32) % 500, narrow(500, 32).requires_grad_())
    out.backward(narrow(32, 32, 32))


def narrow(*shape):
    return torch.randn(shape, dtype=BF16)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("mm", lambda: narrow(200, 200) @ narrow(200, 200)),
        ("softmax", lambda: narrow(200, 200).softmax(0)),
        ("cumsum", lambda: narrow(200, 200).cumsum(0)),
        ("_to_copy", lambda: narrow(200, 200).to("cpu", torch.float32)),
        ("mul_", lambda: narrow(200, 200).mul_(narrow(200))),
        ("embedding_dense", embedding),
        ("convolution", lambda: F.conv2d(narrow(16, 3, 20, 20), narrow(3, 3, 3, 3), padding=1)),
        ("attention", lambda: attention("cpu", is_causal=True)),
    ],
)
def test_a_large_call_is_judged_in_pieces_of_its_real_result(name, step):
    memory = 2**22 if name == "attention" else 2**20
    with scan(memory=memory) as sound:
        step()
    assert sound.report.safe and sound.report.partly, sound.report
    with Spoiling(name), scan(memory=memory) as spoilt:
        step()
    assert spoilt.report.unsafe and all(name in call.op for call in spoilt.report.unsafe)


def test_pieces_fit_and_agree_with_the_whole():
    ops, rng = torch.ops.aten, random.Random(0)
    for _ in range(12):
        x = torch.randn([rng.choice((12, 12, 30)) for _ in range(3)], dtype=torch.float64)
        axis = rng.randrange(3)
        func, args = rng.choice(
            [
                (ops.sum.dim_IntList, (x, [axis])),
                (ops.flip.default, (x, [axis])),
                (ops._softmax.default, (x, axis, False)),
                (ops.bmm.default, (x, x.mT)),
            ]
        )
        op, memory = aten(func), 400 * BYTES_PER_ELEMENT
        sample, result = cuts.cut_down(op, Sample(args), 0, func(*args), memory)
        assert cuts.cost(op, sample, [result]) <= memory
        torch.testing.assert_close(op.run(sample)[0], result)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["causal", "grouped", "masked"])
def test_fused_attention_is_judged_by_its_formula(device, kind):
    mask = torch.rand(40, 40, device=device) > 0.3
    options = {"causal": {"is_causal": True}, "grouped": {"heads": 2, "scale": 0.2}}
    with scan() as found:
        attention(device, **options.get(kind, {"attn_mask": mask}))
    assert found.report.safe, found.report
    assert not any("attention" in one.op for one in found.report.unjudged), found.report


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["causal", "grouped", "masked"])
def test_attention_is_judged_whatever_the_memory(device, kind):
    mask = torch.rand(2, 1, 300, 300, device=device) > 0.3
    options = {"causal": {"is_causal": True}, "grouped": {"heads": 2, "scale": 0.2}}
    step = partial(attention, device, length=300, **options.get(kind, {"attn_mask": mask}))
    with scan(memory=2**22) as sound:
        step()
    assert sound.report.safe and sound.report.share == 1, sound.report
    for position in range(3):
        with (
            Spoiling("attention_backward" if device == "cuda" else "cpu_backward", position),
            scan(memory=2**22) as spoilt,
        ):
            step()
        assert ["attention" in call.op for call in spoilt.report.unsafe] == [True]


@pytest.mark.parametrize("device", GPU)
@pytest.mark.parametrize("memory", [None, 2**22])
@pytest.mark.parametrize(
    ("backend", "heads"),
    [("FLASH", 4), ("FLASH", 2), ("EFFICIENT", 4), ("CUDNN", 4), ("CUDNN", 2)],
)
def test_attention_is_judged_with_its_dropout(device, backend, heads, memory):
    def step():
        torch.manual_seed(0)
        with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
            attention(device, heads, 320, is_causal=True, dropout_p=0.2)
        return torch.rand(3, device=device)

    with scan(memory=memory) as sound:
        drawn = step()
    assert sound.report.safe and sound.report.share == 1, sound.report
    assert torch.equal(drawn, step())
    with Spoiling("attention"), scan(memory=memory) as spoilt:
        step()
    assert {call.direction for call in spoilt.report.unsafe} == {"forward", "backward"}


def grouped(device):
    a, b = (torch.randn(x, device=device, dtype=BF16) for x in ((304, 64), (3, 128, 64)))
    ends = torch.tensor([96, 96, 304], device=device, dtype=torch.int32)
    out = F.grouped_mm(a.requires_grad_(), b.requires_grad_().mT, offs=ends)
    out.backward(torch.randn_like(out))


def scaled(device):
    a, b = (torch.randn(n, 64, device=device).to(torch.float8_e4m3fn) for n in (304, 128))
    scales = (torch.rand(x, device=device) + 0.5 for x in ((304, 1), (1, 128)))
    torch._scaled_mm(a, b.T, *scales, out_dtype=BF16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("memory", [None, 2**20], ids=["whole", "in pieces"])
@pytest.mark.parametrize("step", [grouped, scaled])
def test_grouped_and_scaled_products_are_judged(device, memory, step):
    torch.manual_seed(0)
    with scan(memory=memory) as sound:
        step(device)
    assert sound.report.safe and sound.report.share == 1, sound.report
    with Spoiling(f"{step.__name__}_mm"), scan(memory=memory) as spoilt:
        step(device)
    assert {call.op for call in spoilt.report.unsafe} == {f"_{step.__name__}_mm"}


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("add_", lambda x: x.data.add_(x.data, alpha=-0.5)),
        ("exp", lambda x: torch.exp(x[:], out=x)),
        ("_foreach_mul_", lambda x: torch._foreach_mul_([x], [x.detach()])),
    ],
)
def test_a_call_may_read_what_it_writes_under_another_name(name, step):
    with scan() as found:
        step(narrow(8, 8))
    assert found.report.safe and not any(one.op == name for one in found.report.unjudged)


def test_what_was_not_judged_is_listed():
    @torch.library.custom_op("opmatrix_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return 2 * x

    calls, large = [], narrow(200, 200)
    with scan(memory=2**20) as found:
        twice(large)
        large.sum()
    reasons = {one.op: one.reason for one in found.report.unjudged}
    assert "opmatrix.check" in reasons["opmatrix_test::twice"] and len(calls) == 1
    assert reasons["sum"] == "too large for 1 MiB"
    assert not found.report.safe


def test_a_loop_over_shapes_is_judged_a_bounded_number_of_times():
    x = narrow(300)
    with scan() as found:
        for n in range(1, 301):
            x[:n].exp()
    assert found.report.calls == 300 and found.report.judged == 35


def test_a_step_in_float32_is_not_called_safe():
    with scan() as found:
        torch.ones(3).exp()
    assert not found.report.safe and "No call ran in bf16" in str(found.report)
    with scan(dtypes="fp32") as found:
        torch.ones(3).exp()
    assert found.report.safe


@pytest.mark.parametrize(
    ("aten_name", "name"),
    [
        ("add_", "add"),
        ("_log_softmax", "log_softmax"),
        ("conv_transpose2d", "nn.functional.conv_transpose2d"),
        ("upsample_bicubic2d", "nn.functional.interpolate.bicubic"),
        ("replication_pad2d", "nn.functional.pad.replicate"),
        ("_scaled_dot_product_cudnn_attention", "nn.functional.scaled_dot_product_attention"),
        ("linalg_vector_norm", "linalg.vector_norm"),
        ("_foreach_lerp_", "lerp"),
    ],
)
def test_aten_names_lead_to_the_matrix(aten_name, name):
    assert opinfo_names(aten_name) == [name]


SCRIPT = """
import sys, torch
from beside import ROWS
table = torch.nn.Parameter(torch.randn(ROWS, 8, dtype=torch.bfloat16))
optimizer = torch.optim.SGD([table], lr=0.1)
while True:
    print("step")
    table[torch.arange(int(sys.argv[2])) % ROWS].tanh().sum().backward()
    optimizer.step()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside.py").write_text("ROWS = 2")
    (tmp_path / "train.py").write_text(SCRIPT)
    yield tmp_path / "train.py"
    sys.modules.pop("beside", None)


def test_the_command_runs_a_script_and_exits_by_what_it_found(cli, script):
    safe = cli("scan", script, "--steps", 2, "--", "--repeats", 4)
    assert (safe.exit_code, safe.stdout.count("step\n")) == (0, 2), safe.output
    unsafe = cli("scan", script, "--steps", 1, "--json", "--", "--repeats", 4000)
    (call,) = json.loads(unsafe.stdout)["unsafe"]
    assert (unsafe.exit_code, call["file"], call["line"]) == (1, str(script), 8)
    failed = cli("scan", script, "--", "--repeats", "many")
    assert failed.exit_code == 2 and "ValueError" in failed.stderr
    typo = cli("scan", script, "--arch", "sm_9000x")
    assert typo.exit_code == 2 and "step" not in typo.stdout


def test_a_child_process_cannot_write_into_the_json(cli, tmp_path, capfd):
    (script := tmp_path / "train.py").write_text("import os; os.system('echo a banner')")
    assert json.loads(cli("scan", script, "--json").stdout)["calls"] == 0
    assert tuple(capfd.readouterr()) == ("", "a banner\n")


def test_the_matrix_is_asked_about_another_arch(cli, script, sqlite_store):
    refused = made_up.good(judged=0, refused=3, refusal="not implemented")
    made_up.put(
        sqlite_store,
        made_up.cell(op="tanh"),
        made_up.cell(refused, op="tanh", direction="backward"),
    )
    done = cli("scan", script, "--steps", 1, "--arch", "H100", "--json", "--", "--repeats", 4)
    report = json.loads(done.stdout)
    found = {(one["op"], one["direction"]): one["verdict"] for one in report["matrix"]}
    assert (done.exit_code, report["unsafe"], report["arch"]) == (1, [], "sm_90")
    assert (found["tanh", "forward"], found["tanh", "backward"]) == ("valid", "unsupported")
    assert found["__getitem__", "backward"] == "untested"


def test_a_report_is_not_read_too_early():
    with scan() as found, pytest.raises(OpmatrixError, match="has ended"):
        found.report  # noqa: B018


@pytest.mark.parametrize("device", GPU)
def test_the_oracle_keeps_to_its_memory(device):
    a, b = (torch.randn(8192, 8192, device=device, dtype=BF16) for _ in range(2))
    with scan(memory=2**28):
        (a[:64] @ b[:, :64]).exp()  # the libraries take their workspaces once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with scan(memory=2**28) as found:
        out = (a @ b).softmax(-1)
    assert found.report.safe and found.report.partly == 2, found.report
    assert torch.cuda.max_memory_allocated() - before < 2 * out.nbytes + 2 * 2**28
