"""The condition under which a dtype is listed for CUDA, in the names that PyTorch has for it."""

import re
from collections.abc import Collection, Sequence

from opmatrix_core.audit.patching.edits import NotPlain
from opmatrix_core.gates.conditions import Point

MODULE = "torch.testing._internal.common_cuda"
ALWAYS, NEVER = "True", "False"

_SM = r"SM(\d+)OrLater"
_CUDA = "_get_torch_cuda_version"
_ELSEWHERE = re.compile(r"TEST_WITH_ROCM|TEST_XPU")


def named_sms(common_cuda: str) -> list[int]:
    """The SMs that this text of common_cuda.py has a gate for."""
    return [int(sm) for sm in re.findall(rf"^{_SM}\b", common_cuda, re.MULTILINE)]


def names_in(gate: str) -> list[str]:
    return [found[0] for found in re.finditer(f"{_SM}|{_CUDA}", gate)]


def admits(gate: str, point: Point) -> bool | None:
    """Whether the gate holds on an NVIDIA card at that point. None if it tests something else."""
    [ours, *more] = [x for x in gate.split(" or ") if not _ELSEWHERE.fullmatch(x)] or [NEVER]
    if ours in (ALWAYS, NEVER):
        return ours == ALWAYS
    holds = []
    for bound in ours.split(" and "):
        if sm := re.fullmatch(_SM, bound):
            holds.append(point["sm"].major >= int(sm[1]))
        elif cuda := re.fullmatch(rf"{_CUDA}\(\) >= \((\d+), (\d+)\)", bound):
            holds.append(_cuda(point) >= (int(cuda[1]), int(cuda[2])))
        else:
            return None
    return None if more else all(holds)


def fitting(works: Sequence[Point], fails: Sequence[Point], sms: Collection[int], old: str) -> str:
    """Returns a gate that starts at the oldest target that works, and admits none that fails."""
    choices = [NEVER]
    if works:
        oldest = min(point["sm"].major for point in works)
        sm = f"SM{max(below)}OrLater" if (below := [x for x in sms if x <= oldest]) else ALWAYS
        cuda = f"{_CUDA}() >= {min(map(_cuda, works))}"
        choices = [sm, f"{sm} and {cuda}".removeprefix(f"{ALWAYS} and ")]
    for gate in choices:
        if not any(admits(gate, point) for point in fails):
            # No result here is about other makers' cards.
            others = [x for x in old.split(" or ") if _ELSEWHERE.fullmatch(x)]
            return " or ".join([gate, *others]).removeprefix(f"{NEVER} or ")
    raise NotPlain("none of PyTorch's gates fits the results; see `opmatrix gate --works runs`")


def _cuda(point: Point) -> tuple[int, int]:
    return (point["cuda"].major, point["cuda"].minor) if "cuda" in point else (0, 0)
