"""Ways round a fault. One is reported only if it was run on the failing case and fixed it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_core.faults import CONTIGUOUS, FULL_PRECISION
from opmatrix_core.nouns import Direction
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import Setting
from opmatrix_kernels.devices import switches
from opmatrix_kernels.judge import one_case
from opmatrix_kernels.judge.execution import Execution
from opmatrix_kernels.judge.measurement import Status
from opmatrix_kernels.judge.tally import MeasuredCase
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops import calls

Function = Callable[..., Any]

# A racy kernel may pass by luck. So the changed op and the plain one take turns, until the plain
# one has failed so many times, and the changed one must pass at every turn.
_FAILURES = 4
_TURNS = 16


def _upcast(fn: Function, dtype: torch.dtype) -> Function:
    def wrapped(*args: Any, **kwargs: Any) -> list[Tensor]:
        wide = Sample(args, kwargs).map(lambda _, x: x.float() if x.dtype == dtype else x)
        leaves = [torch.float32 if leaf is dtype else leaf for leaf in wide.leaves]
        outputs = calls.forward(fn, wide.with_leaves(leaves))
        return [x.to(dtype) if x.dtype == torch.float32 else x for x in outputs]

    return wrapped


def _laid_out(fn: Function, layout: Callable[[Tensor], Tensor]) -> Function:
    def wrapped(*args: Any, **kwargs: Any) -> list[Tensor]:
        outputs = calls.forward(fn, Sample(args, kwargs).map(lambda _, x: layout(x)))
        for output in outputs:
            if output.requires_grad:
                output.register_hook(lambda grad: grad if grad is None else layout(grad))
        return outputs

    return wrapped


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return (
        tensor.contiguous(memory_format=formats[tensor.ndim]) if tensor.ndim in formats else tensor
    )


def _settings(device: str) -> dict[str, Setting]:
    settings: dict[str, Setting] = {"deterministic algorithms": switches.deterministic}
    if device == "cuda":
        reduced = [f"cublas_allow_{name}_reduced_precision_reduction" for name in ("bf16", "fp16")]
        settings[FULL_PRECISION] = partial(switches.turned_off, *reduced)
        settings["TF32 off"] = partial(switches.turned_off, "cudnn_allow_tf32")
        settings["cuDNN off"] = partial(switches.turned_off, "cudnn_enabled")
    else:
        settings["oneDNN off"] = partial(switches.turned_off, "mkldnn_enabled")
    for kernel in switches.ATTENTION_KERNELS:
        settings[f"the {kernel} attention backend"] = partial(switches.attention_kernel, kernel)
    return settings


def that_work(
    maker: CaseMaker,
    direction: Direction,
    failure: MeasuredCase,
    execution: Execution | None = None,
) -> list[str]:
    """`execution` is that of the failure, if it was kept."""
    plan = failure.plan
    op = plan.op or maker.op
    if plan.heavy:
        return []
    execution = execution or one_case.only(direction, maker, plan, failure.case).execution
    # If the case now passes unchanged, no change can prove anything.
    if not (execution and execution.fails_alike(direction, op.fn, plan.setting)):
        return []

    def holds(fn: Function, setting: Setting) -> bool:
        failures = 0
        for _ in range(_TURNS):
            if execution.fails_alike(direction, fn, setting):
                return False
            failures += execution.fails_alike(direction, op.fn, plan.setting)
            if failures == _FAILURES:
                return True
        return False

    def fixed(fn: Function, setting: Setting | None = None) -> bool:
        @contextmanager
        def both() -> Iterator[None]:
            with plan.setting(), (setting or plan.setting)():
                yield

        if not holds(fn, both):
            return False
        changed = replace(plan, setting=both)
        run = one_case.only(direction, maker, changed, failure.case, replace(op, fn=fn))
        after = run.found.get(direction)
        # A racy kernel that hovers at the limit must not make every change look like a cure.
        return bool(
            after
            and after.status is Status.JUDGED
            and not after.failed
            and (after.excess <= failure.measurement.excess / 2 or failure.measurement.mismatch)
        )

    wrapped = {
        CONTIGUOUS: _laid_out(op.fn, _contiguous),
        "channels-last layout": _laid_out(op.fn, _channels_last),
    }
    if maker.dtype != torch.float32:
        wrapped = {"upcast to float32": _upcast(op.fn, maker.dtype)} | wrapped
    works = [name for name, fn in wrapped.items() if fixed(fn)]
    works += [name for name, setting in _settings(maker.device).items() if fixed(op.fn, setting)]
    return works
