"""The adaptive policy, against a made-up device and drafter."""

from collections import Counter

import numpy as np
import pytest

from dflash import SamplingParams
from dflash.request import SamplingNeeds
from dflash.speculation import policy as policy_module
from dflash.speculation.policy import AdaptivePolicy, Load
from dflash.speculation.shapes import StepShape
from tests.support.scripted import ScriptedPolicy

SHAPES = tuple(StepShape(rows, tree=rows > 8) for rows in (1, 2, 4, 8, 16, 32, 64))
GOOD = [0, 1, 2, 3, 6, 12, 40]  # the row of each accepted token, as far as the step's luck goes
GREEDY, PENALISED = SamplingNeeds(), SamplingNeeds(sampled=True, penalties=True)


def seconds(batch, shape, free=300, context=0, needs=GREEDY):
    """Context costs the same for every shape, and sampling costs for each row."""
    gemms = 3.5 * (1 + batch * shape.rows / free) + (shape.rows > 1) * 0.8 * (1 + batch * 16 / free)
    return 1e-3 * (gemms + 1e-4 * batch * context + 0.05 * batch * shape.rows * needs.sampled)


def run(policy, batch, steps, luck, seed=0, free=300, context=0, needs=GREEDY):
    """Returns the rows of each step, and the speed over that of plain decoding. Results come one step late."""
    generator, chosen, tokens, time, late = np.random.default_rng(seed), [], 0, 0.0, None
    load, device = Load.of(batch, batch * context, needs), (free, context, needs)
    for _ in range(steps):
        shape = policy.choose(load)
        reach = generator.geometric(1 - luck, batch) if luck else np.ones(batch, int)
        counts = np.minimum(reach, sum(row < shape.rows for row in GOOD))
        if late:
            policy.record_time(load, late[0], seconds(batch, late[0], *device))
            policy.record_acceptance(*late, np.tile(GOOD, (batch, 1)))
        late = shape, counts
        chosen.append(shape.rows)
        tokens, time = tokens + counts.mean(), time + seconds(batch, shape, *device)
    return chosen, tokens / time * seconds(batch, SHAPES[0], *device)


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


def best_speed(batch, luck, **kind):
    """Returns the speed of the best fixed shape over that of plain decoding."""
    gains = {shape: sum(luck**n for n, row in enumerate(GOOD) if row < shape.rows) for shape in SHAPES}
    best = max(gain / seconds(batch, shape, **kind) for shape, gain in gains.items())
    return best * seconds(batch, SHAPES[0], **kind)


OTHER_KINDS = [{"context": 16_000}, {"needs": PENALISED}, {"context": 16_000, "needs": PENALISED}]


@pytest.mark.parametrize("other", OTHER_KINDS)
def test_loads_that_take_turns_each_keep_their_best_shape(other):
    policy, kinds = fresh(), [{}, other]
    for kind in kinds:
        run(policy, 32, 2500, 0.8, **kind)
    for kind in kinds:
        speeds = []
        for seed in range(10):
            run(policy, 32, 30, 0.8, seed, **kinds[kind == {}])
            speeds.append(run(policy, 32, 30, 0.8, seed, **kind)[1])
        assert np.mean(speeds) > 0.95 * best_speed(32, 0.8, **kind)


@pytest.mark.parametrize("other", OTHER_KINDS)
def test_a_new_load_starts_with_the_known_shape_and_no_burst_of_others(other):
    policy = fresh()
    known = usual(run(policy, 32, 500, 0.8)[0])
    chosen, _ = run(policy, 32, 100, 0.8, **other)
    assert chosen[:10] == [known] * 10
    if "needs" in other:  # every shape then needs a new graph
        assert set(chosen) == {known}


def test_a_new_load_borrows_from_the_nearest():
    policy = fresh()
    short, long = (usual(run(policy, 32, 2500, 0.8, context=context)[0][-200:]) for context in (0, 16_000))
    assert short < long
    assert [policy.choose(Load.of(32, 32 * context, GREEDY)).rows for context in (1500, 30_000)] == [short, long]


def test_the_runner_tells_each_steps_load(pair, monkeypatch):
    monkeypatch.setattr(policy_module, "_SHORT_CONTEXT", 16)
    policy, chosen, timed = ScriptedPolicy([0]), [], []
    policy.choose = lambda load: chosen.append(load) or policy.shapes[0]
    policy.record_time = lambda load, shape, seconds: timed.append(load)
    engine = pair.engine(policy=policy, speculation="auto")
    engine.generate([[1] * 4], SamplingParams(max_tokens=4, ignore_eos=True))
    engine.generate([[1] * 4, [2] * 70], SamplingParams(max_tokens=4, ignore_eos=True, temperature=1))
    assert set(chosen) == set(timed) == {Load(1, 0, GREEDY), Load(2, 2, SamplingNeeds(sampled=True))}


@pytest.mark.parametrize("batch", [1, 8])
def test_probes_get_rarer_while_speculation_stays_off(batch):
    policy = fresh()
    run(policy, batch, 1000, 0)
    chosen, speed = run(policy, batch, 2000, 0)
    assert len(set(chosen)) == 2
    assert speed > 0.997


def test_a_probe_waits_until_it_has_earned_the_capture_of_its_graph():
    policy = fresh()
    run(policy, 4, 300, 0)
    assert set(run(policy, 64, 1000, 0)[0]) == {1}
    assert usual(run(policy, 64, 10_000, 0.95)[0][-200:]) > 1


@pytest.mark.parametrize("kind", [{"free": 3000}, {"context": 900}])
def test_a_large_batch_tries_drafting_at_once_where_rows_may_be_cheap(kind):
    policy = fresh()
    assert len(policy.likely(Load.of(256, 0, GREEDY))) == 2
    chosen, speed = run(policy, 256, 100, 0.85, **kind)
    assert usual(chosen) > 1
    assert speed > 1.3
