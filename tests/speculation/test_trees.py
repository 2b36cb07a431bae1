"""Trees, and shapes that change from step to step, give the target's own text and keep the draft context whole."""

from itertools import pairwise, product

import pytest
import torch

from dflash import KvCacheConfig, SamplingParams
from dflash.cache.paged import PagedCache
from dflash.ops.bigram_bonus import BONUS, DEPTH_PENALTY
from dflash.speculation.dflash import DFlashProposer
from tests.support import faults, tiny
from tests.support.oracles import assert_idle, plain, shared_solo, trace, traces
from tests.support.reference_drafter import reference_draft_logits, reference_trace
from tests.support.scripted import ScriptedPolicy

PROMPTS, PARAMS = tiny.random_prompts([9, 17, 5]), SamplingParams(max_tokens=30)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def tree_trace(pair, prompt, count, rows):
    """From the reference drafter, by listing every path."""
    tokens, emitted = plain(pair.target, prompt, count), []
    paths = [path for depth in range(4) for path in product(range(6), repeat=depth)]
    while (done := 1 + sum(emitted)) < count:
        text = prompt + tokens[:done]
        seen = torch.tensor([[(parent, child) in pairwise(text) for child in range(6)] for parent in range(6)])
        scores = (reference_draft_logits(pair, text)[:, None] + BONUS * seen).log_softmax(-1) - DEPTH_PENALTY
        sums = {path: sum(scores[d, a, b] for d, (a, b) in enumerate(pairwise((text[-1], *path)))) for path in paths}
        kept = sorted(paths, key=lambda path: -float(sums[path]))[:rows]
        emitted.append(1 + max(len(path) for path in kept if list(path) == tokens[done : count - 1][: len(path)]))
    return tokens, emitted


@DEVICES
@pytest.mark.parametrize("rows", [3, 64])
def test_a_padded_batch_equals_the_reference(windowed_pair, device, rows):
    done = windowed_pair.engine(device=device, speculation="tree", tree_size=rows).generate(PROMPTS, PARAMS)
    assert traces(done) == [tree_trace(windowed_pair, prompt, 30, rows) for prompt in PROMPTS]
    assert {count for out in done for count in out.drafted} == {rows - 1}


@pytest.mark.parametrize("planted", [False, True])
def test_a_cached_prefix_and_a_reused_slot_give_the_same_trees(pair, planted):
    cache = KvCacheConfig(page_size=4, kernel_page_size=2)
    engine = pair.engine(speculation="tree", tree_size=4, max_batch=1, kv_cache=cache)
    if planted:
        engine.core.runner.step.history = None  # the step stops recording the tokens that the proposer reads
    first, _ = engine.generate(PROMPTS[:2], SamplingParams(max_tokens=12))
    prompt = PROMPTS[0] + first.token_ids
    (second,) = engine.generate([prompt], PARAMS)
    assert engine.stats().prefix_hit_tokens > len(PROMPTS[0])
    assert (trace(second) == tree_trace(pair, prompt, 30, 4)) != planted


def test_preemption_leaves_the_trees_as_they_were(pair):
    options = {"speculation": "tree", "tree_size": 4}
    pools = pair.engine(**options, kv_cache=KvCacheConfig(page_size=4)).core.plan.pools
    cache = KvCacheConfig(18 * sum(pool.page_bytes for pool in pools), page_size=4)
    engine = pair.engine(**options, max_seq_len=48, kv_cache=cache)
    assert traces(engine.generate(PROMPTS, PARAMS)) == shared_solo(pair, PROMPTS, PARAMS, **options)
    assert engine.stats().preemptions > 0


def test_a_tree_accepts_more_than_the_chain(pair):
    chains, trees = (pair.engine(speculation=kind).generate(PROMPTS, PARAMS) for kind in ("chain", "tree"))
    assert all(tree.acceptance_length > chain.acceptance_length for tree, chain in zip(trees, chains, strict=True))


@pytest.mark.parametrize("fault", ["padding", "K/V stay", "features stay"])
def test_planted_faults_are_seen(pair, monkeypatch, fault):
    alone = shared_solo(pair, PROMPTS, PARAMS, speculation="tree")
    if fault == "padding":
        faults.send_padding_to_slot_zero(monkeypatch)
    elif fault == "K/V stay":
        monkeypatch.setattr(PagedCache, "compact", lambda self, addresses, path: None)
    else:
        monkeypatch.setattr("dflash.runner.step.along", lambda path, rows: rows.unflatten(0, (len(path), -1))[:, :4])
    done = traces(pair.engine(speculation="tree").generate(PROMPTS, PARAMS))
    assert done != alone
    assert ([tokens for tokens, _ in done] == [tokens for tokens, _ in alone]) == (fault != "K/V stay")


@pytest.mark.parametrize("speculation", ["tree", "auto"])
def test_stops_and_caps_at_every_offset(pair, speculation):
    engine, tokens = (
        pair.engine(policy=ScriptedPolicy([6, 0, 2, 4]), speculation=speculation),
        plain(pair.target, PROMPTS[1], 24),
    )
    text = "".join(chr(97 + token) for token in tokens)
    for at in range(12):
        stop = text[at : at + 3]
        params = [SamplingParams(stop=stop), SamplingParams(stop_token_ids=[tokens[at]]), SamplingParams(at + 1)]
        ends = [text.index(stop) + 3, tokens.index(tokens[at]) + 1, at + 1]
        done = engine.generate(PROMPTS[1:2] * 3, params)
        assert [out.token_ids for out in done] == [tokens[:end] for end in ends]
        assert [(out.finish_reason, 1 + sum(out.emitted)) for out in done] == [
            *zip(("stop", "stop", "length"), ends, strict=True)
        ]


@pytest.mark.parametrize("speculation", ["tree", "auto"])
def test_at_the_context_limit(windowed_pair, speculation):
    cache = KvCacheConfig(page_size=1)
    engine = windowed_pair.engine(
        policy=ScriptedPolicy([6, 0, 2, 4]), speculation=speculation, max_batch=2, max_seq_len=32, kv_cache=cache
    )
    beside = plain(windowed_pair.target, [1, 2], 30)
    for prompt in tiny.random_prompts(range(24, 32)):
        done = engine.generate([prompt, [1, 2]], PARAMS)
        assert [out.token_ids for out in done] == [plain(windowed_pair.target, prompt, 32 - len(prompt)), beside]
    assert_idle(engine)


@DEVICES
def test_every_shape_in_turn_gives_the_plain_text(any_pair, device):
    params = [PARAMS, SamplingParams(30, temperature=1.0, seed=1), SamplingParams(30, temperature=2.0, top_k=3, seed=2)]
    wanted = [out.token_ids for out in any_pair.engine(draft=None).generate(PROMPTS, params)]
    engine = any_pair.engine(policy=ScriptedPolicy(), speculation="auto", device=device)
    shapes = engine.core.runner.shapes
    done = engine.generate(PROMPTS, params)
    assert [out.token_ids for out in done] == wanted
    assert {count + 1 for out in done for count in out.drafted} == {shape.rows for shape in shapes}


@pytest.mark.parametrize("planted", [False, True])
def test_acceptance_is_whole_after_speculation_was_off(pair, monkeypatch, planted):
    engine = pair.engine(policy=ScriptedPolicy([0] * 12 + [2] * 100), speculation="auto")
    if planted:
        observe = DFlashProposer.observe
        monkeypatch.setattr(DFlashProposer, "observe", lambda s, b, t, f, c: observe(s, b, t, f * (b.max_rows > 1), c))
    (out,) = engine.generate(PROMPTS[:1], SamplingParams(max_tokens=60))
    tokens, emitted = reference_trace(pair, PROMPTS[0] + out.token_ids[:12], 48)
    assert out.token_ids[12:] == tokens
    assert (out.emitted == [1] * 12 + emitted) != planted


def test_auto_learns_from_the_steps_that_it_runs(pair):
    engine = pair.engine(speculation="auto")
    (out,) = engine.generate(PROMPTS[:1], SamplingParams(max_tokens=120))
    assert out.token_ids == plain(pair.target, PROMPTS[0], 120)
    policy = engine.core.runner.policy
    (timings,) = policy.timings.values()
    assert {policy.shapes[size].rows - 1 for size in timings.measured} >= set(out.drafted)


def test_a_drafter_of_nan_under_a_tree_is_counted(pair):
    engine = pair.engine(speculation="tree")
    engine.pair.drafter.norm.weight[3] = torch.nan
    (out,) = engine.generate(PROMPTS[:1], PARAMS)
    assert (out.token_ids, out.nonfinite_drafts) == (plain(pair.target, PROMPTS[0], 30), len(out.emitted))


def test_a_tree_is_no_larger_than_its_paths(pair):
    (out,) = pair.engine(speculation="tree", block_size=2).generate(PROMPTS[:1], SamplingParams(max_tokens=21))
    assert (trace(out), out.drafted) == ((plain(pair.target, PROMPTS[0], 21), [2] * 10), [6] * 10)
