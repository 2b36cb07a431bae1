"""Whole quantised models on the kernels and in graphs, with random weights of narrowed published shapes."""

import pytest
import torch

from dflash import Engine, SamplingParams
from dflash.bench import shapes
from dflash.config import EngineOptions
from dflash.models.pair import PairSpec
from dflash.models.views import run_target
from tests.support.oracles import traces
from tests.support.tiny import random_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("quantization", shapes.FORMATS)]
PROMPTS, PARAMS = random_prompts([5, 300, 1100], 4096), SamplingParams(24, ignore_eos=True)


def narrow(monkeypatch, name, quantization):
    target, draft = shapes.shape_configs(name)
    target |= {"num_hidden_layers": 2, "full_attention_interval": 2} | ({"num_experts": 8} if "a3b" in name else {})
    draft |= {"num_hidden_layers": 1, "layer_types": draft.get("layer_types", [])[:1] or None}
    draft["dflash_config"] = draft["dflash_config"] | {"mask_token_id": 5, "target_layer_ids": [0]}
    widths = {"hidden_size": 1024, "intermediate_size": 1536, "vocab_size": 4096, "tie_word_embeddings": False}
    monkeypatch.setitem(shapes._SHAPES, "narrow", (target, draft, widths))
    return shapes.shape_spec("narrow", quantization=quantization).build(torch.bfloat16, torch.device("cuda", 0))


@pytest.mark.parametrize("name", ["qwen3-4b", "qwen3.6-35b-a3b"])
def test_the_kernels_give_the_states_of_the_torch_forms_and_run_in_graphs(monkeypatch, name, quantization):
    pair = narrow(monkeypatch, name, quantization)
    for prompt in PROMPTS:
        tokens = torch.tensor([prompt], device=pair.device)
        with torch.no_grad():
            got = run_target(pair.target, tokens)[0].float()
        with torch.enable_grad():
            wanted = run_target(pair.target, tokens)[0].float()
        # Once two runs differ in a last bit, they round their activations to FP8 differently.
        assert (got - wanted).norm() < (0.1 if quantization == "fp8" else 0.03) * wanted.norm()
    with Engine.from_options(EngineOptions(speculation="chain", max_seq_len=1200), pair) as engine:
        assert [out.finish_reason for out in engine.generate(PROMPTS, PARAMS)] == ["length"] * 3


def test_deterministic_holds_with_the_embedding_on_the_host(monkeypatch, quantization):
    monkeypatch.setattr(PairSpec, "is_crowded", lambda *_: True)
    pair, found = narrow(monkeypatch, "qwen3-4b", quantization), []
    assert pair.target.embed_tokens.weight.is_pinned()
    for batch, chunk in ((1, 2048), (3, 100)):
        options = EngineOptions(deterministic=True, max_batch=batch, max_prefill_tokens=chunk, max_seq_len=1200)
        with Engine.from_options(options, pair) as engine:
            found.append(traces(engine.generate(PROMPTS, PARAMS)))
    assert found[0] == found[1]
