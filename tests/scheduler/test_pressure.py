"""With too little memory, nothing is lost and nothing hangs."""

import gc
import weakref

import pytest
import torch

from dflash import Engine, KvCacheConfig, OptionError, PromptError, SamplingParams
from dflash.config import EngineOptions
from dflash.models.target import Target
from dflash.runner.memory import DoesNotFitError
from tests.support.cramped import LONGEST, PAGE, with_room
from tests.support.oracles import assert_idle, drain, plain, preempt, shared_solo, trace, traces
from tests.support.tiny import random_prompts

PARAMS = SamplingParams(max_tokens=20)


@pytest.mark.parametrize("requests", [1, 2])
def test_ten_requests_pass_through_room_for_few(any_pair, requests):
    prompts = random_prompts([28, 3, 20, 9, 28, 14, 5, 25, 11, 18])
    engine = with_room(any_pair.engine().pair, requests, spare_states=1)
    done = engine.generate(prompts, PARAMS)
    assert traces(done) == shared_solo(any_pair, prompts, PARAMS)
    assert [out.token_ids for out in done[:3]] == [plain(any_pair.target, prompt, 20) for prompt in prompts[:3]]
    assert_idle(engine)
    with pytest.raises(PromptError, match="max_seq_len"):
        engine.add([1] * LONGEST)


def test_the_states_cap_the_requests_that_run(hybrid_pair):
    engine = with_room(hybrid_pair.engine().pair, 3, max_batch=8)
    for prompt in random_prompts([2] * 6):
        engine.add(prompt, SamplingParams(max_tokens=8))
    engine.step()
    assert (engine.stats().running, engine.stats().waiting) == (3, 3)
    assert len(drain(engine)) == 6


@pytest.mark.parametrize("caching", [True, False])
def test_a_seeded_answer_survives_preemption_at_any_step(any_pair, caching):
    (prompt,), params = random_prompts([13]), SamplingParams(max_tokens=12, temperature=1.0, seed=5)
    (alone,), loaded = shared_solo(any_pair, [prompt], params), any_pair.engine().pair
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


@pytest.mark.parametrize("fault", ["too large", "out of memory"])
def test_a_constructor_that_fails_keeps_nothing(pair, monkeypatch, fault):
    built, build = [], Target.__init__

    def no_memory(*arguments):
        raise torch.OutOfMemoryError("none left")

    monkeypatch.setattr(Target, "__init__", lambda self, spec: built.append(weakref.ref(self)) or build(self, spec))
    monkeypatch.setattr("dflash.runner.runner.target_cache", no_memory)
    with pytest.raises(OptionError) as kept:
        pair.engine(kv_cache=KvCacheConfig(max_bytes=2**60 if fault == "too large" else None))
    gc.collect()
    assert kept.type is (DoesNotFitError if fault == "too large" else OptionError)
    assert {target() for target in built} == {None}


@pytest.mark.gpu
def test_a_canary_and_the_memory_stay_level_over_20000_steps(hybrid_pair):
    cache = KvCacheConfig(max_bytes=2**20, page_size=PAGE)
    engine = hybrid_pair.engine(device="cuda", max_seq_len=256, kv_cache=cache)
    prompts, canary = random_prompts(range(1, 60)), ([1, 2, 3, 4, 5] * 4, SamplingParams(max_tokens=100))
    (alone,), canaries, memory, added = shared_solo(hybrid_pair, [canary[0]], canary[1]), [], [], 0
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
