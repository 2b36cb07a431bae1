"""A merged LoRA adapter gives the logits that `peft` gives with the adapter apart."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from dflash import CheckpointError, Engine, OptionError, SamplingParams, known
from dflash.config import DEFAULT_TARGET
from dflash.eval import ComparisonError, compare, evaluate
from dflash.models.loading.checkpoint import stored_tensors
from dflash.models.pair import PairSpec
from dflash.models.views import run_target
from dflash.train import train
from tests.support import families, tiny
from tests.support.oracles import traces
from tests.support.ranks import launch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

(PROMPT,), PARAMS = tiny.random_prompts([17]), SamplingParams(max_tokens=16)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def write_adapter(folder, base, loader=AutoModelForCausalLM, vocabulary=None, noise=0.1, **keys):
    """Moves all that peft would train, saves it, and returns the model with the adapter apart."""
    model = loader.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | keys))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += noise * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers="auto" if base != DEFAULT_TARGET else False)
    return model.eval().requires_grad_(False)


def built(model, adapter=None):
    spec = PairSpec.read(str(model), None, adapter=adapter and str(adapter))
    return spec.build(torch.float32, torch.device("cpu")).target


def logits(target):
    return target.logits(run_target(target, torch.tensor([PROMPT]))[0])


def assert_matches(oracle, base, adapter):
    wanted = oracle(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0]
    target = built(base, adapter)
    torch.testing.assert_close(logits(target), wanted, atol=5e-4, rtol=1e-3)
    assert (logits(built(base)) - wanted[:, :6]).abs().max() > 0.02
    return target


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {
        "untied": tiny.write_target(folder / "untied", "llama", attention_bias=True, mlp_bias=True),
        "tied": tiny.write_target(folder / "tied", tie_word_embeddings=True, shard_size="40KB"),
    }


@pytest.fixture(scope="module")
def trained(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    write_adapter(folder, pair.target)
    return folder


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "adapter")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"use_rslora": True},
        {
            "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 5},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 20},
        },
        {"use_dora": True},
        {"use_dora": True, "target_modules": ["o_proj", *ENDS]},
        {"target_modules": ["v_proj"], "layers_to_transform": [1], "fan_in_fan_out": True},
        {"target_modules": ["v_proj", "down_proj"], "bias": "all"},
        {"target_modules": ["v_proj", "down_proj"], "bias": "lora_only", "lora_bias": True},
        {"target_modules": ["k_proj"], "modules_to_save": ["input_layernorm", "mlp", "lm_head"]},
        {"target_modules": ["k_proj"], "trainable_token_indices": {"embed_tokens": [4, 1], "lm_head": [2]}},
        {"init_lora_weights": "gaussian"},
        {"init_lora_weights": "orthogonal", "r": 4},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
    ],
    ids=str,
)
def test_each_key_is_honoured(bases, tmp_path, keys):
    assert_matches(write_adapter(tmp_path, bases["untied"], **keys), bases["untied"], tmp_path)


@pytest.mark.parametrize("vocabulary", [None, 9])
@pytest.mark.parametrize(
    ("keys", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ENDS}, False),
        ({"target_modules": ENDS, "ensure_weight_tying": True}, True),
        ({"target_modules": ENDS, "ensure_weight_tying": True, "use_dora": True}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ENDS}, False),
        ({"modules_to_save": ENDS, "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [5, 2]}, True),
    ],
    ids=str,
)
def test_a_tied_head_follows_the_embedding_only_where_it_did_in_training(bases, tmp_path, keys, stays_tied, vocabulary):
    oracle = write_adapter(tmp_path, bases["tied"], vocabulary=vocabulary, **keys)
    assert assert_matches(oracle, bases["tied"], tmp_path).spec.tied == stays_tied


@pytest.mark.parametrize(
    ("kind", "loader", "keys"),
    [
        ("qwen3_5_text", AutoModelForCausalLM, {"use_dora": True, "modules_to_save": ["input_layernorm"]}),
        ("qwen3_5", AutoModelForImageTextToText, {"alpha_pattern": {"language_model.layers.0.*": 9}}),
        ("qwen3_5", AutoModelForCausalLM, {}),
        ("qwen3_5_moe", AutoModelForImageTextToText, {"target_parameters": EXPERTS}),
        ("qwen3_moe", AutoModelForCausalLM, {"target_modules": [], "target_parameters": EXPERTS[1:]}),
        (
            "qwen3_moe",
            AutoModelForCausalLM,
            {"target_modules": ["q_proj", "gate", "gate_proj", "up_proj", "down_proj"]},
        ),
    ],
)
def test_hybrids_and_experts(tmp_path, kind, loader, keys):
    base = families.write_family(tmp_path / "base", kind)
    assert_matches(write_adapter(tmp_path / "adapter", base, loader, **keys), base, tmp_path / "adapter")


@pytest.mark.parametrize("each_expert", [False, True])
def test_factors_for_one_expert_as_transformers_4_trained_them(tmp_path, each_expert):
    base, name = (
        families.write_family(tmp_path, "qwen3_moe", each_expert=each_expert),
        "model.layers.1.mlp.experts.3.up_proj",
    )
    (folder := tmp_path / "adapter").mkdir()
    a, b = torch.full((2, 32), 0.5), torch.arange(32.0).view(16, 2)
    save_file(
        {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}, folder / WEIGHTS
    )
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6}))
    wanted = stored_tensors(built(base), each_expert=True)
    wanted[f"{name}.weight"] += 3 * b @ a
    torch.testing.assert_close(stored_tensors(built(base, folder), each_expert=True), wanted)


def run(engine):
    return traces(engine.generate([PROMPT], PARAMS))


def test_every_way_to_name_an_adapter_gives_the_merged_model(pair, spare, adapter, hub, tmp_path, caplog):
    write_adapter(tmp_path / "again", pair.target).merge_and_unload().save_pretrained(tmp_path / "merged")
    wanted = run(tiny.TinyPair(tmp_path / "merged", pair.draft).engine())
    shutil.copytree(adapter, spare.target, dirs_exist_ok=True)
    assert run(spare.engine()) == wanted != run(pair.engine())
    assert "adapter beside its weights, which is merged" in caplog.text

    assert run(pair.engine(adapter=adapter)) == run(spare.engine(adapter=spare.target)) == wanted
    assert run(tiny.TinyPair(adapter, pair.draft).engine()) == wanted
    with pytest.raises(OptionError, match="has an adapter of its own"):
        spare.engine(adapter=adapter)

    tiny.edit_config(adapter, CONFIG, base_model_name_or_path="me/base", revision="v1")
    hub.publish("me/base", pair.target, "v1")
    hub.publish("me/adapter", adapter)
    hub.publish("me/both", spare.target)
    shutil.copy(pair.target / "config.json", adapter)
    hub.publish("me/with-config", adapter)
    for hub.failure in (None, 503):
        for model, lora in (
            ("me/base", "me/adapter"),
            ("me/adapter", None),
            ("me/both", None),
            ("me/with-config", None),
        ):
            assert run(tiny.TinyPair(model, pair.draft).engine(adapter=lora)) == wanted


def test_names_with_a_trainers_wrappers(pair, trained, adapter):
    tensors = {
        "_orig_mod." + name.replace(".weight", ".default.weight"): tensor.clone()
        for name, tensor in load_file(trained / WEIGHTS).items()
    }
    save_file(tensors, adapter / WEIGHTS)
    assert torch.equal(logits(built(pair.target, adapter)), logits(built(pair.target, trained)))


def test_an_adapters_own_tokenizer_and_generation_config_are_used(pair, adapter):
    def encoded():
        tokenizer = pair.engine(adapter=adapter).pair.tokenizer
        return tokenizer.encode_chat([{"role": "user", "content": "a"}]), tokenizer.eos_ids

    assert encoded() == ([1, 0, 2, 3], set())
    tiny.write_letter_tokenizer(adapter, 6)
    (adapter / "chat_template.jinja").write_text("f{{ messages[0].content }}")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 4}')
    assert encoded() == ([5, 0], {4})


def test_an_adapter_with_no_vocabulary_leaves_the_base_its_tokenizer(pair, adapter, caplog):
    shutil.copy(pair.target / "tokenizer_config.json", adapter)
    assert pair.engine(adapter=adapter).pair.tokenizer.encode("fab") == [5, 0, 1]
    assert "has tokenizer_config.json but no vocabulary" in caplog.text


def test_training_follows_an_adapter_or_a_fine_tune_to_its_base(pair, spare, adapter, hub, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("abcdef\nfedcba\n")

    def card(**keys):
        small = {"steps": 1, "max_tokens": 12, "held_out": 0, "batch_tokens": 32, "batch_anchors": 4}
        train(prompts=prompts, out=tmp_path / "out", overwrite=True, device="cpu", log=None, **small, **keys)
        return (tmp_path / "out/README.md").read_text()

    with pytest.raises(OptionError, match=r"no drafter is known for .*--init"):
        card(model=spare.target, init="auto")
    hub.publish("Qwen/Qwen3-4B", pair.target)
    hub.publish("Qwen/Qwen3-4B", pair.target, "v1")
    hub.publish("z-lab/Qwen3-4B-DFlash-b16", pair.draft)
    tiny.edit_config(adapter, CONFIG, base_model_name_or_path="Qwen/Qwen3-4B")
    tiny.edit_config(spare.target, _name_or_path="Qwen/Qwen3-4B")
    for model in (adapter, spare.target):
        assert "from `z-lab/Qwen3-4B-DFlash-b16`" in card(model=model, init="auto")
    assert "| `thinking` | false |" in card(model=adapter)
    named = card(model="Qwen/Qwen3-4B", revision="v1", adapter=adapter)
    assert "for `Qwen/Qwen3-4B` at `v1` with the adapter `adapter`" in named


def test_an_adapter_names_the_base_whose_drafter_is_taken(pair, adapter, hub):
    tiny.edit_config(adapter, CONFIG, base_model_name_or_path="Qwen/Qwen3-4B")
    hub.publish("Qwen/Qwen3-8B", pair.target)
    hub.publish("z-lab/Qwen3-4B-DFlash-b16", pair.draft)
    settings = evaluate(pair.engine(draft="auto", adapter=adapter), ["abc"], PARAMS).settings
    assert (settings["draft"]["name"], settings["thinking"]) == ("z-lab/Qwen3-4B-DFlash-b16", False)
    with pytest.raises(OptionError, match="was made for Qwen/Qwen3-4B, not Qwen/Qwen3-8B"):
        Engine("Qwen/Qwen3-8B", adapter=adapter)


def test_the_adapter_counts_in_a_runs_model_hash(pair, trained, adapter):
    def measured(engine):
        return evaluate(engine, ["abc"], PARAMS)

    first = measured(pair.engine(adapter=trained))
    assert first.settings["model"]["adapter"] == {"name": str(trained)}
    tiny.edit_config(adapter, CONFIG, peft_version="0.1", lora_alpha=5.0, lora_dropout=0.5, later_key=None)
    compare(first, measured(tiny.TinyPair(adapter, pair.draft).engine()))
    tiny.edit_config(adapter, CONFIG, lora_alpha=6)
    rescaled = measured(pair.engine(adapter=adapter))
    write_adapter(adapter, pair.target, noise=0.2)
    for other in (measured(pair.engine()), rescaled, measured(pair.engine(adapter=adapter))):
        with pytest.raises(ComparisonError, match="the target model's hash"):
            compare(first, other)


def test_training_keeps_an_adapters_answers_apart(pair, trained, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("abcdef\nfedcba\n")
    shared = {"prompts": prompts, "out": tmp_path, "answers_only": True, "max_tokens": 12, "device": "cpu", "log": None}
    base, given, brought = (
        train(**shared, **keys).answers
        for keys in ({"model": pair.target}, {"model": pair.target, "adapter": trained}, {"model": trained})
    )
    assert base != given == brought
    assert len({next(folder.glob("*.safetensors")).read_bytes() for folder in (base, given)}) == 2


def _on_two_ranks(rank, pair, adapter):
    return run(pair.engine(adapter=adapter, tensor_parallel=2))


def test_tensor_parallel_ranks_merge_before_they_cut(tmp_path):
    pair = families.write_pair(tmp_path, "qwen3_5_text", tie_word_embeddings=True)
    modules = ["in_proj_qkv", "out_proj", "q_proj", "o_proj", "down_proj", *ENDS]
    write_adapter(tmp_path / "adapter", pair.target, use_dora=True, target_modules=modules)
    wanted = run(pair.engine(adapter=tmp_path / "adapter"))
    assert wanted != run(pair.engine())
    assert [ended.result for ended in launch(2, _on_two_ranks, pair, tmp_path / "adapter")] == [wanted] * 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        *(({"init_lora_weights": name}, name) for name in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"r": 4}, "has rank 3, and r or rank_pattern in adapter_config.json gives 4"),
        ({"r": 0}, "r in adapter_config.json is 0"),
        ({"lora_alpha": "5"}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
    ],
    ids=str,
)
def test_a_key_is_refused_by_name(pair, adapter, keys, words):
    tiny.edit_config(adapter, CONFIG, **keys)
    with pytest.raises(CheckpointError, match=f"^the adapter .*{words}"):
        pair.engine(adapter=adapter)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("layers.0.mlp.up_proj.lora_A.weight", None, "lacks model.layers.0.mlp.up_proj.lora_A.weight"),
        ("layers.0.mlp.up_proj.lora_A.weight", (3, 31), "does not fit model.layers.0.mlp.up_proj.weight"),
        ("layers.0.mlp.up_proj.lora_A.weight", (0,), "no matrices of one rank"),
        ("layers.0.mlp.up_proj.lora_B.bias", (48,), "lora_bias needs a base that has biases"),
        ("layers.0.mlp.up_proj.lora_magnitude_vector", (48,), "holds .*lora_magnitude_vector"),
        ("layers.7.input_layernorm.weight", (32,), "layers.7.input_layernorm.weight, which the target does not have"),
        ("norm.weight", (1,), "does not fit model.norm.weight"),
        ("embed_tokens.weight", (9, 32), "resizes the vocabulary, and lacks lm_head.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(pair, trained, adapter, name, shape, words):
    tensors = load_file(trained / WEIGHTS) | {f"base_model.model.model.{name}": shape and torch.ones(shape)}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, adapter / WEIGHTS)
    with pytest.raises(CheckpointError, match=words):
        pair.engine(adapter=adapter)


def test_an_adapter_that_is_not_whole(pair, adapter, tmp_path):
    tiny.edit_config(adapter, CONFIG, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(CheckpointError, match=r"needs its base.*no such folder.*--adapter"):
        Engine(adapter)
    save_file({}, adapter / WEIGHTS)
    with pytest.raises(CheckpointError, match="holds nothing"):
        pair.engine(adapter=adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="never from a pickle"):
        pair.engine(adapter=adapter)
    with pytest.raises(CheckpointError, match=f"has no {CONFIG}"):
        pair.engine(adapter=pair.target)


@pytest.mark.hub
def test_a_lora_on_the_default_target_gives_pefts_text_with_the_default_drafter(tmp_path):
    oracle = write_adapter(tmp_path, DEFAULT_TARGET, noise=0.02, r=8, lora_alpha=16, task_type="CAUSAL_LM")
    engine = Engine(tmp_path, device="cpu", speculation="chain", max_batch=1, max_seq_len=256)
    (out,) = engine.chat(
        [[{"role": "user", "content": "Write a Python function that adds two numbers."}]], SamplingParams(32)
    )
    prompt = torch.tensor([out.prompt_token_ids])

    def greedy():
        return oracle.generate(input_ids=prompt, do_sample=False, max_new_tokens=32)[0, prompt.shape[1] :].tolist()

    assert out.token_ids == (tokens := greedy())
    assert out.text == AutoTokenizer.from_pretrained(DEFAULT_TARGET).decode(tokens, skip_special_tokens=True)
    with oracle.disable_adapter():
        assert greedy() != tokens
    assert engine.pair.draft_source.name == known.DEFAULT_DRAFTER
    assert out.acceptance_length > 1.5
