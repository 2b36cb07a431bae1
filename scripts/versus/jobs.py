"""The work that both engines are given, and how it is timed."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

MAX_SEQ_LEN = 16384
CHUNK_SIZE = 8192
_PAUSE = 0.02  # seconds before each timing, in which the device ends what an engine launched ahead

# Answers each prompt greedily with exactly so many tokens, and returns the decode steps that each answer took.
Answer = Callable[[list[list[int]], list[int]], list[int]]


def _prompts(lengths: list[int], vocab_size: int) -> list[list[int]]:
    """The same in every process. Control tokens lie at the end of a vocabulary, and are left out."""
    generator = random.Random(0)
    return [generator.choices(range(vocab_size * 9 // 10), k=length) for length in lengths]


def _timed(answer: Answer, prompts: list[list[int]], tokens: list[int]) -> tuple[float, float]:
    """Returns the seconds, and the mean of the answers' steps."""
    time.sleep(_PAUSE)
    start = time.perf_counter()
    steps = answer(prompts, tokens)
    return time.perf_counter() - start, statistics.mean(steps)


@dataclass(frozen=True)
class Step:
    """A long answer's time less a short one's, over the steps between them. So prefill cancels out."""

    batch: int
    context: int
    tokens: tuple[int, int] = (16, 112)
    repeats: ClassVar[int] = 3
    is_rate: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"step at batch {self.batch}, context {self.context:,} (ms)"

    def take(self, answer: Answer, vocab_size: int) -> float:
        prompts = _prompts([self.context] * self.batch, vocab_size)
        (short, few), (long, many) = (_timed(answer, prompts, [count] * self.batch) for count in self.tokens)
        return 1e3 * (long - short) / (many - few)


@dataclass(frozen=True)
class FirstToken:
    context: int
    repeats: ClassVar[int] = 5
    is_rate: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"first token after {self.context:,} (ms)"

    def take(self, answer: Answer, vocab_size: int) -> float:
        return 1e3 * _timed(answer, _prompts([self.context], vocab_size), [1])[0]


@dataclass(frozen=True)
class Ragged:
    """Output tokens a second, prefill included, of requests that all arrive at once. Their lengths are uniform."""

    requests: int
    prompt_lengths: tuple[int, int] = (256, 1792)
    answer_lengths: tuple[int, int] = (32, 224)
    repeats: ClassVar[int] = 1
    is_rate: ClassVar[bool] = True

    def __str__(self) -> str:
        return f"{self.requests} ragged requests (tokens/s)"

    def take(self, answer: Answer, vocab_size: int) -> float:
        generator = random.Random(0)
        lengths = [generator.randint(*self.prompt_lengths) for _ in range(self.requests)]
        tokens = [generator.randint(*self.answer_lengths) for _ in range(self.requests)]
        return sum(tokens) / _timed(answer, _prompts(lengths, vocab_size), tokens)[0]


Measure = Step | FirstToken | Ragged


@dataclass(frozen=True)
class Job:
    """One setting of an engine, and what is measured on it."""

    shape: str
    max_batch: int
    cache_gib: float
    measures: tuple[Measure, ...]
    speculative: bool = True
    quantization: str | None = None  # the format of the target's weights, as `dflash bench` names it


_FIRST_TOKENS = FirstToken(512), FirstToken(4096), FirstToken(16000)

JOBS = {
    "qwen3-4b": Job("qwen3-4b", 32, 5, (Step(1, 512), Step(8, 512), Step(32, 512), Step(1, 16000), *_FIRST_TOKENS)),
    # With a smaller batch, vLLM would capture no graph for a prompt of 512 tokens.
    "qwen3.5-4b": Job("qwen3.5-4b", 16, 6, (Step(1, 512), *_FIRST_TOKENS)),
    "qwen3-4b-fp8": Job("qwen3-4b", 8, 3, (Step(1, 512), Step(8, 512)), quantization="fp8"),
    "qwen3-4b-gptq": Job("qwen3-4b", 8, 3, (Step(1, 512), Step(8, 512)), quantization="int4"),
    "qwen3-4b-plain": Job("qwen3-4b", 128, 23, (Ragged(384),), speculative=False),
}
