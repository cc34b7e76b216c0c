"""Updates that are lost to rounding: in weights, optimizer state, averages and sums.

Some elements of each narrow tensor are followed through the linear ops that update it, beside a
shadow of them in float32. A round ends where something has been added and the result is narrow.
It is lost as far as the elements did not go where their shadow went.

Activations are rounded in the same way, and harmlessly. They are told apart by their history: they
carry gradients, or come from other arithmetic, or feed the model between one addition and the next.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from weakref import ReferenceType, WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from opmatrix_kernels import private
from opmatrix_kernels.op import Sample
from opmatrix_kernels.ops.aten import Kind
from opmatrix_kernels.scan import sampling
from opmatrix_kernels.scan.call import Call
from opmatrix_kernels.scan.hazards import update_tallies
from opmatrix_kernels.scan.hazards.findings import Findings, called
from opmatrix_kernels.scan.hazards.update_tallies import Tally
from opmatrix_kernels.scan.names import Name, Names
from opmatrix_kernels.scan.routines import Aten, aten
from opmatrix_kernels.scan.sampling import NARROW, Values

_LONG = 32  # rounds at one line, that make an accumulator of what began as an activation
_FEW = 8  # gradients of one tensor, whose sum is not worth following
_LERP = aten(torch.ops.aten.lerp_.Scalar)


@dataclass(eq=False)
class _Slot:
    """One view of a storage."""

    storage: ReferenceType[UntypedStorage]
    offset: int
    name: Name | None
    compensated: bool = False  # the program adds its rounding error back, as Kahan's sum does
    link: "_Link | None" = None


@dataclass
class _Memory:
    """What is known of a storage."""

    computed: bool = False  # by arithmetic that is no update
    fed: bool = False  # into such arithmetic
    function_of: _Slot | None = None
    terms: int = 0  # gradients that autograd has added up in it, with nothing reading it between
    slots: dict[Hashable, _Slot] = field(default_factory=dict)


@dataclass(frozen=True)
class _Account:
    """The rounds of one line, on a tensor and on those that took its place."""

    tally: Tally
    slot: _Slot  # where the last round ended
    home: _Slot  # where the first began
    memory: _Memory
    computed: bool
    stream: bool
    cast_from: ReferenceType[UntypedStorage] | None = None  # which may have kept what was lost
    key: object = field(default_factory=object)


@dataclass(frozen=True)
class _Link:
    """The state of a slot's elements."""

    home: _Slot  # what they descend from
    got: Values
    start: Values  # of the round under way
    shadow: Values
    computed: bool
    keep: float = 1  # the share of `start` that the shadow still holds
    added: Call | None = None  # in this round; without its tensors
    stream: bool = False
    function_of: _Slot | None = None  # as a branch is of the stream that it is added to
    copy_of: _Slot | None = None
    difference: _Slot | None = None  # they are the change in this slot
    accounts: dict[Hashable, _Account] = field(default_factory=dict)  # by line


class Updates:
    def __init__(self, findings: Findings, names: Names) -> None:
        self._findings, self._names = findings, names
        self._memories: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        self._accounts: dict[object, _Account] = {}
        self.heir: _Account | None = None  # the last result that may replace a named tensor

    def begin(self, call: Call) -> Callable[[], None]:
        """Call this before the op runs, and what it returns afterwards."""
        op = call.op
        if not isinstance(op, Aten) or not op.builtin:
            return lambda: self._passed(call)
        self._inherit(self.heir)
        self.heir = None
        if "batch_norm" in op.name and "backward" not in op.name:
            return self._statistics(call, op)
        entries = op.entries(call.sample) if self._is_linear(call, op) else []
        followed = {i: one for i, one in enumerate(entries) if self._follows(call, op, one)}
        if not followed:
            return lambda: self._passed(call)
        operands = [x for one in followed.values() for x in _spread(op, one)]
        before = iter(sampling.sampled(operands))
        given = {i: [next(before) for _ in _spread(op, one)] for i, one in followed.items()}

        def end() -> None:
            if not call.results:  # a cast to integers
                return
            made = {
                i: op.written(one) if op.writes else [call.results[i]]
                for i, one in followed.items()
            }
            after = iter(sampling.sampled([x for results in made.values() for x in results]))
            if call.site.phase == "backward":
                self._memory(call.results[0]).terms = _FEW
            for i, one in followed.items():
                self._advance(call, op, one, given[i], [(x, next(after)) for x in made[i]])

        return end

    def review(self, everything: bool, stepped: bool = False, weights: bool = True) -> None:
        """Judge the accounts that can grow no more, or `everything`.

        `stepped` says that an optimizer's step has just ended.
        """
        groups: dict[Hashable, list[Tally]] = defaultdict(list)
        for account in list(self._accounts.values()):
            self._inherit(account)
            slot, storage = account.slot, account.slot.storage()
            if storage is not None:
                slot.name = self._names.at(storage, slot.offset) or slot.name
            if stepped and storage is not None and account.cast_from and not account.cast_from():
                account = self._accounts[account.key] = replace(account, cast_from=None)
            growing = storage is not None and slot.link and account.key in _keys(slot.link)
            if growing and not everything:
                continue
            del self._accounts[account.key]
            if everything and slot.link:
                slot.link = None
            tally = replace(account.tally, name=slot.name)
            if _is_state(account) and (weights or tally.role != "weights"):
                part = slot.name.part if slot.name else ""
                groups[tally.role, part, tally.call.op, tally.call.site.line].append(tally)
        for tallies in groups.values():
            if finding := update_tallies.verdict(tallies):
                self._findings.add(finding)

    def _is_linear(self, call: Call, op: Aten) -> bool:
        adds = Kind.SCALES in op.kinds
        if call.site.phase == "backward":  # only the sum of a tensor's gradients
            return op.name == "add"
        if "out" in call.sample.kwargs:
            return False
        return adds or not op.kinds.isdisjoint((Kind.RESCALES, Kind.CASTS, Kind.OPTIMIZES))

    def _follows(self, call: Call, op: Aten, sample: Sample) -> bool:
        operands = op.operands(sample)
        if not operands or not all(map(sampling.is_readable, sample.tensors)):
            return False
        if not all(x.is_floating_point() or x.numel() == 1 for x in operands):
            return False
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        scaling = Kind.RESCALES in op.kinds and sum(x.numel() > 1 for x in operands) > 1
        if recorded or scaling:
            return False
        if call.site.phase == "backward" and not op.writes and self._terms(operands) < _FEW:
            return False
        links = [slot.link for x in operands if (slot := self._slot(x, make=False)) and slot.link]
        if call.site.module and call.site.phase != "backward":
            for x in operands:
                self._names.notice(x)
            names = [*map(self._names.of, sample.tensors), *(link.home.name for link in links)]
            if not any(name and (name.role == "buffers" or op.writes) for name in names):
                return False
        return bool(links) or any(x.dtype in NARROW for x in operands)

    def _terms(self, operands: list[Tensor]) -> int:
        memories = (self._memories.get(x.untyped_storage()) for x in operands)
        return max((one.terms for one in memories if one and not one.fed), default=0) + 1

    def _passed(self, call: Call) -> None:
        """Note what a call that is no update says of its tensors."""
        op, site = call.op, call.site
        if site.phase == "backward" and op.name == "add" and call.results and not op.writes:
            operands = list(filter(sampling.is_plain, call.sample.tensors))
            self._memory(call.results[0]).terms = self._terms(operands)
        inside = bool(site.module) or site.phase == "backward"
        if not call.results or (op.moves and not inside):
            return
        if inside or (Kind.POINTWISE not in op.kinds and call.results[0].numel() > 1):
            for x in op.operands(call.sample):
                if sampling.is_plain(x) and x.dtype in NARROW and site.phase != "optimizer":
                    self._memory(x).fed = True
        operands = list(filter(sampling.has_values, op.operands(call.sample)))
        for x in call.results if operands and not op.writes else ():
            if x.dtype in NARROW:
                memory = self._memory(x)
                memory.computed = True
                if not inside and (slot := self._slot(operands[0], operands[0].dtype in NARROW)):
                    earlier = self._memory(operands[0]).function_of
                    memory.function_of = earlier or (slot.link.home if slot.link else slot)

    def _advance(
        self,
        call: Call,
        op: Aten,
        sample: Sample,
        given: list[Values],
        made: list[tuple[Tensor, Values]],
    ) -> None:
        operands = _spread(op, sample)
        links = [self._link(x, values) for x, values in zip(operands, given, strict=True)]
        known = [i for i, link in enumerate(links) if link]
        if Kind.CASTS in op.kinds:
            mains = known
        elif op.writes:
            mains = [[id(x) for x in operands].index(id(result)) for result, _ in made]
        else:  # the sum goes on in its largest term
            mains = sorted(known, key=lambda i: -np.abs(given[i]).sum())[:1]
        first = links[mains[0]] if mains else None
        if not first or not all(np.isfinite(values).all() for values in given):
            return
        if Kind.CASTS in op.kinds:
            shadows = [(link.shadow, 1.0) for link in links if link]
        else:
            inputs = [
                link.shadow if link and i in mains else values
                for i, (link, values) in enumerate(zip(links, given, strict=True))
            ]
            shadows = _shadows(op, sample, inputs, mains)
        itself = sum(link is first for link in links) > 1  # as in weight decay, which only scales
        adds = not op.kinds.isdisjoint((Kind.SCALES, Kind.OPTIMIZES)) and not itself
        difference = _compensate(op, sample, [link for link in links if link])
        for main, (result, got), (shadow, keep) in zip(mains, made, shadows, strict=False):
            if (link := links[main]) and np.isfinite(got).all():
                link = replace(link, got=got, shadow=shadow, keep=link.keep * keep)
                if adds:
                    stream = link.stream or self._memory(operands[main]).fed
                    stream |= any(x and x is not link and x.function_of is link.home for x in links)
                    link = replace(link, added=_bare(call, sample), stream=stream)
                self._store(call, result, replace(link, difference=difference), operands[main])

    def _store(self, call: Call, result: Tensor, link: _Link, source: Tensor) -> None:
        slot = self._slot(result)
        assert slot
        cast = Kind.CASTS in call.op.kinds
        if cast and slot is not link.home and {result.dtype, source.dtype} <= NARROW:
            link = _Link(slot, link.got, link.got, link.got, link.computed, copy_of=link.home)
        elif result.dtype in NARROW and link.added:
            wide = ref(source.untyped_storage()) if source.dtype not in NARROW else None
            link = self._close(link, link.added, result, slot, wide)
        elif not link.added and not 0.5 <= link.keep <= 2:  # a new scale is a new start
            link = replace(link, start=link.got, shadow=link.got, keep=1)
        if cast and slot is link.home:  # updated elsewhere, and copied back
            accounts = {at: replace(one, slot=slot) for at, one in link.accounts.items()}
            link = replace(link, accounts=accounts)
            self._accounts |= {one.key: one for one in accounts.values()}
        slot.link = link

    def _close(
        self,
        link: _Link,
        added: Call,
        result: Tensor,
        slot: _Slot,
        wide: ReferenceType[UntypedStorage] | None,
    ) -> _Link:
        line = added.op, added.site.line
        in_place = added.op.writes and wide is None
        if in_place and (node := private.running_node()) and hasattr(node, "variable"):
            parameter = node.variable
            name = self._names.of(parameter) if sampling.is_plain(parameter) else None
            slot.name = Name(name.text if name else "", "accumulated gradients")
        earlier = link.accounts.get(line)
        if earlier and in_place and earlier.slot is not slot:  # that of a tensor that this copies
            earlier = None
        tally = earlier.tally if earlier else Tally(added, result.dtype, called(result, None))
        tally = tally.after(link.start, link.shadow, link.got, link.keep, result.numel())
        home = slot if in_place else link.home
        account = _Account(
            tally, slot, home, self._memory(result), link.computed, link.stream, wide
        )
        if earlier:
            account = replace(account, key=earlier.key, home=earlier.home, cast_from=None)
        if in_place or link.home.name or tally.rounds > 1:
            self._accounts[account.key] = account
            self.heir = None if in_place else account
        accounts = link.accounts | {line: account}
        return replace(link, start=link.got, shadow=link.got, keep=1, added=None, accounts=accounts)

    def _inherit(self, account: _Account | None) -> None:
        """After `p.data = p.data - step`, the old storage is gone and the new one lives."""
        if account and account.home.name and not account.slot.name:
            slot, storage = account.slot, account.slot.storage()
            if account.home.storage() is None and storage is not None and slot.link:
                slot.name, slot.link = account.home.name, replace(slot.link, home=slot)
                self._names.give_at(storage, slot.offset, account.home.name)

    def _statistics(self, call: Call, op: Aten) -> Callable[[], None]:
        """A batch norm's kernel moves its running statistics, though its schema does not say so."""
        named = op.named(call.sample)
        running = [named.get("running_mean"), named.get("running_var")]
        narrow = [x for x in running if sampling.has_values(x) and x.dtype in NARROW]
        weight = named.get("momentum", named.get("exponential_average_factor"))
        if len(narrow) < 2 or not named.get("training") or weight is None:
            return lambda: self._passed(call)
        before = sampling.sampled(narrow)

        def end() -> None:
            self._passed(call)
            mean, inverse = (x.float() for x in call.returned[1:3])
            targets = mean, inverse**-2 - named.get("eps", named.get("epsilon"))
            for x, old, target in zip(narrow, before, targets, strict=True):
                goal, new = sampling.sampled([target, x])
                self._advance(call, _LERP, Sample((x, target, weight)), [old, goal], [(x, new)])

        return end

    def _link(self, tensor: Tensor, values: Values) -> _Link | None:
        """A narrow tensor always has one. It starts anew if something else has written to it."""
        slot = self._slot(tensor, make=tensor.dtype in NARROW)
        if slot and slot.link and np.array_equal(slot.link.got, values):
            return slot.link
        if not slot or tensor.dtype not in NARROW:
            return None
        memory = self._memory(tensor)
        slot.link = _Link(
            slot, values, values, values, memory.computed, function_of=memory.function_of
        )
        return slot.link

    def _slot(self, tensor: Tensor, make: bool = True) -> _Slot | None:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        view = offset, tensor.shape, tensor.stride(), tensor.dtype
        if not make:
            return memory.slots.get(view) if (memory := self._memories.get(storage)) else None
        self._names.notice(tensor)
        slot = self._memory(tensor).slots.setdefault(view, _Slot(ref(storage), offset, None))
        slot.name = self._names.of(tensor) or slot.name
        return slot

    def _memory(self, tensor: Tensor) -> _Memory:
        storage = tensor.untyped_storage()
        return self._memories.get(storage) or self._memories.setdefault(storage, _Memory())


def _is_state(account: _Account) -> bool:
    """Whether the tensor lasts, so that what it loses adds up."""
    tally, slot = account.tally, account.slot
    # What was cast from float32 once may be the copy of a master weight.
    if account.home.compensated or slot.compensated or account.cast_from:
        return False
    if slot.name:
        return True
    if account.stream or tally.call.site.phase == "optimizer":
        return False
    # A sum that is made anew each time may be an activation, so it must be wrong already.
    if not (tally.call.op.writes or tally.forgets or tally.is_off):
        return False
    if tally.rounds > 1:
        return tally.rounds >= _LONG or not account.computed
    fresh = account.computed or account.memory.fed
    return slot is account.home and not fresh and not tally.counts


def _keys(link: _Link) -> list[object]:
    return [account.key for account in link.accounts.values()]


def _elementwise(op: Aten, sample: Sample) -> list[Tensor]:
    """The operands that go element by element. The others are rates, scales and counts of steps."""
    if Kind.OPTIMIZES in op.kinds:
        return op.written(sample)
    if op.on_lists:
        lists = Sample(tuple(x if isinstance(x, list) else [] for x in sample.args))
        return op.operands(lists)
    return op.operands(sample)


def _spread(op: Aten, sample: Sample) -> list[Tensor]:
    """Returns the elementwise operands, each broadcast to the result's shape."""
    operands = _elementwise(op, sample)
    shapes = [x.shape for x in op.written(sample) or operands]
    shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    return [x if x.shape == shape else x.expand(shape) for x in operands]


def _shadows(
    op: Aten, sample: Sample, inputs: list[Values], mains: Sequence[int]
) -> list[tuple[Values, float]]:
    """Each result in float32, and how much of its main operand it keeps.

    The op runs on two copies of the elements, and the main operands are doubled in the second.
    """
    both = iter(
        torch.from_numpy(np.concatenate([x, 2 * x if i in mains else x]))
        for i, x in enumerate(inputs)
    )
    spread = _elementwise(op, sample)
    small = sample.map(
        lambda _, x: next(both) if any(x is one for one in spread) else x.to("cpu", copy=True)
    )
    found = []
    for main, result in zip(mains, op.run(small), strict=False):
        shadow, doubled = np.split(result.numpy(), 2)
        adds = Kind.SCALES in op.kinds and op.name != "lerp"  # exactly 1, whatever the noise
        found.append(
            (shadow, 1 if adds else update_tallies.along(doubled - shadow, inputs[main], 1))
        )
    return found


def _compensate(op: Aten, sample: Sample, links: list[_Link]) -> _Slot | None:
    """Kahan's sum takes a tensor's old value from its new one, and adds that as it is."""
    if op.name not in ("add", "sub") or abs(sample.kwargs.get("alpha", 1)) != 1:
        return None
    for link in links:
        if link.difference and len(links) == 2:
            link.difference.compensated = True
    if op.name != "sub" or len(links) != 2:
        return None
    one, other = ({link.home, link.copy_of} - {None} for link in links)
    return next(iter(one & other), None)


def _bare(call: Call, sample: Sample) -> Call:
    """The call with its scalars, and without its tensors, which must be free to go."""
    counts = len(sample.tensors) == 1
    return Call(call.op, Sample(sample.args[1:2] if counts else ()), call.site, call.step)
