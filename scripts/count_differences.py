"""Checks batch invariance: counts the tokens that differ between batch sizes, and with and without the drafter.

    python scripts/count_differences.py --prompts FILE [FILE ...] --limit 200

It runs with `deterministic=True`, and exits with 1 if any token differs, or any `emitted` between batch sizes.
"""

import argparse
from dataclasses import replace
from itertools import product, zip_longest

from dflash import Engine, SamplingParams
from dflash.cli.script import run_script
from dflash.config import DEFAULT_TARGET, EngineOptions
from dflash.eval.prompt_tokens import encode_record
from dflash.models.pair import PairSpec, placement
from dflash.prompts import load_prompts

CHUNKS = {1: 2048, 7: 100, 32: 500}  # for each batch size, the most tokens in a prefill pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--prompts", nargs="+", default=[None], help="default: the built-in set")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--deterministic", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    options = EngineOptions(given.model, given.draft, speculation="chain", deterministic=given.deterministic)
    pair = PairSpec.read(given.model, given.draft).build(*placement(options))
    records = [record for source in given.prompts for record in load_prompts(source)][: given.limit]
    prompts = [encode_record(pair.tokenizer, record) for record in records]
    longest, greedy = max(map(len, prompts)) + given.max_tokens, SamplingParams(given.max_tokens)
    seeded = [replace(greedy, temperature=0.7, top_p=0.8, top_k=20, seed=seed) for seed in range(len(prompts))]

    first, failed = {}, False
    for own, batch in product((pair, replace(pair, drafter=None)), CHUNKS):
        sized = replace(options, max_batch=batch, max_prefill_tokens=CHUNKS[batch], max_seq_len=longest)
        with Engine.from_options(sized, own) as engine:
            for kind, params in (("greedy", greedy), ("seeded", seeded)):
                done = engine.generate(prompts, params)
                pairs = list(zip(done, first.setdefault(kind, done), strict=True))
                tokens = sum(a != b for x, y in pairs for a, b in zip_longest(x.token_ids, y.token_ids))
                emitted = sum(x.emitted != y.emitted for x, y in pairs) if own.drafter else 0
                failed |= bool(tokens or emitted)
                print(
                    f"drafter {'on' if own.drafter else 'off'}, batch {batch}, {kind}: {tokens} of "
                    f"{sum(len(out.token_ids) for out in done):,} tokens differ, and {emitted} requests' emitted",
                    flush=True,
                )
    return int(failed)


if __name__ == "__main__":
    run_script(main)
