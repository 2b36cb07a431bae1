"""Measures the time to first token (TTFT)."""

import random
import statistics
import time

from dflash.engine.engine import Engine
from dflash.request import SamplingParams

_REPEATS = 5


def first_token_seconds(engine: Engine, prompt: list[int], params: SamplingParams) -> float:
    start = time.perf_counter()
    stream = engine.stream(prompt, params)
    next(stream)
    seconds = time.perf_counter() - start
    del stream
    engine.step()  # waits for the step in flight
    return seconds


def cold_first_token_seconds(engine: Engine, context: int, params: SamplingParams) -> float:
    """Returns the median TTFT of new prompts on an idle engine, none of which hits the prefix cache."""
    generator, tokens = random.Random(1), range(engine.pair.target.spec.vocab_size)
    repeats = _REPEATS if engine.pair.device.type == "cuda" else 1
    seconds = [first_token_seconds(engine, generator.choices(tokens, k=context), params) for _ in range(1 + repeats)]
    return statistics.median(seconds[1:])
