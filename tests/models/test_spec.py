"""A key of `config.json` that would change the result is honoured, or refused by name."""

import json
from types import SimpleNamespace

import pytest

from dflash import OptionError, SamplingParams
from tests.support import tiny
from tests.support.oracles import traces

WINDOW = {"use_sliding_window": True, "sliding_window": 8}
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 100.0}


def rope(**keys):
    return {"rope_parameters": DEFAULT_ROPE | keys}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}, "qwen3_next"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ({"model_type": ...}, "model_type"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "remote code"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method in config.json is 'hqq'"),
        (WINDOW | {"layer_types": ..., "max_window_layers": 1}, "sliding_attention"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": ...}, "hidden_size in config.json is missing"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"intermediate_size": 10**30}, "intermediate_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"head_dim": 7}, "head_dim"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"attention_bias": "false"}, "attention_bias"),
        ({"max_position_embeddings": 1}, "max_position_embeddings"),
        ({"max_position_embeddings": None}, "max_position_embeddings"),
        (rope(rope_type="dynamic", factor=2.0), "dynamic"),
        (rope(rope_type="unheard"), "unheard"),
        (rope(rope_type="yarn"), "factor"),
        (rope(rope_type="linear", factor=0), "rope"),
        (rope(rope_type="linear", factor=-2.0), "rope"),
        (rope(rope_theta=0), "rope_theta"),
        (rope(rope_theta="1e6"), "rope_theta"),
        (rope(rope_theta=True), "rope_theta"),
        (rope(rope_theta=None), "rope_theta"),
        ({"rope_parameters": ..., "rope_theta": None}, "rope_theta"),
        (rope(rope_type="linear", factor=2.0) | {"rope_scaling": {"type": "default"}}, "rope_type"),
        (rope(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (rope() | {"rope_theta": 5.0}, "rope_theta"),
        (rope(rope_type="linear", factor=2.0) | {"rope_scaling": {"type": "linear", "factor": 4.0}}, "factor"),
        ({"rope_parameters": {"full_attention": DEFAULT_ROPE}}, "rope"),
        ({"rope_parameters": "yarn"}, "rope_parameters"),
        ({"rope_scaling": 4}, "rope_scaling"),
    ],
    ids=str,
)
def test_a_target_is_refused(spare, refusal, keys, words):
    tiny.edit_config(spare.target, **keys)
    assert words in refusal("target")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"architectures": ["Eagle3DraftModel"]}, "Eagle3DraftModel"),
        ({"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size in config.json is missing"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer_types holds 'linear_attention'"),
        (WINDOW | {"layer_types": ["sliding_attention"]}, "one entry for each of the 2 layers"),
        (WINDOW | {"sliding_window": 0}, "sliding_window"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised weights"),
        ({"sample_from_anchor": "true"}, "sample_from_anchor"),
        ({"num_target_layers": 4}, "num_target_layers is 4, the target's 3"),
        ({"vocab_size": 7}, "vocab_size is 7, the target's 6"),
        ({"hidden_size": 64}, "hidden_size is 64, the target's 32"),
        ({"num_hidden_layers": 3}, "lacks layers.2."),
        ({"num_hidden_layers": 1}, "no use for layers.1."),
        ({"block_size": ...}, "block_size in config.json is missing"),
        ({"block_size": 65}, "block_size"),
        ({"dflash_config": [1]}, "dflash_config"),
        ({"is_causal": "false"}, "is_causal"),
    ],
    ids=str,
)
def test_a_drafter_is_refused(spare, refusal, keys, words):
    tiny.edit_config(spare.draft, **keys)
    assert words in refusal("draft")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        *(("target_layer_ids", taps, "target_layer_ids") for taps in (None, [], 1, [0, 3], [-1, 0], [0, 1.0], "0,1")),
        ("target_layer_ids", [0, 1, 2], "fc.weight has the shape [32, 64]"),
        *(("mask_token_id", mask, "mask_token_id") for mask in (None, -1, 6, True)),
        *((key, 1, key) for key in ("use_swa", "attention_sink_bias", "sample_from_anchor")),
        ("use_swa", True, "swa_window_size in config.json is missing"),
        ("swa_window_size", -1, "swa_window_size"),
        ("projector_type", "domino", "projector_type"),
        ("markov_rank", 4, "markov_rank"),
        ("conv_kernel_size", 2, "conv_kernel_size"),
        ("input_embedding_scale", 0, "input_embedding_scale"),
        ("output_multiplier", -1, "output_multiplier"),
        ("final_logit_softcapping", "30", "final_logit_softcapping"),
    ],
    ids=str,
)
def test_a_key_of_dflash_config_is_refused(spare, refusal, key, value, words):
    tiny.edit_config(spare.draft, dflash_config=tiny.read_config(spare.draft)["dflash_config"] | {key: value})
    assert words in refusal("draft")


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize(
    ("text", "words"),
    [("", "not valid JSON"), ('{"a": 1,\n}', "line"), ("[]", "a JSON object"), ('{"a": 1, "a": 2}', "'a' twice")],
)
def test_a_config_that_is_no_json_object(spare, refusal, role, text, words):
    (getattr(spare, role) / "config.json").write_text(text)
    assert words in refusal(role)


def run(pair):
    return traces(pair.engine().generate(["abcdef"], SamplingParams(max_tokens=12)))


def test_keys_that_change_nothing_are_passed_over(pair, spare):
    off = {"use_sliding_window": False, "sliding_window": 4, "rope_scaling": None, "quantization_config": None}
    tiny.edit_config(spare.target, torch_dtype="bfloat16", rope_theta=10000, **off)
    own = tiny.read_config(spare.draft)["dflash_config"]
    (spare.draft / "dflash.py").write_text("raise SystemExit('remote code ran')")
    code = {"AutoModel": "dflash.DFlashDraftModel"}  # the published drafters have this
    tiny.edit_config(spare.draft, auto_map=code, dflash_config={"use_swa": False}, num_target_layers=..., **own, **off)
    assert run(spare) == run(pair)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_by_a_windows_editor(pair, spare, encoding):
    for folder in (spare.target, spare.draft):
        (folder / "config.json").write_text(json.dumps(tiny.read_config(folder), indent=1), encoding, newline="\r\n")
    assert run(spare) == run(pair)


def test_auto_without_lookup_asks_for_a_drafter(pair):
    with pytest.raises(OptionError, match=r"no drafter is known.*--draft.*--no-draft"):
        pair.engine(draft="auto", lookup=False)


def test_weights_that_outgrow_the_memory_are_refused_before_they_load(pair, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000))
    monkeypatch.delattr("dflash.models.pair.load_weights")
    with pytest.raises(OptionError, match=r"the weights take .* in float32, and this machine has 1,000"):
        pair.engine()
