"""What a request asks for, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dflash import checks
from dflash.errors import OptionError

FinishReason = Literal["stop", "length", "abort", "error"]
MAX_LOGPROBS = 20


@dataclass(frozen=True)
class SamplingParams:
    """How one request picks its tokens. Penalties apply first, then temperature, top-k, top-p and min-p."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        stop = (self.stop,) if isinstance(self.stop, str) else checks.items("stop", self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise OptionError(f"stop must hold strings that are not empty, not {self.stop!r}")
        stop_ids = checks.items("stop_token_ids", self.stop_token_ids)
        checks.store(
            self,
            max_tokens=checks.integer("max_tokens", self.max_tokens, 1),
            temperature=checks.number("temperature", self.temperature, 0),
            top_k=checks.integer("top_k", self.top_k, 0),
            top_p=checks.number("top_p", self.top_p, 0, 1, above=True),
            min_p=checks.number("min_p", self.min_p, 0, 1),
            seed=checks.optional_integer("seed", self.seed, -(2**63), 2**64 - 1),
            stop=stop,
            stop_token_ids=tuple(checks.integer("each of stop_token_ids", token, 0) for token in stop_ids),
            ignore_eos=checks.flag("ignore_eos", self.ignore_eos),
            logprobs=checks.optional_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS),
            repetition_penalty=checks.number("repetition_penalty", self.repetition_penalty, 1e-4, 1e4),
            presence_penalty=checks.number("presence_penalty", self.presence_penalty, -1e4, 1e4),
            frequency_penalty=checks.number("frequency_penalty", self.frequency_penalty, -1e4, 1e4),
        )


@dataclass(frozen=True)
class TokenLogprobs:
    """The target's own log-probabilities at one position, before penalties, temperature and filters."""

    logprob: float
    """Of the token that was chosen."""
    top: dict[int, float]
    """Of the likeliest tokens, highest first."""


@dataclass(frozen=True)
class Completion:
    """A finished request."""

    text: str
    token_ids: list[int]
    """Ends with the stop token, if one came; `text` leaves it out."""
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    emitted: list[int]
    """The tokens that each verify step added. The first token comes from prefill and is not among them."""
    nonfinite_drafts: int = 0
    """The steps in which the drafter's logits held NaN or infinity. The text is right all the same."""
    drafted: list[int] = field(default_factory=list)
    """The drafts that each verify step checked."""
    logprobs: list[TokenLogprobs] | None = None
    """One for each token, if `SamplingParams.logprobs` was set."""

    @property
    def acceptance_length(self) -> float | None:
        """Tokens per verify step, the target's own included."""
        return sum(self.emitted) / len(self.emitted) if self.emitted else None


@dataclass(frozen=True)
class Piece:
    """What a request has gained since its last piece. The last one carries the `completion`."""

    request_id: int
    text: str
    token_ids: list[int]
    completion: Completion | None = None
    logprobs: list[TokenLogprobs] | None = None
