"""Tell an exception that costs one case from one that has poisoned the device."""

import os
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, TracebackType
from typing import ClassVar

import torch

from opmatrix_core.outcomes import OUT_OF_MEMORY
from opmatrix_kernels.devices import DeviceFault
from opmatrix_kernels.private import Incompatible

Frame = tuple[CodeType, int]  # with its line
_OURS, _TORCH = (
    f"{path}{os.sep}" for path in (Path(__file__).parents[1], Path(torch.__file__).parent)
)
_DEEPEST = 12
_NO_MEMORY = re.compile(
    "out of memory|OUT_OF_MEMORY|can't allocate memory|ALLOC(ATION)?_FAILED|RESOURCE_EXHAUSTED"
)
# NVIDIA's libraries also say these when they find no room for a handle, a kernel or a workspace.
_VAGUE = re.compile("INTERNAL_ERROR|EXECUTION_FAILED|NOT_INITIALIZED|unable to find an engine")
_ROOM = 2 << 30  # free bytes on a card, which are enough for any of those


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"[:400]


def frames_of(error: BaseException) -> list[Frame]:
    """From the last one of ours down to where it was raised."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    ours = [i for i, (code, _) in enumerate(frames) if code.co_filename.startswith(_OURS)]
    return frames[max(ours, default=0) :]


class Recoverable:
    """Swallows an exception and keeps it in `error`, unless the CUDA context did not survive."""

    shortages: ClassVar[int] = 0  # how often any of these has swallowed a lack of memory
    error: Exception | None = None
    out_of_memory = False
    _frames: Sequence[Frame] = ()

    def __enter__(self) -> "Recoverable":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or isinstance(error, Incompatible):
            return False
        if torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError as fault:
                raise DeviceFault(first_line(fault)) from error
        self._frames = frames_of(error)
        self.error = error.with_traceback(None)  # the frames would keep tensors alive
        self.out_of_memory = lacks_memory(error)
        Recoverable.shortages += self.out_of_memory
        return True

    @property
    def reason(self) -> str:
        """Why a case that raised is left unjudged."""
        assert self.error
        return OUT_OF_MEMORY if self.out_of_memory else first_line(self.error)

    @property
    def traceback(self) -> str:
        """Of the code under test. Empty where all of that is PyTorch's."""
        frames = self._frames[1:]
        if not self.error or all(code.co_filename.startswith(_TORCH) for code, _ in frames):
            return ""
        rows = [(code.co_filename, line, code.co_name, None) for code, line in frames[-_DEEPEST:]]
        lines = [*traceback.format_list(rows), *traceback.format_exception_only(self.error)]
        return f"Traceback (most recent call last):\n{''.join(lines)}"[:4000].rstrip()


def lacks_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text := str(error)):
        return True
    return bool(_VAGUE.search(text)) and _card_is_full()


def _card_is_full() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _ROOM
