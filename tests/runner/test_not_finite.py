"""NaN must never pass for a token, nor spread to another request."""

import pytest
import torch

from dflash import SamplingParams
from dflash.models.target import Target
from dflash.speculation.dflash import DFlashProposer
from tests.support.oracles import assert_idle, plain, shared_solo, trace, traces
from tests.support.scripted import ScriptedProposer
from tests.support.tiny import random_prompts

PROMPTS = random_prompts([30, 5, 8, 6], seed=4)


def poison_position(monkeypatch, position):
    """The target's input is NaN at one position, which only the first prompt reaches."""
    forward, embed = Target.forward, Target.embed

    def poisoned(self, tokens, positions, view, *rest):
        self.embed = lambda tokens: embed(self, tokens).where(positions[:, None] != position, torch.nan)
        try:
            return forward(self, tokens, positions, view, *rest)
        finally:
            del self.embed

    monkeypatch.setattr(Target, "forward", poisoned)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(("position", "good"), [(28, 0), (30, 1), (35, 6)])
def test_nan_in_the_target_ends_that_request_alone(pair, monkeypatch, temperature, position, good):
    params = SamplingParams(max_tokens=14, temperature=temperature, seed=1)
    alone = shared_solo(pair, PROMPTS, params)
    poison_position(monkeypatch, position)
    engine = pair.engine(max_batch=3)
    broken, *others = engine.generate(PROMPTS, params)
    assert (broken.finish_reason, broken.token_ids) == ("error", alone[0][0][:good])
    assert [out.error for out in (broken, others[0])] == ["the target's logits were not finite", None]
    assert traces(others) == alone[1:]  # the last of them took over the slot and its pages
    assert_idle(engine)


def test_nan_in_a_rejected_row_is_harmless(pair, monkeypatch):
    tokens = plain(pair.target, PROMPTS[0], 20)
    forward = Target.forward

    def poisoned(self, ids, positions, view, *rest):
        embeddings = Target.embed(self, ids)
        if view.rows.uniform:
            embeddings[2:] = torch.nan
        self.embed = lambda _: embeddings
        return forward(self, ids, positions, view, *rest)

    monkeypatch.setattr(Target, "forward", poisoned)
    (out,) = pair.engine(ScriptedProposer(PROMPTS[0] + tokens, [1])).generate(
        PROMPTS[:1], SamplingParams(max_tokens=20)
    )
    assert (out.token_ids, out.finish_reason) == (tokens, "length")


def test_nan_in_the_drafter_leaves_the_text_right_and_is_counted(pair):
    engine = pair.engine()
    engine.pair.drafter.norm.weight[3] = torch.nan
    (out,) = engine.generate(PROMPTS[:1], SamplingParams(max_tokens=20))
    assert out.token_ids == plain(pair.target, PROMPTS[0], 20)
    assert out.nonfinite_drafts == len(out.emitted)


def test_nan_in_one_draft_context_stays_there(pair, monkeypatch):
    params, observe = SamplingParams(max_tokens=14), DFlashProposer.observe
    alone = shared_solo(pair, PROMPTS, params)

    def poisoned(self, batch, tokens, features, counts):
        if not batch.uniform and batch.total_rows >= 30:
            features[0] = torch.nan
        observe(self, batch, tokens, features, counts)

    monkeypatch.setattr(DFlashProposer, "observe", poisoned)
    broken, *others = pair.engine(max_batch=3).generate(PROMPTS, params)
    assert (broken.token_ids, broken.nonfinite_drafts) == (alone[0][0], len(broken.emitted))
    assert [(trace(out), out.nonfinite_drafts) for out in others] == [(own, 0) for own in alone[1:]]
