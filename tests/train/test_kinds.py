"""Training a DFlash 2, and starting from each layout."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from dflash import OptionError, SamplingParams
from dflash.models.drafters.dflash2 import BlockConv
from dflash.train import loss as loss_module
from dflash.train import run, train
from dflash.train.batches import Batches
from dflash.train.dataset import Dataset
from dflash.train.learner import Learner
from dflash.train.loss import NO_LABEL
from tests.models.test_drafter import DFLASH2
from tests.models.test_speculators import KEPT, converted
from tests.support import tiny
from tests.support.dspark import W1, W2, in_layout, write_dspark
from tests.train.test_step import examples_of, learner_of

WEIGHTS, PARAMS = "model.safetensors", SamplingParams(max_tokens=24)
PROMPTS = tiny.random_prompts([13, 14] * 4, vocabulary=48, seed=3)
STILL = {"learning_rate": 1e-9, "steps": 1, "evaluations": 1}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The target's next token follows mostly from its last one. All runs share its answers."""
    folder = tmp_path_factory.mktemp("kinds")
    target = tiny.write_target(folder / "target", vocab_size=48, num_hidden_layers=2)
    tensors = {name: x / 24 if "o_proj" in name else x.clone() for name, x in load_file(target / WEIGHTS).items()}
    save_file(tensors, target / WEIGHTS, {"format": "pt"})
    tiny.write_letter_tokenizer(target, 48)
    texts = ["".join(chr(97 + token % 26) for token in ids) for ids in tiny.random_prompts([6] * 64, 48)]
    (folder / "prompts.txt").write_text("\n".join(texts))
    data = {"prompts": folder / "prompts.txt", "answers": folder / "answers", "raw": True, "max_tokens": 24}
    sizes = {"block_size": 6, "batch_tokens": 240, "batch_anchors": 48, "steps": 20, "evaluations": 1, "held_out": 12}
    return {"model": target, "device": "cpu", "log": None, **data, **sizes}


@pytest.fixture(scope="module")
def trained(options, tmp_path_factory):
    kinds = ("dflash", "dflash2")
    return [
        train(**options, out=tmp_path_factory.mktemp(kind), architecture=kind, learning_rate=0.02) for kind in kinds
    ]


def acceptance(engine, prompts=PROMPTS, params=PARAMS):
    emitted = [count for out in engine.generate(prompts, params) for count in out.emitted]
    return sum(emitted) / len(emitted)


def test_dflash2_beats_dflash_with_a_selector_and_convolutions_that_have_learned(options, trained):
    first, second = trained
    assert second.acceptance_length > 1.08 * first.acceptance_length
    engine = tiny.TinyPair(options["model"], second.drafter).engine(max_batch=16)
    whole, drafter = acceptance(engine), engine.pair.drafter
    drafter.candidate_selector.successor_codebook.zero_()
    assert whole > 1.05 * acceptance(engine)
    for conv in (module for module in drafter.modules() if isinstance(module, BlockConv)):
        assert min(conv.kernel_projection.weight.abs().mean(), conv.base_kernel[:, 1].abs().mean()) > 1e-3


def test_a_tiny_dspark_trains_to_an_acceptance_length_above_2(options, tmp_path):
    first = write_dspark(tmp_path / "first", options["model"], own={"markov_rank": 16})
    result = train(**options, init=first.draft, out=tmp_path / "out", learning_rate=3e-2)
    before, after = (acceptance(first.engine(draft=draft, max_batch=16)) for draft in (first.draft, result.drafter))
    assert before < 1.5 < 2 < after


def test_a_dflash_is_the_start_of_a_dflash2_that_drafts_as_it_does(options, trained, tmp_path):
    first = trained[0]
    second = train(**options | STILL, init=first.drafter, architecture="dflash2", selector_rank=8, out=tmp_path)
    assert second.acceptance_length == first.acceptance_length
    assert load_file(tmp_path / WEIGHTS)["candidate_selector.successor_codebook"].shape == (48, 8)
    assert "A DFlash 2 drafter" in (tmp_path / "README.md").read_text()


def write_kind(pair, folder, kind):
    if kind == "dflash2":
        return tiny.write_drafter(folder, pair.target, **DFLASH2)
    if kind == "reduced":
        return converted(pair, folder, KEPT, speculators_config={"proposal_methods": [{"speculative_tokens": 3}]}).draft
    return in_layout(write_dspark(folder, pair.target), folder, "speculators", KEPT).draft


@pytest.mark.parametrize("kind", ["dflash2", "reduced", "dspark"])
def test_init_keeps_its_layout_and_reports_what_the_engine_accepts(quick, pair, tmp_path, monkeypatch, kind):
    data, real, first = [], Dataset.of, write_kind(pair, tmp_path / "first", kind)
    monkeypatch.setattr(Dataset, "of", lambda *arguments: data.append(real(*arguments)) or data[0])
    result = train(**quick | {"block_size": 3, "steps": 3, "evaluations": 1, "held_out": 8}, init=first)
    prompts = [example.tokens[~example.learned].tolist() for example in data[0].held_out]
    engine = pair.engine(draft=result.drafter)
    assert engine.block_size == 3
    assert 1 < result.acceptance_length == pytest.approx(acceptance(engine, prompts, SamplingParams(max_tokens=16)))

    before, after = (load_file(folder / WEIGHTS) for folder in (first, result.drafter))
    assert before.keys() == after.keys()
    frozen = {name for name, tensor in after.items() if torch.equal(tensor, before[name].to(tensor.dtype))}
    own = {"embed_tokens.weight", "lm_head.weight", "d2t", "t2d"}
    spark = own | {W2, "confidence_head.proj.weight", "confidence_head.proj.bias"}
    assert frozen == {"dflash2": set(), "reduced": own, "dspark": spark}[kind]
    if kind == "reduced":
        assert tiny.read_config(result.drafter)["speculators_config"]["proposal_methods"] == [{"speculative_tokens": 2}]
    assert run._is_drafter(result.drafter)


@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_the_loss_and_its_gradients_equal_the_definition(pair, tmp_path, monkeypatch, kind):
    monkeypatch.setitem(loss_module._CHUNK_LOGITS, "cpu", 40)
    learner = learner_of(pair.target, write_kind(pair, tmp_path, kind))
    drafter, (batch,) = learner.drafter, islice(Batches(examples_of([20, 9]), 32, 12, 4, 0, seed=0).stream(), 1)
    hidden, terms, tokens = (
        learner.hidden(batch, learner.features(batch)),
        [],
        KEPT if kind == "dspark" else [*range(6)],
    )
    for rows, anchor, labels in zip(hidden, batch.tokens[batch.anchors].tolist(), batch.labels.tolist(), strict=True):
        entropies, losses = [], []
        for row, before, label in zip(rows, [anchor, *labels], labels, strict=False):
            if label == NO_LABEL or label not in tokens:
                break
            logits, choice = drafter.logits(learner.target, row[None])[0], 0
            if markov := drafter.markov_head:
                logits = logits + markov.get_parameter(W2.partition(".")[2]) @ drafter.get_parameter(W1)[before]
            elif label in (best := logits.topk(3).indices):
                own = drafter.candidate_selector
                fit = own.successor_codebook[best] @ (
                    own.predecessor_codebook[before] * (own.hidden_projection.weight @ row)
                )
                choice = F.cross_entropy(logits[best].detach() + fit, (best == label).float())
            entropies.append(F.cross_entropy(logits, torch.tensor(tokens.index(label))))
            losses.append(entropies[-1] + choice)
        reach = (((-torch.tensor([own.item() for own in entropies])).exp() + 1) / 2).cumprod(0)
        terms += [(reach[row:].sum(), loss) for row, loss in enumerate(losses)]
    wanted = sum(weight * loss for weight, loss in terms) / sum(weight for weight, _ in terms)
    got, weights = learner.loss(batch), [weight for weight in drafter.parameters() if weight.requires_grad]
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(value, weights) for value in (got, wanted)), atol=1e-4, rtol=1e-3)


def test_a_dflash2_resumes_to_the_same_bits_and_only_as_one(options, tmp_path, monkeypatch):
    given, step = options | {"steps": 3, "architecture": "dflash2", "checkpoint_seconds": 0}, Learner.step
    unbroken = train(**given, out=tmp_path / "unbroken").drafter
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", lambda self, batches, rate, n: step(self, batches, rate, n) if n < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(**given, out=tmp_path / "out")
    with pytest.raises(OptionError, match="architecture was 'dflash2' and is now 'dflash'"):
        train(**given | {"architecture": None}, out=tmp_path / "out", resume=True)
    resumed = train(**given, out=tmp_path / "out", resume=True).drafter
    assert (resumed / WEIGHTS).read_bytes() == (unbroken / WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        ("dflash2", {"architecture": "dflash"}, "is a DFlash 2, which architecture='dflash' would lose"),
        ("dflash2", {"selector_rank": 4}, "selector_rank is for a new selector"),
        ("dspark", {"architecture": "dflash2"}, "is a DSpark"),
        (None, {"architecture": "eagle"}, "architecture must be"),
        (None, {"init": "mtp"}, "mtp can be served, but not trained"),
    ],
)
def test_what_would_be_lost_is_refused_before_any_work(quick, pair, tmp_path, kind, given, cause):
    with pytest.raises(OptionError, match=cause):
        train(**quick, **{"init": kind and write_kind(pair, tmp_path / "first", kind)} | given)
    assert not quick["out"].exists()
