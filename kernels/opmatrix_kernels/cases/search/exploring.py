"""Run draws on the card without the oracle, and pick those that launch kernels not yet judged."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import itemgetter

import torch

from opmatrix_core.nouns import DIRECTIONS, Direction
from opmatrix_core.outcomes import Case
from opmatrix_kernels.cases.draws import Blank, Drawer
from opmatrix_kernels.cases.maker import CaseMaker
from opmatrix_kernels.cases.plan import CasePlan
from opmatrix_kernels.cases.search import budgets, designs
from opmatrix_kernels.cases.search.points import Point
from opmatrix_kernels.devices.errors import Recoverable
from opmatrix_kernels.ops import calls

Launched = tuple[Direction, str]
Reached = dict[Point, frozenset[Launched]]

_LONGEST_ROUND = 1024
_LONG = 8192  # terms
FAILURES = 4  # as `CasePlan.thorough`
_LOSSES = 2  # runners that a family may lose before it explores no more


def explore(maker: CaseMaker, points: Iterable[Point]) -> Reached:
    """All of these points, as one round."""
    ledger, cases = maker.ledger, {}
    for point in budgets.unique(points):
        plan = CasePlan(point.variant, point.make, backward=bool(point.grad), call=point.space.call)
        if (case := plan.case(maker.family, maker.seed)) not in maker.lethal:
            cases[point] = case
            starved = _launch(maker, plan, case, Blank(maker.device))
            ledger.starved += [(case, plan, direction) for direction in starved]
    if not cases:
        return {}
    kernels = dict(ledger.read())
    reached = {
        point: frozenset((d, x) for d in DIRECTIONS for x in kernels.pop((case, d, True), ()))
        for point, case in cases.items()
    }
    known = set(itertools.chain(*kernels.values()))
    ledger.explored += len(cases)
    ledger.still_finding = False
    for direction, name in itertools.chain(*reached.values()):
        ledger.reached[direction].add(name)
        ledger.still_finding |= name not in known
    return reached


def until_nothing_is_new(maker: CaseMaker, points: Iterable[Point], first: int) -> Reached:
    """In rounds that double, so that a last one with no new kernel is half of all the draws."""
    reached: Reached = {}
    waiting, count = iter(points), first
    while found := explore(maker, itertools.islice(waiting, count)):
        reached |= found
        if not maker.ledger.still_finding:
            break
        count = min(2 * count, _LONGEST_ROUND)
    return reached


def picked(maker: CaseMaker, reached: Reached, cases: int, work: float) -> Iterator[CasePlan]:
    """First a draw for each kind of kernel in each direction, then the commonest other kernels.

    Each is the cheapest that launches it. A kind also gets the cheapest draw with a long sum.
    """
    done = maker.ledger.picked
    by_cost = sorted(reached, key=lambda point: _work(maker, point))
    counts = Counter(name for point in by_cost for _, name in sorted(reached[point]))
    cheapest = {name: point for point in reversed(by_cost) for _, name in reached[point]}
    of_kind: dict[Launched, list[Point]] = {}
    for point in by_cost:
        for key in sorted({(way, kind(name)) for way, name in reached[point]}):
            of_kind.setdefault(key, []).append(point)

    sums = {
        key: max(((min(_longest_sum(x, key[0]), _LONG), x) for x in alike), key=itemgetter(0))
        for key, alike in of_kind.items()
    }

    def take(point: Point, values: str = "normal") -> Point:
        done.update(name for _, name in reached[point])
        # One case with halves is as hard on a product as any could be.
        return replace(point, values="whole halves" if point.space.is_product else values)

    def points() -> Iterator[Point]:
        for key in sorted(of_kind, key=lambda key: -sums[key][0]):
            alike, (terms, long) = of_kind[key], sums[key]
            stresses = terms >= 256 and (key, "long") not in done
            if key not in done and not (stresses and long.space.is_product):
                done.update((way, kind(name)) for way, name in reached[alike[0]])
                yield take(alike[0])
            if stresses:
                met = ((way, kind(name)) for way, name in reached[long])
                done.update((x, "long") for x in met if _longest_sum(long, x[0]) >= sums[x][0])
                yield take(long, "same sign")
        yield from (take(cheapest[name]) for name, _ in counts.most_common() if name not in done)

    for point in budgets.afforded(maker, points(), cases, work):
        # A sound product needs no allowance, so after one failure the plain test will do.
        plan = point.plan(maker, thorough=1 if point.space.is_product else FAILURES)
        if plan.excuse:
            maker.ledger.left_out[maker.family] += 1
            done.difference_update(name for _, name in reached[replace(point, values="normal")])
        else:
            yield plan


def kind(kernel: str) -> str:
    """Its name without the tile sizes that tell one template's instances apart."""
    return re.sub(r"nvjet_\w+?(splitK|$)\w*", r"nvjet \1", re.sub(r"(?<!align)\d+", "", kernel))


def lost(maker: CaseMaker) -> Iterator[CasePlan]:
    """The draws that took a runner down, so that the judge can count them."""
    for case in sorted(maker.lethal, key=str):
        if case.family == maker.family:
            yield from budgets.replayed(maker, case)


def allowed(maker: CaseMaker) -> bool:
    losses = sum(case.family == maker.family for case in maker.lethal)
    return maker.ledger.sees_kernels and not maker.borrowed and losses < _LOSSES


def kernels_of(maker: CaseMaker, plan: CasePlan, case: Case, direction: Direction) -> list[str]:
    """Those of one case, the likeliest to be at fault first."""
    if not maker.ledger.sees_kernels:
        return []
    if not (kernels := maker.ledger.kernels_of(case, direction)):
        _launch(maker, plan, case, Drawer(case.variant, maker.device))
        kernels = maker.ledger.read().get((case, direction, False), [])
    return maker.ledger.by_suspicion(direction, kernels)


def _launch(maker: CaseMaker, plan: CasePlan, case: Case, drawer: Drawer) -> list[Direction]:
    """Gives the directions that there was no memory for.

    After a lost runner it waits for each stage, so that the next loss is pinned on its case.
    """
    waiting = list(DIRECTIONS if plan.backward else DIRECTIONS[:1])
    careful = any(other.family == case.family for other in maker.lethal)

    def begin(direction: Direction | None) -> None:
        if careful:
            maker.ledger.read()
        maker.watch(case, direction or "oracle")
        maker.ledger.mark(direction and (case, direction, drawer.blank))

    # To hand each backward pass to another thread would take longer than the pass.
    with (attempt := Recoverable()), torch.autograd.set_multithreading_enabled(False):
        begin(None)
        sample = plan.make(drawer, case.size or 0)
        sample = sample if drawer.blank else calls.fresh(sample)
        with plan.setting():
            begin("forward")
            outputs = calls.forward((plan.op or maker.op).fn, sample)
            waiting.remove("forward")
            begin(None)
            wanted = [i for i, x in enumerate(outputs) if x.requires_grad and plan.backward]
            if upstream := {i: plan.upstream_for(outputs[i], drawer) for i in wanted}:
                begin("backward")
                calls.backward(outputs, sample, upstream)
    begin(None)
    return waiting if attempt.out_of_memory else []


def _work(maker: CaseMaker, point: Point) -> float:
    cost = point.space.cost(point.sizes)
    return cost.work(maker.device) if cost else 0


def _longest_sum(point: Point, direction: Direction) -> int:
    space = point.space
    if not point.sizes:  # to find a call's dials takes longer than to judge it
        summing = space.trace and (space.trace.traits.sums or space.indexed)
        return max((n for x in space.sample.tensors for n in x.shape if summing), default=0)
    spread = {i for i in designs.axes(space) if space.spreads(i)}
    # A product's gradient sums over the axes that its result keeps, and its result over the rest.
    own = spread if direction == "backward" else set(designs.axes(space)) - spread
    dials = (i for i in designs.summed(space) if i in own or not space.is_product)
    return max((point.sizes[i] for i in dials), default=0)
