"""Run a model's pass again on copies of its weights, and note what passes through each module."""

import copy
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from opmatrix_kernels import private, trees
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.private import OpOverload
from opmatrix_kernels.scan import sampling
from opmatrix_kernels.scan.routines import aten
from opmatrix_kernels.scan.sampling import NARROW, Values
from opmatrix_kernels.scan.sites import label

_SAMPLED = 1 << 14
# The position of `dropout_p`. Each attention kernel draws its mask in its own way.
_ATTENTION: dict[Any, int] = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
}

Key = tuple[str, int]  # a module's label, and which of its calls
Tensors = dict[tuple[int, torch.Size], Values]  # some elements of each, by position and shape


@dataclass
class Pass:
    """One call of an outermost module, as the program made it."""

    root: nn.Module
    sample: Sample
    autocast: dict[str, torch.dtype]  # by the type of device
    recorded: bool  # by autograd
    upstream: dict[int, Tensor] = field(default_factory=dict)  # by position among its results


@dataclass
class Passage:
    """What went through one call of a module."""

    children: list[Key] = field(default_factory=list)
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    upstream: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)  # of its inputs
    weights: Tensors = field(default_factory=dict)  # the gradients of its own parameters


def passages(given: Pass, wide: bool) -> dict[Key, Passage]:
    """Runs the pass again. If `wide`, it is all in float32, whatever the model casts to."""

    def copied(x: Tensor) -> Tensor:
        dtype = torch.float32 if wide and x.dtype in NARROW else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    runner = _Runner(given)
    state = {name: copied(x) for name, x in (*runner.named_parameters(), *runner.named_buffers())}
    leaves = [copied(x) if isinstance(x, Tensor) else copy.deepcopy(x) for x in given.sample.leaves]
    with _undone(given.root), _Dtypes(wide), _Undropped(), torch.set_grad_enabled(given.recorded):
        autocast = {} if wide else given.autocast
        torch.func.functional_call(runner, state, (given.sample.with_leaves(leaves), autocast))
    return runner.found


class _Runner(nn.Module):
    """Backward runs inside the same call, since a checkpoint reads the weights again."""

    def __init__(self, given: Pass) -> None:
        super().__init__()
        self.root, self._given = given.root, given
        self.found: dict[Key, Passage] = {}
        self._open: list[Passage] = []
        self._counts: Counter[str] = Counter()

    def forward(self, sample: Sample, autocast: dict[str, torch.dtype]) -> None:
        modules = {label(path, one): one for path, one in self.root.named_modules()}
        with ExitStack() as hooks:
            for name, module in modules.items():
                enter = partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with ExitStack() as stack:
                for kind in ("cpu", *["cuda"] * torch.cuda.is_initialized()):
                    stack.enter_context(torch.autocast(kind, autocast.get(kind), kind in autocast))
                results = trees.leaves(self.root(*sample.args, **sample.kwargs))
            if upstream := _outermost(self._given.upstream, results):
                weights = [x.to(results[i].dtype, copy=True) for i, x in upstream.items()]
                outputs = tuple(results[i] for i in upstream)
                # Within torch.autograd.backward, function modes are off.
                private.run_backward(
                    outputs, tuple(weights), False, False, (), True, accumulate_grad=True
                )
        for name, module in modules.items():
            for i, x in enumerate(module.parameters(recurse=False)):
                if (name, 1) in self.found:
                    _note(self.found[name, 1].weights, i, x.grad)

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        passage, sample = Passage(), Sample(args, kwargs)
        if private.running_node() is None:  # or else a checkpoint is running it again
            self._counts[name] += 1
            self.found[key := (name, self._counts[name])] = passage
            if self._open:
                self._open[-1].children.append(key)
        self._open.append(passage)
        # A view has only this module's part of the gradient. Equal arguments must stay so.
        views = {id(x): x.view_as(x) for x in sample.floats if x.requires_grad}
        if views:
            sample = sample.map(lambda _, x: views.get(id(x), x))
        _watch(sample.tensors, passage.inputs, passage.gradients)
        return sample.args, sample.kwargs

    def _leave(self, _: nn.Module, args: Any, returned: Any) -> None:
        passage = self._open.pop()
        _watch(trees.leaves(returned), passage.outputs, passage.upstream)


def _outermost(upstream: dict[int, Tensor], results: list[Any]) -> dict[int, Tensor]:
    """A model may return its logits beside its loss, from which their gradient then came."""
    behind = {i: calls.graph([results[i]]) - {results[i].grad_fn} for i in upstream}
    inner = set().union(*behind.values())
    return {i: x for i, x in upstream.items() if results[i].grad_fn not in inner}


def _watch(leaves: list[Any], values: Tensors, gradients: Tensors) -> None:
    for i, x in enumerate(leaves):
        if sampling.has_values(x):
            _note(values, i, x)
            if x.requires_grad:
                x.register_hook(partial(_note, gradients, i))


def _note(tensors: Tensors, position: int, tensor: Tensor | None) -> None:
    if sampling.has_values(tensor):
        with private.without_modes():
            (values,) = sampling.sampled([tensor.detach()], _SAMPLED)
            # An overflow may hit a few elements, and none of those.
            tensors[position, tensor.shape] = np.append(
                values, np.float32(0 * sampling.peak(tensor.detach()))
            )


@contextmanager
def _undone(root: nn.Module) -> Iterator[None]:
    """Afterwards the generators, and the attributes of each module, are as they were."""
    attributes = [(vars(module), dict(vars(module))) for module in root.modules()]
    generators = random.getstate(), np.random.get_state()
    cards = {x.device for x in root.parameters() if x.is_cuda}
    try:
        with torch.random.fork_rng(list(cards)):
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for now, before in attributes:
            now.clear()
            now.update(before)


class _Dtypes(private.Mode):
    """Draws random numbers in float32, so that both runs get the same. `wide` does all else so."""

    def __init__(self, wide: bool) -> None:
        super().__init__()
        self._wide = wide

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        op, sample = aten(func), Sample(args, kwargs or {})
        draws = Kind.SEEDED in op.kinds and not op.attends and "rnn" not in op.name
        narrow = sampling.narrow_among(sample.leaves)
        if op.idle or not narrow or not (self._wide or draws):
            return func(*args, **sample.kwargs)
        wide = sample.with_leaves(sampling.recast(sample.leaves, torch.float32))
        returned = func(*wide.args, **wide.kwargs)
        if op.writes:
            for target, result in zip(op.written(sample), op.written(wide), strict=True):
                target.copy_(result)
            return op.written(sample)[0] if isinstance(returned, Tensor) else returned
        if self._wide:
            return returned
        leaves = trees.leaves(returned)
        return trees.refilled(
            returned, (x.to(narrow[0]) if x.is_floating_point() else x for x in leaves)
        )


class _Undropped(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (at := _ATTENTION.get(func)) and at < len(args):
            args = (*args[:at], 0.0, *args[at + 1 :])
        elif at:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
