"""The baseline: OpInfo's bf16 samples, forward and backward, against float64, in one process.

python benchmarks/plain_loop.py DEVICE [OP...]
"""

import contextlib
import json
import sys
import time
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map


def widen(x):
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.detach().double().requires_grad_(x.requires_grad)
    return torch.float64 if x is torch.bfloat16 else x


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def differ(got, expected):
    try:
        torch.testing.assert_close(got, expected, rtol=0.016, atol=1e-5, check_dtype=False)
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


def main(device, *names):
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    ops = [op for op in op_db if op.supports_dtype(torch.bfloat16, device)]
    cases, flagged = 0, {"forward": set(), "backward": set()}
    for op in ops:
        if not names or op.full_name in names:
            grad = op.supports_autograd
            for sample in op.sample_inputs(device, torch.bfloat16, grad, set_seed=False):
                cases += 1
                with contextlib.suppress(Exception):
                    for direction in directions_that_differ(op, sample):
                        flagged[direction].add(op.full_name)
    facts = {"cases": cases, "flagged": {key: len(found) for key, found in flagged.items()}}
    facts["seconds"] = round(time.perf_counter() - start, 2)
    print(json.dumps({**facts, "ops": [op.full_name for op in ops]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
