import random

from opmatrix_core.nouns import Target
from opmatrix_core.opinfo_names import NAMES
from opmatrix_core.planning import SHARD_SECONDS, SHARD_TASKS, guess, pack


def test_first_sweep_starts_its_slow_kinds_of_op_early():
    target = Target(arch="sm_90", backend="torch")
    shards = pack({op: guess(target, op, "standard") for op in sorted(NAMES)}, slots=14)
    order = [op for shard in shards for op in shard]
    assert {"nn.functional.scaled_dot_product_attention", "varlen_attn"} <= set(order[:16])
    assert "polygamma.polygamma_n_4" in order[: len(NAMES) // 8]


def test_shards_hold_every_task_once_longest_first_and_stay_short():
    draw = random.Random(0)
    for _ in range(50):
        costs = {n: draw.lognormvariate(-2, 2) for n in range(draw.randint(1, 300))}
        shards = pack(costs, slots=draw.randint(1, 16))
        assert [task for shard in shards for task in shard] == sorted(costs, key=costs.get)[::-1]
        for shard in shards:
            assert len(shard) <= SHARD_TASKS
            assert len(shard) == 1 or sum(map(costs.get, shard)) <= SHARD_SECONDS


def test_a_dozen_runners_finish_within_a_few_percent_of_the_ideal():
    draw = random.Random(1)
    costs = {n: draw.lognormvariate(-2, 1.5) for n in range(700)}
    runners = [0.0] * 12
    for shard in pack(costs, slots=12):
        runners[runners.index(min(runners))] += sum(map(costs.get, shard))
    assert max(runners) < 1.1 * max(sum(costs.values()) / 12, *costs.values())
