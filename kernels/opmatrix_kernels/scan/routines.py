"""What a program calls, as a scan needs to know it: an ATen op, or a kernel from elsewhere."""

import math
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opmatrix_kernels import trees
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.aten import EXACT, PRODUCTS, UNROUNDED, Kind, kinds_of, name_of
from opmatrix_kernels.ops.definitions import DEFINITIONS
from opmatrix_kernels.private import OpOverload, composite, schema_of
from opmatrix_kernels.scan import attention
from opmatrix_kernels.scan.sampling import has_values, is_result

# They set a tensor's size or memory, or mark it, and give no values.
_BOOKKEEPING = ("resize", "set_", "record_stream", "_unsafe_view", "_pin", "is_", "sym_")
_ASIDE = ("prim", "profiler", "inductor")  # namespaces of such ops
# Namespaces of ops that send tensors between ranks. Their results may not have arrived yet.
_COLLECTIVE = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")


class Routine:
    """A kernel that PyTorch does not dispatch, so that only its results can be seen."""

    def __init__(self, title: str, guessed: bool = False) -> None:
        """If `guessed`, nobody knows which tensors it writes, so all count as its results."""
        self.title = self.name = title
        self.guessed = guessed
        self.kinds: frozenset[Kind] = frozenset()
        self.builtin = self.on_lists = self.writes = self.moves = self.tame = False
        self.grows = self.risky = True

    def operands(self, sample: Sample) -> list[Tensor]:
        """The tensors whose values it reads."""
        return sample.tensors

    def written(self, sample: Sample) -> list[Tensor]:
        return []

    def watched(self, sample: Sample, returned: Any) -> list[Tensor]:
        """The results that the program goes on with."""
        return list(filter(has_values, returned))

    def entries(self, sample: Sample) -> list[Sample]:
        """An op on lists of tensors is the same op on each entry of them."""
        if not self.on_lists:
            return [sample]
        return [only(sample, [i]) for i in range(len(sample.args[0]))]


class Aten(Routine):
    def __init__(self, func: OpOverload) -> None:
        super().__init__(name_of(func))
        self.func, self.builtin = func, func.namespace == "aten"
        self.kernel = func.op  # which `func` calls
        full = func.overloadpacket.__name__
        self.title = full if self.builtin else f"{func.namespace}::{full}"
        self.kinds = kinds_of(func) if self.builtin else frozenset()
        self.on_lists = full.startswith("_foreach_") or Kind.OPTIMIZES in self.kinds
        self.on_lists |= full.startswith("_amp_foreach_")
        self.name = self.name.removeprefix("_foreach_")
        self.attends = attention.is_fused(full)
        self.collective = func.namespace in _COLLECTIVE
        view = func.is_view or torch.Tag.inplace_view in func.tags
        self.idle = view or func.namespace in _ASIDE or full.startswith(_BOOKKEEPING)
        self.idle &= self.name != "to"  # which is a view only if it has nothing to cast
        self.composite = composite(func) if self.builtin and not self.idle else None
        self.ends_scaled_step = self.name == "_amp_update_scale"
        self.allocates = Kind.ALLOCATES in self.kinds
        self.has_two_gradients = self.name in ("prod", "cumprod")  # see `gradients`
        # Even a watch, which lets most calls pass quickly, must look at these as they happen.
        self.unusual = any((self.allocates, self.collective, self.composite, self.ends_scaled_step))
        self.unusual |= self.has_two_gradients
        self.moves = not self.kinds.isdisjoint(EXACT)
        # Finite operands give finite results, unless it casts them to a smaller range.
        self.tame = not self.kinds.isdisjoint(UNROUNDED | {Kind.TAME})
        self.grows = not self.tame or (Kind.CASTS in self.kinds and self.name != "clone")
        # It has a domain, or is not known, so a long range does not keep it from inf and NaN.
        sums = Kind.SCALES in self.kinds and "div" not in self.name
        products = Kind.MULTIPLIES in self.kinds or self.name in ("mul", "convolution_backward")
        self.risky = not (self.tame or sums or products)
        schema = schema_of(func)
        self._names = [argument.name for argument in schema.arguments]
        self._written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self._returns, self.writes = bool(schema.returns), bool(self._written)
        # What follows a forward op's first result is statistics, indices or its workspace.
        self._leads = self.builtin and "backward" not in full and len(schema.returns) > 1

    def named(self, sample: Sample) -> dict[str, Any]:
        return dict(zip(self._names, sample.args, strict=False)) | sample.kwargs

    def operands(self, sample: Sample) -> list[Tensor]:
        if Kind.FILLS not in self.kinds and "out" not in sample.kwargs:
            return sample.tensors
        read = (sample.args[Kind.FILLS in self.kinds :], sample.kwargs | {"out": None})
        return [x for x in trees.leaves(read) if isinstance(x, Tensor)]

    def written(self, sample: Sample) -> list[Tensor]:
        named = self.named(sample) if self.writes else {}
        return [x for x in trees.leaves([named.get(one) for one in self._written]) if x is not None]

    def is_random(self, sample: Sample) -> bool:
        """Dropout is not, since its mask can be read."""
        if Kind.SEEDED not in self.kinds or self.attends or self.name == "native_dropout":
            return False
        named = self.named(sample)
        return bool(named.get("dropout_p", named.get("dropout", "attention" not in self.name)))

    def results(self, sample: Sample, returned: Any) -> list[Any]:
        """What a call returned or, if it returns nothing, what it wrote to."""
        if not self._returns:
            return self.written(sample)
        leaves = trees.leaves(returned)
        if self.attends:  # the rest is the kernel's own workspace
            return leaves[: 3 if "backward" in self.name else 1]
        # A gradient that nobody asked for may hold anything.
        if "output_mask" in self._names and (mask := self.named(sample).get("output_mask")):
            return [x if wanted else None for x, wanted in zip(leaves, mask, strict=False)]
        return leaves

    def watched(self, sample: Sample, returned: Any) -> list[Tensor]:
        if type(returned) is Tensor:
            return [returned] if is_result(returned) else []
        results = self.results(sample, returned)
        return list(filter(has_values, results[:1] if self._leads else results))

    def run(self, sample: Sample) -> list[Any]:
        return self.results(sample, self.func(*sample.args, **sample.kwargs))

    def defined(self, sample: Sample) -> list[Any]:
        """Like `run`, but by a definition that takes inputs in any dtype."""
        if self.attends:
            return attention.by_formula(self.name, self.named(sample))
        if self.name in DEFINITIONS:
            return [DEFINITIONS[self.name](*sample.args, **sample.kwargs)]
        names = self._names[: len(sample.args)]
        args = (
            False if n == "half_to_float" else x for n, x in zip(names, sample.args, strict=True)
        )
        return self.run(Sample(tuple(args), sample.kwargs))

    def hidden_elements(self, sample: Sample) -> int:
        return attention.scores_in(self.named(sample)) if self.attends else 0

    def multiplications(self, sample: Sample, results: list[Tensor]) -> int:
        """Counts those of a matrix product, a convolution or attention. Other ops give 0."""
        args = sample.args
        if self.attends:
            named = self.named(sample)
            per_score = named["query"].shape[-1] * (5 if "backward" in self.name else 2)
            return int(attention.scores_in(named) * per_score)
        if self.name in DEFINITIONS:
            return int(args[0].numel() * args[1].shape[-1])
        if self.name == "convolution_backward":
            return int(args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2]))
        if Kind.MULTIPLIES in self.kinds and results:
            return results[0].numel() * PRODUCTS[self.name](*args)
        return 0


def only(sample: Sample, kept: list[int]) -> Sample:
    """Some entries of a call on lists."""
    args = ([x[i] for i in kept] if isinstance(x, list) and x else x for x in sample.args)
    return Sample(tuple(args), sample.kwargs)


def signature(sample: Sample) -> Hashable:
    """What may select a kernel. Floats are left out: a learning rate changes with every step."""

    def part(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            plain = leaf.layout == torch.strided and not leaf.is_nested
            return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if plain else leaf.layout
        return leaf if isinstance(leaf, int | str | torch.dtype | torch.device) else None

    return tuple(map(part, sample.leaves))


@cache
def aten(func: OpOverload) -> Aten:
    return Aten(func)
