"""Compare a step with float32, module by module, and say where the difference enters."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parallel import DistributedDataParallel

from opmatrix_kernels import private, trees
from opmatrix_kernels.devices.errors import Recoverable, first_line
from opmatrix_kernels.op import Sample
from opmatrix_kernels.scan import module_passes, sampling
from opmatrix_kernels.scan.module_passes import Key, Pass, Passage, Tensors
from opmatrix_kernels.scan.sites import modules_running

_MASK = -1e30  # each dtype has its own lowest value


class Difference(NamedTuple):
    """The fields are those of the report's `Divergence`."""

    module: str
    enters: float
    direction: str
    inputs: float
    outputs: float
    upstream: float
    gradients: float


class Comparison:
    """Takes one pass of each outermost module, up to the end of the first backward pass."""

    def __init__(self) -> None:
        self.differences: list[Difference] = []
        self.errors: list[str] = []
        self.replaying = self._done = False
        self._passes: dict[nn.Module, Pass] = {}

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with register_module_forward_hook(self._called, with_kwargs=True):
            yield
        self.finish()

    def finish(self) -> None:
        """Call this before the weights change."""
        passes, self._passes = self._passes, {}
        self._done |= bool(passes)
        self.replaying = True
        try:
            for given in passes.values():
                self._compare(given)
        finally:
            self.replaying = False
        self.differences.sort(key=lambda one: -one.enters)

    def _called(self, module: nn.Module, args: Any, kwargs: Any, returned: Any) -> None:
        if torch.compiler.is_compiling() or self._done or self.replaying:
            return
        earlier = self._passes.get(module)
        if (earlier and earlier.recorded) or private.running_node() or modules_running() > 1:
            return
        results = trees.leaves(returned)
        recorded = {i: x for i, x in enumerate(results) if getattr(x, "grad_fn", None)}
        kinds = (kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        sample = Sample(args, kwargs).map(lambda _, x: _kept(x).requires_grad_(x.requires_grad))
        self._passes[module] = given = Pass(_unwrapped(module), sample, autocast, bool(recorded))
        for position, x in recorded.items():
            x.register_hook(partial(self._reached, given.upstream, position))

    def _reached(self, upstream: dict[int, Tensor], position: int, gradient: Tensor | None) -> None:
        if not self._done and gradient is not None:
            upstream[position] = _kept(gradient)
            private.after_backward(self.finish)

    def _compare(self, given: Pass) -> None:
        name = type(given.root).__name__
        if _is_sharded(given.root):
            self.errors.append(f"{name} is sharded. Compare it on one device.")
            return
        with (attempt := Recoverable()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            narrow, wide = (module_passes.passages(given, wide) for wide in (False, True))
            worst: dict[str, Difference] = {}
            for one in _differences(narrow, wide):
                worst[one.module] = max(worst.get(one.module, one), one, key=lambda x: x.enters)
            self.differences += worst.values()
        if attempt.error:
            self.errors.append(f"{name} could not be run again: {first_line(attempt.error)}")


def _kept(tensor: Tensor) -> Tensor:
    if not sampling.is_plain(tensor):
        return tensor.detach()
    with private.without_modes():
        return tensor.detach().clone()


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, DistributedDataParallel) else module
    inner = dict(inner.named_children()).get("_orig_mod", inner)  # what torch.compile wraps
    return module if inner is module else _unwrapped(inner)


def _is_sharded(root: nn.Module) -> bool:
    kinds = (kind for one in (*root.modules(), *root.parameters()) for kind in type(one).__mro__)
    return any(
        kind.__module__.startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))
        for kind in kinds
    )


def _differences(narrow: dict[Key, Passage], wide: dict[Key, Passage]) -> Iterator[Difference]:
    def errors(key: Key) -> Difference:
        one, other = narrow[key], wide[key]
        gradients = max(_error(one.gradients, other.gradients), _pooled(one.weights, other.weights))
        forward = _error(one.inputs, other.inputs), _error(one.outputs, other.outputs)
        return Difference(key[0], 0, "", *forward, _error(one.upstream, other.upstream), gradients)

    found = {key: errors(key) for key in narrow if key in wide}
    for key, own in found.items():
        children = [found[child] for child in narrow[key].children if child in found]
        forward = _growth(own.inputs, [(x.inputs, x.outputs) for x in children], own.outputs)
        # Activations that differ by e cross a kink, such as ReLU's, in about that share of their
        # elements. So the gradients then differ by its root, with nothing wrong in backward.
        given = max(own.upstream, math.sqrt(max(own.inputs, own.outputs)))
        backward = _growth(
            given, [(x.upstream, x.gradients) for x in children[::-1]], own.gradients
        )
        direction = "backward" if backward > forward else "forward"
        yield own._replace(enters=max(forward, backward), direction=direction)


def _growth(entering: float, children: Iterable[tuple[float, float]], leaving: float) -> float:
    """The most that the error grows in a module's own code: before, between or after its children.

    Any module magnifies a large error somewhat, so growth counts by the share of it that is new.
    """
    known, most = entering, 0.0
    for given, returned in (*children, (leaving, 0)):
        if given > known:
            # Past 100% nothing is left to lose, short of inf or NaN.
            grown = given if given == math.inf else min(given, 1) - known
            most = max(most, grown * (1 - known / given))
        known = max(known, given, returned)
    return most


def _error(narrow: Tensors, wide: Tensors) -> float:
    """The largest among the tensors."""
    return max((_pooled({key: x}, wide) for key, x in narrow.items()), default=0)


def _pooled(narrow: Tensors, wide: Tensors) -> float:
    """The norm of the difference over that of float32's values."""
    error = size = 0.0
    for key in narrow.keys() & wide.keys():
        counted = np.isfinite(wide[key]) & (wide[key] > _MASK)
        got, expected = (x[key][counted].astype(np.float64) for x in (narrow, wide))
        if not np.isfinite(got).all():
            return math.inf
        weight = key[1].numel() / len(counted)
        error += weight * float(np.square(got - expected).sum())
        size += weight * float(np.square(expected).sum())
    return math.sqrt(error / size) if size else 0
