"""Tiny Qwen3.5 targets with an MTP head, and that head as `transformers` computes its layer."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from tests.support import families, tiny
from tests.support.oracles import plain_model

_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def write_mtp_pair(folder, kind="qwen3_5", **keys):
    """As published, the head has a tensor for each expert, whatever the target has."""
    target = families.write_family(folder, kind, mtp_num_hidden_layers=1, **keys)
    config = tiny.read_config(target)
    config = config.get("text_config", config)
    tiny.write_letter_tokenizer(target, config["vocab_size"])
    tensors, hidden = load_file(target / "model.safetensors"), config["hidden_size"]
    shapes = {f"{name}.weight": (hidden,) for name in _NORMS} | {"fc.weight": (hidden, 2 * hidden)}
    shapes |= {
        f"layers.0.{name.partition('.layers.1.')[2]}": x.shape for name, x in tensors.items() if ".layers.1." in name
    }
    generator = torch.Generator().manual_seed(3)
    for name, shape in shapes.items():
        tensors |= families._unstacked(f"mtp.{name}", families._randomise(name, shape, True, generator))
    save_file({name: x.clone() for name, x in tensors.items()}, target / "model.safetensors", {"format": "pt"})
    return tiny.TinyPair(target, "mtp")


@cache
def _head(target):
    """Returns the head's tensors, and a text model that is its layer and its last norm."""
    own = {name[4:]: x for name, x in load_file(target / "model.safetensors").items() if name.startswith("mtp.")}
    config = copy.deepcopy(plain_model(target).config.get_text_config())
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    model, experts = AutoModel.from_config(config).float().eval().requires_grad_(False), "layers.0.mlp.experts"
    for name, parameter in model.named_parameters():
        if name.startswith(experts):
            parts = name.rpartition(".")[2].split("_")[:-1]
            for number, matrix in enumerate(parameter):
                matrix.copy_(torch.cat([own[f"{experts}.{number}.{part}_proj.weight"] for part in parts]))
        elif "embed_tokens" not in name:
            parameter.copy_(own[name])
    return own, model


def reference_logits(target, tokens, drafts):
    """Returns `[len(drafts) + 1, vocabulary]`: the head's logits after the last of `tokens`, and after each draft."""
    (weights, layer), model = _head(target), plain_model(target)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], 1 + weights[f"{name}.weight"], layer.config.rms_norm_eps)

    states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False).hidden_states[-1][0]
    for count in range(len(drafts) + 1):
        embeddings = model.get_input_embeddings()(torch.tensor(tokens[1:] + drafts[:count]))
        joined = torch.cat((norm(embeddings, _NORMS[0]), norm(states, _NORMS[1])), dim=-1) @ weights["fc.weight"].T
        states = torch.cat((states, layer(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]))
    return model.get_output_embeddings()(states[len(tokens) - 1 :])
