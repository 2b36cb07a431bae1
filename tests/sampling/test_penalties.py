"""Penalties and log-probabilities are those of plain decoding, also for repeats inside a block or along a branch."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from dflash import SamplingParams
from dflash.sampling.penalties import Penalties
from dflash.sampling.tree import Tree
from tests.support.oracles import drain, plain, plain_model, preempt, solo, traces
from tests.support.scripted import ScriptedProposer

PROMPT = [1, 1, 4]
PENALISED = [
    SamplingParams(max_tokens=24, repetition_penalty=1.8),
    SamplingParams(max_tokens=24, presence_penalty=2.0),
    SamplingParams(max_tokens=24, frequency_penalty=0.7),
    SamplingParams(max_tokens=24, repetition_penalty=0.6, presence_penalty=-0.5, frequency_penalty=1.1),
]
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SHAPES = pytest.mark.parametrize("options", [{"draft": None}, {}, {"speculation": "tree"}], ids=str)


def penalised(target, params):
    tokens = []
    for _ in range(params.max_tokens):
        logits = plain_model(target)(torch.tensor([PROMPT + tokens])).logits[0, -1].tolist()
        for token in set(PROMPT + tokens):
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(tokens).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        tokens.append(logits.index(max(logits)))
    return tokens


@DEVICES
@SHAPES
def test_penalties_equal_plain_decoding(pair, device, options):
    engine, params = pair.engine(device=device, max_batch=4, **options), [*PENALISED, SamplingParams(max_tokens=24)]
    wanted = [penalised(pair.target, own) for own in params]
    assert len(set(map(tuple, wanted))) == 5
    assert [out.token_ids for out in engine.generate([PROMPT] * 10, params * 2)] == wanted * 2


@pytest.mark.parametrize("planted", [False, True])
def test_a_repeat_inside_one_block_counts(pair, monkeypatch, planted):
    wanted = penalised(pair.target, PENALISED[2])
    if planted:
        monkeypatch.setattr(Tree, "paths", lambda self: self.tokens[:, :1].repeat_interleave(4, 0))
    (out,) = pair.engine(ScriptedProposer(PROMPT + wanted, [3])).generate([PROMPT], PENALISED[2])
    assert (out.token_ids == wanted) != planted


def test_another_branch_does_not_count(pair, monkeypatch):
    paths = Tree.paths
    monkeypatch.setattr(Tree, "paths", lambda self: paths(replace(self, ancestors=None)))
    (out,) = pair.engine(speculation="tree").generate([PROMPT], PENALISED[2])
    assert out.token_ids != penalised(pair.target, PENALISED[2])


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_the_tallies_survive_preemption(pair, steps):
    params, engine = replace(PENALISED[3], temperature=1.0, seed=3), pair.engine()
    number = engine.add(PROMPT, params)
    for _ in range(steps):
        engine.step()
    preempt(engine)
    assert traces([drain(engine)[number]]) == solo(pair, [PROMPT], params)


def test_requests_that_use_neither_pay_nothing(pair, monkeypatch):
    engine = pair.engine()
    engine.generate([PROMPT], replace(PENALISED[0], logprobs=2))
    monkeypatch.delattr(Penalties, "apply")
    monkeypatch.delattr(Penalties, "commit")
    monkeypatch.delattr("dflash.sampling.sampler.top_tokens")
    (out,) = engine.generate([PROMPT], SamplingParams(max_tokens=9))
    assert (out.token_ids, out.logprobs) == (plain(pair.target, PROMPT, 9), None)
    assert "_tallies" not in vars(pair.engine().core.runner.step.sampler.penalties)


@DEVICES
@SHAPES
def test_logprobs_are_the_targets_own(pair, device, options, monkeypatch):
    monkeypatch.setattr("dflash.sampling.sampler.HEAD_ROWS", 48)
    counts = [0, 2, 20, None]
    params = [replace(PENALISED[2], logprobs=count, temperature=1.5, seed=1, max_tokens=18) for count in counts]
    *done, without = pair.engine(device=device, **options).generate([PROMPT] * 4, params)
    assert without.logprobs is None
    for count, out in zip(counts, done, strict=False):
        assert out.token_ids == without.token_ids
        wanted = plain_model(pair.target)(torch.tensor([PROMPT + out.token_ids])).logits[0, 2:-1].log_softmax(-1)
        for token, own, row in zip(out.token_ids, out.logprobs, wanted, strict=True):
            assert own.logprob == pytest.approx(float(row[token]), abs=2e-3)
            assert list(own.top) == row.argsort(descending=True)[:count].tolist()
            assert list(own.top.values()) == pytest.approx(row[list(own.top)].tolist(), abs=2e-3)


def test_pieces_carry_their_tokens_logprobs(pair):
    pieces = list(pair.engine().stream(PROMPT, SamplingParams(max_tokens=20, logprobs=1)))
    assert [len(piece.logprobs) for piece in pieces] == [len(piece.token_ids) for piece in pieces]
    assert [one for piece in pieces for one in piece.logprobs] == pieces[-1].completion.logprobs
