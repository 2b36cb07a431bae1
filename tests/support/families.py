"""Tiny random targets with recurrent layers or experts, in the published layouts. `transformers` builds them."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny

KINDS = ("qwen3_5", "qwen3_5_text", "qwen3_moe", "qwen3_5_moe")
_COMMON = {
    "vocab_size": 6,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_OWN = {
    "qwen3_5": _HYBRID | {"intermediate_size": 48},
    "qwen3_5_moe": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": _EXPERTS | {"intermediate_size": 48, "norm_topk_prob": True, "rope_theta": 100.0},
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}


def write_family(folder, kind, seed=7, each_expert=None, **keys):
    """`keys` go to the text model's config. As published, only Qwen3 has a tensor for each expert."""
    hybrid, text = "3_5" in kind, _COMMON | _OWN[kind.removesuffix("_text")] | keys
    if hybrid and "layer_types" not in keys:
        text["layer_types"] = (_HYBRID["layer_types"] * text["num_hidden_layers"])[: text["num_hidden_layers"]]
    config, loader = text, AutoModelForCausalLM
    if hybrid and not kind.endswith("_text"):
        vision = _VISION | {"num_position_embeddings": 4, "out_hidden_size": text["hidden_size"]}
        config = {"text_config": text | {"model_type": f"{kind}_text"}, "vision_config": vision}
        config["tie_word_embeddings"], loader = text["tie_word_embeddings"], AutoModelForImageTextToText
    model = loader.from_config(AutoConfig.for_model(kind, **json.loads(json.dumps(config))))
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _randomise(name, weight.shape, hybrid, generator) for name, weight in model.named_parameters()}
    if not hybrid if each_expert is None else each_expert:
        tensors = dict(entry for name, tensor in tensors.items() for entry in _unstacked(name, tensor))
    if "text_config" in config:
        tensors["mtp.fc.weight"] = torch.ones(2, 2)
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})
    named = {"architectures": [type(model).__name__], "model_type": kind}
    (Path(folder) / "config.json").write_text(json.dumps(named | config))
    return Path(folder)


def _randomise(name, shape, hybrid, generator):
    if name.endswith("A_log"):  # the heads forget over about 10 to 100 tokens
        return torch.linspace(-4.5, -2.5, shape[0]) + 0.1 * torch.randn(shape, generator=generator)
    if len(shape) > 2:
        return 1.5 * torch.randn(shape, generator=generator) / shape[-1] ** 0.5
    weight = tiny.randomise(name, shape, generator)
    if "in_proj_b" in name:  # rates far from 0 and 1, so that a row neither erases the state nor leaves it alone
        return weight / 2
    return weight - 1 if hybrid and "norm" in name and "linear_attn" not in name else weight


def _unstacked(name, tensor):
    stem, stacked, kind = name.rpartition(".experts.")
    if not stacked:
        return [(name, tensor)]
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    return [
        (f"{stem}.experts.{number}.{part}.weight", rows.clone())
        for number, expert in enumerate(tensor)
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
    ]


def write_pair(folder, kind, **keys):
    """A target of this kind with the letter tokenizer, and a random drafter with block 4."""
    target = write_family(Path(folder) / "target", kind, **keys)
    config = tiny.read_config(target)
    text = config.get("text_config", config)
    tiny.write_letter_tokenizer(target, text["vocab_size"])
    geometry = Path(folder) / "geometry"  # `write_drafter` reads its target's sizes from the top level
    geometry.mkdir()
    (geometry / "config.json").write_text(json.dumps(text))
    return tiny.TinyPair(target, tiny.write_drafter(Path(folder) / "draft", geometry))
