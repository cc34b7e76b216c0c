"""An op under torch.compile. Every case that is judged really ran compiled code."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opmatrix_core.nouns import Depth
from opmatrix_core.outcomes import ORDINARY, Case, Result
from opmatrix_core.phrases import counted
from opmatrix_core.tasks import Stage, Task, Watch
from opmatrix_kernels import private
from opmatrix_kernels.devices.errors import first_line
from opmatrix_kernels.examine import examine
from opmatrix_kernels.libraries import casts, refusals
from opmatrix_kernels.libraries.adapter import reaches_subnormals, substantial, thinned
from opmatrix_kernels.notes import noted, on_tf32
from opmatrix_kernels.numbers.formats import TORCH_DTYPES
from opmatrix_kernels.op import NotApplicable, Op, Sample
from opmatrix_kernels.ops import opinfo
from opmatrix_kernels.ops.training import attention

compile_fx, UNTRACEABLE = private.inductor()

# A compile takes seconds, so each family gets a few. Cases that fit an earlier graph are free.
SAMPLES: dict[Depth, int] = {"quick": 3, "standard": 4, "exhaustive": 12}
COMPILES_PER_FAMILY: dict[Depth, int] = {"quick": 1, "standard": 1, "exhaustive": 3}


def names() -> list[str]:
    """An optimizer's steps would be unrolled, and compiled one by one."""
    eager = (name for name in opinfo.names() if not name.startswith("optim."))
    return [*eager, attention.FLEX.name]


def run_task(task: Task, device: str, watch: Watch) -> list[Result]:
    if casts.is_one(task):
        with _afresh():
            cast = torch.compile(
                lambda x, dtype: x.to(dtype), fullgraph=True, dynamic=True, backend=_compiled
            )
            return casts.examine([cast], task, device, watch)
    op = attention.FLEX if task.op == attention.FLEX.name else opinfo.op(task.op, device)
    return refusals.without_tf32(task, device) or run(op, task, device, watch)


def run(op: Op, task: Task, device: str, watch: Watch) -> list[Result]:
    compiled = Compiled(op, task.depth, watch)
    fn = partial(attention.flex, compiled) if op.name == attention.FLEX.name else compiled
    # Triton's math flushes float32's subnormals, unless `eager_numerics.disable_ftz` is set.
    flushes = device == "cuda" and reaches_subnormals(TORCH_DTYPES[task.dtype])
    changed = replace(
        op, fn=fn, samples=compiled.samples, flushes_subnormals=flushes, compiles=True
    )
    with _afresh():
        results = examine(changed, task, device, compiled.watch)
    return noted(results, [compiled.summary(), *on_tf32(op, task, device)])


def _afresh() -> AbstractContextManager[object]:
    """The budget is ours to keep. At Dynamo's own limit, it would stop compiling."""
    torch.compiler.reset()
    return private.always_compiling()


def _compiled(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    # Runners are parallel already, and each pool of compile workers would load torch again.
    return compile_fx(graph, inputs, config_patches={"compile_threads": 1})


class Compiled:
    def __init__(self, op: Op, depth: Depth, watch: Watch) -> None:
        self._op, self._depth, self._watch = op, depth, watch
        self._compiles: Counter[str] = Counter()
        self._left_out: set[Case] = set()
        self._case: Case | None = None
        self._compiling = self._ran = False
        fn = op.fn
        self._fn = torch.compile(
            lambda *args, **kwargs: fn(*args, **kwargs), backend=self._inductor, fullgraph=True
        )

    def samples(self, dtype: torch.dtype, device: str) -> list[Sample]:
        every = list(self._op.samples(dtype, device))
        return thinned(list(filter(substantial, every)) or every, SAMPLES[self._depth])

    def watch(self, case: Case, stage: Stage) -> None:
        self._case = case
        self._watch(case, stage)

    def summary(self) -> str:
        count = self._compiles.total()
        return (
            f"Compiled {counted(count, 'time')}, for at most {SAMPLES[self._depth]} of the"
            f" op's samples. Cases left out to save compiles: {len(self._left_out)}."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self._case
        family = self._case.family
        budget = (SAMPLES if family == ORDINARY else COMPILES_PER_FAMILY)[self._depth]
        spent = self._compiles[family] >= budget
        self._compiling = self._ran = False
        try:
            with torch.compiler.set_stance("fail_on_recompile" if spent else "default"):
                returned = self._fn(*args, **kwargs)
        except UNTRACEABLE as error:
            self._compiling = True
            raise NotApplicable(f"Dynamo cannot trace it whole: {first_line(error)}") from error
        except RuntimeError as error:
            if spent and "fail_on_recompile" in str(error):
                self._left_out.add(self._case)
                raise NotApplicable("it would take another compile") from error
            self._compiling |= not self._ran
            raise
        finally:
            self._compiles[family] += self._compiling
        if not self._ran:
            raise NotApplicable("it gives the compiler nothing to compile")
        return returned

    def _inductor(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._compiling = True
        code = _compiled(graph, inputs)

        def marked(*arguments: Any) -> Any:
            self._ran = True
            return code(*arguments)

        return marked
