"""What PyTorch's OpInfo table says of an op, as evaluated on this machine."""

from __future__ import annotations

import multiprocessing
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from opmatrix_core.audit import coverage, source
from opmatrix_core.nouns import Direction
from opmatrix_core.outcomes import Claim, Skip, Tolerance
from opmatrix_kernels.ops import skipped_tests
from opmatrix_kernels.private import op_db, tree_leaves

if TYPE_CHECKING:
    from opmatrix_kernels.private import OpInfo

Test = Callable[..., None]

_places: dict[str, source.Places] = {}


class _TestCase(unittest.TestCase):
    """What PyTorch's decorators read from the test case that they guard."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device_type = device
        self.no_magma = device == "cuda" and not torch.cuda.has_magma
        self.no_cudnn = not torch.backends.cudnn.is_available()

    def has_cudnn(self) -> bool:
        return not self.no_cudnn


def claim(info: OpInfo, device: str, dtype: torch.dtype, direction: Direction) -> Claim | None:
    """The claim for `device`, "cpu" or "cuda". None if the entry is not about such dtypes.

    Skips and tolerances belong to a test and not to a direction, so both directions list them all.
    """
    forward = direction == "forward"
    table: Any = info.supported_dtypes if forward else info.supported_backward_dtypes
    skips: list[Skip] = []
    tolerances: list[Tolerance] = []
    for name, decorator in _decorators(info, device, dtype):
        test = decorator(_empty_test())
        if (skip := _skip(name, test, device, dtype)) and skip not in skips:
            skips.append(skip)
        if (tolerance := _tolerance(name, test, dtype)) and tolerance not in tolerances:
            tolerances.append(tolerance)
    supported = dtype in table(device)
    unchecked = any(coverage.guards_claims(skip.test) for skip in skips)
    if unchecked and not supported and not _is_about_floats(info, device):
        return None
    if supported and forward:
        skips = [
            skip.model_copy(update={"passes": skipped_tests.passes(skip.test, info, device, dtype)})
            for skip in skips
        ]
    found = Claim(supported=supported, skips=skips, tolerances=tolerances)
    return _placed(found, info, device, str(dtype).removeprefix("torch."), direction)


def places() -> dict[str, source.Places]:
    """Where each op's entry is, in the installed table."""
    if not _places:
        _places.update(source.places(Path(torch.__file__).parent))
    return _places


@contextmanager
def places_read_meanwhile() -> Iterator[None]:
    """Parsing the table takes half a second, which another core can spend during the block."""
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def read() -> None:
        ours.close()  # so that it cannot wait for a parent that has died
        theirs.send(places())

    helper = multiprocessing.get_context("fork").Process(target=read)
    with ours:
        with theirs:
            helper.start()
        yield
        _places.update(ours.recv())
    helper.join()


def _placed(found: Claim, info: OpInfo, device: str, dtype: str, direction: Direction) -> Claim:
    if not (entry := places().get(info.full_name)) or not any(info is x for x in op_db()):
        return found

    def placed(part: Skip | Tolerance) -> Skip | Tolerance:
        place = entry.of_decoration(part.test, isinstance(part, Skip), device, dtype)
        return part.model_copy(update={"place": place})

    return found.model_copy(
        update={
            "place": entry.of_dtypes(device, direction),
            "skips": list(map(placed, found.skips)),
            "tolerances": list(map(placed, found.tolerances)),
        }
    )


def _is_about_floats(info: OpInfo, device: str) -> bool:
    """Not so an op's extra entry for complex inputs, or an op that takes only shapes."""
    floats = [dtype for dtype in info.supported_dtypes(device) if dtype.is_floating_point]
    if floats != [torch.float32]:
        return bool(floats)
    # An entry with no use for a dtype lists just this one, so that its tests run once.
    with torch.random.fork_rng(devices=[]):
        samples = info.sample_inputs_func(info, "cpu", torch.float32, False)
        leaves = tree_leaves([(sample.input, sample.args, sample.kwargs) for sample in samples])
    return any(isinstance(leaf, torch.Tensor | torch.dtype) for leaf in leaves)


def _decorators(info: OpInfo, device: str, dtype: torch.dtype) -> Iterator[tuple[str, Any]]:
    """Each decorator in force, with the tests that it applies to."""
    parameters = {"op": info, "device": device, "dtype": dtype}
    for entry in info.decorators:
        if callable(entry):
            yield "*.*", entry
        elif entry.is_active(entry.cls_name, entry.test_name, device, dtype, parameters):
            name = f"{entry.cls_name or '*'}.{entry.test_name or '*'}"
            # A few entries of the table hold a string where a decorator belongs.
            yield from ((name, each) for each in entry.decorators if callable(each))


def _empty_test() -> Test:
    """A new function every time, because decorators leave their marks on it."""

    def test(self: _TestCase, *args: object, **kwargs: object) -> None:
        pass

    return test


def _skip(name: str, test: Test, device: str, dtype: torch.dtype) -> Skip | None:
    """Decorators are closures with no common type, so only running one shows what it does."""
    if getattr(test, "slow_test", False):
        return None  # it runs in another CI job, and nobody doubts its result
    if getattr(test, "__unittest_expecting_failure__", False):
        return Skip(test=name, kind="xfail")
    try:
        test(_TestCase(device), device=device, dtype=dtype)
    except unittest.SkipTest as skipped:
        return Skip(test=name, kind="skip", reason=str(skipped))
    except AssertionError:
        # PyTorch's per-device expected failures complain when the test passes.
        return Skip(test=name, kind="xfail")
    except (AttributeError, TypeError):
        # A decorator that needs a real test case must not cost the op its verdict.
        return None
    return None


def _tolerance(name: str, test: Test, dtype: torch.dtype) -> Tolerance | None:
    if override := getattr(test, "tolerance_overrides", {}).get(dtype):
        return Tolerance(test=name, atol=override.atol, rtol=override.rtol)
    if precision := getattr(test, "precision_overrides", {}).get(dtype):
        return Tolerance(test=name, atol=precision, rtol=0)
    return None
