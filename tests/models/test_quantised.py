"""Each format, written by another library, against `transformers` on the weights that that library reads back."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from dflash import CheckpointError, Engine, OptionError, SamplingParams
from dflash.config import EngineOptions
from dflash.engine.footprint import footprint
from dflash.eval.doctor import diagnose
from dflash.models.layers import Experts
from dflash.models.loading.places import QuantRows, places_in
from dflash.models.pair import PairSpec
from dflash.models.quant.host_embedding import HostEmbedding
from dflash.models.quant.linear import MixedLinear, QuantLinear
from dflash.models.views import run_target
from dflash.ops.quant import dequantize
from dflash.ops.quant_weight import QuantWeight
from dflash.parallel.group import ALONE, Group
from dflash.train import train
from tests.support import quantised, tiny
from tests.support.families import write_family
from tests.support.oracles import plain_model, traces
from tests.support.quantised import LARGE, WIDTHS, awq, block_fp8, compressed, gptq, int4, modelopt
from tests.support.ranks import results

CPU = torch.device("cpu")
PROMPTS, PARAMS = tiny.random_prompts([9, 3, 14], 32), SamplingParams(12, ignore_eos=True)
WITH_HEAD, ALL = f"{LARGE}|lm_head", r"(?!mtp|.*visual|.*embed_tokens)"
HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "num_experts": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
# The family, the writer, and the modules that it takes.
CASES = {
    "block-fp8": ("qwen2", block_fp8(32), LARGE),
    "ragged-blocks": ("qwen3_5_moe", block_fp8(48, torch.bfloat16), LARGE),
    "fp8-rows": ("qwen3_5_moe", compressed((".*", "FP8_DYNAMIC")), ALL),
    "int4": ("qwen3", compressed((".*", int4(64))), WITH_HEAD),
    "int4-asymmetric": ("qwen3_5_moe", compressed((".*", int4(16, symmetric=False))), ALL),
    "int4-rows": ("qwen2", compressed((".*", int4(0, symmetric=False))), LARGE),
    "nvfp4": ("qwen3", compressed((".*", "NVFP4A16")), WITH_HEAD),
    "mixed": (
        "qwen2",
        compressed(
            (".*(q_proj|gate_proj|lm_head)", "FP8_DYNAMIC"), (".*(v|down)_proj", int4()), (".*(o|up)_proj", "NVFP4A16")
        ),
        f"(?!.*k_proj)({WITH_HEAD})",
    ),
    "modelopt": ("qwen3_5_moe", modelopt(".*attn"), WITH_HEAD),
    "awq": ("qwen2", awq(), LARGE),
    "awq-uneven-experts": ("qwen3_5_moe", awq(64), f"(?!.*1.mlp.experts.2.up|.*0.mlp.shared_expert.up){LARGE}"),
    "gptq": ("qwen3_5_moe", gptq(), r".*\.experts\."),
    "gptq-asymmetric": ("qwen3", gptq(symmetric=False), WITH_HEAD),
}
every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @cache
    def of(family, each_expert=True):
        folder = tmp_path_factory.mktemp(family)
        if family == "qwen3_5_moe":
            write_family(folder, family, each_expert=each_expert, **WIDTHS, **HYBRID)
        else:
            tiny.write_target(folder, family, **WIDTHS)
        tiny.write_letter_tokenizer(folder, 32)
        return folder

    return of


@pytest.fixture(scope="module")
def written(plain, tmp_path_factory):
    return cache(lambda case: quantised.write(tmp_path_factory.mktemp(case), plain(CASES[case][0]), *CASES[case][1:]))


@pytest.fixture(scope="module")
def drafter(plain, tmp_path_factory):
    return tiny.write_drafter(tmp_path_factory.mktemp("drafter"), plain("qwen3"))


def built(folder, ranks=ALONE, dtype=torch.float32, **options):
    return PairSpec.from_options(EngineOptions(folder, None, **options)).build(dtype, CPU, ranks).target


@torch.no_grad()
def logits_of(target):
    return target.logits(run_target(target, torch.tensor(PROMPTS[2:]))[0])


def error_of(target, oracle):
    wanted = plain_model(oracle)(torch.tensor(PROMPTS[2:]), use_cache=False).logits[0]
    return (logits_of(target) - wanted).norm() / wanted.norm()


def weights_of(target):
    def dense(place):
        if not isinstance(place, QuantRows):
            return place
        return dequantize(torch.empty(place.shape).flatten(0, -2), place.weight, place.start).view(place.shape)

    return {name: dense(place) for name, place in places_in(target, each_expert=True).items()}


def edited(folder, goal, change, **keys):
    """Copies a checkpoint. `change` maps its tensors to those to replace or add, with None for one to drop."""
    shutil.copytree(folder, goal)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: own.contiguous() for name, own in (tensors | change(tensors)).items() if own is not None}
    save_file(tensors, goal / "model.safetensors")
    if keys:
        tiny.edit_config(goal, quantization_config=tiny.read_config(goal)["quantization_config"] | keys)
    return goal


@every_case
def test_a_format_gives_the_logits_text_and_acceptance_of_its_dequantised_weights(written, drafter, case):
    own, oracle = (tiny.TinyPair(folder, drafter).engine() for folder in written(case))
    assert any(isinstance(module, QuantWeight) for module in own.pair.target.modules())
    assert error_of(own.pair.target, written(case).dequantised) < 1e-4
    done = own.generate(PROMPTS, PARAMS)
    assert traces(done) == traces(oracle.generate(PROMPTS, PARAMS))
    text = torch.tensor([PROMPTS[0] + done[0].token_ids])
    greedy = plain_model(written(case).dequantised)(text, use_cache=False).logits[0].argmax(-1)
    assert greedy[len(PROMPTS[0]) - 1 : -1].tolist() == done[0].token_ids


@pytest.mark.parametrize("case", ["block-fp8", "int4"])
def test_transformers_reads_the_file_itself_alike(written, case):
    from transformers import CompressedTensorsConfig

    keys = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if case == "int4" else {}
    model = AutoModelForCausalLM.from_pretrained(written(case).quantised, dtype=torch.float32, **keys)
    wanted = model(torch.tensor(PROMPTS[2:])).logits[0].detach()
    torch.testing.assert_close(logits_of(built(written(case).quantised)), wanted, rtol=1e-4, atol=1e-4)


def swapped(words):
    pairs = words.view(torch.uint8)
    return (pairs << 4 | pairs >> 4).view(words.dtype)


def shifted(words):
    return words ^ 0x11111111


@pytest.mark.parametrize(
    ("case", "part", "fault"),
    [
        *[(case, "weight_packed", swapped) for case in ("int4", "nvfp4")],
        *[(case, "qweight", swapped) for case in ("awq", "gptq")],
        ("int4-asymmetric", "weight_zero_point", swapped),
        ("int4-asymmetric", "weight_zero_point", shifted),
        ("awq", "qzeros", swapped),
        ("awq", "qzeros", shifted),
        ("gptq-asymmetric", "qzeros", shifted),
        ("block-fp8", "weight_scale_inv", torch.reciprocal),
        ("nvfp4", "weight_global_scale", torch.reciprocal),
        ("modelopt", "weight_scale_2", torch.reciprocal),
    ],
)
def test_a_wrong_nibble_order_zero_point_or_inverted_scale_would_show(written, tmp_path, case, part, fault):
    def change(tensors):
        return {name: fault(tensor) for name, tensor in tensors.items() if name.endswith(f"down_proj.{part}")}

    assert (
        not error_of(built(edited(written(case).quantised, tmp_path / "bad", change)), written(case).dequantised) < 1e-2
    )


@every_case
def test_each_rank_holds_its_part_of_the_dequantised_weights(written, case):
    for ranks in (Group(2, 1), Group(4, 2)):
        own, wanted = (weights_of(built(folder, ranks)) for folder in written(case))
        torch.testing.assert_close(own, wanted, rtol=1e-6, atol=0)


def on_ranks(rank, pair):
    return traces(pair.engine(tensor_parallel=2).generate(PROMPTS, PARAMS))


def test_two_ranks_give_the_text_and_acceptance_of_one(written, drafter):
    pair = tiny.TinyPair(written("modelopt").quantised, drafter)
    assert results(2, on_ranks, pair) == [traces(pair.engine().generate(PROMPTS, PARAMS))] * 2


def test_matrices_stay_quantised_and_fused(written):
    hybrid, mixed = (built(written(case).quantised) for case in ("modelopt", "mixed"))
    layer = hybrid.layers[0]
    assert [type(matrix) for matrix in layer.linear_attn.in_proj.matrices()] == [QuantWeight, torch.nn.Parameter]
    assert (layer.mlp.experts.down_proj.layout.encoding, hybrid.head.weight.layout.encoding) == ("fp4", "fp4")
    assert isinstance(mixed.layers[0].self_attn.qkv_proj, MixedLinear)
    assert isinstance(mixed.layers[0].mlp.down_proj, QuantLinear)


@pytest.mark.parametrize("case", ["ragged-blocks", "modelopt", "awq-uneven-experts"])
def test_a_cpu_without_room_for_dense_copies_gives_the_same(written, case):
    target = built(written(case).quantised)
    for module in target.modules():
        if isinstance(module, QuantWeight):
            module.dense = None
    assert error_of(target, written(case).dequantised) < 1e-4


@pytest.mark.parametrize("case", ["block-fp8", "ragged-blocks", "int4", "mixed", "modelopt", "awq"])
def test_plan_foretells_the_bytes_from_the_config(written, case):
    loaded = built(written(case).quantised, dtype=torch.bfloat16)
    planned = footprint(EngineOptions(written(case).quantised, None), 2**34).target_bytes
    assert planned == sum(weight.nbytes for weight in loaded.parameters())
    assert planned < 0.7 * footprint(EngineOptions(written(case).dequantised, None), 2**34).target_bytes


def test_the_tensors_decide_and_not_the_list_of_skipped_modules(written, tmp_path):
    folder = edited(written("awq").quantised, tmp_path / "own", lambda _: {}, modules_to_not_convert=["mlp"])
    assert isinstance(built(folder).layers[0].mlp.down_proj, QuantLinear)


def test_a_file_that_says_float16_runs_in_bfloat16_on_a_gpu(written, tmp_path):
    folder = shutil.copytree(written("awq").quantised, tmp_path / "own")
    tiny.edit_config(folder, dtype="float16", torch_dtype="float16")
    assert footprint(EngineOptions(folder, None), 2**34).config.dtype == torch.bfloat16
    assert error_of(built(folder, dtype=torch.bfloat16), written("awq").dequantised) < 0.1


def test_gptq_as_other_tools_save_it(written, tmp_path):
    """Version 2 stores zero points as they are. AutoGPTQ adds a bias of zeros. A module may lie in two files."""

    def change(tensors):
        zeros = {name: tensor + 0x11111111 for name, tensor in tensors.items() if name.endswith("qzeros")}
        return zeros | {"model.layers.0.mlp.down_proj.bias": torch.zeros(64), "lm_head.g_idx": None}

    folder = edited(written("gptq-asymmetric").quantised, tmp_path / "own", change, checkpoint_format="gptq_v2")
    tensors = load_file(folder / "model.safetensors")
    files = {name: "scales.safetensors" if name.endswith("scales") else "rest.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    assert error_of(built(folder), written("gptq-asymmetric").dequantised) < 1e-4


def with_side_file(folder, file, content):
    tiny.edit_config(folder, quantization_config=None)
    (folder / file).write_text(json.dumps(content))
    return folder


def test_a_gptq_version_that_only_the_side_file_gives(written, tmp_path):
    def change(tensors):
        return {name: tensor + 0x11111111 for name, tensor in tensors.items() if name.endswith("qzeros")}

    folder, file = edited(written("gptq-asymmetric").quantised, tmp_path / "own", change), "quantize_config.json"
    keys = {"bits": 4, "group_size": 32, "sym": False, "checkpoint_format": "gptq_v2"}
    assert error_of(built(with_side_file(folder, file, keys)), written("gptq-asymmetric").dequantised) < 1e-4
    with pytest.raises(CheckpointError, match=f"cannot run: bits in {file} is 3"):
        built(with_side_file(folder, file, keys | {"bits": 3}))
    (folder / file).unlink()
    with pytest.raises(CheckpointError, match="has no quantization_config"):
        built(folder)


def test_plan_reads_modelopts_side_file(written, tmp_path):
    def planned(folder):
        return footprint(EngineOptions(folder, None), 2**34).target_bytes

    usual, dequantised = written("modelopt")
    keys, folder = tiny.read_config(usual)["quantization_config"], shutil.copytree(usual, tmp_path / "own")
    del keys["quant_method"]
    for content, like in ((keys, usual), ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, dequantised)):
        assert planned(with_side_file(folder, "hf_quant_config.json", {"quantization": content})) == planned(like)


DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("case", "part", "change", "words"),
    [
        ("block-fp8", "weight_scale_inv", lambda scales: scales.T, r"weight_scale_inv has the shape \[4, 2\]"),
        ("block-fp8", "weight_scale_inv", lambda _: None, "is stored as F8_E4M3; quantised"),
        ("block-fp8", "weight", lambda codes: codes.view(torch.int8), "weight is stored as I8, which is not supported"),
        ("int4", "weight_packed", lambda words: words.repeat(1, 2), r"weight_packed has the shape \[64, 32\]"),
        ("int4", "weight_g_idx", lambda _: torch.arange(128), f"has no use for {DOWN}.weight_g_idx"),
        ("nvfp4", "weight_global_scale", lambda _: None, f"lacks {DOWN}.weight_global_scale"),
        ("int4-rows", "weight_zero_point", lambda _: None, f"lacks {DOWN}.weight_zero_point"),
        ("awq", "qzeros", lambda _: None, f"lacks {DOWN}.qzeros"),
        ("gptq-asymmetric", "g_idx", lambda order: order.flip(0), "g_idx puts the groups in the order"),
        ("gptq-asymmetric", "bias", lambda _: torch.ones(64), f"has no use for {DOWN}.bias"),
    ],
)
def test_a_damaged_or_unknown_tensor_is_named(written, tmp_path, case, part, change, words):
    name = f"{DOWN}.{part}"
    with pytest.raises(CheckpointError, match=words):
        built(edited(written(case).quantised, tmp_path / "bad", lambda tensors: {name: change(tensors.get(name))}))


def test_a_wrong_gptq_version_is_caught_by_its_zero_points(written, tmp_path):
    with pytest.raises(CheckpointError, match="qzeros is not symmetric"):
        built(edited(written("gptq").quantised, tmp_path / "bad", lambda _: {}, checkpoint_format="gptq_v2"))


@pytest.mark.parametrize("ranks", [ALONE, Group(2, 1)], ids=["whole", "part"])
def test_fp8_on_loading_rounds_the_layers_of_stacked_and_single_experts_alike(plain, ranks):
    stacked, single = (built(plain("qwen3_5_moe", each), ranks, quantization="fp8") for each in (False, True))
    torch.testing.assert_close(stacked.state_dict(), single.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert all(isinstance(own.down_proj, QuantWeight) for own in single.modules() if isinstance(own, Experts))
    rounded = weights_of(single)
    for name, weight in weights_of(built(plain("qwen3_5_moe"), ranks)).items():
        error = (rounded[name] - weight).norm() / weight.norm()
        is_large = name.endswith(("_proj.weight", "_qkv.weight", "_z.weight"))
        assert 0.015 < error < 0.035 if is_large else error == 0, name


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe"])
def test_fp8_on_loading_gives_the_published_format_whatever_the_ranks(plain, tmp_path, family):
    published = quantised.write(tmp_path, plain(family), block_fp8(128, largest=448)).quantised
    for ranks in (ALONE, Group(2, 1), Group(4, 2)):
        own = weights_of(built(plain(family, False), ranks, quantization="fp8"))
        torch.testing.assert_close(own, weights_of(built(published, ranks)), rtol=1e-6, atol=0)


def test_fp8_on_loading_takes_only_what_a_quantised_file_left(written):
    layer = built(written("gptq").quantised, quantization="fp8").layers[1]
    assert (layer.mlp.experts.down_proj.layout.encoding, layer.self_attn.o_proj.weight.layout.encoding) == (
        "int4",
        "fp8",
    )


def test_the_option_reaches_the_engine_and_never_the_drafter(plain, drafter):
    engine = tiny.TinyPair(plain("qwen3"), drafter).engine(quantization="fp8")
    assert isinstance(engine.pair.target.layers[0].mlp.down_proj, QuantLinear)
    assert not any(isinstance(module, QuantWeight) for module in engine.pair.drafter.modules())
    unrounded = PairSpec.read(str(plain("qwen3")), None).build(torch.float32, CPU)
    with pytest.raises(OptionError, match="not loaded with quantization='fp8'"):
        Engine.from_options(EngineOptions(quantization="fp8"), unrounded)


def test_an_fp8_drafter_shares_a_quantised_head(written, drafter):
    own, oracle = (tiny.TinyPair(folder, drafter).engine(draft_quantization="fp8") for folder in written("nvfp4"))
    assert own.core.runner.step.proposer.target.head is own.pair.target.head
    assert own.core.config.proposer.extra_bytes == oracle.core.config.proposer.extra_bytes - 32 * 64
    texts = [[out.token_ids for out in engine.generate(PROMPTS, PARAMS)] for engine in (own, oracle)]
    assert texts[0] == texts[1]


def test_an_embedding_on_the_host_changes_nothing(written, drafter, monkeypatch):
    own = tiny.TinyPair(written("nvfp4").quantised, drafter)
    wanted = traces(own.engine().generate(PROMPTS, PARAMS))
    monkeypatch.setattr(PairSpec, "is_crowded", lambda *_: True)
    engine = own.engine()
    assert isinstance(engine.pair.target.embed_tokens, HostEmbedding)
    assert traces(engine.generate(PROMPTS, PARAMS)) == wanted


def test_an_adapter_is_merged_into_the_dequantised_matrices_that_it_changes(written, tmp_path, caplog):
    generator, name = torch.Generator().manual_seed(0), "base_model.model.model.layers.1.self_attn.q_proj"
    factors = {f"{name}.lora_A.weight": (2, 64), f"{name}.lora_B.weight": (64, 2)}
    factors = {key: 0.1 * torch.randn(shape, generator=generator) for key, shape in factors.items()}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    own, wanted = (built(folder, adapter=tmp_path) for folder in written("awq"))
    torch.testing.assert_close(logits_of(own), logits_of(wanted), rtol=1e-4, atol=1e-4)
    assert error_of(own, written("awq").dequantised) > 1e-2
    assert "changes 1 quantised matrices" in caplog.text
    planned = footprint(EngineOptions(written("awq").quantised, None, dtype="float32", adapter=tmp_path), 2**34)
    assert planned.target_bytes == sum(weight.nbytes for weight in own.parameters())
    again = built(written("awq").quantised, adapter=tmp_path, quantization="fp8").layers[1].self_attn.qkv_proj
    assert [matrix.layout.encoding for matrix in again.matrices()] == ["fp8", "int4"]


def test_the_doctor_finds_the_engine_sound(written, drafter):
    engine = tiny.TinyPair(written("nvfp4").quantised, drafter).engine()
    found = diagnose(engine, ["abc"], SamplingParams(9), reference=["c"]).findings
    assert {finding.name for finding in found} >= {"finite", "alone"}
    assert "engine" not in {finding.cause for finding in found}


def test_training_learns_what_it_learns_from_the_dequantised_weights(written, tmp_path):
    (tmp_path / "prompts.txt").write_text("abc\nfed\ncab\nbad\n")
    options = {"steps": 2, "max_tokens": 12, "held_out": 0, "layers": 1, "block_size": 4, "mask_token_id": 0}
    weights = []
    for folder in written("nvfp4"):
        out = tmp_path / folder.name
        train(
            prompts=tmp_path / "prompts.txt",
            out=out,
            model=str(folder),
            device="cpu",
            batch_tokens=64,
            log=None,
            **options,
        )
        weights.append(load_file(Path(out) / "model.safetensors"))
    torch.testing.assert_close(*weights, rtol=0.02, atol=2e-3)
