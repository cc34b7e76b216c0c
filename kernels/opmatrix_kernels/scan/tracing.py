"""Follow a program's ATen calls, below autograd and autocast, from step to step."""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opmatrix_core.hazards import HazardKind
from opmatrix_core.nouns import Dtype
from opmatrix_kernels import private, trees
from opmatrix_kernels.cases.recorder import Recorder
from opmatrix_kernels.op import Sample
from opmatrix_kernels.private import OpOverload
from opmatrix_kernels.scan import foreign, gradients, sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.comparison import Comparison
from opmatrix_kernels.scan.hazards.lookout import Lookout
from opmatrix_kernels.scan.ledger import Ledger
from opmatrix_kernels.scan.memory import Memory
from opmatrix_kernels.scan.names import Names
from opmatrix_kernels.scan.ranges import Ranges
from opmatrix_kernels.scan.routines import Aten, Routine, aten
from opmatrix_kernels.scan.schedule import Schedule
from opmatrix_kernels.scan.sites import Sites, is_nested

_PASSES = 64  # backward, after which a watch reviews a step that has not ended

_OPS: dict[int, Aten] = {}  # by the op's id, since hashing one runs Python code
# A data loader's forked workers inherit the mode, but not the judge's thread.
_FORKS: list[None] = []
os.register_at_fork(after_in_child=lambda: _FORKS.append(None))


class Stop(BaseException):
    """The scan has seen enough. It passes through the program's own `except Exception`."""


@dataclass(frozen=True)
class Options:
    """They are those of `opmatrix.scan`."""

    dtypes: Collection[Dtype]
    memory: int | None
    from_step: int
    steps: int | None
    watch: bool
    compare: bool
    ignore: Collection[HazardKind]
    record: bool


class Tracer(private.Mode):
    supports_higher_order_operators = True

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.step = 1
        self.last_step = 0  # the last that ran a module or a backward pass while the scan was on
        self.rank: int | None = None  # in a process group, once there is one
        self._memory = Memory(options.memory)
        self._names = Names()
        self._sites = Sites(self._met)
        self.lookout = Lookout(self._sites, self._names, options.ignore, self._memory)
        self._hazards = self.lookout.findings.by_line
        self.ledger, self.ranges = Ledger(options.dtypes, self._memory), Ranges()
        self.comparison = Comparison()
        self.recorder = Recorder() if options.record else None
        self._blanks = foreign.Blanks()
        self._products: list[Tensor] = []  # results that autograd has yet to give a node
        self._stack = ExitStack()
        self._forks, self._thread = len(_FORKS), threading.get_ident()
        self._on = self._compiled = self._backward = False
        self._closely, self._schedule = True, Schedule(options.from_step)
        self._passes = 0  # backward, since the last step

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else compiled code would run eagerly, and give other results

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._stack:
            self._stack.callback(self._finish)
            self._stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            self._stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            if self.options.from_step == 1:
                self._start()
            yield

    def _start(self) -> None:
        self._stack.enter_context(foreign.launches(self._launch))
        if self.options.compare:
            self._stack.enter_context(self.comparison.capturing())
        self._stack.enter_context(self)
        self._on = True

    def _finish(self) -> None:
        self._note_rank()
        self._on = False
        self.ledger.close()
        self.lookout.finish()
        for finding in self._hazards.values():
            if finding.kind == "non-finite":
                self.ranges.overflowed(finding)

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """A watch spends most of its time here, so the common case is kept short."""
        kwargs = kwargs or {}
        if (op := _OPS.get(id(func))) is None:
            if not isinstance(func, OpOverload):  # such as flex_attention, which takes functions
                given, run = trees.leaves(args), partial(func, *args, **kwargs)
                return self._launch(foreign.higher_order(func.name()), given, run)
            op = _OPS[id(func)] = aten(func)
        if op.idle and not self._closely:
            return op.kernel(*args, **kwargs)
        if types and any(x.__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in types):
            if any(issubclass(x, private.FakeTensor) for x in types):
                return func(*args, **kwargs)  # it works out shapes, and its own mode lies below
            return NotImplemented  # a subclass turns the call into plain ones, which come back here
        if self._forks != len(_FORKS) or self.comparison.replaying:
            return func(*args, **kwargs)
        if self._closely or op.unusual or self._blanks or self._hazards or self._products:
            return self._carefully(op, args, kwargs)
        where, backlog = self._sites.where(op.title), self.lookout.backlog
        try:
            returned = op.kernel(*args, **kwargs)
        except torch.OutOfMemoryError:  # for what the backlog holds, perhaps
            backlog.drain()
            returned = func(*args, **kwargs)
        self.calls += 1
        held = _aliased(op, returned) if type(where) is int else returned
        backlog.add((op, args, kwargs, held, where, self.step))
        return returned

    def _carefully(self, op: Aten, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = partial(op.func, *args, **kwargs)
        if sampling.capturing():
            return run()
        while self._products:
            gradients.keep_usual(self._products.pop())
        if op.composite and not any(x.is_nested for x in Sample(args, kwargs).tensors):
            with self:
                return op.composite(*args, **kwargs)
        if self.recorder:
            self.recorder.note(op.func, args, kwargs)
        if op.idle:
            self._sites.note(op.title)
            self._names.notice(args[0] if args else None)
            return run()
        name = op.title if op.name != "convolution" else _convolution(args)
        call = Call(op, Sample(args, kwargs), self._sites.of(name), self.step)
        if op.collective:  # its results may not have arrived
            self._blanks.discard(call.sample.tensors)
            if self.options.watch:
                self.lookout.backlog.overwritten(call.sample.tensors)
            return run()
        if blank := call.site if op.allocates else self._blanks.source_of(call):
            returned = run()
            if not self._compiled:
                self._blanks.add(returned, blank)
            return returned
        for unseen in self._blanks.filled(call) if self._blanks else ():
            self._follow(unseen, lambda: unseen.results)  # noqa: B023
        returned = self._follow(call, run)
        if op.has_two_gradients:
            self._products.append(returned)
        if op.ends_scaled_step:
            self._after_scaled_step()
        if call.site.phase == "forward":
            self._stop_at_hazard()
        return returned

    def _follow(self, call: Call, run: Callable[[], Any]) -> Any:
        lookout, watch, site = self.lookout, self.options.watch, call.site
        self.calls += 1
        if site.module or site.phase == "backward" or not self.last_step:
            self.last_step = self.step
        if watch and site.phase == "backward" and not self._backward:
            self._passes += 1
            if self._passes % _PASSES == 0:
                lookout.between_passes()
        self._backward = site.phase == "backward"
        # Inside a compiled region, unseen kernels write to the same tensors.
        visible, ends = not self._compiled, []
        if self._closely:
            with lookout.aside():
                ends += [lookout.begin(call)] if visible else []
                if not watch:
                    self.ledger.prepare(call)
        call.returned = returned = run()
        call.results = call.op.watched(call.sample, returned)
        if watch:
            sample = call.sample
            lookout.backlog.add((call.op, sample.args, sample.kwargs, returned, site, self.step))
        if watch and not ends:
            return returned
        with lookout.aside():
            if visible and not watch:
                lookout.measure(call)
                self.ranges.see(call)
            for end in ends:
                end()
        if not watch and _is_real(call):
            with lookout.aside():
                self.ledger.enter(call)
        return returned

    def _launch(self, routine: Routine, given: list[Any], run: Callable[[], Any]) -> Any:
        """Runs and follows a kernel that PyTorch does not dispatch."""
        ours = threading.get_ident() == self._thread or private.running_node() is not None
        if self._compiled or not ours or self.comparison.replaying or sampling.capturing():
            return run()
        site, tensors = self._sites.of(routine.title), list(filter(sampling.has_values, given))
        self._blanks.discard(tensors)
        if routine is not foreign.COMPILED:
            returned = run()
            results = tensors if routine.guessed else trees.leaves(returned)
        else:
            # A region frees and reuses its inputs, so only those that explain a NaN are kept.
            self.lookout.backlog.drain()
            tensors = list(filter(self.lookout.nonfinite.holds, tensors))
            self._compiled = True
            try:
                with private.without_modes() if self.options.watch else nullcontext():
                    returned = run()
            finally:
                self._compiled = False
            results = trees.leaves(returned)
        self._follow(Call(routine, Sample(tuple(tensors)), site, self.step), lambda: results)
        if routine is foreign.COMPILED:
            self.lookout.backlog.drain()
        return returned

    @private.outside_compiler
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._on or _within_another_step():
            return
        self._note_rank()
        self.comparison.finish()
        self._learn(optimizer)
        self.lookout.before_step()
        self.last_step = self.step
        self._stop_at_hazard()  # while the weights are still sound
        self._sites.stepping = True

    @private.outside_compiler
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if _within_another_step():
            return
        options, lookout, schedule = self.options, self.lookout, self._schedule
        schedule.stepped(optimizer)
        if self._on:
            self._sites.stepping, self._passes = False, 0
            self._learn(optimizer)
            # A watch must not stop a run for the tiny first updates of a warm-up.
            lookout.after_step(options.watch, weights=not (options.watch and schedule.warming))
            self._stop_at_hazard()
            if options.steps and self.step + 1 >= options.from_step + options.steps:
                raise Stop
        self.step += 1
        self._memory.forget()
        if options.watch and self._on:
            faint, lookout.backlog.faint = lookout.backlog.faint, 0
            self._closely = schedule.looks_at(self.step, optimizer, faint)
        # A mode that is entered inside a backward pass would end with it.
        if not self._on and self.step >= options.from_step and private.running_node() is None:
            self._start()

    def _after_scaled_step(self) -> None:
        """A GradScaler skips every step of a run whose loss is NaN, so none of them would end."""
        self.lookout.before_step()
        spoilt = any(one.kind == "non-finite" for one in self._hazards.values())
        if spoilt and (self.options.watch or self.options.steps):
            raise Stop

    def _stop_at_hazard(self) -> None:
        if self.options.watch and self._hazards and private.running_node() is None:
            raise Stop

    def _note_rank(self) -> None:
        if distributed.is_available() and distributed.is_initialized():
            self.rank = distributed.get_rank() if distributed.get_world_size() > 1 else None

    def _met(self, root: nn.Module) -> None:
        with self.lookout.aside():
            self._names.learn_module(root)

    def _learn(self, optimizer: Optimizer) -> None:
        """Sharding and loading put parameters in new storages."""
        if self._closely:
            with self.lookout.aside():
                for root in list(self._sites.roots):
                    self._names.learn_module(root)
                self._names.learn_optimizer(optimizer)


private.never_compiled(Tracer.__torch_dispatch__)


def _within_another_step() -> bool:
    """An optimizer may step another, or its own base class."""
    frame = sys._getframe(1)
    while frame.f_back and not frame.f_code.co_qualname.startswith("Optimizer."):
        frame = frame.f_back
    return is_nested(frame)


def _convolution(args: tuple[Any, ...]) -> str:
    """One ATen op stands for every kind."""
    return f"conv{'_transpose' * args[6]}{args[1].ndim - 2}d"


def _is_real(call: Call) -> bool:
    """Models are built on the meta device, and sharded ones work their shapes out on fakes."""
    tensors = [x for x in trees.leaves(call.returned) if isinstance(x, Tensor)]
    return not any(x.is_meta or type(x) not in (Tensor, nn.Parameter) for x in tensors)


def _aliased(op: Aten, returned: Any) -> Any:
    """Autograd copies a parameter's gradient if something else holds it. Most come as views."""
    if type(returned) is tuple:
        return tuple(x.detach() if type(x) is Tensor else x for x in returned)
    cast = op.name == "_to_copy" and type(returned) is Tensor
    return returned.detach() if cast and returned.ndim != 3 else returned  # few weights have 3 axes
