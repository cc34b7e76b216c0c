"""Record a failing case as a `Program`: its inputs, and the torch calls that the op makes."""

import base64
import math
import zlib
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_core import program_text
from opmatrix_core.nouns import Direction
from opmatrix_core.outcomes import ORDINARY, RECORDING, Case, Outcome
from opmatrix_core.programs import Program, TensorData, View
from opmatrix_core.repro import allowed_error
from opmatrix_core.tasks import Task
from opmatrix_kernels import ops
from opmatrix_kernels.cases.draws import draw_of
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.devices import host_copies
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.devices.switches import deterministic
from opmatrix_kernels.diagnose import operators
from opmatrix_kernels.diagnose.recorder import Halt, Recorder
from opmatrix_kernels.judge import one_case
from opmatrix_kernels.judge.measurement import Element
from opmatrix_kernels.judge.tally import MeasuredCase, Tally
from opmatrix_kernels.ops import calls

_MOST_VALUES = 1 << 22  # that no seed gives, so that they have to be packed
_TRIES = 20  # for a kernel whose threads race
_LONGEST = 400_000  # characters of packed values
# One family's inputs are too large. The other's right answer depends on the build's forward pass.
_UNWRITTEN = ("huge", "odd_ratios")
_SETTINGS: dict[Any, Any] = {
    nullcontext: None,
    deterministic: "deterministic",
    torch.no_grad: "no_grad",
}


def of_wrong_value(
    maker: CaseMaker, direction: Direction, measured: MeasuredCase, element: Element
) -> tuple[Program | None, str]:
    """A program whose script was seen to show the fault, and the ATen op that is to blame."""
    shown, operator = None, ""
    if _may_record(maker, measured):
        with Recoverable(), measured.plan.setting():
            recording = _Recording(maker, measured)
            with Recoverable():
                recording.forward()
                program = recording.program(direction, element.position)
                # A kernel that picks a largest value is not misled by a small one.
                other = program.model_copy(update={"beyond": -program.beyond})
                shown = _tried(program, element) or _tried(other, element)
            operator = operators.to_blame(partial(recording.read, direction, element), element)
    return shown, operator


def with_stop(
    maker: CaseMaker, direction: Direction, tally: Tally, outcome: Outcome, task: Task
) -> Outcome:
    """`outcome` with a program for its crash or, on ordinary inputs, its refusal."""
    if not (outcome.crashed or (outcome.refused and outcome.family == ORDINARY)):
        return outcome
    measured = next(one for one in tally.cases if one.case == outcome.stopped)
    lethal = any((x.case, x.stage) == (measured.case, "forward") for x in task.casualties)
    if lethal and measured.plan.op:  # nobody knows which of a wrapper's calls it was
        return outcome
    program = _of_stop(maker, direction, measured, lethal)
    return outcome.model_copy(update={"stopped_program": program})


def _of_stop(
    maker: CaseMaker, direction: Direction, measured: MeasuredCase, lethal_forward: bool
) -> Program | None:
    """With `lethal_forward`, the op is written down and not run."""
    if _may_record(maker, measured):
        with Recoverable(), measured.plan.setting():
            recording = _Recording(maker, measured)
            with Recoverable() as ran, suppress(Halt):
                recording.forward(halt=lethal_forward)
            if not ran.error or recording.recorder.stopped:
                program = recording.program(direction, 0)
                program_text.definitions(program)  # raises if a step is no operator
                return program
    return None


def _may_record(maker: CaseMaker, measured: MeasuredCase) -> bool:
    """If so, it announces a case of its own, so that a crash from here on costs no verdict."""
    op, case = maker.op, measured.case
    # Of another library or a user's kernel, the recorder would see a copy or nothing at all.
    home = getattr(getattr(op.fn, "func", op.fn), "__module__", None) or ""
    plain = op.fn is op.reference or home.startswith(f"{ops.__name__}.")
    own = Case(family=RECORDING, variant=str(case), seed=case.seed)
    if not plain or case.family in _UNWRITTEN or own in maker.lethal:
        return False
    maker.watch(own, "oracle")
    return True


def _tried(program: Program, element: Element) -> Program | None:
    """Runs the lines that a script would, and keeps the program if they give the wrong value."""
    names = {"torch": torch, "base64": base64, "zlib": zlib, "device": program.device}
    exec("\n".join(program_text.definitions(program)), names)

    def error(run: str) -> float:
        return operators.distance(float(eval(run, names)[tuple(element.index)]), element.expected)

    # Only a zero's sign can be wrong at no distance.
    signed = element.got == element.expected
    limit = -1 if signed else allowed_error(element.explained, element.strict)
    if not any(error(program_text.ON_DEVICE) > limit for _ in range(_TRIES)):
        return None
    # An op may have no float64 form, or depend on its dtype in a way that only the oracle follows.
    with Recoverable():
        large = sum(math.prod(data.shape) for data in program.inputs) > _MOST_VALUES
        if large or error(program_text.IN_FLOAT64) <= element.explained / 4:
            return program
    return program.model_copy(update={"float64": False})


class _Recording:
    """One case, made again."""

    def __init__(self, maker: CaseMaker, measured: MeasuredCase) -> None:
        self.op, self.plan = measured.plan.op or maker.op, measured.plan
        self.drawer = one_case.drawer_for(maker, measured.case)
        self.sample = self.plan.make(self.drawer, measured.case.size or 0)
        self.inputs = calls.fresh(self.sample)
        self.recorder = Recorder(self.inputs.tensors)
        self.outputs: list[Tensor] = []
        self._has_tf32 = (maker.device, maker.dtype) == ("cuda", torch.float32)
        self._upstream: dict[int, Tensor] = {}

    def forward(self, halt: bool = False) -> None:
        with self.recorder.following(self.op, halt) as fn:
            self.outputs = calls.forward(fn, self.inputs)

    def upstream(self, outputs: list[Tensor]) -> dict[int, Tensor]:
        if not self._upstream:
            floating = {i: x for i, x in enumerate(outputs) if x.is_floating_point()}
            # Where no output carries a gradient, that is the fault.
            carrying = {i: x for i, x in floating.items() if x.requires_grad} or floating
            self._upstream = {
                i: self.plan.upstream_for(x, self.drawer) for i, x in carrying.items()
            }
        return self._upstream

    def read(self, direction: Direction, element: Element) -> float:
        """That element, from another run."""
        inputs = calls.fresh(self.sample)
        tensors = calls.forward(self.op.fn, inputs)
        if direction == "backward":
            upstream = {i: calls.copied(x) for i, x in self.upstream(tensors).items()}
            tensors = calls.backward(tensors, inputs, upstream)
        return float(tensors[element.position].detach()[tuple(element.index)])

    def program(self, direction: Direction, position: int) -> Program:
        """Raises where the case cannot be written as a script of a sensible length."""
        upstream = self.upstream(self.outputs) if direction == "backward" else {}
        shown = [self.outputs[i] for i in upstream] or self.outputs[position:][:1]
        stored = [x for x in (*self.sample.tensors, *upstream.values()) if not draw_of(x)]
        if sum(map(torch.numel, stored)) > _MOST_VALUES or any(map(torch.is_complex, stored)):
            raise ValueError("The inputs cannot be packed.")
        program = Program(
            device="cuda" if self.drawer.device == "cuda" else "cpu",
            inputs=[_data(tensor) for tensor in self.sample.tensors],
            steps=self.recorder.steps,
            outputs=[self.recorder.number(x) for x in shown],
            upstream=[_data(tensor) for tensor in upstream.values()],
            wrt=calls.differentiable(self.sample)[position] if upstream else None,
            tf32=torch.backends.cuda.matmul.fp32_precision == "tf32" if self._has_tf32 else None,
            threads=torch.get_num_threads(),
            setting=_SETTINGS[self.plan.setting],
        )
        if sum(len(data.packed) for data in (*program.inputs, *program.upstream)) > _LONGEST:
            raise ValueError("The inputs are too large to write out.")
        return program


def _data(tensor: Tensor) -> TensorData:
    values, view = tensor.detach(), None
    if not calls.is_packed(tensor):
        values = host_copies.storage_of(tensor)
        offset = int(tensor.storage_offset())
        view = View(shape=list(tensor.shape), stride=list(tensor.stride()), offset=offset)
    packed = b""
    bits: Any = None
    if not (draw := draw_of(tensor)):
        wide = values.cpu().double()
        # A cast to a narrower dtype may drop the sign of a NaN.
        if (wide.isnan() & wide.signbit()).any() and values.dtype != torch.float64:
            bits = 8 * values.itemsize
            wide = values.cpu().view(getattr(torch, f"int{bits}")).double()
        packed = base64.b64encode(zlib.compress(wide.numpy().tobytes()))
    return TensorData(
        shape=list(values.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        draw=draw,
        packed=packed.decode(),
        bits=bits,
        view=view,
        requires_grad=tensor.requires_grad,
    )
