"""A tiny pair with real acceptance, trained in a few seconds by a seeded loop.

The language has the letters `a` to `t`. A prompt repeats one *key*, from `e` to `h`, among other letters. The answer
walks through the letters `i` to `t` in an order that is that key's own, so a drafter must read its context to follow.
Each walk starts at one of the order's first four letters. The target was taught no rule for that choice, so it depends
on all the text before: answers differ, and drafts often miss there.
"""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from dflash.models.drafters.dflash import Drafter
from dflash.models.loading.checkpoint import random_weights, stored_tensors
from dflash.models.pair import PairSpec
from dflash.models.views import run_drafter, run_target
from dflash.train import train
from tests.support import families, tiny

VOCABULARY, BLOCK_SIZE, TAPS = 20, 6, (1, 2)
_KEYS, _WORDS = range(4, 8), range(8, VOCABULARY)
_PROMPT_LETTERS, _LENGTH, _RATE = range(4, 13), 56, 6e-3
_SHAPE = {"taps": TAPS, "block_size": BLOCK_SIZE, "intermediate_size": 128, "head_dim": 16, "rope_theta": 10.0}


def trained_prompts(count, seed=0):
    """User messages in the pair's language, all different. Answers of up to 40 tokens suit the drafter."""
    rng, texts = random.Random(seed), {}
    while len(texts) < count:
        texts["".join(chr(97 + token) for token in _message(rng, _KEYS[len(texts) % len(_KEYS)]))] = None
    return list(texts)


def write_trained_pair(folder):
    target = tiny.write_target(Path(folder) / "target", vocab_size=VOCABULARY, num_hidden_layers=4)
    tiny.write_letter_tokenizer(target, VOCABULARY)
    draft = tiny.write_drafter(Path(folder) / "draft", target, **_SHAPE)
    spec = PairSpec.read(str(target), str(draft))
    model = spec.build(torch.float32, torch.device("cpu")).target
    with torch.device("meta"):
        drafter = Drafter(spec.draft)
    random_weights(drafter, torch.float32, torch.device("cpu"), std=0.1)
    texts, generator = _teach(model, target, 100)
    features = run_target(model, texts, TAPS)[1].unflatten(0, texts.shape)

    def draft_loss(rows):
        anchors = torch.randint(_PROMPT_LETTERS[0] + 3, _LENGTH - BLOCK_SIZE, (len(rows), 12), generator=generator)
        hidden = run_drafter(drafter, model, texts[rows], features[rows].flatten(0, 1), anchors, BLOCK_SIZE)
        labels = texts[rows].gather(1, (anchors[:, :, None] + torch.arange(1, BLOCK_SIZE)).flatten(1))
        return F.cross_entropy(model.logits(hidden[:, :, 1:].flatten(0, 2)), labels.flatten())

    _fit(drafter, draft, draft_loss, len(texts), 8, 200, generator)
    return tiny.TinyPair(target, draft)


def write_hybrid_target(folder):
    """A target with recurrent layers that speaks the language."""
    target = families.write_family(folder, "qwen3_5_text", vocab_size=VOCABULARY)
    tiny.write_letter_tokenizer(target, VOCABULARY)
    _teach(PairSpec.read(str(target), None).build(torch.float32, torch.device("cpu")).target, target, 250)
    return target


def train_drafter(target, folder, device="cpu"):
    """With `dflash train`, from random weights. Its layers have a window, so it depends on its recent context."""
    (prompts := Path(folder) / "prompts.txt").write_text("\n".join(trained_prompts(128, seed=2)))
    window = {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True, "sliding_window": 20}
    first = tiny.write_drafter(Path(folder) / "first", target, **_SHAPE, **window)
    recipe = {"init": first, "learning_rate": 1e-2, "steps": 200, "evaluations": 1}
    sizes = {"max_tokens": 44, "batch_tokens": 320, "batch_anchors": 96}
    place = {"out": Path(folder) / "draft", "device": device, "dtype": "float32", "compile": False, "log": None}
    return tiny.TinyPair(target, train(model=target, prompts=prompts, **recipe, **sizes, **place).drafter)


def _teach(model, target, steps):
    """Fits the target to the language, and returns the texts and the generator that drew among them."""
    rng = random.Random(0)
    orders = {key: rng.sample(_WORDS, len(_WORDS)) for key in _KEYS}
    texts = torch.tensor([_text(rng, orders) for _ in range(256)])
    generator = torch.Generator().manual_seed(0)

    def target_loss(rows):
        logits = model.logits(run_target(model, texts[rows])[0]).unflatten(0, (len(rows), -1))
        labels = texts[rows, 1:].where((texts[rows] == 3).cummax(1).values[:, :-1], -100)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten())

    _fit(model, target, target_loss, len(texts), 8, steps, generator)
    return texts, generator


def _message(rng, key):
    return [key if at % 2 == 0 else rng.choice(_WORDS) for at in range(rng.choice(_PROMPT_LETTERS))]


def _text(rng, orders):
    """A message in the chat template, and an answer."""
    key = rng.choice(_KEYS)
    tokens = [1, *_message(rng, key), 2, 3]
    while len(tokens) < _LENGTH:
        tokens += orders[key][rng.randrange(4) :]
    return tokens[:_LENGTH]


def _fit(module, folder, loss_of, texts, batch, steps, generator):
    optimizer = torch.optim.Adam(module.requires_grad_().parameters(), _RATE, (0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
        optimizer.zero_grad()
        loss_of(torch.randint(texts, (batch,), generator=generator)).backward()
        optimizer.step()
    tensors = {
        name: tensor.contiguous().clone() for name, tensor in stored_tensors(module.requires_grad_(False)).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
