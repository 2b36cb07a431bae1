"""Checkpoints as public trainers and versions of `transformers` save them load as the same model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import CheckpointError, SamplingParams
from dflash.models.pair import PairSpec
from dflash.models.views import run_drafter, run_target
from dflash.train import train
from tests.support import families, tiny
from tests.support.oracles import traces

(PROMPT,) = tiny.random_prompts([30])
FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PARTIAL = {"partial_rotary_factor": 0.25}


def draft_logits(pair):
    """Returns those of one block near the prompt's end, which is further from its start than any window."""
    loaded = PairSpec.read(str(pair.target), str(pair.draft)).build(torch.float32, torch.device("cpu"))
    target, drafter, tokens = loaded.target, loaded.drafter, torch.tensor([PROMPT])
    _, features = run_target(target, tokens, drafter.spec.taps)
    return drafter.logits(target, run_drafter(drafter, target, tokens, features, torch.tensor([[25]]), 4)[0, 0])


def run(pair):
    return traces(pair.engine().generate([PROMPT], SamplingParams(max_tokens=20)))


def rename(folder, new_name):
    tensors = {new_name(name): tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        ({"architectures": ["Qwen3DFlashDraftModel"]}, {}),
        ({"architectures": ["QwenDFlashDraftModel"]}, {}),
        ({"own": {"projector_type": None}}, {}),
        ({"own": {"projector_type": "dflash"}}, {}),
        (PARTIAL, {}),
        ({"rope_parameters": PARTIAL | {"rope_type": "default"}}, {}),
        ({"rope_scaling": YARN | PARTIAL}, {"rope_scaling": YARN}),
        (
            {"own": {"use_swa": True, "swa_window_size": 8}, "layer_types": [FULL] * 2, "sliding_window": 3},
            WINDOW | {"layer_types": [SLIDING] * 2, "is_causal": False},
        ),
        (
            {"own": {"use_swa": True, "causal": True}, "sliding_window": 8, "max_window_layers": 1},
            WINDOW | {"layer_types": [SLIDING] * 2},
        ),
        (
            {"own": {"use_swa": True, "swa_window_size": 8}, "layer_types": [SLIDING, FULL]},
            WINDOW | {"layer_types": [SLIDING, FULL]},
        ),
        ({"own": {"use_swa": False, "swa_window_size": 8}, "layer_types": [FULL] * 2}, {}),
    ],
    ids=str,
)
def test_a_drafters_config_is_read_as_its_trainer_meant(pair, tmp_path, saved, meant):
    first, second = (
        tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path / name, pair.target, **keys))
        for name, keys in (("saved", saved), ("meant", meant))
    )
    assert torch.equal(draft_logits(first), draft_logits(second))
    assert torch.equal(draft_logits(first), draft_logits(pair)) == (not meant)
    assert run(first) == run(second)


@pytest.mark.parametrize(
    "compiled", [lambda name: f"_orig_mod.{name}", lambda name: name.replace(".self_attn.", "._orig_mod.self_attn.")]
)
def test_models_that_were_saved_compiled(pair, spare, compiled):
    rename(spare.target, compiled)
    rename(spare.draft, compiled)
    assert run(spare) == run(pair)


def test_one_tensor_under_two_names_is_refused(spare):
    rename(spare.draft, lambda name: "_orig_mod.norm.weight" if name == "hidden_norm.weight" else name)
    with pytest.raises(CheckpointError, match=r"as _orig_mod\.norm\.weight and as norm\.weight"):
        spare.engine()


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_vision_tower_inside_the_language_model(tmp_path, repeats):
    pair = families.write_pair(tmp_path, "qwen3_5")
    before = run(pair)
    rename(
        pair.target,
        lambda name: name.replace("language_model.", "language_model." * repeats).replace(
            "model.visual.", "model.language_model.visual."
        ),
    )
    assert run(pair) == before


def test_codebooks_that_were_saved_as_embeddings(pair, tmp_path):
    own = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 5, "selector_top_k": 3}
    second = tiny.TinyPair(
        pair.target, tiny.write_drafter(tmp_path, pair.target, own=own, architectures=["DFlash2DraftModel"])
    )
    before = run(second)
    rename(tmp_path, lambda name: name.replace("_codebook", "_codebook.weight"))
    assert run(second) == before


def test_a_drafter_that_is_adapted_is_saved_without_its_trainers_quirks(spare, tmp_path):
    tiny.edit_config(spare.draft, architectures=["QwenDFlashDraftModel"], **PARTIAL)
    (prompts := tmp_path / "prompts.txt").write_text("abcdef\nfedcba\n")
    sizes = {"max_tokens": 12, "batch_tokens": 64, "batch_anchors": 8, "steps": 1, "held_out": 0}
    done = train(
        prompts=prompts, out=tmp_path / "out", model=spare.target, init=spare.draft, device="cpu", log=None, **sizes
    )
    config = tiny.read_config(done.drafter)
    assert (config["architectures"], config.get("partial_rotary_factor")) == (["DFlashDraftModel"], None)
