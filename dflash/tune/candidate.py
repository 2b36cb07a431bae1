"""A candidate is a set of config keys, and its timings."""

import shlex
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from dflash.eval.run import RequestResult
from dflash.eval.text import printable

Settings = dict[str, Any]
"""Keys of a config file, with their values."""

PLAIN: Settings = {"draft": None}
SWITCH_KEYS = ("lookup", "draft_quantization", "sampled_drafts")
SPECULATION_KEYS = ("draft", "draft_revision", "speculation", "block_size", "tree_size", *SWITCH_KEYS)
"""These decide how tokens are drafted, and so cannot change the text. Plain decoding takes none of them."""
LOSSY: Settings = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
"""Each of these rounds the target, and so changes its text."""


@dataclass(frozen=True)
class Timing:
    """One pass over the prompts, in their order. `seconds[i]` is the latency of `answers[i]` in a full batch."""

    answers: list[RequestResult]
    seconds: list[float]

    @property
    def rate(self) -> float:
        """The tokens a second that one request gets."""
        return sum(answer.token_count for answer in self.answers) / sum(self.seconds)


@dataclass(eq=False)
class Candidate:
    settings: Settings
    identity: str = ""
    """Equal for settings that resolve to the same engine."""
    block_size: int = 1
    timings: list[Timing] = field(default_factory=list)
    skipped: str | None = None
    """Why it is not ranked."""

    @property
    def changes_text(self) -> bool:
        return any(key in self.settings for key in LOSSY)

    @property
    def rate(self) -> float:
        return geometric_mean(timing.rate for timing in self.timings)


def as_flags(settings: Settings) -> str:
    words = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if value is None or isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", str(value)]
    return printable(shlex.join(words))
