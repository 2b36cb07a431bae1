"""What `quantization_config` foretells and refuses, with no weights."""

import re

import pytest

from dflash import CheckpointError, known
from dflash.bench.shapes import shape_configs, shape_spec
from dflash.config import EngineOptions
from dflash.engine.footprint import footprint
from dflash.models.quant.config import read_quantization
from dflash.models.spec import target_spec

MODULES = ("lm_head", *(f"model.layers.{name}" for name in ("1.self_attn.q_proj", "1.mlp.up_proj", "12.mlp.up_proj")))
FP8 = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
NVFP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}


def compressed(*groups, **keys):
    own = {f"group_{n}": {"targets": ["Linear"]} | group for n, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": own} | keys


def int4(**keys):
    return {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | keys}


@pytest.mark.parametrize(
    ("config", "encodings"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.language_model.layers.1"]}, "- - - fp8"),
        ({"quant_method": "awq", "version": "GEMM", "modules_to_not_convert": ["self_attn"]}, "- - int4 int4"),
        ({"quant_method": "gptq", "lm_head": True, "dynamic": {"-:.*attn.*": {}}}, "int4 - int4 int4"),
        ({"quant_method": "gptq", "desc_act": True, "group_size": -1}, "- int4 int4 int4"),
        (compressed(int4(), ignore=["lm_head", "re:.*12.mlp"]), "- int4 int4 -"),
        (
            compressed(NVFP4 | {"targets": ["re:.*mlp"]}, FP8 | {"targets": ["re:.*layers.12", "lm_head"]}),
            "fp8 - fp4 fp8",
        ),
        ({"quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1.self_attn*"]}, "- - fp4 fp4"),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"model.layers.1.mlp": {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "NVFP4"}},
            },
            "fp4 - fp8 -",
        ),
    ],
)
def test_each_module_s_format_is_foretold(config, encodings):
    for whole in ({"quantization_config": config}, {"text_config": {"quantization_config": config}}):
        schemes = map(read_quantization(whole, "it").scheme_of, MODULES)
        assert " ".join(scheme.encoding if scheme else "-" for scheme in schemes) == encodings


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method in config.json is 'bitsandbytes'; supported are"),
        ({"quant_method": "mxfp4"}, "'mxfp4'"),
        ("fp8", "quantization_config in config.json must be an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt in config.json is 'e5m2'; it must be 'e4m3'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size in config.json is [128]"),
        ({"quant_method": "fp8", "modules_to_not_convert": "lm_head"}, "it must be a list of names"),
        ({"quant_method": "awq", "version": "gemv"}, "version in config.json is 'gemv'"),
        ({"quant_method": "awq", "group_size": "128"}, "group_size in config.json is '128'"),
        ({"quant_method": "gptq", "bits": 8}, "bits in config.json is 8; it must be 4"),
        ({"quant_method": "gptq", "desc_act": True}, "desc_act in config.json is True"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*up_proj": {"bits": 8}}}, "up_proj.bits in config.json is 8"),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "the bad pattern '('"),
        ({"quant_method": "gptq", "dynamic": {"a{99999999999999999999}": {}}}, "the bad pattern 'a{9"),
        (compressed(int4(num_bits=8)), "group_0.weights.num_bits in config.json is 8"),
        (compressed(int4(actorder="group")), "actorder in config.json is 'group'"),
        (compressed(int4(type="float")), "group_size in config.json is 32; it must be 16"),
        (compressed(int4(), format="marlin-24"), "'marlin-24'"),
        (compressed(int4(), sparsity_config={"format": "sparse-24-bitmask"}), "sparse weights are not supported"),
        (compressed(int4(), transform_config={"config_groups": {"u": {}}}), "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(config, words):
    with pytest.raises(CheckpointError, match=re.escape(words)):
        target_spec(shape_configs("qwen3-4b")[0] | {"quantization_config": config}, "it")


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("Qwen/Qwen3.8-27B-FP8", "Qwen/Qwen3.8-27B"),
        ("nvidia/Qwen3.6-35B-A3B-NVFP4", "Qwen/Qwen3.6-35B-A3B"),
        ("someone/Qwen3.8-27B-AWQ-4bit", "Qwen/Qwen3.8-27B"),
        ("RedHatAI/Qwen3-8B-quantized.w4a16", "Qwen/Qwen3-8B"),
        ("/hub/models--Qwen--Qwen3.5-27B-GPTQ-Int4/snapshots/abc", "Qwen/Qwen3.5-27B"),
        ("someone/Meta-Llama-3.1-8B-Instruct-AWQ-INT4", "meta-llama/Llama-3.1-8B-Instruct"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507-FP8", "Qwen/Qwen3-30B-A3B-Instruct-2507"),
        ("Qwen/Qwen3-4B-Thinking-2507-FP8", None),
        ("someone/Tuned-Qwen3-8B-AWQ", None),
    ],
)
def test_a_quantised_release_is_known_by_its_base(name, base):
    pair = known.by_quantised_target(name)
    assert (pair and pair.target) == base


@pytest.mark.parametrize("quantization", ["int4", "nvfp4"])
def test_the_4_bit_27b_fits_a_24_gb_card_by_leaving_its_embedding_on_the_host(quantization):
    spec = shape_spec("qwen3.8-27b", quantization=quantization)
    small, large = (footprint(EngineOptions(), int(gib * 2**30), spec) for gib in (22.5, 80))
    assert (small.host_bytes, large.host_bytes) == (2 * 248320 * 5120, 0)
    assert small.target_bytes + small.host_bytes == large.target_bytes < 19e9
    assert small.plan().cache.max_seq_len >= 16384
