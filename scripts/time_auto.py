"""Measures output tokens a second with `speculation="auto"` and with plain decoding, at several batch sizes.

    python scripts/time_auto.py --prompts gsm8k                 # the default pair
    python scripts/time_auto.py --shape qwen3-4b                # random weights, so a useless drafter

Each engine first answers one batch untimed. The prefix cache is off.
"""

import argparse
import random
import time
from dataclasses import replace
from itertools import cycle, islice

from dflash import Completion, Engine, KvCacheConfig, SamplingParams
from dflash.bench.shapes import shape_spec
from dflash.cli.script import run_script
from dflash.config import DEFAULT_TARGET, EngineOptions
from dflash.eval.prompt_tokens import encode_record
from dflash.models.pair import Pair, PairSpec, placement
from dflash.prompts import load_prompts


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--shape", help="in place of --model, --draft and --prompts")
    parser.add_argument("--prompts", help="default: the built-in set")
    parser.add_argument("--context", type=int, default=512, help="tokens in a shape's prompts")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--least", type=int, default=16, help="prompts to time at least; a shape times one batch")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    return parser.parse_args()


def speed(pair: Pair, options: EngineOptions, prompts: list, params: SamplingParams) -> tuple[float, list[Completion]]:
    with Engine.from_options(options, pair) as engine:
        if not params.ignore_eos:  # answers end one by one, so every bucket is needed
            engine.warm_up()
        engine.generate(prompts[: options.max_batch], replace(params, max_tokens=min(32, params.max_tokens)))
        start = time.perf_counter()
        done = engine.generate(prompts, params)
        return sum(len(out.token_ids) for out in done) / (time.perf_counter() - start), done


def main() -> None:
    given = arguments()
    options = EngineOptions(given.model, given.draft, kv_cache=KvCacheConfig(prefix_caching=False))
    pair = (shape_spec(given.shape) if given.shape else PairSpec.read(given.model, given.draft)).build(
        *placement(options)
    )
    params = SamplingParams(given.max_tokens, ignore_eos=bool(given.shape))
    if given.shape:
        generator, tokens = random.Random(0), range(pair.target.spec.vocab_size)
        prompts = [generator.choices(tokens, k=given.context) for _ in range(max(given.batches))]
    else:
        prompts = [encode_record(pair.tokenizer, record) for record in load_prompts(given.prompts)]
    print("batch  plain tokens/s  auto tokens/s  ratio  acceptance  mean rows")
    for batch in given.batches:
        work = list(islice(cycle(prompts), batch if given.shape else max(given.least, 4 * batch)))
        sized = replace(options, max_batch=batch, max_seq_len=max(map(len, work)) + given.max_tokens)
        (plain, _), (auto, done) = (speed(own, sized, work, params) for own in (replace(pair, drafter=None), pair))
        steps = sum(len(out.emitted) for out in done)
        emitted, rows = sum(sum(out.emitted) for out in done), steps + sum(sum(out.drafted) for out in done)
        figures = f"{plain:14,.0f}  {auto:13,.0f}  {auto / plain:5.2f}  {emitted / steps:10.2f}  {rows / steps:9.1f}"
        print(f"{batch:5}  {figures}", flush=True)


if __name__ == "__main__":
    run_script(main)
