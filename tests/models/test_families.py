"""Qwen3.5 and the targets with experts, against `transformers`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import CheckpointError
from dflash.models.pair import PairSpec
from dflash.models.views import CausalView
from dflash.ops.delta import scan_sequences
from tests.support import tiny
from tests.support.families import KINDS, write_family
from tests.support.oracles import plain_model

TOKENS = torch.tensor(tiny.random_prompts([70, 70]))
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}


class WholeView(CausalView):
    def recur(self, layer, projected, weights):
        return scan_sequences(projected, weights, self.sequences)


def load(folder, dtype=torch.float32):
    return PairSpec.read(str(folder), None).build(dtype, torch.device("cpu"))


def edit_text_config(folder, **keys):
    text = tiny.read_config(folder).get("text_config")
    tiny.edit_config(folder, **keys if text is None else {"text_config": text | keys})


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *((kind, {}) for kind in (*KINDS, "qwen3_5_moe_text")),
        ("qwen3_5", {"tie_word_embeddings": True, "attention_bias": True, "num_hidden_layers": 5}),
        ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}),
        ("qwen3_5_text", {"rope_parameters": YARN}),
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 2}),
        ("qwen3_5_moe", {"each_expert": True}),
        ("qwen3_moe", {"each_expert": False, "norm_topk_prob": False}),
        ("qwen3_moe", {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ],
    ids=str,
)
def test_logits_and_taps_equal_plain(tmp_path, kind, keys):
    target = load(write_family(tmp_path, kind, **keys)).target
    hidden, features = target(TOKENS.flatten(), torch.arange(70).repeat(2), WholeView(2, torch.float32), (0, 1))
    wanted = plain_model(tmp_path)(TOKENS, output_hidden_states=True, use_cache=False)
    torch.testing.assert_close(target.logits(hidden), wanted.logits.flatten(0, 1), atol=2e-4, rtol=0)
    torch.testing.assert_close(features, torch.cat(wanted.hidden_states[1:3], -1).flatten(0, 1), atol=2e-4, rtol=1e-4)


def test_decays_keep_their_precision_in_bfloat16(tmp_path):
    layer = load(write_family(tmp_path, "qwen3_5_text"), torch.bfloat16).target.layers[0].linear_attn
    stored = load_file(tmp_path / "model.safetensors")
    assert layer.in_proj.weight.dtype == layer.conv1d.weight.dtype == torch.bfloat16
    for name in ("A_log", "dt_bias", "norm.weight"):
        assert torch.equal(layer.get_parameter(name), stored[f"model.layers.0.linear_attn.{name}"])


def test_end_ids_are_also_read_from_the_text_config(tmp_path):
    tiny.edit_config(write_family(tmp_path, "qwen3_5", eos_token_id=[2, 4]), eos_token_id=1)
    assert load(tmp_path).tokenizer.eos_ids == {1, 2, 4}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("qwen3_5", "model.language_model.layers.2.linear_attn.in_proj_b.weight"),
        ("qwen3_5_moe", "model.language_model.layers.1.mlp.shared_expert_gate.weight"),
        ("qwen3_5_moe", "model.language_model.layers.1.mlp.experts.down_proj"),
        ("qwen3_moe", "model.layers.2.mlp.experts.4.up_proj.weight"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, kind, name):
    file = write_family(tmp_path, kind) / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if key != name}, file)
    with pytest.raises(CheckpointError, match=f"it lacks {name}$"):
        load(tmp_path)


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return {kind: (write_family(tmp_path_factory.mktemp(kind), kind) / "config.json").read_text() for kind in KINDS}


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("qwen3_5", {"quantization_config": {"quant_method": "hqq"}}, "quantised weights"),
        ("qwen3_5", {"model_type": "qwen3_next"}, "qwen3_next"),
        ("qwen3_5", {"hidden_size": None}, "hidden_size"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "one full_attention or more"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "must divide"),
        ("qwen3_5_text", {"linear_key_head_dim": 0}, "linear_key_head_dim"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        *(("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": x}}, "partial_rotary") for x in (0, 0.2, 2)),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("qwen3_moe", {"num_experts": 0}, "num_experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size"),
    ],
    ids=str,
)
def test_a_key_is_refused_from_the_config_alone(configs, tmp_path, kind, keys, words):
    (tmp_path / "config.json").write_text(configs[kind])
    edit_text_config(tmp_path, **keys)
    with pytest.raises(CheckpointError, match=words):
        PairSpec.read(str(tmp_path), None)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised weights"),
        ({"text_config": ...}, "text_config"),
        ({"rope_scaling": YARN}, "only under text_config"),
    ],
    ids=str,
)
def test_a_key_beside_the_text_config_is_refused(configs, tmp_path, keys, words):
    (tmp_path / "config.json").write_text(configs["qwen3_5"])
    tiny.edit_config(tmp_path, **keys)
    with pytest.raises(CheckpointError, match=words):
        PairSpec.read(str(tmp_path), None)
