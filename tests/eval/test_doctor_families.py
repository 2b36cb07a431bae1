"""The doctor on every kind of target and drafter, and with cached prefixes."""

import pytest
import torch

from dflash import KvCacheConfig, SamplingParams
from dflash.cache.paged import DraftContext, PagedCache
from dflash.cache.recurrent import RecurrentView
from dflash.eval.doctor import diagnose
from dflash.models.drafters.dflash2 import Selector
from tests.models.test_drafter import DRAFTERS, PEER_ONLY
from tests.models.test_speculators import KEPT, converted
from tests.support import families, faults, tiny
from tests.support.trained import trained_prompts

KINDS = ["mixed", "dflash 2 with windows", "reduced", "qwen3_5", "qwen3_moe", "qwen3_5_moe"]
TEXTS = [f"abcdeffedcbaabcdef{ending}" for ending in ("a", "cab", "beef", "dd", "face")]


@pytest.fixture
def own(pair, tmp_path, kind):
    if kind == "reduced":
        return converted(pair, tmp_path, KEPT)
    if kind in families.KINDS:
        return families.write_pair(tmp_path, kind)
    return tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path, pair.target, **(DRAFTERS | PEER_ONLY)[kind]))


def examine(pair, texts=TEXTS, **options):
    engine = pair.engine(max_batch=4, **options)
    return diagnose(engine, texts, SamplingParams(max_tokens=32), reference=texts[:2])


def faulted(diagnosis):
    return [finding.name for finding in diagnosis.findings if finding.cause == "engine"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_step_replays_exactly_and_a_fault_is_caught(own, monkeypatch):
    sound = examine(own, block_size=5)
    figures = {finding.name: finding.evidence for finding in sound.findings}
    assert not faulted(sound)
    assert all("; 0 of " in figures[name] for name in ("rescoring", "alone", "slot reuse", "padding", "prefix"))
    faults.send_padding_to_slot_zero(monkeypatch)
    assert "padding" in faulted(examine(own))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_rounding_is_no_fault(own, device):
    assert not faulted(examine(own, device=device, dtype="bfloat16"))


def test_fp8_kv_is_no_fault_and_hides_none(tmp_path, monkeypatch):
    target, cache = families.write_pair(tmp_path, "qwen3_5_text", vocab_size=6).target, KvCacheConfig(dtype="fp8")
    keys = (DRAFTERS | PEER_ONLY)["dflash 2 with windows"]
    pairs = [tiny.TinyPair(target, tiny.write_drafter(tmp_path / str(seed), target, seed, **keys)) for seed in range(3)]
    assert [faulted(examine(own, kv_cache=cache)) for own in pairs] == [[]] * 3
    faults.send_padding_to_slot_zero(monkeypatch)
    assert "padding" in faulted(examine(pairs[0], kv_cache=cache))


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe"])
def test_rows_that_rounding_sends_to_other_experts_are_no_fault_and_corruption_is(tmp_path, monkeypatch, kind):
    own, advance = families.write_pair(tmp_path, kind, seed=9), PagedCache.advance

    def corrupt(self, slots, counts):
        advance(self, slots, counts)
        self.pool[:, 1].neg_()

    assert not faulted(examine(own, dtype="bfloat16"))
    monkeypatch.setattr(PagedCache, "advance", corrupt)
    assert "text" in faulted(examine(own, dtype="bfloat16"))


@pytest.mark.parametrize("kind", ["dflash 2 with windows"])
def test_a_selector_that_serving_leaves_out_is_caught(own, monkeypatch):
    monkeypatch.setattr(Selector, "forward", lambda self, hidden, logprobs, *_: logprobs)
    assert "rescoring" in faulted(examine(own))


def test_rejected_rows_in_the_recurrent_state_are_caught(hybrid_pair, monkeypatch):
    commit = RecurrentView.commit
    assert examine(hybrid_pair, trained_prompts(5)).passed
    monkeypatch.setattr(
        RecurrentView, "commit", lambda self, _, n: commit(self, None, torch.full_like(n, self.rows.max_rows))
    )
    assert "text" in faulted(examine(hybrid_pair, trained_prompts(5)))


def test_a_cached_prefix_without_its_draft_context_is_caught(trained_pair, monkeypatch):
    def reset(self, slots, lengths):
        PagedCache.reset(self, slots, lengths)
        if lengths.any():
            self.pool.zero_()

    monkeypatch.setattr(DraftContext, "reset", reset)
    diagnosis = examine(trained_pair, trained_prompts(3))
    assert faulted(diagnosis) == ["prefix"]
    assert "use --no-prefix-caching" in str(diagnosis)
    assert examine(trained_pair, trained_prompts(3), kv_cache=KvCacheConfig(prefix_caching=False)).passed
