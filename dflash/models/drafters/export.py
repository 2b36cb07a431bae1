"""Writes a drafter. A new one has the z-lab layout, which the authors' package, vLLM and SGLang read."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from dflash.files import write_atomically
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.spec import ARCHITECTURE
from dflash.models.loading.checkpoint import stored_tensors
from dflash.models.spec import ModelSpec

FILES = ("model.safetensors", "README.md", "config.json")


def drafter_config(
    target: ModelSpec,
    *,
    layers: int,
    intermediate_size: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    rope_theta: float,
    block_size: int,
    taps: Sequence[int],
    mask_token_id: int,
) -> dict[str, Any]:
    """The block size and the rope base each stand in both of the places where readers look for them."""
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3",
        "block_size": block_size,
        "dflash_config": {"block_size": block_size, "mask_token_id": mask_token_id, "target_layer_ids": list(taps)},
        "num_target_layers": target.layers,
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.eps,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "layer_types": ["full_attention"] * layers,
        "max_window_layers": layers,
        "sliding_window": None,
        "use_sliding_window": False,
        "max_position_embeddings": target.max_positions,
        "rope_theta": rope_theta,
        "rope_parameters": {"rope_theta": rope_theta, "rope_type": "default"},
        "tie_word_embeddings": False,
        "use_cache": True,
    }


def save_drafter(drafter: Drafter, config: dict[str, Any], card: str, folder: Path) -> None:
    """In bfloat16. The config goes first and comes back last, so a folder that has one holds a whole drafter."""
    tensors = {
        name: tensor.to("cpu", torch.bfloat16 if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in stored_tensors(drafter).items()
    }
    text = json.dumps(config | {"dtype": "bfloat16"}, indent=2, sort_keys=True) + "\n"
    contents: tuple[bytes | str, ...] = save(tensors, {"format": "pt"}), card, text
    (folder / FILES[-1]).unlink(missing_ok=True)
    for name, content in zip(FILES, contents, strict=True):
        write_atomically(folder / name, content)
