"""Makes and trains small pairs in seconds, for checks on a machine that can download none.

    python scripts/small_pairs.py hybrid FOLDER

It writes `target`, `draft` and `prompts.jsonl` into the folder. The heads have the published sizes, so the kernels take
their usual tiles. In the pairs' language the last two words decide the next, but a quarter of the time they leave an
even choice of two. Some words also have a synonym whose logit nearly ties with theirs, so that a text shows small
changes in rounding.
"""

import argparse
import atexit
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no installing

from dflash.cli.script import run_script
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.dflash2 import BlockConv
from dflash.models.drafters.export import drafter_config, save_drafter
from dflash.models.drafters.spec import draft_spec
from dflash.models.loading.checkpoint import random_weights, stored_tensors
from dflash.models.spec import target_spec
from dflash.models.target import Target
from dflash.models.views import run_drafter, run_target

KINDS = ("hybrid", "experts", "dflash2", "dense")
WORDS, SYNONYMS, BLOCK_SIZE, TAPS, PROMPTS = 64, 16, 8, (1, 2), 200
MASK = WORDS + SYNONYMS  # the last token
_CONTEXTS = 2  # the word before the last counts only by its remainder
_LENGTH, _RATE, _STEPS = 64, 2e-3, 150
_DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 8}

Model = TypeVar("Model", bound=nn.Module)


def target_config(kind: str, width: int) -> dict[str, Any]:
    head = width // 4
    config: dict[str, Any] = {
        "model_type": "qwen3",
        "vocab_size": MASK + 1,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
    }
    if kind == "hybrid":
        heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "head_dim": 2 * head}
        dims = {"linear_key_head_dim": head, "linear_value_head_dim": head, "linear_conv_kernel_dim": 4}
        return config | heads | dims | {"model_type": "qwen3_5_text", "full_attention_interval": 4}
    if kind == "experts":
        experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": width // 2}
        return config | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True}
    return config


def write_texts(count: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    usual, other = torch.randint(WORDS, (2, _CONTEXTS, WORDS), generator=generator)
    other = other.where(torch.rand(other.shape, generator=generator) < 0.25, usual)
    words = list(torch.randint(WORDS, (2, count), generator=generator))
    while len(words) < length:
        context, heads = (words[-2] % _CONTEXTS, words[-1]), torch.rand(count, generator=generator) < 0.5
        words.append(usual[context].where(heads, other[context]))
    return torch.stack(words, dim=1)


def new_model(build: Callable[[], Model], device: torch.device) -> Model:
    with torch.device("meta"):
        model = build()
    random_weights(model, torch.float32, device)
    for name, weight in model.named_parameters():
        if name.endswith("conv1d.weight"):
            weight.data.mul_(20)
        elif name.endswith("A_log"):  # the heads forget over about 3 to 100 tokens
            weight.data.copy_(torch.linspace(-4.5, -1, len(weight)))
    for module in model.modules():
        if isinstance(module, BlockConv):
            module.base_kernel.data[:, 0] += 1
    return model


def fit(model: nn.Module, loss_of: Callable[[Tensor], Tensor], batches: Tensor) -> float:
    """Returns the last loss."""
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), _RATE, (0.9, 0.95))
    for step, texts in enumerate(batches):
        optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 10, 1, 2 * (1 - step / len(batches)))
        optimizer.zero_grad()
        (loss := loss_of(texts)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.requires_grad_(False)
    return loss.item()


def add_synonyms(target: Target, texts: Tensor) -> None:
    """A synonym's row in the head differs from its word's only where the states before that word hardly vary."""
    states = run_target(target, texts)[0].unflatten(0, texts.shape)[:, :-1]
    head, embedding = target.head.weight, target.embed_tokens.weight
    changes = 0.02 * torch.randn(SYNONYMS, head.shape[1], generator=torch.Generator().manual_seed(0))
    for word, change in enumerate(changes):
        usual = torch.linalg.svd(states[texts[:, 1:] == word].cpu(), full_matrices=False).Vh[:8]
        head[WORDS + word] = head[word] + (change - usual.T @ (usual @ change)).to(head.device)
        embedding[WORDS + word] = embedding[word]


def save_target(target: Target, config: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in stored_tensors(target).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    backend = Tokenizer(models.WordLevel({f"w{word}": word for word in range(MASK + 1)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def write_small_pair(kind: str, folder: Path, steps: int = _STEPS) -> None:
    """Without a GPU the pair is far narrower."""
    device, width, batch = ("cuda", 512, 32) if torch.cuda.is_available() else ("cpu", 64, 8)
    config, place = target_config(kind, width), torch.device(device)
    spec, batches = target_spec(config, kind), write_texts(steps * batch, _LENGTH).to(place).view(steps, batch, -1)
    sizes = {"intermediate_size": 2 * width, "heads": 4, "kv_heads": 2, "head_dim": width // 4, "rope_theta": 100.0}
    own = drafter_config(spec, layers=2, block_size=BLOCK_SIZE, taps=TAPS, mask_token_id=MASK, **sizes)
    own |= {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True, "sliding_window": 16}
    if kind == "dflash2":
        own |= {"architectures": ["DFlash2DraftModel"], "dflash_config": own["dflash_config"] | _DFLASH2}
    target = new_model(partial(Target, spec), place)
    drafter = new_model(partial(Drafter, draft_spec(own, spec, kind)), place)

    def target_loss(texts: Tensor) -> Tensor:
        logits = target.logits(run_target(target, texts)[0]).unflatten(0, texts.shape)
        return F.cross_entropy(logits[:, 1:-1].flatten(0, 1), texts[:, 2:].flatten())

    def draft_loss(texts: Tensor) -> Tensor:
        anchors = torch.arange(2, _LENGTH - BLOCK_SIZE, 3, device=place).expand(len(texts), -1)
        hidden = run_drafter(drafter, target, texts, run_target(target, texts, TAPS)[1], anchors, BLOCK_SIZE)
        labels = texts.gather(1, (anchors[..., None] + torch.arange(1, BLOCK_SIZE, device=place)).flatten(1))
        return F.cross_entropy(target.logits(hidden[:, :, 1:].flatten(0, 2)), labels.flatten())

    losses = [fit(target, target_loss, batches)]
    add_synonyms(target, batches.flatten(0, 1)[:64])
    losses.append(fit(drafter, draft_loss, batches))
    print(f"trained a {kind} pair of width {width}; losses {losses[0]:.2f} and {losses[1]:.2f}", flush=True)
    save_target(target, config, folder / "target")
    save_drafter(drafter, own, "A drafter for a made-up language.\n", folder / "draft")
    texts = [text[: 3 + number * 37 % 150] for number, text in enumerate(write_texts(PROMPTS, 153).tolist())]
    lines = [json.dumps({"prompt": " ".join(f"w{word}" for word in text)}) + "\n" for text in texts]
    (folder / "prompts.jsonl").write_text("".join(lines))


def small_pair(kind: str) -> tuple[str, str, str]:
    """Returns the target, the drafter and the prompts of a pair that lasts as long as this process."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    write_small_pair(kind, folder)
    return str(folder / "target"), str(folder / "draft"), str(folder / "prompts.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS, help="with dflash2, a dense target and that drafter")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=_STEPS, help="of training, for each model")
    given = parser.parse_args()
    if given.steps < 1:
        parser.error("--steps must be at least 1")
    write_small_pair(given.kind, given.folder, given.steps)


if __name__ == "__main__":
    run_script(main)
