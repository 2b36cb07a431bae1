from dataclasses import replace

import pytest
import torch

from dflash import KvCacheConfig, SamplingParams
from tests.support.oracles import assert_idle, drain, plain_model, preempt, traces
from tests.support.tiny import random_prompts

PROMPTS = random_prompts([37, 1, 9, 21], seed=3)
PLAIN = SamplingParams(max_tokens=8)
PARAMS = [replace(PLAIN, prompt_logprobs=top) for top in (6, 2, None, 0)]


def assert_as_transformers(target, done, top):
    prompt = done.prompt_token_ids
    wanted = plain_model(target)(torch.tensor([prompt]), use_cache=False).logits[0].log_softmax(-1)
    first, *reports = done.prompt_logprobs
    assert (first, len(reports)) == (None, len(prompt) - 1)
    for row, token, report in zip(wanted, prompt[1:], reports, strict=False):
        assert report.logprob == pytest.approx(float(row[token]), abs=2e-4)
        assert report.top == pytest.approx({one: float(row[one]) for one in row.topk(top).indices.tolist()}, abs=2e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["pair", "hybrid_pair"])
def test_they_equal_those_of_transformers_in_chunks_and_past_the_prefix_cache(request, name, device):
    pair = request.getfixturevalue(name)
    engine = pair.engine(max_prefill_tokens=16, kv_cache=KvCacheConfig(page_size=4), device=device)
    wanted = traces(engine.generate(PROMPTS, PLAIN))
    answers = engine.generate(PROMPTS, PARAMS)
    assert traces(answers) == wanted
    assert answers[2].prompt_logprobs is None
    for number in (0, 1, 3):
        assert_as_transformers(pair.target, answers[number], PARAMS[number].prompt_logprobs)


@pytest.mark.parametrize("steps", [1, 2, 3, 5])
def test_preemption_loses_and_repeats_none(pair, steps):
    engine = pair.engine(max_prefill_tokens=16)
    request = engine.add(PROMPTS[0], replace(PARAMS[0], max_tokens=20))
    for _ in range(steps):
        engine.step()
    preempt(engine)
    assert_as_transformers(pair.target, drain(engine)[request], 6)
    assert_idle(engine)
