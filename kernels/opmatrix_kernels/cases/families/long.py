"""Long reductions and scans, along each axis: the running sum is kept in the narrow dtype."""

from collections.abc import Iterator
from dataclasses import replace

from opmatrix_kernels.cases.draws import NORMAL, SAME_SIGN
from opmatrix_kernels.cases.maker import BUDGET, CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.ops.aten import Kind

DEPTH = "standard"


def plans(maker: CaseMaker) -> Iterator[CasePlan]:
    growths = [growth for growth in maker.growths if growth.unit == "length"]
    # Short ones first: a fault that shows there is much cheaper to look into.
    for growth in growths:
        # A bf16 sum of ones stalls at 256, and an fp16 one at 2,048.
        yield maker.grown(growth, 4099, SAME_SIGN, " short", BUDGET // 16)
        if not growth.traits.exact and not maker.arity:
            # Where terms cancel, rounded partial sums show against the small total.
            yield maker.grown(growth, 4099, NORMAL, " signed", BUDGET // 8)
        if Kind.SELECTS in growth.traits.kinds:
            # Values of one size tie. Others have peaks, and each collects many gradients.
            yield replace(
                maker.grown(growth, 4099, NORMAL, " peaked", BUDGET // 8), upstream=SAME_SIGN
            )
    # A GPU kernel splits a sum among a hundred programs, and each must get past the stall. For a
    # library's ops, `kernels` finds the lengths at which that happens.
    most = 64 * BUDGET if maker.device == "cuda" and (maker.own or maker.op.sized) else BUDGET
    for growth in growths:
        n = 20_011 if maker.arity else 100_003
        yield maker.grown(growth, n, SAME_SIGN, budget=most if maker.only_recipes else BUDGET // 4)
