"""An engine with FP8 K/V gives the text of `transformers` with a rounding cache, and each request its acceptance."""

from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from dflash import KvCacheConfig, SamplingParams
from tests.support import tiny
from tests.support.oracles import drain, plain_model, preempt, solo, traces
from tests.support.ranks import results

FP8 = KvCacheConfig(dtype="fp8")
PROMPTS, PARAMS = tiny.random_prompts([9, 37, 5]), SamplingParams(24, ignore_eos=True)


class RoundingCache(DynamicCache):
    def update(self, keys, values, *rest, **named):
        return super().update(*(own.to(torch.float8_e4m3fn).float() for own in (keys, values)), *rest, **named)


def rounded_logprobs(target, prompt, answer):
    model = plain_model(target)
    logits = model(torch.tensor([prompt + answer]), past_key_values=RoundingCache(config=model.config)).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize("name", ["pair", "hybrid_pair"])
def test_the_text_is_that_of_transformers_with_a_rounding_cache(request, name):
    pair = request.getfixturevalue(name)
    done = pair.engine(kv_cache=FP8).generate(PROMPTS, replace(PARAMS, logprobs=0))
    stored = pair.engine().generate(PROMPTS, replace(PARAMS, logprobs=0))
    for prompt, out, unrounded in zip(PROMPTS, done, stored, strict=True):
        best = rounded_logprobs(pair.target, prompt, out.token_ids).max(-1)
        assert out.token_ids == best.indices.tolist()
        assert [own.logprob for own in out.logprobs] == pytest.approx(best.values.tolist(), abs=1e-4)
        assert out.logprobs[0].logprob != pytest.approx(unrounded.logprobs[0].logprob, abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"speculation": "tree", "tree_size": 8}], ids=["chain", "tree"])
def test_each_request_keeps_its_solo_acceptance(windowed_pair, device, options):
    options |= {"kv_cache": FP8, "device": device}
    engine = windowed_pair.engine(max_prefill_tokens=16, **options)
    wanted = solo(windowed_pair, PROMPTS, PARAMS, **options)
    assert traces(engine.generate(PROMPTS, PARAMS)) == wanted
    assert max(max(emitted) for _, emitted in wanted) > 1
    ids = [engine.add(prompt, PARAMS) for prompt in PROMPTS]
    early = [piece for _ in range(4) for piece in engine.step()] + preempt(engine)
    done = {piece.request_id: piece.completion for piece in early if piece.completion} | drain(engine)
    assert traces(done[number] for number in ids) == wanted
    assert engine.stats().prefix_hit_tokens
    assert engine.stats().preemptions


def test_pools_take_a_byte_for_each_value(hybrid_pair):
    plans = [hybrid_pair.engine(kv_cache=own).core.scheduler.plan for own in (KvCacheConfig(), FP8)]
    shrunk = {old.name: old.page_bytes / new.page_bytes for old, new in zip(*(p.pools for p in plans), strict=True)}
    assert shrunk == {"target": 4, "draft": 4, "draft_window": 4, "recurrent": 1}


def on_ranks(rank, pair):
    return traces(pair.engine(context_parallel=2, kv_cache=FP8).generate(PROMPTS, PARAMS))


def test_context_parallelism(pair):
    assert results(2, on_ranks, pair) == [traces(pair.engine(kv_cache=FP8).generate(PROMPTS, PARAMS))] * 2
