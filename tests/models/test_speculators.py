"""A drafter in the `speculators` layout drafts as the same body does in the z-lab layout."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import CheckpointError, SamplingParams
from tests.models.test_trainers import draft_logits
from tests.support import tiny
from tests.support.oracles import plain, traces
from tests.support.reference_drafter import reference_draft_logits

PROMPTS, PARAMS = tiny.random_prompts([13, 30, 4]), SamplingParams(max_tokens=30)
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}
KEPT = [1, 3, 4]


def converted(pair, folder, kept=None, tensors=None, **keys):
    """Its head and embedding are copies of the target's. A tensor given as None is left out."""
    body, target = tiny.read_config(pair.draft), load_file(pair.target / "model.safetensors")
    own = body.pop("dflash_config")
    config = {
        "architectures": body.pop("architectures"),
        "speculators_model_type": "dflash",
        "block_size": body.pop("block_size"),
        "mask_token_id": own["mask_token_id"],
        "aux_hidden_state_layer_ids": [tap + 1 for tap in own["target_layer_ids"]],
        "draft_vocab_size": len(kept or range(6)),
        "transformer_layer_config": body,
    }
    weights = load_file(pair.draft / "model.safetensors")
    weights["embed_tokens.weight"] = target["model.embed_tokens.weight"]
    weights["lm_head.weight"] = target["lm_head.weight"][kept or slice(None)]
    if kept:
        weights["d2t"] = torch.tensor([token - row for row, token in enumerate(kept)])
        weights["t2d"] = torch.tensor([token in kept for token in range(6)])
    folder.mkdir(exist_ok=True)
    weights = {name: tensor for name, tensor in (weights | (tensors or {})).items() if tensor is not None}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | keys))
    return tiny.TinyPair(pair.target, folder)


def run(pair):
    return traces(pair.engine().generate(PROMPTS, PARAMS))


@pytest.mark.parametrize(
    "tensors", [{}, {"embed_tokens.weight": None}, {"d2t": torch.zeros(6).long(), "t2d": torch.ones(6).bool()}]
)
def test_a_conversion_changes_nothing(pair, tmp_path, tensors):
    assert run(converted(pair, tmp_path, tensors=tensors)) == run(pair)


@pytest.mark.parametrize("name", ["lm_head.weight", "embed_tokens.weight"])
def test_its_own_head_and_embedding_are_the_ones_used(pair, tmp_path, name):
    other = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
    for (tokens, emitted), (same, before) in zip(
        run(converted(pair, tmp_path, None, {name: other})), run(pair), strict=True
    ):
        assert tokens == same
        assert emitted != before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reduced_vocabulary_drafts_the_best_kept_token(pair, tmp_path, device):
    (out,) = converted(pair, tmp_path, KEPT).engine(device=device).generate(PROMPTS[:1], SamplingParams(max_tokens=60))
    tokens, done = plain(pair.target, PROMPTS[0], 64), 1
    assert out.token_ids == tokens[:60]
    assert max(out.emitted) > 1
    for count in out.emitted[:-1]:
        drafts = [KEPT[row] for row in reference_draft_logits(pair, PROMPTS[0] + tokens[:done])[:, KEPT].argmax(-1)]
        assert count == 1 + [*(a == b for a, b in zip(drafts, tokens[done:], strict=False)), False].index(False)
        done += count


@pytest.mark.parametrize(("keys", "zlab"), [({}, {}), ({"sliding_window_non_causal": True}, {"is_causal": False})])
def test_sliding_layers_are_causal_unless_said(pair, tmp_path, keys, zlab):
    def windowed(name, **more):
        return tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path / name, pair.target, **MIXED, **more))

    assert run(converted(windowed("body"), tmp_path / "converted", **keys)) == run(windowed("zlab", **zlab))


@pytest.mark.parametrize("switch", [..., False])
def test_layer_types_alone_turn_the_window_on(windowed_pair, tmp_path, switch):
    drafts = converted(windowed_pair, tmp_path / "converted")
    body = tiny.read_config(drafts.draft)["transformer_layer_config"] | {"model_type": "llama"}
    del body["use_sliding_window"]
    tiny.edit_config(
        drafts.draft, transformer_layer_config=body | ({} if switch is ... else {"use_sliding_window": switch})
    )
    torch.testing.assert_close(draft_logits(drafts), draft_logits(windowed_pair), atol=0, rtol=0)
    assert run(drafts) == run(windowed_pair)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tensors": {"lm_head.weight": None}}, "lacks lm_head.weight"),
        ({"tensors": {"d2t": None}}, "lacks d2t"),
        ({"tensors": {"d2t": torch.tensor(KEPT)}}, "d2t must hold offsets"),
        ({"tensors": {"d2t": torch.tensor([0, 2, 2])}}, "d2t must hold offsets"),
        ({"tensors": {"d2t": torch.tensor([-1, 2, 2])}}, "d2t must hold offsets"),
        ({"draft_vocab_size": 4}, "shape"),
        ({"draft_vocab_size": 7}, "draft_vocab_size"),
        ({"aux_hidden_state_layer_ids": [0, 1]}, "aux_hidden_state_layer_ids"),
        ({"aux_hidden_state_layer_ids": None}, "cannot be guessed"),
        ({"speculators_model_type": "eagle3"}, "eagle3"),
        ({"sample_from_anchor": 1}, "sample_from_anchor"),
        ({"target_hidden_size": 64}, "target_hidden_size"),
        ({"transformer_layer_config": []}, "transformer_layer_config"),
    ],
)
def test_what_does_not_fit_is_named(pair, tmp_path, change, cause):
    with pytest.raises(CheckpointError, match=cause):
        converted(pair, tmp_path, KEPT, **change).engine()
