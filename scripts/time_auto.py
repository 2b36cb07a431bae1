"""Measures output tokens a second with `speculation="auto"` and with plain decoding, at several batch sizes.

    python scripts/time_auto.py --prompts gsm8k                                     # the default pair
    python scripts/time_auto.py --shape qwen3-4b                                    # random weights: a useless drafter
    python scripts/time_auto.py --shape qwen3-4b --draft lookup --temperature 100   # lookup alone on random text

Greedy text from random weights can fall into a loop, which lookup would copy. So the worst case has `--no-lookup`
beside a drafter, or a high temperature; the acceptance column tells. Each engine first answers one batch untimed. The
prefix cache is off.
"""

import argparse
import random
import statistics
import time
from dataclasses import replace
from itertools import cycle, islice

from dflash import Completion, Engine, KvCacheConfig, SamplingParams
from dflash.bench.shapes import shape_spec
from dflash.cli.script import positive_integer, run_script
from dflash.config import DEFAULT_TARGET, EngineOptions, means_lookup
from dflash.eval.prompt_tokens import encode_record
from dflash.models.pair import Pair, PairSpec, placement
from dflash.prompts import load_prompts


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--shape", help="in place of --model, --prompts, and any --draft but lookup")
    parser.add_argument("--lookup", action=argparse.BooleanOptionalAction, help="beside a drafter; default: on")
    parser.add_argument("--prompts", help="default: the built-in set")
    parser.add_argument("--raw", action="store_true", help="continue the prompts, with no chat template")
    parser.add_argument("--context", type=positive_integer, default=512, help="tokens in a shape's prompts")
    parser.add_argument("--max-tokens", type=positive_integer, default=256)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--least", type=int, default=16, help="prompts to time at least; a shape times one batch")
    parser.add_argument("--batches", type=positive_integer, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument(
        "--repeats", type=positive_integer, default=1, help="of each timing, of which the median counts"
    )
    parser.add_argument("--least-ratio", type=float, default=0.0, help="exit with 1 if a batch falls under this")
    return parser.parse_args()


def speed(
    pair: Pair, options: EngineOptions, prompts: list, params: SamplingParams, repeats: int
) -> tuple[float, list[Completion]]:
    seeded = [replace(params, seed=number) for number in range(len(prompts))]
    speeds, done = [], []
    with Engine.from_options(options, pair) as engine:
        if not params.ignore_eos:  # answers end one by one, so every bucket is needed
            engine.warm_up(params=params)
        first = prompts[: options.max_batch]
        until_full = sum(map(len, first)) // options.max_prefill_tokens  # steps, so that no bucket is new when timed
        engine.generate(first, replace(params, max_tokens=min(until_full + 32, params.max_tokens)))
        for _ in range(repeats):
            start = time.perf_counter()
            own = engine.generate(prompts, seeded)
            speeds.append(sum(len(out.token_ids) for out in own) / (time.perf_counter() - start))
            done += own
    return statistics.median(speeds), done


def main() -> int:
    given = arguments()
    options = EngineOptions(given.model, given.draft, kv_cache=KvCacheConfig(prefix_caching=False), lookup=given.lookup)
    params = SamplingParams(given.max_tokens, temperature=given.temperature, ignore_eos=bool(given.shape))
    spec = shape_spec(given.shape, not means_lookup(given.draft)) if given.shape else PairSpec.from_options(options)
    pair = spec.build(*placement(options))
    if given.shape:
        generator, tokens = random.Random(0), range(pair.target.spec.vocab_size)
        prompts = [generator.choices(tokens, k=given.context) for _ in range(max(given.batches))]
    else:
        prompts = [encode_record(pair.tokenizer, record, raw=given.raw) for record in load_prompts(given.prompts)]
    print("batch  plain tokens/s  auto tokens/s  ratio  acceptance  mean rows")
    ratios = []
    for batch in given.batches:
        work = list(islice(cycle(prompts), batch if given.shape else max(given.least, 4 * batch)))
        sized = replace(options, max_batch=batch, max_seq_len=max(map(len, work)) + given.max_tokens)
        undrafted = replace(sized, draft=None, lookup=None)
        plain, _ = speed(replace(pair, drafter=None), undrafted, work, params, given.repeats)
        auto, done = speed(pair, sized, work, params, given.repeats)
        steps = max(1, sum(len(out.emitted) for out in done))
        emitted, rows = sum(sum(out.emitted) for out in done), steps + sum(sum(out.drafted) for out in done)
        ratios.append(auto / plain)
        figures = f"{plain:14,.0f}  {auto:13,.0f}  {ratios[-1]:5.3f}  {emitted / steps:10.2f}  {rows / steps:9.2f}"
        print(f"{batch:5}  {figures}", flush=True)
    return int(min(ratios) < given.least_ratio)


if __name__ == "__main__":
    run_script(main)
