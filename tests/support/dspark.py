"""Tiny DSpark drafters in their three layouts, and their formulas straight from the files."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.reference_drafter import reference_draft_logits

RANK = 4
W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_HEADS = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}


def write_dspark(folder, target, own=None, **keys):
    """In SpecForge's layout. `own` and `keys` are as for `write_drafter`."""
    own = _HEADS | {"projector_type": "dspark", "attention_mode": "gqa", "markov_head_type": "vanilla"} | (own or {})
    tiny.write_drafter(folder, target, own=own, **{"architectures": ["DSparkDraftModel"], "block_size": 3} | keys)
    config, generator = tiny.read_config(folder), torch.Generator().manual_seed(5)
    shapes = {"confidence_head.proj.weight": (1, config["hidden_size"] + own["markov_rank"])}
    shapes["confidence_head.proj.bias"] = (1,)
    if own["markov_rank"]:
        shapes |= dict.fromkeys((W1, W2), (config["vocab_size"], own["markov_rank"]))
    heads = {name: 0.7 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(load_file(folder / "model.safetensors") | heads, folder / "model.safetensors")
    return tiny.TinyPair(target, folder)


def in_layout(pair, folder, layout, kept=None):
    """The same drafter as "deepspec" or "speculators" saves it, with only the `kept` tokens in its head."""
    body, target = tiny.read_config(pair.draft), load_file(pair.target / "model.safetensors")
    own = {key: value for key, value in body.pop("dflash_config").items() if key != "projector_type"}
    weights = load_file(pair.draft / "model.safetensors")
    weights |= {"embed_tokens.weight": target["model.embed_tokens.weight"], "lm_head.weight": target["lm_head.weight"]}
    config = body | own | {"architectures": ["Qwen3DSparkModel"]}
    if layout == "speculators":
        config = own | {key: body.pop(key) for key in ("architectures", "block_size")}
        config["aux_hidden_state_layer_ids"] = [tap + 1 for tap in config.pop("target_layer_ids")]
        config |= {"speculators_model_type": "dspark", "transformer_layer_config": body}
    if kept:
        config["draft_vocab_size"] = len(kept)
        weights |= {name: weights[name][kept] for name in ("lm_head.weight", W2)}
        weights["d2t"] = torch.tensor([token - row for row, token in enumerate(kept)])
        weights["t2d"] = torch.tensor([token in kept for token in range(body["vocab_size"])])
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tiny.TinyPair(pair.target, folder)


def reference_logits(pair, tokens, drafts):
    """For a drafter from `write_dspark`: the logits `[drafts, vocabulary]` of each draft, given those before it."""
    shifted = tiny.read_config(pair.draft)["dflash_config"].get("sample_from_anchor", True)
    logits = reference_draft_logits(pair, tokens, first_row=0 if shifted else 1)
    weights = load_file(pair.draft / "model.safetensors")
    return logits + weights[W1][[tokens[-1], *drafts[:-1]]] @ weights[W2].T if W1 in weights else logits
