"""A call with many choices holds up no other, and its choices share a prefill."""

from dataclasses import replace

import pytest

from dflash import KvCacheConfig, SamplingParams
from dflash.engine.core import Abort, Add
from dflash.engine.inputs import Encoded
from dflash.runner.step import ModelStep
from tests.support import tiny
from tests.support.oracles import assert_idle, traces

SAMPLED = SamplingParams(max_tokens=8, temperature=1.5)


def start(engine, prompts, n, params=SAMPLED):
    requests = engine.core.inputs.choices(
        [Encoded(ids) for ids in prompts], [replace(params, seed=k) for k in range(n)]
    )
    engine.core.commands.extend(map(Add, requests))
    return requests


def steps_until(engine, done):
    for steps in range(500):
        if done():
            return steps
        engine.step()
        engine.check_invariants()
    raise AssertionError("it never happened")


def assert_as_alone(pair, requests):
    alone = pair.engine(kv_cache=KvCacheConfig(prefix_caching=False))
    expected = alone.generate([one.prompt for one in requests], [one.params for one in requests])
    assert [(one.tokens, one.emitted) for one in requests] == traces(expected)


@pytest.mark.parametrize(("chunk", "caching"), [(20, True), (2048, True), (20, False)])
def test_a_prompts_choices_share_one_prefill(any_pair, monkeypatch, chunk, caching):
    max_batch = 3 if caching else 7  # without the prefix cache, a hybrid's snapshot needs the state of a free slot
    cache = KvCacheConfig(prefix_caching=caching)
    engine = any_pair.engine(max_batch=max_batch, max_prefill_tokens=chunk, kv_cache=cache)
    rows, prefill = [], ModelStep.prefill
    monkeypatch.setattr(ModelStep, "prefill", lambda s, b, *rest: rows.append(b.total_rows) or prefill(s, b, *rest))
    requests = start(engine, tiny.random_prompts([50]), 7)
    steps_until(engine, lambda: all(one.is_finished for one in requests))
    assert sum(rows) == 50 + 6 * 2
    later = start(engine, [requests[0].prompt], 2, replace(SAMPLED, max_tokens=1))
    steps_until(engine, lambda: all(one.is_finished for one in later))
    assert sum(rows) == 62 + (2 if caching else 50) + 2
    assert_as_alone(any_pair, requests)


@pytest.mark.parametrize("max_batch", [2, 32])
def test_a_short_request_starts_at_once_beside_128_choices(pair, max_batch):
    engine = pair.engine(max_batch=max_batch)
    many = start(engine, [[1, 2, 3]], 128, replace(SAMPLED, max_tokens=200))
    steps_until(engine, lambda: many[0].tokens)
    (short,) = start(engine, [[4, 5]], 1)
    assert steps_until(engine, lambda: short.tokens) == 2  # its prefill, and the step in which the host reads that
    assert engine.stats().preemptions == 1
    engine.core.commands.extend(map(Abort, [*many, short]))
    assert_idle(engine)


def test_calls_come_to_equal_shares_and_lose_nothing_by_it(hybrid_pair):
    engine, params = hybrid_pair.engine(max_batch=4), replace(SAMPLED, max_tokens=20)
    first = start(engine, tiny.random_prompts([20, 5]), 2, params)
    steps_until(engine, lambda: all(one.tokens for one in first))
    second = start(engine, [[4, 5]], 3, params)
    steps_until(engine, lambda: second[1].tokens)
    assert [sum(one.slot is not None for one in call) for call in (first, second)] == [2, 2]
    steps_until(engine, lambda: all(one.is_finished for one in first + second))
    assert engine.stats().preemptions == 2
    assert_as_alone(hybrid_pair, first + second)


def test_choices_give_up_their_pages_too(pair):
    options = {"max_batch": 8, "max_seq_len": 64}
    cache = tiny.with_pages(KvCacheConfig(), pair.engine(**options).core.plan, [7, 7])
    engine = pair.engine(kv_cache=cache, **options)
    many = start(engine, [[1, 2, 3]], 16, replace(SAMPLED, max_tokens=60))
    steps_until(engine, lambda: many[0].tokens)
    assert (engine.stats().free_slots, engine.stats().pools[0].free_bytes) == (2, engine.core.plan.pools[0].page_bytes)
    (short,) = start(engine, [[4, 5]], 1)
    assert steps_until(engine, lambda: short.tokens) == 3
