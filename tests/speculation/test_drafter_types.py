"""A drafter in another type than its target's leaves the text as it is, and keeps its acceptance."""

import pytest
import torch

from dflash import OptionError, SamplingParams
from dflash.eval.doctor import diagnose
from dflash.models.quant.linear import QuantLinear
from dflash.ops.int8 import has_int8
from dflash.sampling.tree import Tree
from tests.support import tiny
from tests.support.oracles import solo, traces
from tests.support.ranks import results

PROMPTS, PARAMS = tiny.random_prompts([9, 17, 5, 12, 30, 3]), SamplingParams(max_tokens=30)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 4, "selector_top_k": 3}


def drafts_of(pair, **options):
    """Returns the completions, and the first step's drafts."""
    trees, chain = [], Tree.chain.__func__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tree, "chain", classmethod(lambda cls, tokens: trees.append(tokens) or chain(cls, tokens)))
        return pair.engine(**options).generate(PROMPTS * 4, PARAMS), trees[0]


def steps(completions):
    return sum(len(out.emitted) for out in completions)


@DEVICES
@pytest.mark.parametrize("speculation", ["chain", "tree"])
def test_an_fp8_drafter_gives_each_request_its_solo_acceptance(windowed_pair, device, speculation):
    options = {"speculation": speculation, "tree_size": 8 if speculation == "tree" else None, "device": device}
    stored = windowed_pair.engine(**options).generate(PROMPTS, PARAMS)
    done = windowed_pair.engine(max_batch=4, draft_quantization="fp8", **options).generate(PROMPTS, PARAMS)
    assert [out.token_ids for out in done] == [out.token_ids for out in stored]
    assert traces(done) == solo(windowed_pair, PROMPTS, PARAMS, draft_quantization="fp8", **options)
    assert steps(done) == pytest.approx(steps(stored), rel=0.1)


@pytest.mark.parametrize("kind", ["tied", "hybrid", "second"])
def test_the_fp8_copy_drafts_nearly_as_the_drafter_does_and_leaves_the_pair_alone(pair, hybrid_pair, tmp_path, kind):
    own = hybrid_pair
    if kind != "hybrid":
        target = tiny.write_target(tmp_path / "target", tie_word_embeddings=kind == "tied")
        keys = {"own": SECOND, "architectures": ["DFlash2DraftModel"]} if kind == "second" else {}
        own = tiny.TinyPair(target, tiny.write_drafter(tmp_path / "draft", target, **keys))
    (stored, drafts), (done, quantised) = (drafts_of(own, max_batch=24, draft_quantization=q) for q in (None, "fp8"))
    assert [out.token_ids for out in done] == [out.token_ids for out in stored]
    assert (quantised == drafts)[:, 1:].float().mean() > 0.7

    engine = own.engine(draft_quantization="fp8")
    proposer, loaded = engine.core.runner.step.proposer, (engine.pair.drafter, engine.pair.target)
    copies = [m for model in (proposer.drafter, proposer.target) for m in model.modules() if isinstance(m, QuantLinear)]
    assert sum(copy.weight.values.nbytes for copy in copies) == engine.core.config.proposer.extra_bytes
    assert isinstance(proposer.target.head, QuantLinear)
    assert not any(isinstance(module, QuantLinear) for model in loaded for module in model.modules())


def on_ranks(rank, pair):
    kinds = ("fp8", "int8") if has_int8(torch.device("cpu")) else ("fp8",)
    return [traces(pair.engine(tensor_parallel=2, draft_quantization=k).generate(PROMPTS, PARAMS)) for k in kinds]


def test_a_quantised_drafter_under_tensor_parallelism(pair):
    """Each rank scales its own part of a row, so the drafts are not those of one process."""
    (first, second), wanted = results(2, on_ranks, pair), pair.engine().generate(PROMPTS, PARAMS)
    assert first == second
    for answers in first:
        assert [tokens for tokens, _ in answers] == [out.token_ids for out in wanted]
        assert sum(len(emitted) for _, emitted in answers) == pytest.approx(steps(wanted), rel=0.1)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_the_doctor_examines_only_the_drafter_as_stored(pair, kind):
    with pytest.raises(OptionError, match="as it is stored"):
        diagnose(pair.engine(draft_quantization=kind), ["abc"])


@DEVICES
@pytest.mark.parametrize("speculation", ["chain", "tree"])
def test_beside_a_float16_target_the_drafter_runs_in_bfloat16(pair, device, speculation):
    """Its first GEMM is scaled up until float16 overflows, which the norm after it takes out again."""
    wanted = pair.engine(speculation=speculation).generate(PROMPTS, PARAMS)
    engine = pair.engine(device=device, dtype="float16", speculation=speculation)
    engine.pair.drafter.fc.weight *= 2.0**17
    done = engine.generate(PROMPTS, PARAMS)
    assert (engine.pair.dtype, [out.nonfinite_drafts for out in done]) == (torch.float16, [0] * 6)
    assert steps(done) == pytest.approx(steps(wanted), rel=0.15)


def test_the_doctor_does_not_blame_the_engine_in_float16(pair):
    diagnosis = diagnose(pair.engine(dtype="float16"), ["abc", "fedcab"], PARAMS)
    assert {finding.name: finding.cause for finding in diagnosis.findings}["rescoring"] is None
