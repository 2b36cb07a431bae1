"""Loading is strict: a tensor is filled exactly once, and the error names the one that is not."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import CheckpointError, Engine, SamplingParams
from dflash.models.loading.checkpoint import stored_tensors
from tests.support import tiny
from tests.support.oracles import plain

INDEX = "model.safetensors.index.json"
TENSORS = [
    ("target", "model.layers.1.self_attn.k_proj.weight"),
    ("target", "model.layers.2.mlp.up_proj.weight"),
    ("target", "lm_head.weight"),
    ("draft", "fc.weight"),
    ("draft", "hidden_norm.weight"),
    ("draft", "layers.1.self_attn.v_proj.weight"),
]


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def edit_tensors(folder, changes):
    """A value of None deletes its tensor."""
    tensors = {name: tensor for name, tensor in (tensors_of(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def shard(folder, *parts):
    (folder / "model.safetensors").unlink()
    for number, part in enumerate(parts):
        save_file(part, folder / f"{number}.safetensors")
    weight_map = {name: f"{number}.safetensors" for number, part in enumerate(parts) for name in part}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def halves(folder):
    items = list(tensors_of(folder).items())
    return dict(items[::2]), dict(items[1::2])


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_every_tensor_arrives(spare, stored):
    files = [{n: t.to(stored) for n, t in tensors_of(folder).items()} for folder in (spare.target, spare.draft)]
    for folder, tensors in zip((spare.target, spare.draft), files, strict=True):
        edit_tensors(folder, tensors)
        shard(folder, *halves(folder))
    loaded = spare.engine().pair
    for module, tensors in zip((loaded.target, loaded.drafter), files, strict=True):
        torch.testing.assert_close(stored_tensors(module), tensors, atol=0, rtol=0, check_dtype=False)
        assert sum(p.numel() for p in module.parameters()) == sum(t.numel() for t in tensors.values())


@pytest.mark.parametrize(("role", "name"), TENSORS)
@pytest.mark.parametrize("damage", ["deleted", "renamed", "reshaped", "quantised", "duplicated"])
def test_a_damaged_tensor_is_named(spare, refusal, role, name, damage):
    folder = getattr(spare, role)
    tensor = tensors_of(folder)[name]
    changes, words = {
        "deleted": ({name: None}, f"lacks {name}"),
        "renamed": ({name: None, f"{name}s": tensor}, f"lacks {name}; it has no use for {name}s"),
        "reshaped": ({name: tensor[:1]}, f"{name} has the shape {list(tensor[:1].shape)}"),  # it would broadcast
        "quantised": ({name: tensor.to(torch.float8_e4m3fn)}, f"{name} is stored as F8_E4M3; quantised"),
        "duplicated": ({}, f"{name} in more than one file"),
    }[damage]
    edit_tensors(folder, changes)
    if damage == "duplicated":
        shard(folder, *(half | {name: tensor} for half in halves(folder)))
    assert words in refusal(role)


@pytest.mark.parametrize(
    ("role", "name", "words"),
    [
        ("target", "model.layers.0.self_attn.q_proj.bias", "no use for"),
        ("target", "model.layers.3.input_layernorm.weight", "no use for"),
        ("draft", "layers.0.attention_conv.base_kernel", "no use for"),
        ("draft", "lm_head.weight", "no use for"),
        ("draft", "embed_tokens.weight", "no use for"),
        ("draft", "d2t", "no use for"),
    ],
)
def test_an_added_tensor_is_named(spare, refusal, role, name, words):
    edit_tensors(getattr(spare, role), {name: torch.ones(6, 32)})
    assert name in refusal(role)
    assert words in refusal(role)


def test_stored_rope_frequencies_are_passed_over(pair, spare):
    edit_tensors(spare.target, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert spare.engine().generate([[1, 2]], SamplingParams(max_tokens=5))[0].token_ids == plain(pair.target, [1, 2], 5)


def test_a_tied_target_may_store_its_head_only_if_it_is_the_embedding(spare, refusal):
    tiny.edit_config(spare.target, tie_word_embeddings=True)
    assert "tie_word_embeddings is true, but lm_head.weight differs" in refusal("target")
    embedding = tensors_of(spare.target)["model.embed_tokens.weight"]
    edit_tensors(spare.target, {"lm_head.weight": embedding})
    assert torch.equal(spare.engine().pair.target.head_weight, embedding)


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize("keep", [0, 20, -10])
def test_a_file_cut_short(spare, refusal, role, keep):
    file = getattr(spare, role) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    assert "model.safetensors is damaged or cut short" in refusal(role)


def test_a_clone_without_git_lfs(spare, refusal):
    (spare.draft / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "git lfs pull" in refusal("draft")


def test_a_missing_shard_and_a_bad_index(spare, refusal):
    shard(spare.target, *halves(spare.target))
    (spare.target / "1.safetensors").unlink()
    assert "has no 1.safetensors" in refusal("target")
    for weight_map in ({}, None, {"a": "../draft/model.safetensors"}, {"a": 1}):
        tiny.edit_config(spare.target, INDEX, weight_map=weight_map)
        assert "weight_map" in refusal("target")


@pytest.mark.parametrize("role", ["target", "draft"])
def test_pickled_weights_are_refused(spare, refusal, role):
    folder = getattr(spare, role)
    torch.save(tensors_of(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "pickle" in refusal(role)


def test_places_that_hold_no_model(spare, tmp_path):
    for place, words in (
        (tmp_path / "absent", "no such folder"),
        ("./absent", "no such folder"),
        (spare.target / "config.json", "is a file"),
        (tmp_path, "has no config.json"),
        (tmp_path / ("x" * 300), "cannot be opened|no such folder"),
        (spare.draft, "is a drafter; pass it as draft"),
    ):
        with pytest.raises(CheckpointError, match=words):
            Engine(place, draft=None)
    with pytest.raises(CheckpointError, match="a drafter must be a DFlashDraftModel"):
        spare.engine(draft=spare.target)


def test_a_hub_id_that_does_not_download(monkeypatch):
    def unreachable(*_, **__):
        raise OSError("the network\nis down")

    monkeypatch.setattr("dflash.models.loading.hub.hf_hub_download", unreachable)
    with pytest.raises(CheckpointError, match=r"the target some/model is no folder.*config\.json: the network is down"):
        Engine("some/model", draft=None)
