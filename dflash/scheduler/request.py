"""The host's record of one request. Only the scheduler changes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from dflash.chat.reply import ReplyFormat
from dflash.request import FinishReason, SamplingNeeds, SamplingParams, TokenLogprobs
from dflash.scheduler.detokenizer import Detokenizer, TextState

if TYPE_CHECKING:
    from dflash.grammar.matcher import RequestGrammar


class Failure(NamedTuple):
    """Why a request ended with "error"."""

    kind: Literal["not_finite", "grammar", "out_of_memory", "internal"]
    message: str
    exception: Exception | None = None  # an internal one, which the request's caller gets raised


NOT_FINITE = Failure("not_finite", "the target's logits were not finite")
DEAD_END = Failure("grammar", "the grammar allows no token of the target after this text")


class Origin(NamedTuple):
    """Where one of several choices comes from."""

    call: int  # the id of its call's first request
    prompt: int  # the number of its prompt in that call


class NewTokens(NamedTuple):
    """What one pass gave one request. A negative token means that the target's logits were not finite."""

    tokens: list[int]
    drafted: int = 0
    nonfinite_draft: bool = False
    logprobs: Sequence[TokenLogprobs] = ()


class Progress(NamedTuple):
    """How much of a request's lists counts. One assignment replaces it, so a step is taken in whole or not at all,
    and another thread can read a request at any time."""

    text: TextState  # of the search for stop strings
    tokens: int = 0
    steps: int = 0
    nonfinite_drafts: int = 0
    finish_reason: FinishReason | None = None
    failure: Failure | None = None


@dataclass(eq=False)
class Request:
    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int  # that of `params`, or what `max_seq_len` leaves
    stop_ids: frozenset[int]
    detokenizer: Detokenizer
    reply: ReplyFormat | None = None  # how a chat's answer is parsed
    shown: frozenset[int] = frozenset()  # the special tokens that its text keeps
    grammar: "RequestGrammar | None" = None
    origin: Origin | None = None
    uses_prefix_cache: bool = True
    step_allowance: int | None = None  # a stream pauses after this many steps, until its reader allows more
    inbox: set["Request"] | None = None  # the request is put in here whenever it has news

    # The answer. These lists only grow.
    tokens: list[int] = field(default_factory=list)
    emitted: list[int] = field(default_factory=list)
    drafted: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # from its second token; whole with `tokens`

    # Its place in the batch and the caches.
    slot: int | None = None
    capacity: int = 0  # the tokens that its pages reach
    page_keys: list[bytes] = field(default_factory=list)  # of its full pages
    published_pages: int = 0  # those that the prefix cache has been offered
    settle_at: int = 0  # the cached length at which a page next fills up or leaves a window
    unfilled: int = 0  # the last tokens of its text, which prefill has yet to take
    in_flight: int = 0  # passes that were launched and whose tokens the host has not seen

    def __post_init__(self) -> None:
        self.needs = SamplingNeeds.of(self.params)
        if self.grammar:  # a chat's tools can bring one too
            self.needs = self.needs._replace(constrained=True)
        self.progress = Progress(self.detokenizer.start)
        self.max_length = len(self.prompt) + self.max_tokens - 1  # at which the request has all its tokens
        # The tokens that the caches hold after prefill, as far as the host knows: all but the anchor.
        self.length = len(self.prompt)

    @property
    def is_finished(self) -> bool:
        return self.progress.finish_reason is not None

    @property
    def is_paused(self) -> bool:
        return self.step_allowance is not None and len(self.emitted) + self.in_flight >= self.step_allowance

    @property
    def scores_its_prompt(self) -> bool:
        """Whether prefill has yet to give its prompt logprobs, and so must run every row of the prompt."""
        return self.params.prompt_logprobs is not None and not self.tokens

    def shares_pages(self, prefix_caching: bool) -> bool:
        """Without prefix caching, the choices of one prompt still share its pages with each other."""
        return self.uses_prefix_cache and (prefix_caching or self.origin is not None)

    def span(self, start: int, end: int) -> list[int]:
        """Returns the tokens at these positions of prompt and answer."""
        prompt = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(0, start - prompt) : max(0, end - prompt)]

    def extend(self, new: NewTokens) -> None:
        """Takes in the tokens of one pass, up to a stop or `max_tokens`."""
        tokens, drafted, nonfinite_draft, logprobs = new
        text, count, steps, nonfinite_drafts, reason, failure = self.progress
        may_end = self.params.stop or count + len(tokens) >= self.max_tokens or not self.stop_ids.isdisjoint(tokens)
        if may_end or not tokens or min(tokens) < 0:
            tokens, text, reason = self._until_the_end(tokens)
            failure = self._failure_after(tokens) if reason == "error" else None
        if gained := len(tokens):
            self.tokens += tokens
            if logprobs:
                self.logprobs += logprobs[:gained]
            if count:
                self.emitted.append(gained)
                self.drafted.append(drafted)
                self.length += gained
                steps += 1
            else:  # the first token comes from prefill, which is no verify step, and becomes the anchor
                self.length += gained - 1
        self.progress = Progress(text, count + gained, steps, nonfinite_drafts + nonfinite_draft, reason, failure)

    def _until_the_end(self, tokens: list[int]) -> tuple[list[int], TextState, FinishReason | None]:
        """Returns the tokens that the answer keeps, the search for stop strings after them, and why it ends."""
        text, room = self.progress.text, self.max_tokens - self.progress.tokens
        for kept, token in enumerate(tokens, 1):
            if token < 0:
                return tokens[: kept - 1], text, "error"
            if self.params.stop:
                text, _ = self.detokenizer.push(text, [token])
            if token in self.stop_ids or text.stopped:
                return tokens[:kept], text, "stop"
            if kept == room:
                return tokens[:kept], text, "length"
        return tokens, text, None

    def _failure_after(self, tokens: list[int]) -> Failure:
        return DEAD_END if self.grammar and self.grammar.has_dead_end_after(self.tokens + tokens) else NOT_FINITE

    def roll_back(self) -> None:
        """Drops what an interrupted `extend` left in the lists, and forgets the request's place on the device."""
        tokens, steps = self.progress.tokens, self.progress.steps
        del self.tokens[tokens:], self.logprobs[tokens:], self.emitted[steps:], self.drafted[steps:]
        self.length = len(self.prompt) + max(0, tokens - 1)
        self.slot, self.capacity, self.unfilled, self.in_flight = None, 0, 0, 0
