"""Targets with recurrent layers or experts give Plain's text, whatever is accepted, padded or chunked."""

from functools import cache

import pytest
import torch

from dflash import SamplingParams
from dflash.cache.recurrent import RecurrentView
from tests.support import tiny
from tests.support.families import KINDS, write_pair
from tests.support.kernels import DEVICE
from tests.support.oracles import plain, plain_model, solo, traces
from tests.support.scripted import ScriptedProposer

COUNT = 24
PROMPTS = tiny.random_prompts([23, 2, 9])
PARAMS = SamplingParams(max_tokens=COUNT)
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A kind's pair, and Plain's answers to the prompts."""

    @cache
    def make(kind):
        pair = write_pair(tmp_path_factory.mktemp(kind), kind)
        return pair, [plain(pair.target, prompt, COUNT) for prompt in PROMPTS]

    return make


def forced(pair, answer, accepted):
    return pair.engine(ScriptedProposer(PROMPTS[0] + answer, accepted)).generate(PROMPTS[:1], PARAMS)[0]


@every_kind
@pytest.mark.parametrize("accepted", [[0], [1], [2], [3], [3, 0, 2, 1]], ids=str)
def test_every_accept_count(family, kind, accepted):
    pair, answers = family(kind)
    completion = forced(pair, answers[0], accepted)
    assert completion.token_ids == answers[0]
    assert completion.emitted[:4] == [count + 1 for count in (accepted * 4)[:4]]


@pytest.mark.parametrize("accepted", [0, 1, 2])
def test_rejected_rows_that_stay_in_the_state_are_caught(family, monkeypatch, accepted):
    pair, answers = family("qwen3_5")
    commit = RecurrentView.commit
    monkeypatch.setattr(
        RecurrentView, "commit", lambda view, _, counts: commit(view, None, counts.sign() * view.rows.max_rows)
    )
    assert forced(pair, answers[0], [accepted]).token_ids != answers[0]


@every_kind
@pytest.mark.parametrize(
    "options", [{}, {"max_prefill_tokens": 1}, {"max_prefill_tokens": 5}, {"draft": None}], ids=str
)
def test_three_requests_padded_to_four(family, kind, options):
    pair, answers = family(kind)
    completions = pair.engine(max_batch=4, **options).generate(PROMPTS, PARAMS)
    assert [completion.token_ids for completion in completions] == answers


@pytest.mark.kernel
def test_through_the_kernels(family, monkeypatch):
    pair, _ = family("qwen3_5_moe")
    params, prompts = SamplingParams(max_tokens=4), PROMPTS[1:]
    wanted = solo(pair, prompts, params)
    monkeypatch.setattr("dflash.ops.dispatch.use_kernel", lambda tensor: True)
    assert traces(pair.engine(max_batch=2, device=DEVICE.type).generate(prompts, params)) == wanted


@pytest.mark.gpu
@every_kind
def test_under_graphs(family, kind):
    pair, answers = family(kind)
    completions = pair.engine(max_batch=4, max_prefill_tokens=16, device="cuda").generate(PROMPTS, PARAMS)
    assert [completion.token_ids for completion in completions] == answers
    assert traces(completions) == solo(pair, PROMPTS, PARAMS)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_chooses_tokens_that_plain_rates_near_its_best(family, device):
    pair, _ = family("qwen3_5")
    completions = pair.engine(max_batch=4, device=device, dtype="bfloat16").generate(PROMPTS, PARAMS)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = plain_model(pair.target)(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(COUNT), completion.token_ids]).max() < 0.5
