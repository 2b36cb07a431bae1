"""What a request asks for, and what it gets back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from dflash import checks
from dflash.checks import option
from dflash.errors import OptionError

FinishReason = Literal["stop", "length", "abort", "error"]
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_HELD_STOPS = 256  # the stop tokens that `min_tokens` can hold back
GRAMMAR_OPTIONS = ("json_schema", "regex", "choice", "grammar")


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else checks.items(name, value)
    if not all(isinstance(text, str) and text for text in stops):
        raise OptionError(f"{name} must hold strings that are not empty, not {value!r}")
    return stops


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(checks.integer(f"each of {name}", token, 0) for token in checks.items(name, value))


def _logit_bias(name: str, value: Any) -> dict[int, float] | None:
    """It may be JSON text, as from a flag. JSON's keys are text, so an id may be too."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must map token ids to numbers, not {value!r:.80}")
    if len(value) > MAX_LOGIT_BIASES:
        raise OptionError(f"{name} has {len(value)} entries, and the limit is {MAX_LOGIT_BIASES}")
    biases = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        biases[checks.integer(f"each key of {name}", token, 0)] = checks.number(f"{name}[{key}]", bias, -100, 100)
    return dict(sorted(biases.items())) or None


def schema_text(name: str, value: Any) -> str:
    """Returns a JSON schema as JSON text, which also keeps the order of its properties."""
    try:
        schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not valid JSON: {error}") from None
    raise OptionError(
        f"{name} must be a JSON schema, as a dict, as JSON text or as a pydantic class, not {value!r:.80}"
    )


def _grammar_text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise OptionError(f"{name} must be text that is not empty and holds no NUL, not {value!r:.80}")
    return value


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if not (choices := checks.items(name, value)):
        raise OptionError(f"{name} must be a list that is not empty")
    return tuple(_grammar_text(f"each of {name}", choice) for choice in choices)


@dataclass(frozen=True)
class SamplingParams:
    """How one request picks its tokens. Bias, penalties and grammar apply first, then temperature and the filters."""

    max_tokens: int = option(256, "The most tokens in an answer. Default: 256.", checks.integer, 1)
    temperature: float = option(0.0, "0 (default) is greedy.", checks.number, 0)
    top_k: int = option(0, "Keep this many of the likeliest tokens; 0 (default) keeps all.", checks.integer, 0)
    top_p: float = option(
        1.0, "Keep the likeliest tokens up to this total probability.", checks.number, 0, 1, above=True
    )
    min_p: float = option(0.0, "Drop tokens below this share of the likeliest one's probability.", checks.number, 0, 1)
    seed: int | None = option(None, "Makes a sampled answer repeatable.", checks.integer, -(2**63), 2**64 - 1)
    stop: Sequence[str] = option((), "End before this text. Can be repeated.", _stop_strings)
    stop_token_ids: Sequence[int] = option((), "End at any of these tokens, such as 2,7.", _token_ids)
    ignore_eos: bool = option(False, "Go on past the end-of-sequence token.", checks.flag)
    logprobs: int | None = option(None, None, checks.integer, 0, MAX_LOGPROBS)
    repetition_penalty: float = option(
        1.0, "Divides the logits of tokens that occurred; 1 is off.", checks.number, 1e-4, 1e4
    )
    presence_penalty: float = option(
        0.0, "Lowers the logits of tokens in the answer so far; 0 is off.", checks.number, -1e4, 1e4
    )
    frequency_penalty: float = option(0.0, "The same, for each time they occurred.", checks.number, -1e4, 1e4)
    min_tokens: int = option(0, "No stop ends an answer before it has this many tokens.", checks.integer, 0)
    logit_bias: Mapping[int, float] | None = option(None, 'Added to logits, by token id: {"12": -5}.', _logit_bias)
    prompt_logprobs: int | None = option(None, None, checks.integer, 0, MAX_LOGPROBS)
    json_schema: str | Mapping[str, Any] | type | None = option(None, "The answer is JSON of this schema.", schema_text)
    regex: str | None = option(None, "The whole answer matches this regular expression.", _grammar_text)
    choice: Sequence[str] | None = option(None, "The answer is one of these texts. Repeat it for each.", _choices)
    grammar: str | None = option(None, "The answer follows this EBNF grammar, from its rule root.", _grammar_text)

    def __post_init__(self) -> None:
        checks.check_options(self)
        if len(given := [name for name in GRAMMAR_OPTIONS if getattr(self, name) is not None]) > 1:
            raise OptionError(f"{' and '.join(given)} cannot be given together")

    @property
    def grammar_option(self) -> str | None:
        """The name of the option that constrains the answer, if one does."""
        return next((name for name in GRAMMAR_OPTIONS if getattr(self, name) is not None), None)

    def without_grammar(self) -> "SamplingParams":
        return replace(self, json_schema=None, regex=None, choice=None, grammar=None) if self.grammar_option else self

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty


class SamplingNeeds(NamedTuple):
    """What a pass has to do beyond the argmax. It pays for nothing that none of its requests asks for."""

    sampled: bool = False
    penalties: bool = False
    logprobs: bool = False
    biased: bool = False
    constrained: bool = False

    @classmethod
    def of(cls, params: SamplingParams) -> "SamplingNeeds":
        return cls(
            sampled=params.temperature > 0,
            penalties=params.penalties != (1, 0, 0),
            logprobs=params.logprobs is not None,
            biased=bool(params.logit_bias or params.min_tokens),
            constrained=params.grammar_option is not None,
        )

    @classmethod
    def union(cls, needs: Iterable["SamplingNeeds"]) -> "SamplingNeeds":
        return cls(*map(any, zip(*set(needs), strict=True)))


@dataclass(frozen=True)
class TokenLogprobs:
    """The target's own log-probabilities at one position, before bias, penalties, grammar and temperature."""

    logprob: float
    """Of the token that was chosen."""
    top: dict[int, float]
    """Of the likeliest tokens, highest first."""


@dataclass(frozen=True)
class ToolCall:
    """A whole and well-formed call of one of the chat's tools. Only a strict tool's arguments must fit its schema."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)
    arguments_json: str = field(default="", compare=False, repr=False)
    """The arguments as JSON text, spelt as they were streamed."""


@dataclass(frozen=True)
class ToolCallDelta:
    """More of a call's arguments, as JSON text. That text becomes valid only when the call has proved good."""

    index: int
    arguments: str
    name: str | None = None
    """Set in a call's first delta, as is `id`."""
    id: str | None = None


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
    error: str | None = None
    """The cause, if `finish_reason` is "error"."""
    content: str = field(default="", compare=False)
    """The text without a chat's reasoning and tool calls."""
    reasoning: str | None = field(default=None, compare=False)
    """What a chat's answer has between `<think>` and `</think>`, if it has such a part."""
    tool_calls: list[ToolCall] = field(default_factory=list, compare=False)
    malformed_calls: int = field(default=0, compare=False)
    """The calls that broke off, did not parse or named no tool of the chat. Their text is in `content`."""
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """One for each token of the prompt, if `SamplingParams.prompt_logprobs` was set. The first is None."""

    @property
    def acceptance_length(self) -> float | None:
        """Tokens per verify step, the target's own included."""
        return sum(self.emitted) / len(self.emitted) if self.emitted else None

    def as_message(self) -> dict[str, Any]:
        """Returns the assistant's message for the next turn's conversation, in OpenAI's shape."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class Piece:
    """What a request has gained since its last piece. The last one carries the `completion`."""

    request_id: int
    text: str
    token_ids: list[int]
    completion: Completion | None = None
    logprobs: list[TokenLogprobs] | None = None
    content: str = field(default="", compare=False)
    """More of `Completion.content`. It lags behind `text` while that could be part of a tag or a call."""
    reasoning: str = field(default="", compare=False)
    tool_calls: list[ToolCallDelta] = field(default_factory=list, compare=False)
