"""DSpark in its three layouts, against its formulas."""

import pytest
import torch
from safetensors.torch import load_file

from dflash import CheckpointError, SamplingParams
from dflash.eval.doctor import diagnose
from dflash.models.drafters import dspark
from dflash.models.pair import PairSpec
from dflash.models.views import run_drafter, run_target
from tests.support import tiny
from tests.support.dspark import W1, W2, in_layout, reference_logits, write_dspark
from tests.support.hazards import assert_like_solo_runs
from tests.support.oracles import plain, traces
from tests.support.reference_drafter import reference_draft_logits

(PROMPT,), PARAMS = tiny.random_prompts([11]), SamplingParams(max_tokens=12)
KEPT = [1, 3, 4]
KINDS = {
    "shifted": {},
    "not shifted": {"own": {"sample_from_anchor": False}},
    "reads the embedding": {"taps": (-1, 1)},
}


@pytest.fixture(scope="module")
def spark(pair, tmp_path_factory):
    return write_dspark(tmp_path_factory.mktemp("dspark"), pair.target)


def recorded(pair, monkeypatch):
    """Returns the completion, and the logits from which each step's drafts were taken."""
    seen, sample = [], dspark.sample
    with monkeypatch.context() as patch:
        patch.setattr(dspark, "sample", lambda logits, draw: seen.append(logits[0]) or sample(logits, draw))
        (out,) = pair.engine(max_batch=1, max_prefill_tokens=5).generate([PROMPT], PARAMS)
    return out, torch.stack(seen).unflatten(0, (-1, out.drafted[0]))[: len(out.emitted)]


def texts_of(out):
    return [PROMPT + out.token_ids[: 1 + sum(out.emitted[:step])] for step in range(len(out.emitted))]


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_equal_the_formulas(pair, tmp_path, monkeypatch, kind):
    own = write_dspark(tmp_path, pair.target, **KINDS[kind])
    out, steps = recorded(own, monkeypatch)
    assert out.token_ids == plain(pair.target, PROMPT, 12)
    assert set(out.drafted) == {2 if kind == "not shifted" else 3}
    for text, logits in zip(texts_of(out), steps, strict=True):
        torch.testing.assert_close(logits, reference_logits(own, text, logits.argmax(-1).tolist()), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("layout", "kept"), [("deepspec", None), ("speculators", None), ("speculators", KEPT)])
def test_the_other_layouts_hold_the_same_drafter(spark, tmp_path, monkeypatch, layout, kept):
    out, steps = recorded(in_layout(spark, tmp_path, layout, kept), monkeypatch)
    tokens = torch.tensor(kept or range(6))
    for text, logits in zip(texts_of(out), steps, strict=True):
        wanted = reference_logits(spark, text, tokens[logits.argmax(-1)].tolist())[:, tokens]
        torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=0)


def test_without_a_markov_head_it_is_a_shifted_dflash(pair, tmp_path):
    body = write_dspark(tmp_path / "body", pair.target, own={"markov_rank": 0})
    shifted = tiny.write_drafter(tmp_path / "shifted", pair.target, block_size=3, own={"sample_from_anchor": True})
    drafts = in_layout(body, tmp_path / "deepspec", "deepspec").draft, shifted
    first, second = (pair.engine(draft=draft).generate([PROMPT], SamplingParams(max_tokens=24)) for draft in drafts)
    (out,), truth = first, PROMPT + plain(pair.target, PROMPT, 28)
    assert traces(first) == traces(second)
    assert max(out.emitted) > 1
    for text, count in zip(texts_of(out), out.emitted[:-1], strict=False):
        hits = reference_logits(body, text, []).argmax(-1) == torch.tensor(truth[len(text) : len(text) + 3])
        assert count == 1 + hits.cumprod(0).sum()


@pytest.mark.parametrize("kept", [None, KEPT])
def test_a_trees_edges_are_the_log_probabilities_after_each_parent(spark, tmp_path, kept):
    """They are exact where the candidates are the whole vocabulary."""
    own = in_layout(spark, tmp_path, "speculators", kept)
    loaded = PairSpec.read(str(own.target), str(own.draft)).build(torch.float32, torch.device("cpu"))
    target, drafter, text = loaded.target, loaded.drafter, torch.tensor([PROMPT])
    hidden = run_drafter(drafter, target, text, run_target(target, text, (0, 1))[1], torch.tensor([[10]]), 4)
    (edges,), (tokens,) = drafter.candidates(target, hidden[0, 0], text[:, -1])
    weights, parents = load_file(spark.draft / "model.safetensors"), text[0, -1:].expand(tokens.shape[1])
    for logits, scores, children in zip(reference_draft_logits(spark, PROMPT, first_row=0), edges, tokens, strict=True):
        assert sorted(children.tolist()) == (kept or [*range(6)])
        wanted = (logits + weights[W1][parents] @ weights[W2].T)[:, children].log_softmax(-1)
        torch.testing.assert_close(scores, wanted, atol=2e-4, rtol=0)
        parents = children


def test_a_large_batch_is_drafted_in_groups(spark, monkeypatch):
    prompts = tiny.random_prompts([5, 9, 3])
    engines = [spark.engine(), spark.engine(speculation="tree", tree_size=8)]
    wanted = [traces(engine.generate(prompts, PARAMS)) for engine in engines]
    monkeypatch.setattr("dflash.models.drafters.dflash.HEAD_ROWS", 8)
    assert [traces(engine.generate(prompts, PARAMS)) for engine in engines] == wanted


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("hybrid", "options"),
    [(False, {"draft_quantization": "fp8"}), (True, {"speculation": "tree", "tree_size": 8})],
    ids=["dense fp8 chain", "hybrid tree"],
)
def test_each_request_is_as_it_is_alone(spark, hybrid_pair, device, hybrid, options):
    own = tiny.TinyPair(hybrid_pair.target, spark.draft) if hybrid else spark
    assert_like_solo_runs(own, device=device, **options)


@pytest.mark.parametrize("speculation", ["chain", "tree"])
def test_logits_that_are_not_finite_are_counted(spark, speculation):
    engine = spark.engine(speculation=speculation)
    engine.pair.drafter.markov_head.markov_w1.weight[:, 0] = torch.nan
    (out,) = engine.generate([PROMPT], PARAMS)
    assert (out.token_ids, out.nonfinite_drafts) == (plain(spark.target, PROMPT, 12), len(out.emitted))


def test_the_doctor_replays_every_step(spark):
    findings = diagnose(spark.engine(), ["abcdeffedcba", "beef"], PARAMS, reference=["beef"]).findings
    assert "; 0 of " in next(finding.evidence for finding in findings if finding.name == "rescoring")
    assert not any(finding.cause == "engine" for finding in findings)


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"markov_head_type": "rnn"}, "markov_head_type in config.json is 'rnn'"),
        ({"attention_mode": "mla"}, "attention_mode"),
        ({"markov_rank": None}, "markov_rank in config.json is missing"),
        ({"markov_rank": 5}, "has the shape"),
        ({"markov_rank": 0}, "no use for markov_head"),
        ({"enable_confidence_head": False}, "no use for confidence_head"),
        ({"confidence_head_with_markov": False}, "confidence_head.proj.weight has the shape"),
        ({"output_multiplier": 2}, "output_multiplier"),
        ({"block_size": 64}, "from 1 to 63"),
        ({"target_layer_ids": [-2, 0]}, "target_layer_ids"),
    ],
    ids=str,
)
def test_what_does_not_fit_is_named(pair, tmp_path, own, cause):
    broken = write_dspark(tmp_path, pair.target)
    tiny.edit_config(tmp_path, dflash_config=tiny.read_config(tmp_path)["dflash_config"] | own)
    with pytest.raises(CheckpointError, match=cause):
        broken.engine()
