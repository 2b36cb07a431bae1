"""Training for hybrid and expert targets, and from drafters with windows."""

from itertools import islice

import numpy as np
import pytest
import torch

from dflash import SamplingParams
from dflash.bench.shapes import shape_spec
from dflash.models.pair import PairSpec
from dflash.models.tokenizer import Tokenizer
from dflash.models.views import run_drafter, run_target
from dflash.train import train
from dflash.train.batches import Batches, Example, Pack
from dflash.train.features import Features
from dflash.train.learner import Speedups
from dflash.train.options import TrainOptions
from dflash.train.start import draft_shape
from tests.models.test_drafter import DFLASH2, DRAFTERS, MIXED, PEER_ONLY, PROMPT, decode, distance
from tests.support import families, tiny
from tests.support.kernels import DEVICE
from tests.support.oracles import plain_model
from tests.train.test_step import examples_of, gradients, learner_of, relative_error

WINDOWED = ["windows", "windows, not causal", "mixed", "full layer first", "window inside the block"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_moe", "qwen3_5_moe"])
def test_packed_sequences_get_the_features_that_transformers_gives_each(tmp_path, kind, device):
    folder, fast = families.write_family(tmp_path, kind), device == "cuda"
    target = PairSpec.read(str(folder), None).build(torch.float32, torch.device(device)).target
    features = Features(target, (0, 2), kernel=fast, graph=fast)
    for examples in (examples_of([20, 2, 70, 9]), examples_of([5, 123])):
        pack = Pack(examples, 128, 4)
        got = features(pack.batch(pack.anchors).to(torch.device(device))).cpu()
        assert got.isfinite().all()
        for example in examples:
            tokens, own, got = torch.tensor(example.tokens)[None], *got.tensor_split([len(example.tokens)])
            states = plain_model(folder)(tokens, output_hidden_states=True, use_cache=False).hidden_states
            wanted = torch.cat((states[1][0], states[3][0]), dim=-1)
            with torch.no_grad():
                uncached = run_target(target, tokens.to(device).repeat(2, 1), (0, 2))[1].cpu()
            assert max(relative_error(own, wanted), relative_error(uncached, wanted.repeat(2, 1))) < 1e-3


@pytest.mark.parametrize("name", [*WINDOWED, "dflash 2", "dflash 2 with windows"])
def test_training_and_the_views_give_the_draft_logits_of_serving(pair, tmp_path, name):
    own = tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path, pair.target, **(DRAFTERS | PEER_ONLY)[name]))
    out, served = decode(own, block_size=6)
    learner, tokens = learner_of(own.target, own.draft), np.array(PROMPT + out.token_ids)
    drafter, target, anchors = learner.drafter, learner.target, np.cumsum([len(PROMPT), *out.emitted[:-1]])
    text = torch.tensor(tokens)[None]
    features = run_target(target, text, drafter.spec.taps)[1]
    hidden = [run_drafter(drafter, target, text, features, torch.tensor(anchors)[None], 6)[0, :, 1:]]
    batch = Pack([*examples_of([9]), Example(0, tokens, tokens >= 0)], 128, 6).batch(anchors + 9)
    hidden.append(learner.hidden(batch, learner.features(batch)))
    for rows in hidden:
        assert distance(drafter.logits(target, rows).detach(), served) < 2e-4


@pytest.mark.parametrize("kernel", [False, pytest.param(True, marks=pytest.mark.kernel)], ids=["torch", "kernel"])
def test_gradients_under_a_window_equal_those_of_dense_attention(pair, tmp_path, monkeypatch, kernel):
    """Blocks overlap, so a row's first key lies before that of the row above it."""
    monkeypatch.setattr("dflash.train.attention._TILE", 10)
    draft = tiny.write_drafter(tmp_path, pair.target, num_attention_heads=2, **MIXED | {"sliding_window": 20})
    learner = learner_of(pair.target, draft, Speedups(kernels=kernel), device=torch.device(DEVICE))
    batch = Pack(examples_of([100]), 100, 16).batch(np.arange(66, 97))
    got, batch = gradients(learner, batch), batch.to(learner.device)
    learner.drafter.zero_grad()
    arguments = batch.tokens[None], learner.features(batch), batch.anchors[None], 16
    learner.objective.loss(run_drafter(learner.drafter, learner.target, *arguments)[0, :, 1:], batch).backward()
    assert max(relative_error(got[name], weight.grad) for name, weight in learner.drafter.named_parameters()) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [MIXED, MIXED | DFLASH2], ids=["dflash", "dflash2"])
def test_the_gpu_speedups_keep_the_gradients_of_a_mixed_drafter(pair, tmp_path, keys):
    draft, device = tiny.write_drafter(tmp_path, pair.target, **keys), torch.device("cuda", 0)
    plain, fast = (learner_of(pair.target, draft, Speedups(on, on, on), device=device) for on in (False, True))
    for batch in islice(Batches(examples_of([90, 9, 131, 40]), 256, 64, 4, 0.5, seed=0).stream(), 2):
        got, wanted = gradients(fast, batch), gradients(plain, batch)
        assert max(relative_error(got[name], wanted[name]) for name in wanted) < 1e-2


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_moe", "qwen3_5_moe"])
def test_each_family_trains_a_drafter_that_serves(quick, tmp_path, kind):
    target = families.write_pair(tmp_path, kind).target
    result = train(**quick | {"model": target, "steps": 30})
    outs = tiny.TinyPair(target, result.drafter).engine().generate(tiny.random_prompts([5, 9, 7]), SamplingParams(16))
    assert result.acceptance_length > 1
    assert max(max(out.emitted) for out in outs) > 1


def test_an_adapted_drafter_keeps_its_windows(quick, pair, tmp_path):
    first = tiny.write_drafter(tmp_path / "first", pair.target, **MIXED)
    before, after = (PairSpec.read(str(pair.target), str(d)).draft for d in (first, train(**quick, init=first).drafter))
    assert after.masks == before.masks
    assert len(set(after.masks)) == 2


@pytest.mark.parametrize(("name", "shape"), [("qwen3.5-4b", (32, 8, 128, 9216)), ("qwen3-30b-a3b", (32, 4, 128, 6144))])
def test_default_shapes_for_wide_heads_and_experts(name, shape):
    options = TrainOptions("prompts", "out", mask_token_id=0)
    stack = draft_shape(options, None, shape_spec(name).target, Tokenizer())[1].stack
    assert (stack.heads, stack.kv_heads, stack.head_dim, stack.intermediate_size) == shape
