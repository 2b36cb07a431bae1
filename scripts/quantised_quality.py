"""Measures what quantising costs a small dense target: its perplexity, and its drafter's acceptance length.

    python scripts/quantised_quality.py --prompts gsm8k.jsonl humaneval.jsonl.gz mt-bench.jsonl

FP8 is `quantization="fp8"`. The int4 file is written here by rounding to the nearest, in the format of
compressed-tensors; where that library is installed, `transformers` scores the same file. Perplexity is that of the
prompts' own text, in windows of 512 tokens. Only a GPU with FP8 tensor cores rounds the activations too.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from dflash import Engine, KvCacheConfig, SamplingParams, known
from dflash.cli.script import positive_integer, run_script
from dflash.config import DEFAULT_TARGET, EngineOptions
from dflash.eval import evaluate, summarize
from dflash.models.loading.source import Source
from dflash.models.tokenizer import Tokenizer
from dflash.prompts import load_prompts

WINDOW = 512


def write_int4(source: Source, folder: Path, group: int) -> None:
    """Rounds every matrix of the layers to symmetric int4."""
    tensors = {name: tensor for file in source.weight_files() for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        groups = weight.float().unflatten(1, (-1, group))
        scales = (groups.abs().amax(2) / 7.5).clamp(min=1e-8).to(weight.dtype)
        codes = ((groups / scales[..., None]).round().clamp(-8, 7) + 8).flatten(1).to(torch.uint8)
        tensors[f"{name}_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
        tensors[f"{name}_scale"], tensors[f"{name}_shape"] = scales, torch.tensor(weight.shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    config = source.json("config.json")
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer.load(source).backend.save_pretrained(folder)
    if source.has("generation_config.json"):
        (folder / "generation_config.json").write_text(json.dumps(source.json("generation_config.json")))


def our_logprobs(engine: Engine, windows: list[list[int]]) -> list[float]:
    done = engine.generate(windows, SamplingParams(1, prompt_logprobs=0))
    return [token.logprob for out in done for token in out.prompt_logprobs[1:]]


@torch.no_grad()
def their_logprobs(folder: str, windows: list[list[int]]) -> Iterator[float]:
    config = CompressedTensorsConfig(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    for window in map(torch.tensor, windows):
        yield from (-F.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")).tolist()


def perplexity(logprobs: Iterable[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=known.DEFAULT_NAME)
    parser.add_argument("--prompts", nargs="+", default=[None], help="default: the built-in set")
    parser.add_argument("--limit", type=positive_integer, default=64, help="prompts from each file")
    parser.add_argument("--max-tokens", type=positive_integer, default=256)
    parser.add_argument(
        "--group", type=positive_integer, default=64, help="inputs that share an int4 scale; it divides the widths"
    )
    given = parser.parse_args()
    source, sets = Source(given.model, "target"), [load_prompts(file, limit=given.limit) for file in given.prompts]
    text = "\n\n".join(record.messages[-1]["content"] for records in sets for record in records)
    tokens = Tokenizer.load(source).backend.encode(text)
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW)]
    options = EngineOptions(given.model, given.draft, speculation="chain", max_batch=given.limit, max_seq_len=2048)
    names = [Path(file or "built-in").name for file in given.prompts]
    print(f"{len(tokens):,} tokens\n")
    print(f"| | Perplexity | {' | '.join(names)} |\n|{'---|' * (len(names) + 2)}")
    with tempfile.TemporaryDirectory() as folder:
        write_int4(source, Path(folder), given.group)
        changes = {
            "as stored": {},
            "FP8 weights": {"quantization": "fp8"},
            "int4 weights": {"model": folder},
            "FP8 K/V": {"kv_cache": KvCacheConfig(dtype="fp8")},
        }
        for name, own in changes.items():
            with Engine.from_options(replace(options, **own)) as engine:
                figures = [perplexity(our_logprobs(engine, windows))]
                runs = [evaluate(engine, records, SamplingParams(given.max_tokens)) for records in sets]
            figures += [summarize(run).acceptance_length for run in runs]
            print(f"| {name} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)
        if find_spec("compressed_tensors"):
            print(f"| int4 in transformers | {perplexity(their_logprobs(folder, windows)):.3f} |")
    return 0


if __name__ == "__main__":
    run_script(main)
