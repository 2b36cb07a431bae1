"""The drafter's arithmetic for one block, straight from its files: no cache, no batch, and none of the engine."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support.oracles import plain, plain_model
from tests.support.tiny import read_config


def reference_draft_logits(pair, tokens, block_size=None, tap_shift=0, first_row=1):
    """`[block - first_row, vocabulary]` for the block whose anchor is the last of `tokens`."""
    config, weights, target = (
        read_config(pair.draft),
        load_file(pair.draft / "model.safetensors"),
        plain_model(pair.target),
    )
    keys = config | config["dflash_config"]
    block, dim, context = block_size or keys["block_size"], config["head_dim"], len(tokens) - 1

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config["rms_norm_eps"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x, first):
        angles = torch.outer(
            torch.arange(first, first + len(x)), config["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        )
        turned = torch.complex(x[..., : dim // 2], x[..., dim // 2 :]) * torch.exp(1j * angles)[:, None]
        return torch.cat((turned.real, turned.imag), -1)

    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    taps = torch.cat([states[tap + 1 + tap_shift][0] for tap in keys["target_layer_ids"]], -1)
    c = norm(linear(taps, "fc"), "hidden_norm")
    x = target.get_input_embeddings()(torch.tensor(tokens[-1:] + [keys["mask_token_id"]] * (block - 1)))
    x = x * keys.get("input_embedding_scale", 1)
    behind = torch.arange(context, context + block)[:, None] - torch.arange(context + block)
    for index in range(config["num_hidden_layers"]):
        at = f"layers.{index}"
        sliding = "layer_types" in config and config["layer_types"][index] == "sliding_attention"
        hidden = (behind < 0) & config.get("is_causal", sliding)
        if sliding and config.get("use_sliding_window"):
            hidden |= behind.abs() >= config["sliding_window"]
        own = norm(x, f"{at}.input_layernorm")
        both = torch.cat((c, own))
        q = rotate(
            norm(linear(own, f"{at}.self_attn.q_proj").unflatten(1, (-1, dim)), f"{at}.self_attn.q_norm"), context
        )
        k = rotate(norm(linear(both, f"{at}.self_attn.k_proj").unflatten(1, (-1, dim)), f"{at}.self_attn.k_norm"), 0)
        v = linear(both, f"{at}.self_attn.v_proj").unflatten(1, (-1, dim))
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) / dim**0.5
        x = x + linear(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1), f"{at}.self_attn.o_proj")
        y = norm(x, f"{at}.post_attention_layernorm")
        x = x + linear(F.silu(linear(y, f"{at}.mlp.gate_proj")) * linear(y, f"{at}.mlp.up_proj"), f"{at}.mlp.down_proj")
    logits = target.get_output_embeddings()(norm(x, "norm"))[first_row:] * keys.get("output_multiplier", 1)
    cap = keys.get("final_logit_softcapping")
    return cap * (logits / cap).tanh() if cap else logits


def reference_trace(pair, prompt, count, block_size=None):
    """The greedy tokens, and what each verify step emits."""
    tokens, emitted = plain(pair.target, prompt, count), []
    while (done := 1 + sum(emitted)) < count:
        drafts = reference_draft_logits(pair, prompt + tokens[:done], block_size).argmax(-1).tolist()
        right = 0
        while right < len(drafts) and done + right < count - 1 and drafts[right] == tokens[done + right]:
            right += 1
        emitted.append(right + 1)
    return tokens, emitted
