"""Trees on a target with recurrent layers give plain decoding's text, whichever path is accepted."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.cache.recurrent import RecurrentCache, RecurrentView
from dflash.sampling.tree import Tree
from dflash.speculation.proposer import Proposal
from tests.support import tiny
from tests.support.kernels import DEVICE
from tests.support.oracles import assert_idle, drain, preempt, shared_solo, trace, traces
from tests.support.scripted import ScriptedProposer

PARENTS = [0, 0, 0, 1, 2, 0, 4, 1, 6, 3, 8, 4]
PROMPTS = tiny.random_prompts([9, 7, 5])
SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 4, "selector_top_k": 3}
TREE = {"speculation": "tree", "tree_size": 8}
MIXED = [
    SamplingParams(28),
    SamplingParams(28, temperature=1.0, seed=1, presence_penalty=0.5),
    SamplingParams(28, temperature=2.0, top_k=3, seed=2),
]


def path_to(row):
    return [*path_to(PARENTS[row]), row] if row else [0]


class ScriptedTrees(ScriptedProposer):
    """In step `i`, the true text lies on the path to row `ends[i]` of one tree."""

    max_depth, max_children = 5, 3

    def __init__(self, text, ends):
        self._text, self._ends = torch.tensor(text), cycle(ends)

    def propose(self, batch, anchors, shape):
        paths, right = [path_to(row) for row in range(len(PARENTS))], path_to(next(self._ends))
        depths = torch.tensor([[len(path) - 1 for path in paths]])
        wrong = torch.tensor([0 if row in right else 1 + PARENTS[:row].count(own) for row, own in enumerate(PARENTS)])
        truth = self._text[(self._lengths[batch.slots][:, None] + depths).clamp(max=len(self._text) - 1)]
        ancestors = torch.tensor([[sum(1 << row for row in path) for path in paths]])
        return Proposal(Tree((truth + wrong) % 6, torch.tensor([PARENTS]), depths, ancestors), anchors * 0)


@pytest.fixture(scope="module")
def second_pair(hybrid_pair, tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("second"), hybrid_pair.target
    return replace(
        hybrid_pair, draft=tiny.write_drafter(folder, target, own=SECOND, architectures=["DFlash2DraftModel"])
    )


@pytest.fixture(scope="module")
def texts(hybrid_pair):
    return [out.token_ids for out in hybrid_pair.engine(draft=None).generate(PROMPTS, MIXED)]


@pytest.mark.parametrize("fault", [None, "the commit takes a chain", "the mask is a chain's"])
def test_a_tree_is_forced_through_every_path(hybrid_pair, monkeypatch, fault):
    params, ends = SamplingParams(44, temperature=1.0, seed=3, logprobs=0), range(len(PARENTS))
    (wanted,) = hybrid_pair.engine(draft=None).generate(PROMPTS[:1], params)
    commit, view = RecurrentView.commit, RecurrentCache.view
    if fault == "the commit takes a chain":
        monkeypatch.setattr(RecurrentView, "commit", lambda self, path, counts: commit(self, None, counts))
    elif fault:
        monkeypatch.setattr(RecurrentCache, "view", lambda self, rows, ancestors: view(self, rows))
    proposer = ScriptedTrees(PROMPTS[0] + wanted.token_ids, ends)
    (out,) = hybrid_pair.engine(proposer, speculation="tree", tree_size=len(PARENTS)).generate(PROMPTS[:1], params)
    logprobs = [[token.logprob for token in own.logprobs] for own in (out, wanted)]
    assert (logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)) == (fault is None)
    if fault is None:
        assert out.token_ids == wanted.token_ids
        assert out.emitted[: len(ends)] == [len(path_to(end)) for end in ends]


@pytest.mark.parametrize("name", ["hybrid_pair", "second_pair"])
def test_padding_and_preemption_change_neither_text_nor_acceptance(request, texts, name):
    pair = request.getfixturevalue(name)
    engine = pair.engine(max_batch=4, kv_cache=KvCacheConfig(page_size=4), **TREE)
    numbers = [engine.add(prompt, params) for prompt, params in zip(PROMPTS, MIXED, strict=True)]
    for step in range(6):
        (preempt if step in (3, 5) else Engine.step)(engine)
    done = [out for _, out in sorted(drain(engine).items())]
    assert [out.token_ids for out in done] == texts
    assert traces(done) == shared_solo(pair, PROMPTS, MIXED, **TREE)
    assert (len(done), engine.stats().preemptions) == (len(numbers), 2)
    assert_idle(engine)


def test_a_stop_or_a_cap_may_fall_inside_a_path(hybrid_pair, texts):
    tokens, stops = texts[1], sorted(set(texts[1]))
    params = [replace(MIXED[1], stop_token_ids=[stop]) for stop in stops]
    params += [replace(MIXED[1], max_tokens=cap) for cap in range(2, 8)]
    done = hybrid_pair.engine(max_batch=3, speculation="tree").generate(PROMPTS[1:2] * len(params), params)
    ends = [*(tokens.index(stop) + 1 for stop in stops), *range(2, 8)]
    assert [out.token_ids for out in done] == [tokens[:end] for end in ends]


def test_a_snapshot_from_inside_a_path_starts_the_next_turn(hybrid_pair):
    engine = hybrid_pair.engine(kv_cache=KvCacheConfig(page_size=4), **TREE)
    (first,) = engine.generate(PROMPTS[:1], MIXED[0])
    prompt, params = PROMPTS[0] + first.token_ids, SamplingParams(12, logprobs=0)
    (warm,), (cold,) = (own.generate([prompt], params) for own in (engine, hybrid_pair.engine(**TREE)))
    assert engine.stats().prefix_hit_tokens == 36
    assert trace(warm) == trace(cold)
    assert [own.logprob for own in warm.logprobs] == pytest.approx([own.logprob for own in cold.logprobs], abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hybrid_pair", "second_pair"])
@pytest.mark.parametrize("rows", [8, 32, 64])
def test_under_graphs(request, texts, name, rows):
    pair, options = request.getfixturevalue(name), TREE | {"tree_size": rows}
    done = pair.engine(device=DEVICE.type, max_batch=4, **options).generate(PROMPTS, MIXED)
    assert [out.token_ids for out in done] == texts
    assert traces(done) == shared_solo(pair, PROMPTS, MIXED, **options)
