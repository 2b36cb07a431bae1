"""The adaptive policy, against a made-up device and drafter."""

from collections import Counter

import numpy as np
import pytest

from dflash.speculation.policy import AdaptivePolicy
from dflash.speculation.shapes import StepShape

SHAPES = tuple(StepShape(rows, tree=rows > 8) for rows in (1, 2, 4, 8, 16, 32, 64))
GOOD = [0, 1, 2, 3, 6, 12, 40]  # the row of each accepted token, as far as the step's luck goes


def seconds(batch, shape, free=300):
    return 1e-3 * (3.5 * (1 + batch * shape.rows / free) + (shape.rows > 1) * 0.8 * (1 + batch * 16 / free))


def run(policy, batch, steps, luck, seed=0, free=300):
    """Returns the rows of each step, and the speed over that of plain decoding. Results come one step late."""
    generator, chosen, tokens, time, late = np.random.default_rng(seed), [], 0, 0.0, None
    for _ in range(steps):
        shape = policy.choose(batch)
        reach = generator.geometric(1 - luck, batch) if luck else np.ones(batch, int)
        counts = np.minimum(reach, sum(row < shape.rows for row in GOOD))
        if late:
            policy.record_time(batch, late[0], seconds(batch, late[0], free))
            policy.record_acceptance(*late, np.tile(GOOD, (batch, 1)))
        late = shape, counts
        chosen.append(shape.rows)
        tokens, time = tokens + counts.mean(), time + seconds(batch, shape, free)
    return chosen, tokens / time * seconds(batch, SHAPES[0], free)


def usual(chosen):
    return Counter(chosen).most_common(1)[0][0]


def fresh():
    return AdaptivePolicy(SHAPES, 16, on_gpu=True)


@pytest.mark.parametrize(("batch", "rows"), [(1, {16, 32, 64}), (32, {4, 8}), (1024, {1})])
def test_the_rows_follow_the_load(batch, rows):
    assert usual(run(fresh(), batch, 300, 0.85)[0]) in rows


@pytest.mark.parametrize("batch", [1, 4, 32, 256])
def test_a_useless_drafter_costs_under_three_percent(batch):
    chosen, speed = run(fresh(), batch, 1000, 0)
    assert usual(chosen) == 1
    assert speed > 0.97


@pytest.mark.parametrize("free", [100, 300, 3000])
@pytest.mark.parametrize("luck", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("batch", [1, 8, 64])
def test_it_comes_near_the_best_fixed_shape(batch, luck, free):
    gains = [sum(luck**n for n, row in enumerate(GOOD) if row < shape.rows) for shape in SHAPES]
    best = max(
        gain / seconds(batch, shape, free)
        for gain, shape in zip(gains, SHAPES, strict=True)
        if batch * shape.rows <= 2048
    )
    policy = fresh()
    run(policy, batch, 200, luck, 1, free)
    assert run(policy, batch, 1500, luck, 2, free)[1] > 0.88 * best * seconds(batch, SHAPES[0], free)


@pytest.mark.parametrize("batch", [1, 16])
def test_drafting_stops_and_comes_back(batch):
    policy = fresh()
    rows = [usual(run(policy, batch, 400, luck)[0][200:]) for luck in (0.85, 0, 0.85)]
    assert [count > 1 for count in rows] == [True, False, True]
