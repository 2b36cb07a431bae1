"""The parts of a training step, each against a plain form."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dflash.models.loading.source import Source
from dflash.models.pair import PairSpec
from dflash.models.views import run_drafter, run_target
from dflash.train import loss as loss_module
from dflash.train.attention import span_attention
from dflash.train.batches import Batches, Example, Pack
from dflash.train.budget import Budget, TrainProgress
from dflash.train.learner import Learner, Speedups
from dflash.train.loss import NO_LABEL, BlockLoss
from dflash.train.optimizer import Muon
from dflash.train.start import first_weights
from dflash.train.team import Team
from tests.support import tiny
from tests.support.kernels import DEVICE, ERROR, both_dtypes, noise

CPU = torch.device("cpu")


def examples_of(lengths, prompt_length=3):
    prompts = tiny.random_prompts(lengths)
    return [Example(n, np.array(ids), np.arange(len(ids)) >= prompt_length) for n, ids in enumerate(prompts)]


def learner_of(target, draft, speedups=Speedups(), dtype=torch.float32, device=CPU):  # noqa: B008
    spec = PairSpec.read(str(target), str(draft))
    drafter = first_weights(spec.draft, Source(str(draft), "drafter"), 0, device)
    return Learner(spec.build(dtype, device).target, drafter, Team(device).accelerator, speedups)


def gradients(learner, batch):
    learner.drafter.zero_grad()
    learner.loss(batch.to(learner.device)).backward()
    return {name: parameter.grad.clone() for name, parameter in learner.drafter.named_parameters()}


def relative_error(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


@pytest.mark.parametrize("kernel", [False, pytest.param(True, marks=pytest.mark.kernel)], ids=["torch", "kernel"])
@both_dtypes
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(3, 1, 64), (4, 2, 24), (1, 1, 128)])
def test_span_attention_and_its_gradients_equal_dense_attention(kernel, dtype, heads, kv_heads, dim):
    length, size, blocks = 150, 5, 55
    anchors = torch.linspace(0, length, blocks).long().repeat_interleave(size)
    own = length + torch.arange(blocks).repeat_interleave(size) * size
    spans = torch.stack(((anchors >= 20) * 20 + (anchors >= 131) * 111, anchors, own, own + size)).int().view(2, 2, -1)
    keys = torch.arange(length + blocks * size)
    seen = ((spans[:, 0, :, None] <= keys) & (keys < spans[:, 1, :, None])).any(0).to(DEVICE)
    shapes = (len(own), heads, dim), (len(keys), kv_heads, dim), (len(keys), kv_heads, dim)
    inputs = [noise(*shape, dtype=dtype, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    d_out = noise(len(own), heads * dim, dtype=dtype)

    got = span_attention(*inputs, spans.to(DEVICE), kernel)
    wanted = F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in exact), seen, enable_gqa=True)
    wanted = wanted[0].transpose(0, 1).flatten(1)
    pairs = zip(
        torch.autograd.grad(got, inputs, d_out), torch.autograd.grad(wanted, exact, d_out.double()), strict=True
    )
    for mine, theirs in ((got.detach(), wanted.detach()), *pairs):
        assert relative_error(mine, theirs) < ERROR[dtype]
        assert (mine - theirs).abs().max() < 4 * ERROR[dtype] * theirs.abs().max()


@pytest.mark.parametrize("gamma", [None, 2.0], ids=["dpace", "decay"])
@pytest.mark.parametrize("scales", [{}, {"output_multiplier": 0.7, "softcap": 3.0}], ids=["plain", "capped"])
def test_the_loss_and_its_gradient_equal_the_definition(pair, monkeypatch, gamma, scales):
    monkeypatch.setitem(loss_module._CHUNK_LOGITS, "cpu", 50)
    spec = replace(PairSpec.read(str(pair.target), str(pair.draft)).draft, **scales)
    head, hidden = noise(11, 8).cpu(), noise(3, 5, 8).cpu().requires_grad_()
    labels = torch.tensor([[1, 0, 3, 10, 4], [2, 2, NO_LABEL, NO_LABEL, NO_LABEL], [7, 0, 5, 5, NO_LABEL]])
    logits = hidden @ head.T * spec.output_multiplier
    logits = (logits / spec.softcap).tanh() * spec.softcap if spec.softcap else logits
    terms = []
    for block, own in zip(logits.log_softmax(-1), labels, strict=True):
        logs = [block[row, label] for row, label in enumerate(own) if label != NO_LABEL]
        reach = np.cumprod([(log.exp().item() + 1) / 2 for log in logs])
        terms += [(np.exp(-row / gamma) if gamma else reach[row:].sum(), -log) for row, log in enumerate(logs)]
    wanted = sum(float(weight) * entropy for weight, entropy in terms) / float(sum(weight for weight, _ in terms))

    got = BlockLoss(head, spec, gamma)(hidden, labels)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(value * 3, hidden) for value in (got, wanted)))


@pytest.mark.parametrize(("taps", "keys"), [((0, 1), {}), ((2, 0), {"is_causal": True, "attention_bias": False})])
def test_a_packed_batch_gives_each_sequence_what_it_gets_alone(pair, tmp_path, taps, keys):
    learner = learner_of(pair.target, tiny.write_drafter(tmp_path, pair.target, taps=taps, **keys))
    examples = examples_of([20, 9, 31])
    pack = Pack(examples, 64, 4)
    batch = pack.batch(pack.anchors)
    alone = []
    for example in examples:
        tokens, anchors = torch.tensor(example.tokens)[None], torch.tensor(example.anchors)[None]
        features = run_target(learner.target, tokens, taps)[1]
        alone.append(run_drafter(learner.drafter, learner.target, tokens, features, anchors, 4)[0, :, 1:])
    learner.fit_scales(batch, keep_function=True)
    assert learner.scales.unique().numel() > 1
    torch.testing.assert_close(learner.hidden(batch, learner.features(batch)), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_joined_sequences_are_one_context_to_the_drafter_and_not_to_the_target(pair):
    learner, examples = learner_of(pair.target, pair.draft), examples_of([20, 12])
    pack = Pack(examples, 32, 4, joined=True)
    batch = pack.batch(pack.anchors)
    features = torch.cat([run_target(learner.target, torch.tensor(e.tokens)[None], (0, 1))[1] for e in examples])
    wanted = run_drafter(learner.drafter, learner.target, batch.tokens[None], features, batch.anchors[None], 4)
    torch.testing.assert_close(learner.hidden(batch, learner.features(batch)), wanted[0, :, 1:], atol=1e-4, rtol=1e-4)


def test_one_compiled_graph_serves_all_layers_and_gives_the_same_gradients(pair, monkeypatch):
    graphs, real = [], torch.compile
    backend = torch._dynamo.lookup_backend("aot_eager")

    def counting(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f, **keys: real(f, backend=counting, fullgraph=True, **keys))
    torch.compiler.reset()
    plain, compiled = (learner_of(pair.target, pair.draft, Speedups(compile=on)) for on in (False, True))
    for batch in islice(Batches(examples_of([20, 9, 31]), 48, 8, 4, 0.5, seed=0).stream(), 3):
        torch.testing.assert_close(gradients(compiled, batch), gradients(plain, batch))
        compiled.drafts(batch, compiled.features(batch))
    assert len(graphs) == 3  # a layer, the final norm and the loss


@pytest.mark.gpu
def test_the_gpu_speedups_give_the_gradients_of_the_plain_forms(pair):
    device = torch.device("cuda", 0)
    plain = learner_of(pair.target, pair.draft, Speedups(), device=device)
    fast = learner_of(pair.target, pair.draft, Speedups(True, True, True), device=device)
    for batch in islice(Batches(examples_of([90, 9, 131, 40]), 256, 64, 4, 0.5, seed=0).stream(), 3):
        got, wanted = gradients(fast, batch), gradients(plain, batch)
        assert max(relative_error(got[name], wanted[name]) for name in wanted) < 1e-2


def test_bfloat16_keeps_float32_weights_and_nearly_the_same_gradients(pair):
    batch = next(Batches(examples_of([20, 9, 31]), 64, 32, 4, 0, seed=0).stream())
    wanted = gradients(learner_of(pair.target, pair.draft), batch)
    got = gradients(learner_of(pair.target, pair.draft, dtype=torch.bfloat16), batch)
    assert {gradient.dtype for gradient in got.values()} == {torch.float32}
    assert 0 < relative_error(*(torch.cat([g.flatten() for g in each.values()]) for each in (got, wanted))) < 0.3


def test_batched_muon_moves_each_matrix_as_torchs_own_does(pair):
    learner = learner_of(pair.target, pair.draft)
    drafter, optimizer = learner.drafter, Muon(learner.drafter, weight_decay=0.1)
    attention = drafter.layers[1].self_attn
    mine = [(attention.qkv_proj.weight, slice(32, 48)), (drafter.layers[0].mlp.gate_up_proj.weight, slice(40, 80))]
    mine.append((drafter.norm.weight, slice(None)))
    before = [weight.detach()[rows].clone() for weight, rows in mine]
    theirs = [torch.nn.Parameter(weight.clone()) for weight in before]
    muon = torch.optim.Muon(theirs[:2], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.Adam(theirs[2:], lr=0.01, betas=(0.9, 0.99))
    for number, batch in enumerate(islice(Batches(examples_of([40, 31]), 64, 32, 4, 0, seed=0).stream(), 3), 1):
        gradients(learner, batch)
        for twin, (weight, rows) in zip(theirs, mine, strict=True):
            twin.grad = weight.grad[rows].clone()
        optimizer.step(0.01, number), muon.step(), adam.step()
    for start, twin, (weight, rows) in zip(before, theirs, mine, strict=True):
        assert relative_error(weight.detach()[rows] - start, twin.detach() - start) < 0.05  # torch's is in bfloat16


def test_labels_are_greedy_answer_tokens_of_the_anchors_own_sequence():
    first = Example(0, np.arange(10, 19), np.array([0, 0, 1, 1, 1, 0, 1, 1, 1], bool))
    pack = Pack([first, Example(1, np.arange(20, 23), np.array([0, 1, 1], bool))], 14, 4)
    assert pack.anchors.tolist() == [2, 3, 6, 7, 10]
    assert pack.batch(pack.anchors).labels.tolist() == [
        [13, 14, -1],
        [14, -1, -1],
        [17, 18, -1],
        [18, -1, -1],
        [22, -1, -1],
    ]


def test_batches_have_one_shape_cover_the_data_and_can_start_anywhere():
    examples = [Example(n, np.full(6 + n, n + 1), np.arange(6 + n) >= 4) for n in range(20)]
    batches = Batches(examples, 40, 8, 4, 0.3, seed=5)
    run = list(islice(batches.stream(), 24))
    assert {(batch.tokens.shape, batch.labels.shape) for batch in run} == {((40,), (8, 3))}
    assert {int(token) for batch in run[:9] for token in batch.tokens} >= set(range(1, 21))
    assert all((batch.labels[:, 0] == batch.tokens[batch.anchors]).all() for batch in run)
    assert 0 < sum(not batch.starts.equal(batch.context_starts) for batch in run) < 16
    for got, wanted in zip(batches.stream(7, 3), run[7::3], strict=False):
        torch.testing.assert_close(vars(got), vars(wanted))
    assert not next(replace(batches, seed=6).stream()).tokens.equal(run[0].tokens)


def test_time_drives_the_schedule_and_the_first_step_does_not():
    budget, rates = Budget(None, 130, 0.1, TrainProgress()), {}
    for seconds in range(30, 131):
        budget.advance(seconds)
        rates[seconds] = budget.rate
    assert [rates[seconds] for seconds in (30, 35, 40, 85, 130)] == pytest.approx([0, 0.5, 1, 0.5, 0], abs=0.01)
    assert budget.progress == TrainProgress(101, 130, 1)
