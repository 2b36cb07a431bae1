"""The draft logits of every step equal those of the reference, and of the authors' package."""

from functools import cache

import pytest
import torch

from dflash import KvCacheConfig, SamplingParams
from dflash.speculation.dflash import DFlashProposer
from tests.support import faults, tiny
from tests.support.oracles import plain, trace
from tests.support.peer import PeerJob, run_peer
from tests.support.reference_drafter import reference_draft_logits, reference_trace

PROMPT, COUNT = [0, 3, 5, 0, 1, 4, 2, 2, 0, 5, 3, 1, 0], 14
SCALES = {"input_embedding_scale": 2.5, "output_multiplier": 0.6, "final_logit_softcapping": 1.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}
SLIDING = MIXED | {"layer_types": ["sliding_attention"] * 2}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 5, "selector_top_k": 3}
DFLASH2 = {"architectures": ["DFlash2DraftModel"], "own": SECOND}

# The target has heads of 16, a rope base of 10,000 and an epsilon of 1e-6; none of the drafters has any of them.
DRAFTERS = {
    "plain": {},
    "rope base": {"rope_theta": 7.0},
    "head size": {"head_dim": 24, "num_attention_heads": 3, "num_key_value_heads": 1},
    "epsilon": {"rms_norm_eps": 0.3},
    "causal": {"is_causal": True},
    "not causal": {"is_causal": False},
    "scales": {"own": SCALES},
    "scales at the top level": SCALES,
    "last layer": {"taps": (2,)},
    "taps out of order": {"taps": (2, 0, 1)},
    "mask 5": {"mask_token_id": 5},
    "block in both places": {"block_size": 3, "own": {"block_size": 6}},
    "few positions": {"max_position_embeddings": 8},
    "windows": SLIDING,
    "windows, not causal": SLIDING | {"is_causal": False},
    "mixed": MIXED,
    "mixed, causal": MIXED | {"is_causal": True},
    "full layer first": MIXED | {"layer_types": ["full_attention", "sliding_attention"]},
    "window inside the block": MIXED | {"is_causal": False, "sliding_window": 2},
}
REFERENCE_ONLY = {"window switched off": MIXED | {"use_sliding_window": False}}
# The reference has neither YaRN nor DFlash 2.
PEER_ONLY = {
    "yarn": {"rope_scaling": YARN},
    "new yarn keys": {"rope_parameters": YARN | {"rope_theta": 300.0}},
    "windows by depth": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "dflash 2": DFLASH2,
    "dflash 2 with windows": DFLASH2 | SLIDING | {"is_causal": False, "own": SECOND | {"conv_kernel_size": 2}},
}


@pytest.fixture(scope="module")
def pairs(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    drafts = {
        n: tiny.write_drafter(folder / n, pair.target, **keys)
        for n, keys in (DRAFTERS | PEER_ONLY | REFERENCE_ONLY).items()
    }
    tied = tiny.write_target(folder / "llama", "llama", tie_word_embeddings=True)
    pairs = {name: tiny.TinyPair(pair.target, draft) for name, draft in drafts.items()}
    return pairs | {"tied": tiny.TinyPair(tied, drafts["plain"])}


@pytest.fixture(scope="module")
def peer(pairs):
    jobs = {
        name: PeerJob(pair.target, pair.draft, PROMPT, COUNT)
        for name, pair in pairs.items()
        if name not in REFERENCE_ONLY
    }
    jobs["block 7"] = PeerJob(pairs["dflash 2"].target, pairs["dflash 2"].draft, PROMPT, COUNT, block_size=7)
    return dict(zip(jobs, run_peer(list(jobs.values())), strict=True))


def decode(pair, **options):
    """The completion, and the draft logits of its steps, `[steps, block - 1, vocabulary]`."""
    hidden, logits = DFlashProposer.run_drafter, []

    def recorded(self, *arguments):
        states = hidden(self, *arguments)
        logits.append(self.drafter.logits(self.target, states)[1:])
        return states

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DFlashProposer, "run_drafter", recorded)
        (out,) = pair.engine(max_batch=1, **options).generate([PROMPT], SamplingParams(max_tokens=COUNT))
    return out, torch.stack(logits[: len(out.emitted)])


def reference(pair, out, **keys):
    ends = [1 + sum(out.emitted[:step]) for step in range(len(out.emitted))]
    return torch.stack([reference_draft_logits(pair, PROMPT + out.token_ids[:end], **keys) for end in ends])


def distance(ours, theirs):
    assert ours.shape == theirs.shape
    return float((ours - theirs).abs().max())


@pytest.mark.parametrize("name", [*DRAFTERS, *REFERENCE_ONLY, "tied"])
def test_against_the_reference(pairs, name):
    out, logits = decode(pairs[name], max_prefill_tokens=5)
    assert distance(logits, reference(pairs[name], out)) < 2e-4


@pytest.mark.peer
@pytest.mark.parametrize("name", [*DRAFTERS, *PEER_ONLY, "tied", "block 7"])
def test_against_the_authors_package(pairs, peer, name):
    out, logits = decode(pairs[name]) if name in pairs else decode(pairs["dflash 2"], block_size=7)
    assert trace(out) == peer[name].trace
    assert distance(logits, peer[name].draft_logits) < 2e-4


@pytest.mark.parametrize("name", ["rope base", "epsilon", "causal", "scales", "mask 5", "yarn"])
def test_each_setting_moves_the_logits(pairs, name):
    assert distance(decode(pairs[name])[1][0], decode(pairs["plain"])[1][0]) > 0.02


def test_a_window_run_as_full_attention_does_not_match(pairs):
    assert distance(decode(pairs["mixed"])[1][0], decode(pairs["window switched off"])[1][0]) > 0.02


@pytest.mark.parametrize("chunk", [1, 5, 22, 23, 64])
@pytest.mark.parametrize("page", [1, 4, 16])
def test_windows_under_chunked_prefill_and_padding(pairs, chunk, page):
    prompts, pages = tiny.random_prompts([23, 3, 40]), KvCacheConfig(page_size=page)
    engine = pairs["mixed"].engine(max_prefill_tokens=chunk, kv_cache=pages)
    for own in engine.core.runner.caches.values():
        own.pool.fill_(torch.nan)
    done = engine.generate(prompts, SamplingParams(max_tokens=24))
    assert [trace(out) for out in done] == [expected(pairs["mixed"], tuple(prompt)) for prompt in prompts]


@cache
def expected(pair, prompt):
    return reference_trace(pair, list(prompt), 24)


def test_the_selector_changes_the_drafts(pairs):
    loaded = pairs["dflash 2"].engine().pair
    hidden, anchors = torch.randn(8 * 4, 32, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 6
    best = loaded.drafter.logits(loaded.target, hidden).argmax(-1).view(8, 4)[:, 1:]
    assert not torch.equal(loaded.drafter.drafts(loaded.target, hidden, anchors), best)
    hidden[6] = torch.nan
    assert (loaded.drafter.drafts(loaded.target, hidden, anchors) < 0).any(1).tolist() == [False, True] + [False] * 6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mixed", "dflash 2 with windows"])
def test_under_graphs(pairs, name):
    prompts, params = tiny.random_prompts([23, 3, 90]), SamplingParams(max_tokens=40)
    on_gpu, on_cpu = (pairs[name].engine(device=device).generate(prompts, params) for device in ("cuda", "cpu"))
    assert on_gpu == on_cpu


@pytest.mark.parametrize(("name", "keys"), [("causal", {"causal": True}), ("plain", {"final_logit_softcapping": 0})])
def test_other_spellings(pair, pairs, tmp_path, name, keys):
    respelt = tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path, pair.target, own=keys))
    assert torch.equal(decode(respelt)[1], decode(pairs[name])[1])


@pytest.mark.parametrize("by", [-1, 1])
def test_taps_moved_by_one_leave_the_text_and_do_not_match(pair, monkeypatch, by):
    out, logits = decode(pair)
    assert distance(logits, reference(pair, out, tap_shift=by)) > 0.1
    faults.shift_the_taps(monkeypatch, by)
    moved, logits = decode(pair)
    assert moved.token_ids == out.token_ids
    assert distance(logits, reference(pair, moved)) > 0.1


@pytest.mark.parametrize(("name", "mask"), [("plain", 0), ("mask 5", 5)])
def test_real_tokens_equal_to_the_mask_id_stay(pairs, name, mask):
    pair = pairs[name]
    (out,) = pair.engine().generate([PROMPT], SamplingParams(max_tokens=40))
    assert mask in PROMPT
    assert mask in out.token_ids
    assert out.token_ids == plain(pair.target, PROMPT, 40)
    assert out.emitted == reference_trace(pair, PROMPT, 40)[1]
    assert out.text == "".join(chr(97 + token) for token in out.token_ids)
