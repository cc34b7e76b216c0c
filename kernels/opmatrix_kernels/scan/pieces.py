"""What of a call the oracle can take within some memory: all of it, or pieces."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels import private, trees
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.ops.definitions import DEFINITIONS
from opmatrix_kernels.scan import attention, cuts, products, sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.piece import BYTES_PER_ELEMENT, Formula, Piece, ends
from opmatrix_kernels.scan.routines import Aten, only

_ENTRIES = 8  # of a call on lists. One kernel takes them all alike.


def prepare(call: Call, memory: Callable[[torch.device], int]) -> None:
    """Before the op runs, keep what is needed to work its results out again."""
    op, sample = call.op, call.sample
    assert isinstance(op, Aten)
    if _drops(op, sample) and sample.tensors[0].is_cuda:
        call.random_state = torch.cuda.get_rng_state(sample.tensors[0].device)
    if op.writes:
        call.memory = memory(sample.tensors[0].device) if op.on_lists else 0
        part = _some_entries(op, sample, call.memory) if op.on_lists else sample
        # In `p.data.add_(p.data)`, both arguments change.
        changing = {x.untyped_storage().data_ptr() for x in op.written(part)}
        call.before = part.map(
            lambda _, x: x.clone() if x.untyped_storage().data_ptr() in changing else x
        )


def results_of(call: Call) -> dict[int, Tensor]:
    """Returns the floating results by position. Indices are left out, as ties allow several."""
    op = call.op
    assert isinstance(op, Aten)
    results = op.results(call.sample, call.returned)
    return {i: x for i, x in enumerate(results) if sampling.has_values(x)}


def of(call: Call, memory: int) -> Iterator[Piece]:
    op, results = call.op, results_of(call)
    assert isinstance(op, Aten)
    sample = call.before or call.sample
    if op.on_lists:
        yield from _of_lists(call, op, memory)
    elif op.name in DEFINITIONS:
        yield products.piece(
            op.name, op.named(sample), results[0], _picked(op.run, results), memory
        )
    elif op.name == "native_dropout":
        yield _of_dropout(op, sample, call.returned, memory)
    elif cuts.cost(op, sample, list(results.values())) <= memory and not _drops(op, sample):
        yield _piece(op, sample, results, whole=True)
    elif op.attends:
        replay = partial(_replayed, call, op)
        yield from attention.pieces(op.name, op.named(sample), [*results.values()], replay, memory)
    else:
        for position, result in results.items():
            if found := cuts.cut_down(op, sample, position, result, memory):
                yield _piece(op, found[0], {position: found[1]}, whole=False)


def _piece(op: Aten, sample: Sample, results: dict[int, Tensor], whole: bool) -> Piece:
    formulas = _picked(_formula(op), results), _picked(op.run, results)
    return Piece(sample, list(results.values()), *formulas, whole, len(results))


def _formula(op: Aten) -> Callable[[Sample], list[Any]]:
    """An elementwise gradient may round each step of its formula, as in 1 - y * y."""
    steps = private.decompositions().get(op.func)
    if steps and Kind.POINTWISE in op.kinds and op.name.endswith("_backward"):
        return lambda sample: trees.leaves(steps(*sample.args, **sample.kwargs))
    return op.defined


def _picked(run: Callable[[Sample], list[Any]], wanted: dict[int, Tensor]) -> Formula:
    def formula(*args: Any, **kwargs: Any) -> list[Tensor]:
        results = run(Sample(args, kwargs))
        # Devices differ in how they shape statistics, and in whether they give any.
        return [results[i].reshape(x.shape) for i, x in wanted.items()]

    return formula


def _of_lists(call: Call, op: Aten, memory: int) -> Iterator[Piece]:
    after = _some_entries(op, call.sample, call.memory or memory)
    if op.writes:
        results = op.written(after)
    else:
        kept = _chosen(op, call.sample, memory)
        results = [_flat_ends(call.returned[i], _share(call.sample, memory)) for i in kept]
    if found := {i: x for i, x in enumerate(results) if sampling.has_values(x)}:
        piece = _piece(op, call.before or after, found, after.size == call.sample.size)
        yield replace(piece, results=len(results_of(call)))


def _some_entries(op: Aten, sample: Sample, memory: int) -> Sample:
    """A few entries from all over the lists, each cut to its first and last elements."""
    share = _share(sample, memory)
    return only(sample, _chosen(op, sample, memory)).map(lambda _, x: _flat_ends(x, share))


def _chosen(op: Aten, sample: Sample, memory: int) -> list[int]:
    first, share = sample.args[0], _share(sample, memory)
    reduces = op.name in ("norm", "max")
    usable = [i for i, x in enumerate(first) if x.numel() <= share or not reduces]
    count = min(_ENTRIES, len(usable))
    return [usable[i * (len(usable) - 1) // max(count - 1, 1)] for i in range(count)]


def _share(sample: Sample, memory: int) -> int:
    """The elements that one tensor of one entry may have."""
    lists = sum(isinstance(x, list) for x in sample.args)
    return memory // (2 * BYTES_PER_ELEMENT * lists * min(_ENTRIES, len(sample.args[0])))


def _flat_ends(tensor: Tensor, kept: int) -> Tensor:
    return tensor if tensor.numel() <= kept else ends(tensor.reshape(-1), [0], kept)


def _drops(op: Aten, sample: Sample) -> bool:
    return op.attends and bool(op.named(sample).get("dropout_p"))


def _of_dropout(op: Aten, sample: Sample, returned: Any, memory: int) -> Piece:
    """It returns its mask."""
    given, kept = op.named(sample), memory // (3 * BYTES_PER_ELEMENT)
    scale = 1 if given["train"] is False or given["p"] == 1 else 1 / (1 - given["p"])
    x, got, mask = (_flat_ends(one, kept) for one in (given["input"], *returned))
    whole = x.numel() == given["input"].numel()
    return Piece(Sample((x, mask)), [got], lambda x, mask: [x * mask * scale], whole=whole)


def _replayed(call: Call, op: Aten, changed: dict[str, Tensor]) -> list[Any]:
    named, count = op.named(call.sample) | changed, len(call.sample.args)
    sample = Sample(tuple(named.values())[:count], call.sample.kwargs)
    device = sample.tensors[0].device
    with torch.random.fork_rng([device]):
        if call.random_state is not None:
            torch.cuda.set_rng_state(call.random_state, device)
        return op.run(sample)
