"""Tiny checkpoints on disk, in the published layouts. `transformers` builds the targets."""

import json
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from dflash import Engine
from dflash.config import EngineOptions

BYTE_VOCABULARY = 259  # 256 bytes, then <|im_start|>, <|im_end|> and <|mask|>
END_OF_TURN = 257
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}"
)


@dataclass(frozen=True)
class TinyPair:
    target: Path
    draft: Path

    def engine(self, proposer=None, policy=None, **options):
        """On the CPU in float32 with a chain, unless told otherwise."""
        defaults = {"draft": self.draft, "device": "cpu", "dtype": "float32", "speculation": "chain"}
        if proposer or policy:
            given = EngineOptions(self.target, **defaults | options)
            return Engine.from_options(given, proposer=proposer, policy=policy)
        return Engine(self.target, **defaults | options)

    @property
    def flags(self):
        return ["--model", str(self.target), "--draft", str(self.draft), "--device", "cpu"]


def randomise(name, shape, generator):
    """Weights large enough that each token and each position matter; norms and biases are not trivial."""
    noise = torch.randn(shape, generator=generator)
    if "norm" in name:
        return (1 + 0.3 * noise) * (3 if "q_norm" in name else 1)  # sharp attention keeps a text out of short loops
    return 0.3 * noise if len(shape) == 1 or "embed" in name else 1.5 * noise / shape[1] ** 0.5


def write_target(folder, family="qwen3", seed=7, shard_size="1GB", **keys):
    defaults = {
        "vocab_size": 6,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if family == "qwen3":
        defaults["head_dim"] = 16
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **defaults | keys))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(randomise(name, parameter.shape, generator))
    model.save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def write_drafter(folder, target, seed=2, taps=(0, 1), mask_token_id=0, own=None, **keys):
    """`keys` go to the top level of the config, and `own` under `dflash_config`."""
    of_target = read_config(target)
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "vocab_size": of_target["vocab_size"],
        "hidden_size": of_target["hidden_size"],
        "num_target_layers": of_target["num_hidden_layers"],
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 300.0,
        "max_position_embeddings": 256,
        "block_size": 4,
        "dflash_config": {"target_layer_ids": list(taps), "mask_token_id": mask_token_id, **(own or {})},
    } | keys
    generator = torch.Generator().manual_seed(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    tensors = {name: randomise(name, shape, generator) for name, shape in _draft_shapes(config, len(taps)).items()}
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return Path(folder)


def _draft_shapes(config, taps):
    hidden, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "self_attn.q_norm": (dim,),
        "self_attn.k_norm": (dim,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"fc": (hidden, taps * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    if "selector_rank" in (own := config["dflash_config"]):
        size, rank = own["conv_kernel_size"], own["selector_rank"]
        for index, conv in product(range(config["num_hidden_layers"]), ("attention_conv", "mlp_conv")):
            shapes[f"layers.{index}.{conv}.base_kernel"] = (2, size, hidden)
            shapes[f"layers.{index}.{conv}.kernel_projection.weight"] = (
                2 * size * hidden // own["conv_group_size"],
                hidden,
            )
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
        shapes |= {
            f"candidate_selector.{side}cessor_codebook": (config["vocab_size"], rank) for side in ("prede", "suc")
        }
    return shapes


def write_byte_tokenizer(folder):
    """Token `i` is byte `i`."""
    shown = [byte for byte in range(256) if 33 <= byte <= 126 or (161 <= byte != 173)]
    letters = {byte: chr(byte) for byte in shown}
    letters |= {byte: chr(256 + n) for n, byte in enumerate(byte for byte in range(256) if byte not in shown)}
    backend = Tokenizer(models.BPE({letter: byte for byte, letter in letters.items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|mask|>"])
    _save_tokenizer(backend, folder, TEMPLATE, eos_token="<|im_end|>")


def write_letter_tokenizer(folder, size):
    """Token `i` is the `i`-th letter, and any other character is a letter too: a tiny vocabulary that takes text."""
    backend = Tokenizer(models.BPE({chr(97 + i): i for i in range(size)}, [], unk_token="a"))
    backend.decoder = decoders.Fuse()
    template = "{% for m in messages %}b{{ m.content }}c{% endfor %}d{% if enable_thinking is false %}b{% endif %}"
    _save_tokenizer(backend, folder, template)


def _save_tokenizer(backend, folder, template, **tokens):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edit_config(folder, file="config.json", **keys):
    """A value of `...` deletes its key."""
    path = Path(folder) / file
    content = json.loads(path.read_text()) | keys
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def with_pages(cache, plan, pages):
    """Returns the `KvCacheConfig` under which the pools of `plan` get exactly these pages."""
    sizes = [count * pool.page_bytes + 8 for count, pool in zip(pages, plan.pools, strict=True)]
    return replace(cache, max_bytes=sum(sizes), pool_ratio=[size / sum(sizes) for size in sizes])


def random_prompts(lengths, vocabulary=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]
