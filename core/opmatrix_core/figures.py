"""Each case's own error, so that two runs can be compared on the very same inputs.

A result has hundreds of cases, so `Outcome.figures` holds each as 16 characters of base64.
"""

import base64
import math
import struct
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from opmatrix_core.outcomes import Case

# The case's key; its inputs and its state; and three errors, as logarithms in half precision.
_RECORD = struct.Struct("<IH3e")
_STATES = 8
_INPUTS = 2**16 // _STATES - 1


class State(IntEnum):
    """Worst first. To refuse is better than to be silently wrong."""

    CRASHED = 0
    MISMATCHED = 1  # no margin excuses it: NaN, a shape, an exact op's bits
    FAILED = 2
    REFUSED = 3
    PASSED = 4
    GONE = 5  # it was asked for, and can no longer be made

    @property
    def faulty(self) -> bool:
        return self <= State.FAILED


_STATE_OF = [State(min(number, State.GONE)) for number in range(_STATES)]


class Figures(NamedTuple):
    state: State
    inputs: int = 0  # a `tag`, or 0. Another release of a library may give a case other inputs.
    abs_error: float = 0
    ulp: float = 0
    inexact: float = 0  # elements that are not correctly rounded


def key(case: Case) -> int:
    return zlib.crc32(case.model_dump_json(exclude_defaults=True).encode())


def tag(inputs: str) -> int:
    """Returns a short checksum of a case's shapes and options."""
    return zlib.crc32(inputs.encode()) % _INPUTS + 1 if inputs else 0


def pack(cases: Iterable[tuple[Case, Figures]]) -> str:
    """Two such texts can be joined."""
    records = (
        _RECORD.pack(key(case), one.inputs * _STATES + one.state, *map(_logarithm, one[2:]))
        for case, one in cases
    )
    return base64.b64encode(b"".join(records)).decode()


def unpack(text: str) -> dict[int, Figures]:
    """Returns each case's figures by its `key`. If a case is there twice, the worse one stays."""
    found: dict[int, Figures] = {}
    for name, both, absolute, ulp, inexact in _RECORD.iter_unpack(base64.b64decode(text)):
        state = _STATE_OF[both % _STATES]
        if name not in found or state < found[name].state:
            sizes = _power(absolute), _power(ulp), _power(inexact)
            found[name] = Figures(state, both // _STATES, *sizes)
    return found


def _power(logarithm: float) -> float:
    return 2.0 ** (1000 if logarithm > 1000 else logarithm)


def _logarithm(value: float) -> float:
    return math.log2(value) if value > 0 else -math.inf
