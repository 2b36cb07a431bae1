"""With too little memory, and whatever the order of events, nothing is lost and nothing hangs."""

import gc
import weakref
from collections import Counter
from functools import cache

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from dflash import DFlashError, Engine, KvCacheConfig, OptionError, PromptError, SamplingParams
from dflash.config import EngineOptions
from dflash.models.target import Target
from tests.support.oracles import assert_idle, drain, plain, solo, trace, traces
from tests.support.tiny import random_prompts

PAGE, LONGEST = 4, 48
PARAMS = SamplingParams(max_tokens=20)


def with_room(pair, loaded, requests, spare_states=0, **options):
    """Each pool holds this many requests of `LONGEST` tokens, and no more."""

    def engine(**cache):
        sizes = {"max_seq_len": LONGEST, "max_batch": 4, "speculation": "chain"} | options
        return Engine.from_options(EngineOptions(kv_cache=KvCacheConfig(page_size=PAGE, **cache), **sizes), loaded)

    plan = engine()._core.plan
    pages = [1 + requests * plan.pages_for(pool, LONGEST) + spare_states * (not pool.shape) for pool in plan.pools]
    sizes = [count * pool.page_bytes + 8 for count, pool in zip(pages, plan.pools, strict=True)]
    return engine(max_bytes=sum(sizes), pool_ratio=[size / sum(sizes) for size in sizes])


@pytest.mark.parametrize("requests", [1, 2])
def test_ten_requests_pass_through_room_for_few(any_pair, requests):
    prompts = random_prompts([28, 3, 20, 9, 28, 14, 5, 25, 11, 18])
    engine = with_room(any_pair, any_pair.engine().pair, requests, spare_states=1)
    done = engine.generate(prompts, PARAMS)
    assert traces(done) == solo(any_pair, prompts, PARAMS)
    assert [out.token_ids for out in done[:3]] == [plain(any_pair.target, prompt, 20) for prompt in prompts[:3]]
    assert_idle(engine)
    with pytest.raises(PromptError, match="max_seq_len"):
        engine.add([1] * LONGEST)


def test_the_states_cap_the_requests_that_run(hybrid_pair):
    engine = with_room(hybrid_pair, hybrid_pair.engine().pair, 3, max_batch=8)
    for prompt in random_prompts([2] * 6):
        engine.add(prompt, SamplingParams(max_tokens=8))
    engine.step()
    assert (engine.stats().running, engine.stats().waiting) == (3, 3)
    assert len(drain(engine)) == 6


def preempt(engine):
    """As when a pool runs out: in the middle of scheduling, with a step in flight."""
    scheduler = engine._core.scheduler
    decode = scheduler._schedule_decoding

    def once(work):
        del scheduler._schedule_decoding
        if scheduler.running:
            scheduler.preempt()
        decode(work)

    scheduler._schedule_decoding = once
    return engine.step()


@pytest.mark.parametrize("caching", [True, False])
def test_a_seeded_answer_survives_preemption_at_any_step(any_pair, caching):
    (prompt,), params = random_prompts([13]), SamplingParams(max_tokens=12, temperature=1.0, seed=5)
    (alone,), loaded = solo(any_pair, [prompt], params), any_pair.engine().pair
    options = EngineOptions(
        max_prefill_tokens=6, speculation="chain", kv_cache=KvCacheConfig(2**20, PAGE, prefix_caching=caching)
    )
    for steps in range(1, len(alone[1]) + 2):
        engine = Engine.from_options(options, loaded)
        number = engine.add(prompt, params)
        for _ in range(steps):
            engine.step()
        preempt(engine)
        assert trace(drain(engine)[number]) == alone
        assert engine.stats().preemptions == 1


def audit(engine):
    """Each page is free, or has the holders that the allocator counts; one that is shared is full and has a key."""
    scheduler = engine._core.scheduler
    memory, running = scheduler.memory, scheduler.running
    assert sorted(scheduler.free_slots + [request.slot for request in running]) == list(range(scheduler.max_batch))
    held = [Counter() for _ in memory.allocators]
    for request in running:
        for counts, run, device in zip(held, memory._runs[request], engine._core.runner.decoder.caches, strict=False):
            counts.update(run.pages)
            assert device.table[request.slot, run.first : run.end].tolist() == run.pages
            writable = run.pages[max(0, int(device.lengths[request.slot]) // PAGE - run.first) :]
            assert all(run.pool._holders[page] == 1 and page not in run.pool._keys for page in writable)
        if memory.snapshots:
            holding = memory.snapshots._held[request]
            states = [holding.state, *(mark.state for mark in holding.marks.values())]
            held[-1].update(states)
            assert all(held[-1][state] == 1 and state not in memory.allocators[-1]._keys for state in states)
    for counts, pool in zip(held, memory.allocators, strict=True):
        assert counts == pool._holders
        assert sorted([*counts, *pool._idle, *pool._returned]) == list(range(1, pool._untouched))


def test_any_order_of_events(any_pair):
    loaded, stems = any_pair.engine().pair, random_prompts([36, 36])
    seen = Counter()

    @cache
    def wanted(prompt):
        (alone,) = solo(any_pair, [list(prompt)], SamplingParams(max_tokens=12))
        assert alone[0] == plain(any_pair.target, list(prompt), 12)
        return alone

    class Machine(RuleBasedStateMachine):
        @initialize(requests=st.integers(1, 2), states=st.sampled_from([1, 3, 6]), chunk=st.sampled_from([5, 64]))
        def start(self, requests, states, chunk):
            self.engine = with_room(any_pair, loaded, requests, states, max_prefill_tokens=chunk)
            self.live, self.aborted, self.prompts = {}, set(), [stem[:n] for stem in stems for n in (3, 8, 13, 21, 36)]

        @rule(choice=st.integers(0, 99), copies=st.integers(1, 3))
        def add(self, choice, copies):
            for prompt in (self.prompts * 101)[choice : choice + copies]:
                self.live[self.engine.add(prompt, SamplingParams(max_tokens=12))] = prompt

        @rule(count=st.integers(1, 6))
        def step(self, count):
            for _ in range(count):
                self.take(self.engine.step())
                audit(self.engine)

        @precondition(lambda self: self.live)
        @rule(choice=st.integers(0, 9))
        def abort(self, choice):
            number = list(self.live)[choice % len(self.live)]
            self.engine.abort(number)
            self.aborted.add(number)

        @rule()
        def preempt(self):
            self.take(preempt(self.engine))

        @rule(choice=st.integers(0, 3), count=st.integers(1, 4))
        def evict(self, choice, count):
            pools = self.engine._core.scheduler.memory.allocators
            pool = pools[choice % len(pools)]
            seen["evicted"] += min(count, pool.evictable)
            pool.give_back(pool.take(min(pool.free, pool.free - pool.evictable + count)))

        def take(self, pieces):
            for piece in pieces:
                if out := piece.completion:
                    prompt = self.live.pop(piece.request_id)
                    tokens, emitted = wanted(tuple(prompt))
                    if piece.request_id in self.aborted:
                        tokens, emitted = tokens[: len(out.token_ids)], emitted[: len(out.emitted)]
                    assert trace(out) == (tokens, emitted)
                    if len(prompt) < 24 and len(out.token_ids) == 12:  # a chat's next turn
                        self.prompts.insert(0, [*prompt, *tokens, 1])

        @invariant()
        def nothing_is_lost(self):
            audit(self.engine)

        def teardown(self):
            for _ in range(2000):
                if self.live:
                    self.take(self.engine.step())
            assert not self.live
            assert_idle(self.engine)
            seen.update(hits=self.engine.stats().prefix_hit_tokens, preemptions=self.engine.stats().preemptions)

    run_machine(Machine, settings=settings(max_examples=20, stateful_step_count=25))
    assert min(seen[kind] for kind in ("hits", "preemptions", "evicted")) > 0


@pytest.mark.parametrize("fault", ["too large", "out of memory"])
def test_a_constructor_that_fails_keeps_nothing(pair, monkeypatch, fault):
    built, build = [], Target.__init__

    def no_memory(*arguments):
        raise torch.OutOfMemoryError("none left")

    monkeypatch.setattr(Target, "__init__", lambda self, spec: built.append(weakref.ref(self)) or build(self, spec))
    monkeypatch.setattr("dflash.engine.runner.target_cache", no_memory)
    with pytest.raises(DFlashError) as kept:
        pair.engine(kv_cache=KvCacheConfig(max_bytes=2**60 if fault == "too large" else None))
    gc.collect()
    assert kept.type is OptionError
    assert [target() for target in built] == [None]


@pytest.mark.gpu
def test_a_canary_and_the_memory_stay_level_over_20000_steps(hybrid_pair):
    cache = KvCacheConfig(max_bytes=2**20, page_size=PAGE)
    engine = hybrid_pair.engine(device="cuda", max_seq_len=256, kv_cache=cache)
    prompts, canary = random_prompts(range(1, 60)), ([1, 2, 3, 4, 5] * 4, SamplingParams(max_tokens=100))
    (alone,), canaries, memory, added = solo(hybrid_pair, [canary[0]], canary[1]), [], [], 0
    engine.warm_up(), engine.warm_up(sampled=True)
    watched = engine.add(*canary)
    for step in range(20_000):
        if engine.stats().running + engine.stats().waiting < 1 + step // 500 % 8:
            added += 1
            own = SamplingParams(50 + added % 140, temperature=added % 3, top_k=added % 4, top_p=0.9, seed=added)
            engine.add(prompts[added % len(prompts)], own)
        for piece in engine.step():
            if piece.completion and piece.request_id == watched:
                canaries.append(trace(piece.completion))
                watched = engine.add(*canary)
        if step % 5000 == 4999:
            memory.append(torch.cuda.memory_reserved())
    assert len(canaries) > 100
    assert all(own == alone for own in canaries)
    assert len(set(memory)) == 1
