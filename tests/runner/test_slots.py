"""Each request's acceptance is its own, whatever shares its batch and whoever had its slot."""

import random

import pytest
import torch

from dflash import KvCacheConfig, SamplingParams
from tests.support import faults
from tests.support.oracles import assert_idle, solo, traces
from tests.support.reference_drafter import reference_trace
from tests.support.tiny import random_prompts

PARAMS = SamplingParams(max_tokens=40)
THREE = random_prompts([9, 17, 5])
RAGGED = random_prompts([1, 2, 3, 40, 15, 16, 17, 31, 32, 33, 7, 60, 12, 5, 24, 48], seed=1)


@pytest.fixture(scope="module")
def three(pair):
    return solo(pair, THREE, PARAMS)


@pytest.fixture(scope="module")
def ragged(pair):
    return solo(pair, RAGGED, PARAMS)


def test_solo_equals_the_reference_and_has_real_acceptance(pair, three):
    assert three == [reference_trace(pair, prompt, 40) for prompt in THREE]
    assert all(len(set(tokens)) > 3 and max(emitted) > 1 for tokens, emitted in three)


@pytest.mark.parametrize("first", range(3))
def test_three_requests_padded_to_four(pair, three, first):
    done = pair.engine(max_batch=4).generate(THREE[first:] + THREE[:first], PARAMS)
    assert traces(done) == three[first:] + three[:first]


def test_padding_sent_to_slot_zero_is_seen(pair, three, monkeypatch):
    faults.send_padding_to_slot_zero(monkeypatch)
    done = traces(pair.engine(max_batch=4).generate(THREE, PARAMS))
    assert [tokens for tokens, _ in done] == [tokens for tokens, _ in three]
    assert done[0] != three[0]
    assert done[1:] == three[1:]


@pytest.mark.parametrize("max_batch", [1, 3, 5, 33])
def test_batch_one_then_a_full_batch(pair, ragged, max_batch):
    engine = pair.engine(max_batch=max_batch)
    assert traces(engine.generate(RAGGED[:1], PARAMS)) == ragged[:1]
    assert traces(engine.generate((RAGGED * 3)[:max_batch], PARAMS)) == (ragged * 3)[:max_batch]
    assert_idle(engine)


def test_the_dummy_slot_is_the_last_row_and_stays_empty(pair):
    engine = pair.engine(max_batch=4)
    engine.generate(THREE, PARAMS)
    runner = engine.core.runner
    assert runner.step.slot_table.dummy_slot == 4
    assert [length > 0 for length in runner.caches["draft"].ctx_len.tolist()] == [True] * 3 + [False] * 2
    assert runner.step.kv_cache.lengths[4] == 0


@pytest.mark.parametrize("planted", [False, True])
def test_a_slot_forgets_its_last_request(pair, monkeypatch, planted):
    prompts = random_prompts([40, 3, 40], seed=2)
    alone = solo(pair, prompts, PARAMS)
    if planted:
        faults.keep_the_last_context(monkeypatch)
    engine = pair.engine(max_batch=1)
    done = traces(engine.generate(prompts, PARAMS))
    assert [tokens for tokens, _ in done] == [tokens for tokens, _ in alone]
    assert [mine == own for mine, own in zip(done, alone, strict=True)] == [True, not planted, not planted]


@pytest.mark.parametrize("max_batch", [1, 4, 16])
def test_ragged_prompts_in_any_order(pair, ragged, max_batch):
    order = random.Random(max_batch).sample(range(16), 16)
    done = pair.engine(max_batch=max_batch).generate([RAGGED[i] for i in order], PARAMS)
    assert traces(done) == [ragged[i] for i in order]


def poisoned(pair):
    engine = pair.engine(max_batch=8)
    for cache in engine.core.runner.caches.values():
        cache.pool.fill_(torch.nan)
    return engine


def test_nan_in_free_and_scratch_storage_is_never_read(pair, ragged):
    done = poisoned(pair).generate(RAGGED[:5], PARAMS)
    assert traces(done) == ragged[:5]
    assert [out.nonfinite_drafts for out in done] == [0] * 5


def test_reading_past_a_request_is_seen(pair, ragged, monkeypatch):
    from dflash.ops import attention

    def unguarded(rows, slots, keys):
        return lookup(rows, slots, torch.arange(keys.shape[-1]).expand_as(keys))

    lookup = attention._addresses
    monkeypatch.setattr(attention, "_addresses", unguarded)
    assert traces(poisoned(pair).generate(RAGGED[:5], PARAMS)) != ragged[:5]


@pytest.mark.parametrize(("page", "kernel_page"), [(1, 1), (3, 3), (32, 16), (64, 16)])
def test_page_sizes_change_nothing(pair, ragged, page, kernel_page):
    engine = pair.engine(max_batch=6, kv_cache=KvCacheConfig(page_size=page, kernel_page_size=kernel_page))
    assert traces(engine.generate(RAGGED, PARAMS)) == ragged
