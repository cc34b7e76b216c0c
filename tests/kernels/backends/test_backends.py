"""JAX, torch.compile and CuPy, through the judge."""

import importlib.util
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.special
import torch

from opmatrix_core.allowances import needed
from opmatrix_core.nouns import Target
from opmatrix_core.outcomes import Case
from opmatrix_core.policy import judge
from opmatrix_core.tasks import Task
from opmatrix_kernels import backends
from opmatrix_kernels.backends import jax as jax_backend
from opmatrix_kernels.backends.compile import inductor
from opmatrix_kernels.judge import ahead
from opmatrix_kernels.libraries import adapter, stepwise
from opmatrix_kernels.libraries.translations import TRANSLATIONS, Library
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops import opinfo

ON_CARD = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def task_of(op, dtype="bf16", depth="quick"):
    return Task(target=Target(arch="test"), op=op, dtype=dtype, depth=depth)


def unwatched(case, stage):
    pass


def run(backend, op, device="cpu", **more):
    return backends.load(backend).run(task_of(op, **more), device, unwatched)


def verdicts(results):
    return [judge(result.outcomes).verdict for result in results]


def notes(result):
    return " ".join(note for outcome in result.outcomes for note in outcome.notes)


def in_numpy(op, translation=None, **more):
    """NumPy speaks the same vocabulary, and needs no card and no compiles."""

    def added(x, index, values):
        np.add.at(total := x.copy(), index, values)
        return total

    def call(translation, sample):
        arrays = sample.map(lambda _, x: x.detach().numpy())
        with np.errstate(all="ignore"):
            got = translation(Library(np, scipy.special, added), *arrays.args, **arrays.kwargs)
        return [torch.tensor(np.array(x)) for x in (got if isinstance(got, tuple) else [got])]

    translation = translation or TRANSLATIONS[op]
    task = task_of(op, **more)
    return adapter.run(task, "cpu", unwatched, translation, partial(call, translation))[0]


@pytest.mark.parametrize("name", ["jax", "cupy", "compile"])
def test_a_backend_that_is_not_installed_is_not_offered(name, monkeypatch):
    backends.load(name)  # it looks up opmatrix's own source, once
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    assert [backends.load(name).offers(device) for device in ("cpu", "cuda")] == [[], []]
    assert f"The {name} backend needs" in backends.needs(["torch", name])


def test_backends_use_opinfos_names():
    assert set(jax_backend.OPS) <= set(opinfo.names())


def test_every_translation_means_what_pytorch_means():
    """A mistranslation would be excused as the library's own semantics, and so hide a fault."""
    results = [in_numpy(op, dtype="fp32") for op in TRANSLATIONS]
    assert {x.op: judge(x.outcomes).summary for x in results if verdicts([x]) != ["valid"]} == {}
    # Of an even count, NumPy takes the mean of the middle two and PyTorch the lower.
    assert {x.op for x in results if "own-semantics" in needed(x.outcomes)} == {"median"}


def test_another_result_dtype_is_a_note():
    result = in_numpy("exp", lambda lib, x: np.exp(x.astype(np.float64)), dtype="fp16")
    assert verdicts([result]) == ["valid"]
    assert "Returns float64 where PyTorch returns float16" in notes(result)


def test_a_refusal_counts_only_if_it_is_of_the_dtype():
    def refusing(*dtypes):
        def translation(lib, x):
            if x.dtype in dtypes:
                raise TypeError("no kernel")
            return np.exp(x)

        return judge(in_numpy("exp", translation, dtype="fp16").outcomes)

    assert refusing(np.float16).summary == "Refused: TypeError: no kernel"
    assert refusing(np.float16, np.float64).verdict == "inconclusive"


@pytest.mark.parametrize("op", ["tanh", "dot", "softmax", "index_select"])
def test_jax_is_valid_on_ordinary_inputs(op):
    assert verdicts(run("jax", op)) == ["valid", "valid"]


def test_jax_flushing_subnormals_on_the_cpu_is_a_note():
    forward, _ = run("jax", "log", depth="standard")
    assert verdicts([forward]) == ["valid"]
    assert "flushed-subnormals" in needed(forward.outcomes)


def test_a_formula_that_rounds_each_step_is_no_fault():
    """The gradient of silu crosses zero, where the roundings of its two terms are all there is."""
    task = task_of("nn.functional.silu", depth="standard")
    stepped = adapter.run(
        task, "cpu", unwatched, lambda lib, x: x, lambda x: [x.args[0] * x.args[0].sigmoid()]
    )
    assert verdicts(stepped) == ["valid", "valid"]


def test_jax_s_logaddexp_may_cancel_as_its_formula_does():
    case = Case(family="inference", variant="4")
    task = task_of("logaddexp", depth="standard").model_copy(update={"only": case})
    forward, _ = jax_backend.run(task, "cpu", unwatched)
    (outcome,) = forward.outcomes
    assert outcome.ulp > 8
    assert outcome.excess <= 4


@pytest.mark.parametrize("name", stepwise.REFERENCES)
def test_each_formula_is_the_op_that_it_stands_for(name):
    op = opinfo.op(name)
    formula = stepwise.REFERENCES[name]
    torch.manual_seed(0)
    samples = [x for x in op.samples(torch.float64, "cpu") if not x.kwargs and x.args[0].ndim]
    plain = [x for x in samples if x.size] or [Sample((torch.randn(9, dtype=torch.float64),))]
    for sample in plain:
        torch.testing.assert_close(formula(*sample.args), op.fn(*sample.args))


def test_the_gradient_that_is_judged_is_jaxs_own(monkeypatch):
    import jax

    def narrow_gradient_lost(lib, x):
        return lib.xp.exp(jax.lax.stop_gradient(x) if x.itemsize == 2 else x)

    monkeypatch.setitem(jax_backend.OPS, "exp", narrow_gradient_lost)
    assert verdicts(run("jax", "exp")) == ["valid", "wrong"]


def test_a_compiling_library_meets_cancelling_gradients_on_a_shared_operand(only_families):
    only_families("halves")
    seen = set()
    task = task_of("sub", depth="standard")
    backends.load("jax").run(task, "cpu", lambda case, stage: seen.add(case.variant))
    assert sum("upstream halves" in variant for variant in seen) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_CARD)])
def test_what_is_judged_under_compile_is_the_compiled_code(device):
    def wrong_when_compiled(x):
        return x.exp() + 100 * torch.compiler.is_compiling()

    op = replace(opinfo.op("exp"), fn=wrong_when_compiled)
    task = task_of("exp").model_copy(update={"only": Case(family="ordinary", variant="0")})
    results = inductor.run(op, task, device, unwatched)
    assert verdicts(results) == ["wrong", "valid"]
    assert "Compiled 1 time," in notes(results[1])


def test_on_a_card_too_each_ordinary_case_gets_its_compile_or_counts_as_left_out(monkeypatch):
    def samples(dtype, device):
        values = torch.linspace(1, 2, 64, dtype=dtype)
        return [Sample((values.reshape(shape),)) for shape in ([64], [8, 8], [4, 4, 4])]

    monkeypatch.setattr(ahead, "DEVICES", ("cpu",))
    monkeypatch.setattr(inductor, "_compiled", lambda graph, inputs: graph)
    op = replace(opinfo.op("exp"), samples=samples)
    forward, _ = inductor.run(op, task_of("exp"), "cpu", unwatched)
    assert forward.outcomes[0].judged == 3
    monkeypatch.setattr(inductor.Compiled, "samples", lambda _, *where: samples(*where))
    monkeypatch.setitem(inductor.SAMPLES, "quick", 1)
    forward, _ = inductor.run(op, task_of("exp"), "cpu", unwatched)
    assert "Cases left out to save compiles: 2." in notes(forward)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_CARD)])
def test_triton_flushing_subnormals_is_no_fault(device):
    assert verdicts(run("compile", "lgamma", device, depth="standard")) == ["valid", "valid"]


def test_an_op_that_falls_back_to_eager_is_not_judged_as_compiled():
    op = replace(opinfo.op("exp"), fn=torch.compiler.disable(lambda x: x.exp()))
    forward, _ = inductor.run(op, task_of("exp"), "cpu", unwatched)
    assert verdicts([forward]) == ["inconclusive"]
    assert "Dynamo cannot trace it whole" in judge(forward.outcomes).summary


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_CARD)])
def test_cupy_runs_bf16_forward_only(device):
    forward, backward = run("cupy", "exp", device, depth="standard")
    assert verdicts([forward]) == ["valid"]
    assert judge(backward.outcomes).no_gradient
