"""Measures how long running streams wait while a long prompt is prefilled, and how much they slow that prompt.

    python scripts/time_stream_gap.py                                  # the Qwen3-4B shape, on a GPU
    python scripts/time_stream_gap.py --model FOLDER --draft FOLDER --prompt 4000

Each figure is the median of the repeats, after one untimed run.
"""

import argparse
import random
import statistics
import time
from typing import NamedTuple

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.bench.latency import cold_first_token_seconds
from dflash.bench.shapes import shape_spec
from dflash.cli.script import positive_integer, run_script
from dflash.config import EngineOptions
from dflash.engine.outputs import require_no_error
from dflash.errors import OptionError
from dflash.models.pair import PairSpec

ONE_TOKEN = SamplingParams(max_tokens=1)
SETTLING_STEPS = 4


class Timing(NamedTuple):
    longest_gap: float  # seconds between two pieces of one stream
    first_token: float  # of the long prompt


def beside_streams(engine: Engine, streams: list[list[int]], prompt: list[int]) -> Timing:
    ids = {engine.add(own, SamplingParams(engine.max_seq_len - len(own), ignore_eos=True)) for own in streams}
    last_piece: dict[int, float] = {}

    def longest_gap_until(awaited: set[int]) -> float:
        """Steps until each of these requests has given a piece."""
        longest, awaited = 0.0, set(awaited)
        while awaited:
            pieces, now = engine.step(), time.perf_counter()
            for piece in pieces:
                if piece.completion:
                    require_no_error(piece.completion)
                    if piece.request_id in ids:
                        raise OptionError("a stream reached the context's end before the prompt was prefilled")
                longest = max(longest, now - last_piece.get(piece.request_id, now))
                last_piece[piece.request_id] = now
                awaited.discard(piece.request_id)
        return longest

    for _ in range(SETTLING_STEPS):
        longest_gap_until(ids)
    start, long = time.perf_counter(), engine.add(prompt, ONE_TOKEN)
    gap = max(longest_gap_until({long}), longest_gap_until(ids))
    for stream in ids:
        engine.abort(stream)
    engine.step()  # waits for the step in flight
    return Timing(gap, last_piece[long] - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="qwen3-4b")
    parser.add_argument("--model", help="real weights, in place of the shape")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--streams", type=positive_integer, default=8)
    parser.add_argument("--context", type=positive_integer, default=512, help="tokens of each stream's prompt")
    parser.add_argument("--prompt", type=positive_integer, default=16000, help="tokens of the long prompt")
    parser.add_argument("--max-prefill-tokens", type=positive_integer, default=EngineOptions().max_prefill_tokens)
    parser.add_argument("--repeats", type=positive_integer, default=3)
    given = parser.parse_args()
    spec = PairSpec.read(given.model, given.draft) if given.model else shape_spec(given.shape)
    options = EngineOptions(
        max_batch=given.streams + 1,
        speculation="chain",
        max_prefill_tokens=given.max_prefill_tokens,
        kv_cache=KvCacheConfig(prefix_caching=False),
    )
    generator, vocabulary = random.Random(0), range(spec.target.vocab_size)
    streams = [generator.choices(vocabulary, k=given.context) for _ in range(given.streams)]
    prompt = generator.choices(vocabulary, k=given.prompt)
    with Engine.from_options(options, spec) as engine:
        alone = cold_first_token_seconds(engine, given.prompt, ONE_TOKEN)
        timings = [beside_streams(engine, streams, prompt) for _ in range(1 + given.repeats)]
    gap, beside = map(statistics.median, zip(*timings[1:], strict=True))
    print(f"longest gap of {given.streams} streams: {1e3 * gap:.1f} ms")
    print(
        f"first token: {1e3 * beside:.1f} ms beside them and {1e3 * alone:.1f} alone, a ratio of {beside / alone:.2f}"
    )


if __name__ == "__main__":
    run_script(main)
