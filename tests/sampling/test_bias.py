"""`logit_bias` and `min_tokens`."""

import re
from dataclasses import replace

import pytest
import torch

from dflash import OptionError, SamplingParams
from tests.support.oracles import plain_model, traces
from tests.support.tiny import random_prompts

PROMPTS = random_prompts([9, 17, 5, 12], seed=5)
PARAMS = [
    SamplingParams(14, logit_bias={0: -100, 3: 1.5}),
    SamplingParams(14, min_tokens=7, stop_token_ids=[0, 1, 2, 3]),
    SamplingParams(14),  # it takes a slot that had a bias
    SamplingParams(14, min_tokens=3, stop_token_ids=[4], logit_bias={"4": 100}),
]


def by_transformers(target, prompt, params):
    tokens = []
    while len(tokens) < params.max_tokens and not set(tokens) & set(params.stop_token_ids):
        logits = plain_model(target)(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1]
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        if len(tokens) < params.min_tokens:
            logits[list(params.stop_token_ids)] = -torch.inf
        tokens.append(int(logits.argmax()))
    return tokens


@pytest.fixture(scope="module")
def wanted(pair):
    return [by_transformers(pair.target, *request) for request in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("speculation", ["chain", "tree"])
def test_every_row_of_a_block_is_biased_for_its_own_position(pair, wanted, speculation, device):
    engine = pair.engine(max_batch=2, speculation=speculation, device=device)
    done = traces(engine.generate(PROMPTS, PARAMS))
    assert [tokens for tokens, _ in done] == wanted
    assert (len(wanted[1]) > 7, len(wanted[3])) == (True, 4)
    assert done == [traces(engine.generate([prompt], own))[0] for prompt, own in zip(PROMPTS, PARAMS, strict=True)]


def test_stop_strings_count_only_after_min_tokens(pair):
    engine, params = pair.engine(), SamplingParams(30)
    (free,) = engine.generate(PROMPTS[:1], params)
    stop = free.text[:2]
    for least in (0, 1, 2, 9):
        end = free.text.find(stop, least)
        pieces = list(engine.stream(PROMPTS[0], replace(params, stop=stop, min_tokens=least)))
        assert "".join(piece.text for piece in pieces) == (free.text[:end] if end >= 0 else free.text)
        assert len(pieces[-1].completion.token_ids) == (end + 2 if end >= 0 else 30)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"logit_bias": [1]}, "must map token ids to numbers"),
        ({"logit_bias": {"a": 1}}, "each key of logit_bias must be a whole number"),
        ({"logit_bias": {1: 101}}, "logit_bias[1] must be a finite number of at least -100 and at most 100"),
        ({"logit_bias": {6: 1}}, "logit_bias holds 6; the last token id is 5"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "the limit is 1024"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens (9) is above max_tokens (8)"),
    ],
)
def test_bad_values_are_refused(pair, given, cause):
    with pytest.raises(OptionError, match=re.escape(cause)):
        pair.engine(draft=None).generate([[0]], SamplingParams(**given))
