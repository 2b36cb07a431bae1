"""A cached prefix brings its draft context and its recurrent state along."""

from dataclasses import replace

import pytest

from dflash import KvCacheConfig, SamplingParams
from dflash.cache.paged import DraftContext
from dflash.cache.recurrent import RecurrentCache
from dflash.scheduler.kv_cache_manager import KVCacheManager
from tests.support.oracles import assert_idle, drain, shared_solo, trace, traces
from tests.support.tiny import random_prompts

PAGE = 8
PARAMS = SamplingParams(max_tokens=24)
OFF = KvCacheConfig(prefix_caching=False)


def engine_of(pair, max_batch=4, **cache):
    return pair.engine(max_batch=max_batch, max_seq_len=160, kv_cache=KvCacheConfig(page_size=PAGE, **cache))


def hits(engine, pair, prompt, params=PARAMS):
    """Runs the prompt, which must equal its solo run; returns the tokens that it found cached."""
    before = engine.stats().prefix_hit_tokens
    assert traces(engine.generate([prompt], params)) == shared_solo(pair, [prompt], params, kv_cache=OFF)
    assert_idle(engine)
    return engine.stats().prefix_hit_tokens - before


@pytest.mark.parametrize("length", [PAGE - 1, PAGE, PAGE + 1, 3 * PAGE - 1, 3 * PAGE, 3 * PAGE + 1])
def test_cold_warm_shared_and_evicted(any_pair, length):
    engine, whole = engine_of(any_pair, max_batch=1), length // PAGE * PAGE
    prefix, *others = random_prompts([length] + [150] * 5, seed=length)
    assert hits(engine, any_pair, prefix) == 0
    assert hits(engine, any_pair, prefix) == (length - 1) // PAGE * PAGE  # the last token is always run
    branches = [hits(engine, any_pair, [*prefix, token, *others[0][:20]]) for token in range(3)]
    assert branches[-1] >= whole  # a recurrent state is there once prompts have been seen to branch
    assert max(branches) <= whole + PAGE
    engine.generate(others, SamplingParams(max_tokens=4))
    assert hits(engine, any_pair, prefix) == 0


@pytest.mark.parametrize("count", [9, 16, 17, 18, 40])
def test_the_next_turn_prefills_only_what_is_new(any_pair, count):
    engine, (prompt, question) = engine_of(any_pair), random_prompts([40, 5])
    for _ in range(2):
        (out,) = engine.generate([prompt], SamplingParams(max_tokens=count))
        cached, prompt = len(prompt) + count - 1, prompt + out.token_ids + question
        assert hits(engine, any_pair, prompt, SamplingParams(max_tokens=6)) == cached // PAGE * PAGE


@pytest.mark.parametrize("at", range(12, 28))
def test_what_the_device_ran_past_a_stop_is_not_cached(any_pair, at):
    engine, (prompt,) = engine_of(any_pair), random_prompts([21])
    stream = engine.stream(prompt, SamplingParams(max_tokens=60))
    tokens = []
    while len(tokens) < at:
        tokens += next(stream).token_ids
    stream.close()
    follower = [*prompt, *tokens[:-1], (tokens[-1] + 1) % 6, *prompt[:12]]
    assert hits(engine, any_pair, follower, SamplingParams(max_tokens=10)) == (20 + len(tokens)) // PAGE * PAGE


def test_a_template_may_drop_the_end_of_the_last_prompt(any_pair):
    engine, (prompt, rest) = engine_of(any_pair), random_prompts([42, 20])
    engine.generate([prompt], PARAMS)
    assert hits(engine, any_pair, [*prompt[:38], (prompt[38] + 1) % 6, *rest]) == 32


def test_running_requests_share_pages_and_write_their_own(any_pair):
    (prefix,) = random_prompts([4 * PAGE + 1])
    params = [replace(PARAMS, temperature=2.0, seed=seed) for seed in range(4)]
    engine = engine_of(any_pair)
    numbers = [engine.add(prefix, params[0])]
    engine.step()
    numbers += [engine.add(prefix, own) for own in params[1:]]
    engine.step()
    target = engine.stats().pools[0]
    assert (target.bytes - target.free_bytes) // engine.core.plan.pools[0].page_bytes <= 4 + 4 * 2
    done = drain(engine)
    assert [trace(done[number]) for number in numbers] == shared_solo(any_pair, [prefix] * 4, params)
    assert engine.stats().prefix_hit_tokens == 3 * 4 * PAGE


def test_it_can_be_switched_off(any_pair):
    engine, (prompt,) = engine_of(any_pair, prefix_caching=False), random_prompts([30])
    assert [hits(engine, any_pair, prompt) for _ in range(2)] == [0, 0]


def twice(pair, between=lambda engine: None):
    engine, prompts = engine_of(pair), random_prompts([33])
    cold = engine.generate(prompts, PARAMS)
    between(engine)
    return traces(cold + engine.generate(prompts, PARAMS))


def test_a_prefix_without_its_draft_context_is_seen(pair):
    cold, warm = twice(pair, lambda engine: engine.core.runner.caches["draft"].pool.zero_())
    assert warm[0] == cold[0]
    assert warm[1] != cold[1]


def test_drafts_written_into_a_shared_page_are_seen(pair, monkeypatch):
    view = DraftContext.view

    def early(self, batch, mask):
        own = view(self, batch, mask)
        if batch.uniform and own.positions[0] > 50:
            self.pool[:, :, self.table[batch.slots[0], 0] * PAGE :][:, :, :PAGE] = 3
        return own

    monkeypatch.setattr(DraftContext, "view", early)
    cold, warm = twice(pair)
    assert warm[0] == cold[0]
    assert warm[1] != cold[1]


def test_a_prefix_without_its_recurrent_state_is_seen(hybrid_pair, monkeypatch):
    start = RecurrentCache.start
    monkeypatch.setattr(RecurrentCache, "start", lambda self, slots, states, old: start(self, slots, states, 0 * old))
    cold, warm = twice(hybrid_pair)
    assert warm != cold


def test_pages_leave_with_the_window(windowed_pair, monkeypatch):
    held, settle = [], KVCacheManager.settle

    def watched(self, request):
        settle(self, request)
        held.append([pool.capacity - pool.free for pool in self.allocators.values()])

    monkeypatch.setattr(KVCacheManager, "settle", watched)
    engine = windowed_pair.engine(max_batch=1, max_prefill_tokens=8, kv_cache=KvCacheConfig(page_size=4))
    engine.generate(random_prompts([100]), SamplingParams(max_tokens=100))
    assert [pool.name for pool in engine.stats().pools] == ["target", "draft", "draft_window"]
    assert held[-1][1] >= 50
    assert held[-1][2] <= 5
    assert max(counts[2] for counts in held) <= 7
