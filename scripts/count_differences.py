"""Checks batch invariance: counts the tokens that differ between batch sizes, and with and without the drafter.

    python scripts/count_differences.py --prompts FILE [FILE ...] --limit 200
    python scripts/count_differences.py --small-pair hybrid --speculation tree

It runs with `deterministic=True`, and exits with 1 if any token differs, or any `emitted` between batch sizes. Each
batch size has its own size of prefill chunk. Batch 1 has no prefix cache, and at batch 7 the pools are so small that
requests are preempted. A tree is neither preempted nor compared with plain decoding, since it promises neither.
"""

import argparse
import sys
from dataclasses import replace
from itertools import product, zip_longest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))  # `small_pairs` adds the checkout, which needs no installing

from small_pairs import KINDS, small_pair

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.cli.script import positive_integer, run_script
from dflash.config import DEFAULT_TARGET, EngineOptions
from dflash.eval.prompt_tokens import encode_record
from dflash.models.pair import PairSpec, placement
from dflash.prompts import load_prompts

CHUNKS = {1: 2048, 7: 100, 32: 500}  # for each batch size, the most tokens in a prefill pass


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--prompts", nargs="+", default=[None], help="default: the built-in set")
    parser.add_argument("--small-pair", choices=KINDS, help="in place of those three, a pair that is trained now")
    parser.add_argument("--quantization", choices=["fp8"], help="of the target, on loading")
    parser.add_argument("--speculation", choices=["chain", "tree"], default="chain")
    parser.add_argument("--tree-size", type=positive_integer)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--limit", type=positive_integer, default=200)
    parser.add_argument("--max-tokens", type=positive_integer, default=128)
    parser.add_argument("--deterministic", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_args()


def main() -> int:
    given = arguments()
    if given.small_pair:
        given.model, given.draft, *given.prompts = small_pair(given.small_pair)
    chosen = ("quantization", "speculation", "tree_size", "dtype", "deterministic")
    options = EngineOptions(given.model, given.draft, **{name: getattr(given, name) for name in chosen})
    pair, is_tree = PairSpec.from_options(options).build(*placement(options)), given.speculation == "tree"
    records = [record for source in given.prompts for record in load_prompts(source)][: given.limit]
    prompts = [encode_record(pair.tokenizer, record) for record in records]
    longest, greedy = max(map(len, prompts)) + given.max_tokens, SamplingParams(given.max_tokens)
    seeded = [replace(greedy, temperature=0.7, top_p=0.8, top_k=20, seed=seed) for seed in range(len(prompts))]
    caches = {1: KvCacheConfig(prefix_caching=False), 7: KvCacheConfig(avg_seq_len=None if is_tree else longest // 4)}

    first, failed = {}, False
    for own, batch in product([pair] if is_tree else [pair, replace(pair, drafter=None)], CHUNKS):
        sizes = {"max_batch": batch, "max_prefill_tokens": CHUNKS[batch], "max_seq_len": longest}
        with Engine.from_options(
            replace(options, kv_cache=caches.get(batch, options.kv_cache), **sizes), own
        ) as engine:
            for kind, params in (("greedy", greedy), ("seeded", seeded)):
                done = engine.generate(prompts, params)
                pairs = list(zip(done, first.setdefault(kind, done), strict=True))
                tokens = sum(a != b for x, y in pairs for a, b in zip_longest(x.token_ids, y.token_ids))
                emitted = sum(x.emitted != y.emitted for x, y in pairs) if own.drafter else 0
                failed |= bool(tokens or emitted)
                steps, stats = [count for out in done for count in out.emitted], engine.stats()
                print(
                    f"drafter {'on' if own.drafter else 'off'}, batch {batch}, {kind}: {tokens} of "
                    f"{sum(len(out.token_ids) for out in done):,} tokens differ, and {emitted} requests' emitted; "
                    f"acceptance {sum(steps) / max(1, len(steps)):.2f}; so far {stats.preemptions} preemptions and "
                    f"{stats.prefix_hit_tokens:,} cached tokens",
                    flush=True,
                )
    return int(failed)


if __name__ == "__main__":
    run_script(main)
