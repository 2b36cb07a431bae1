"""Measures what a JSON schema costs: a step's time at batch 1, and `speculation="auto"` against plain decoding at 32.

    python scripts/time_grammar.py                                   # the Qwen3-4B shape, on a GPU
    python scripts/time_grammar.py --model FOLDER --draft FOLDER     # a real pair, with its own tokenizer

A shape has random weights and a made-up vocabulary, so it needs no files. Its answers stay inside strings most of the
time. Nearly every draft is allowed there, so nearly every row needs its mask. The exit code is 1 if a chain's step is
over 10% longer under the schema, or if `auto` is over 2% slower than plain decoding under it.

An answer that repeats itself can fill its context early. Fewer steps are then timed, and a warning says which.
"""

import argparse
import random
import sys
import time
from dataclasses import replace
from itertools import product
from string import ascii_lowercase
from typing import NamedTuple

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.bench.shapes import shape_spec
from dflash.cli.script import positive_integer, run_script
from dflash.config import EngineOptions
from dflash.engine.outputs import require_no_error
from dflash.errors import OptionError
from dflash.models.pair import Pair, PairSpec, placement
from dflash.models.tokenizer import Tokenizer

FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["author", "editor", "reader"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "biography": {"type": "string"},
}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}  # so that no answer ends
PROMPT = "List a hundred people as JSON, each with a name, an age, a role, tags and a biography.\n"


class Timing(NamedTuple):
    step_ms: float
    tokens_per_second: float


def made_up_tokenizer(size: int) -> Tokenizer:
    """Has every byte, runs of spaces, clusters of JSON's punctuation, and for the rest words."""
    space, line = "Ġ", "Ċ"  # as byte-level BPE spells them
    clusters = ["".join(marks) for length in (2, 3) for marks in product('",:{}[].\\' + space + line, repeat=length)]
    indents = [start + space * width for start in ("", line) for width in range(1, 33)]
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *clusters, *indents])
    draw = random.Random(0)
    while len(tokens) < size - 1:
        tokens[draw.choice(("", space)) + "".join(draw.choices(ascii_lowercase, k=draw.randint(2, 9)))] = None
    backend = Backend(models.BPE(dict(zip(tokens, range(size - 1), strict=False)), []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    fast = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    return Tokenizer(fast, frozenset([fast.eos_token_id]))


def timed(engine: Engine, params: SamplingParams, steps: int) -> Timing:
    """Times a full batch's steps, after as many that compile kernels, capture graphs and teach the policy.

    An answer that repeats itself can fill its context first. The later half of the steps until then is timed.
    """
    ids = [engine.add(f"{number}. {PROMPT}", params) for number in range(engine.options.max_batch)]
    clock, tokens = [time.perf_counter()], list[int]()
    while len(tokens) < 2 * steps:
        pieces = engine.step()
        if any(piece.completion for piece in pieces):
            break
        clock.append(time.perf_counter())
        tokens.append(sum(len(piece.token_ids) for piece in pieces))
    for completion in filter(None, (piece.completion for piece in pieces)):
        require_no_error(completion)
    if engine.stats().waiting or not any(tokens):
        raise OptionError("the whole batch did not run together; try more --steps, or a smaller --batch")
    for request in ids:
        engine.abort(request)
    while engine.busy:
        engine.step()
    first = len(tokens) // 2
    if len(tokens) < 2 * steps:
        print(f"warning: an answer ended, so the next row has steps {first + 1} to {len(tokens)} only", file=sys.stderr)
    seconds = clock[-1] - clock[first]
    return Timing(1e3 * seconds / (len(tokens) - first), sum(tokens[first:]) / seconds)


def free_and_constrained(pair: Pair, options: EngineOptions, steps: int) -> tuple[Timing, Timing]:
    with Engine.from_options(options, pair) as engine:
        free = SamplingParams(engine.max_seq_len, ignore_eos=True)
        constrained = SamplingParams(engine.max_seq_len, json_schema=SCHEMA)
        return timed(engine, free, steps), timed(engine, constrained, steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="qwen3-4b")
    parser.add_argument("--model", help="in place of --shape")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--steps", type=positive_integer, default=100)
    parser.add_argument("--batch", type=int, default=32, help="of the second comparison; 0 leaves it out")
    given = parser.parse_args()
    spec = PairSpec.read(given.model, given.draft) if given.model else shape_spec(given.shape)
    length = min(256 + 32 * given.steps, spec.target.max_positions)
    options = EngineOptions(max_batch=1, max_seq_len=length, kv_cache=KvCacheConfig(prefix_caching=False))
    pair = spec.build(*placement(options))
    if not given.model:
        pair = replace(pair, tokenizer=made_up_tokenizer(spec.target.vocab_size))
    plain = replace(pair, drafter=None)

    print(f"{given.model or given.shape} on {pair.device}\nbatch 1    free ms  schema ms  ratio")
    ratios = {}
    for name, own, speculation in (("chain", pair, "chain"), ("tree", pair, "tree"), ("plain", plain, "chain")):
        free, constrained = free_and_constrained(own, replace(options, speculation=speculation), given.steps)
        ratios[name] = constrained.step_ms / free.step_ms
        print(f"{name:8} {free.step_ms:9.3f} {constrained.step_ms:10.3f} {ratios[name]:6.3f}", flush=True)
    if not given.batch:
        return int(ratios["chain"] > 1.1)

    print(f"batch {given.batch:<3} free tokens/s  schema tokens/s")
    speeds = {}
    for name, own, speculation in (("plain", plain, "auto"), ("auto", pair, "auto"), ("chain", pair, "chain")):
        sized = replace(options, max_batch=given.batch, speculation=speculation)
        free, constrained = free_and_constrained(own, sized, given.steps)
        speeds[name] = constrained.tokens_per_second
        print(f"{name:8} {free.tokens_per_second:14,.0f} {speeds[name]:16,.0f}", flush=True)
    print(f"auto over plain, under the schema: {speeds['auto'] / speeds['plain']:.3f}")
    return int(ratios["chain"] > 1.1 or speeds["auto"] < 0.98 * speeds["plain"])


if __name__ == "__main__":
    run_script(main)
