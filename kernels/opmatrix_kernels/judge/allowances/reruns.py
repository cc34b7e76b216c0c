"""One case as the allowances see it, and further runs of its reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opmatrix_core.nouns import Direction
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.judge.allowances.choices import Choices
from opmatrix_kernels.judge.allowances.narrow_steps import NarrowSteps, Rounded, to_nearest
from opmatrix_kernels.judge.allowances.stepwise import Opens, Step, Stepwise, exactly, in_range
from opmatrix_kernels.numbers.precision import Precision
from opmatrix_kernels.numbers.randomness import Noise
from opmatrix_kernels.op import Op, Sample
from opmatrix_kernels.ops import calls
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.ops.traits import Traits
from opmatrix_kernels.oracle import float64
from opmatrix_kernels.oracle.float64 import Values
from opmatrix_kernels.private import TooCostly


@dataclass
class Reruns:
    op: Op
    precision: Precision
    native: Sample  # on the op's device
    weights: calls.Upstream  # the same
    first: float64.Reference
    got: Values
    expected: Values
    host_decides: bool = False  # as in `CasePlan`, and the oracle did run on the host
    # The results in question are float32 ones, so what depends on a wide input stays wide.
    wide: bool = False
    # The flat indices of the elements that are still unexplained. The caller keeps them so.
    open: dict[tuple[Direction, int], Tensor] = field(default_factory=dict)
    opened: bool = False  # the last run took a fused op apart
    _stepwise: bool = True  # the backward pass can be rounded step by step

    @property
    def traits(self) -> Traits:
        return self.first.traits

    @property
    def dtype(self) -> torch.dtype:
        """That of an honest kernel's steps."""
        return self.precision.arithmetic

    @property
    def backward(self) -> bool:
        return any(direction == "backward" for direction, _ in self.open)

    @cached_property
    def noise(self) -> Noise:
        return Noise()

    @cached_property
    def sample(self) -> Sample:
        """The inputs, where the oracle runs."""
        device = self.first.device
        return calls.fresh(self.native, device=device) if device else self.native

    @property
    def upstream(self) -> calls.Upstream:
        """Empty once no gradient is in question, which spares each run its backward pass."""
        return self._upstream if self.backward else {}

    @cached_property
    def _upstream(self) -> calls.Upstream:
        device = self.first.device
        return {i: calls.copied(x, torch.float64, device) for i, x in self.weights.items()}

    @cached_property
    def choices(self) -> Choices:
        choices = Choices(self.got.outputs, self.expected.outputs)
        if Kind.SELECTS in self.traits.kinds:
            with Recoverable():
                mode = Stepwise(exactly, steer=choices.finder())
                float64.evaluate(
                    self.op.reference, calls.fresh(self.sample, torch.double), {}, mode
                )
        return choices

    def unexplained(self, direction: Direction, position: int) -> Tensor:
        """Those elements of one result, as a mask."""
        like = self.expected.of(direction)[position]
        mask = torch.zeros(like.numel(), dtype=torch.bool, device=like.device)
        if (at := self.open.get((direction, position))) is not None:
            mask[at] = True
        return mask.view(like.shape)

    def rounded(self, rounded: Rounded | None = None, scalars: bool = False) -> NarrowSteps:
        return NarrowSteps(self.dtype, rounded or to_nearest(self.dtype), scalars)

    def with_scalars_rounded(self) -> Values | None:
        """Every step rounded to nearest. Type promotion takes a tensor with no axes for one."""

        def narrowed(_: int, x: Tensor) -> Tensor:
            if x.ndim or self.wide or not x.is_floating_point():
                return x
            return to_nearest(self.precision.inputs)(x.detach()).requires_grad_(x.requires_grad)

        return self.run(self.rounded(scalars=True), sample=self.sample.map(narrowed))

    def run(
        self,
        step: Step | None = None,
        *,
        opens: Opens | None = None,
        backward_too: bool = True,
        rounds_to: torch.dtype | None = None,
        change: Callable[[int, Tensor], Tensor] | None = None,
        upstream: calls.Upstream | None = None,
        sample: Sample | None = None,
        dtype: torch.dtype = torch.float64,
        device: str | None = None,
        fn: Callable[..., Any] | None = None,
    ) -> Values | None:
        """A run that raises, say on a probability nudged past 1, explains nothing.

        `step` makes each ATen call, those of the backward pass only with `backward_too`, and
        `rounds_to` says how coarsely. `change` gets each floating input with its position, as the
        vector of its storage.
        """
        mode = float64.Precise() if dtype is torch.float64 else None
        if step or (mode and self.choices):
            steer = self.choices.steer(rounds_to) if self.choices else None
            mode = Stepwise(step or exactly, opens, steer)
        stepwise = bool(step) and backward_too and self._stepwise
        # On another device it may take another path.
        narrows = self.first.narrows or sample is not None
        upstream = self.upstream if upstream is None else upstream
        with (attempt := Recoverable()):
            inputs = calls.fresh(sample or self.sample, dtype, device)
            if self.wide and isinstance(step, NarrowSteps):
                pairs = zip(inputs.tensors, self.native.tensors, strict=True)
                step.spare(x for x, native in pairs if self.precision.is_wide(native))
            for position, x in enumerate(inputs.tensors if change else ()):
                if change and x.is_floating_point() and x.layout == torch.strided:
                    stored = host_copies.storage_of(x)
                    stored.copy_(in_range(stored, change(position, stored)))
            fn = fn or self.op.reference
            factorises = Kind.FACTORISES in self.traits.kinds
            # Each step is dear, so none is spent on a gradient that has been explained.
            moving = [x for x in inputs.tensors if x.requires_grad]
            asked = {i: x for i, x in enumerate(moving) if not step or ("backward", i) in self.open}
            of = Sample(tuple(asked.values()))
            values = float64.evaluate(
                fn, inputs, upstream, mode, dtype, stepwise, narrows, factorises, of
            )
            if found := dict(zip(asked, values.gradients, strict=False)):
                values.gradients = [found.get(i, x) for i, x in enumerate(self.expected.gradients)]
            self.opened = isinstance(mode, Stepwise) and mode.opened
            return values
        self._stepwise &= not isinstance(attempt.error, TooCostly)
        return None
