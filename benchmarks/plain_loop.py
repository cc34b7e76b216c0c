"""The baseline: OpInfo's bf16 samples, forward and backward, against float64, on all cores.

python benchmarks/plain_loop.py DEVICE [OP...]
"""

import contextlib
import functools
import json
import multiprocessing
import os
import sys
import time
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map


def widen(x):
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.detach().double().requires_grad_(x.requires_grad)
    return torch.float64 if x is torch.bfloat16 else x


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def differ(got, expected):
    try:
        rounded = [theirs.to(ours.dtype) for ours, theirs in zip(got, expected, strict=True)]
        torch.testing.assert_close(got, rounded)
    except AssertionError:
        return True
    return False


def directions_that_differ(op, sample):
    narrow = ((sample.input, *sample.args), sample.kwargs)
    wide = tree_map(widen, narrow)
    got, expected = (tensors(op(*args, **kwargs)) for args, kwargs in (narrow, wide))
    if differ(got, expected):
        yield "forward"
    if upstream := [torch.randn_like(x) for x in got if x.requires_grad]:
        gradients = [
            torch.autograd.grad(
                [x for x in outputs if x.requires_grad],
                [x for x in tensors(inputs) if x.requires_grad],
                weights,
                materialize_grads=True,
            )
            for outputs, inputs, weights in (
                (got, narrow, upstream),
                (expected, wide, [x.double() for x in upstream]),
            )
        ]
        if differ(*gradients):
            yield "backward"


@functools.cache
def claimed(device, names):
    """Importing the table starts CUDA, after which a process cannot fork."""
    from torch.testing._internal.common_methods_invocations import op_db

    ops = (op for op in op_db if op.supports_dtype(torch.bfloat16, device))
    return [op for op in ops if not names or op.full_name in names]


def work(device, names, taken, results):
    """Takes the next op that no process has, until none is left."""
    ops, done = claimed(device, names), []
    start = time.perf_counter()
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(ops):
            results.put((done, time.perf_counter() - start))
            return
        op, flagged = ops[number], set()
        samples = list(
            op.sample_inputs(device, torch.bfloat16, op.supports_autograd, set_seed=False)
        )
        for sample in samples:
            with contextlib.suppress(Exception):
                flagged.update(directions_that_differ(op, sample))
        done.append((op.full_name, len(samples), flagged))


def main(device, *names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if device == "cpu":
        claimed(device, names)
    forking = multiprocessing.get_context("fork")
    taken, results = forking.Value("i", 0), forking.SimpleQueue()
    processes = min(len(os.sched_getaffinity(0)), len(names) or 1000)
    for _ in range(processes):
        forking.Process(target=work, args=(device, names, taken, results)).start()
    parts, seconds = zip(*(results.get() for _ in range(processes)), strict=True)
    ops, cases, flagged = zip(*(one for part in parts for one in part), strict=True)
    counts = {way: sum(way in found for found in flagged) for way in ("forward", "backward")}
    facts = {"cases": sum(cases), "flagged": counts, "seconds": round(max(seconds), 2)}
    print(json.dumps({**facts, "ops": ops}))


if __name__ == "__main__":
    main(*sys.argv[1:])
