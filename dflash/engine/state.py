"""The host's record of one request."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dflash.engine.text import TextStream
from dflash.request import Completion, FinishReason, Piece, SamplingParams, TokenLogprobs

if TYPE_CHECKING:
    from dflash.sampling.sampler import Needs


@dataclass(eq=False)
class Request:
    id: int
    prompt: list[int]
    params: SamplingParams
    needs: "Needs"
    seed: int
    cap: int  # the most tokens it may get: `max_tokens`, or what `max_seq_len` leaves
    stop_ids: frozenset[int]
    stream: TextStream

    tokens: list[int] = field(default_factory=list)
    emitted: list[int] = field(default_factory=list)
    drafted: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    nonfinite_drafts: int = 0
    finish_reason: FinishReason | None = None

    # The scheduler's part.
    slot: int | None = None
    capacity: int = 0  # how far its pages reach
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    published: int = 0  # the pages that the prefix cache has been offered
    unfilled: list[int] = field(default_factory=list)  # the tokens that prefill has yet to take
    in_flight: int = 0  # passes that were launched and whose tokens the host has not seen

    _decoded: int = 0  # tokens that `stream` has seen
    _taken: int = 0  # tokens that went out in pieces

    def span(self, start: int, end: int) -> list[int]:
        """The tokens at these positions of prompt and answer."""
        prompt = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(0, start - prompt) : max(0, end - prompt)]

    @property
    def length(self) -> int:
        """What the caches hold after prefill, as far as the host knows: all but the anchor."""
        return len(self.prompt) + max(0, len(self.tokens) - 1)

    @property
    def limit(self) -> int:
        """The length at which the request has all its tokens."""
        return len(self.prompt) + self.cap - 1

    def extend(self, new: list[int], drafts: int, logprobs: list[TokenLogprobs]) -> None:
        """Takes the tokens of one pass, up to a stop or the cap. A negative one means logits that were not finite."""
        before = len(self.tokens)
        for token in new:
            if token < 0:
                self.finish_reason = "error"
                break
            self.tokens.append(token)
            if token in self.stop_ids:
                self.finish_reason = "stop"
                break
            if self.params.stop:
                self._decode()
                if self.stream.stopped:
                    self.finish_reason = "stop"
                    break
            if len(self.tokens) == self.cap:
                self.finish_reason = "length"
                break
        self.logprobs += logprobs[: len(self.tokens) - before]
        if 0 < before < len(self.tokens):
            self.emitted.append(len(self.tokens) - before)
            self.drafted.append(drafts)

    def _decode(self) -> None:
        end = len(self.tokens) - bool(self.tokens and self.tokens[-1] in self.stop_ids)
        if end > self._decoded:
            self.stream.push(self.tokens[self._decoded : end])
            self._decoded = end

    @property
    def has_news(self) -> bool:
        return self._taken < len(self.tokens) or self.finish_reason is not None

    def take_piece(self) -> Piece:
        self._decode()
        first, self._taken = self._taken, len(self.tokens)
        logprobs = None if self.params.logprobs is None else self.logprobs
        completion = None
        if self.finish_reason is not None:
            counts = self.emitted, self.nonfinite_drafts, self.drafted
            completion = Completion(self.stream.text, self.tokens, self.prompt, self.finish_reason, *counts, logprobs)
        text = self.stream.take(final=completion is not None)
        return Piece(self.id, text, self.tokens[first:], completion, None if logprobs is None else logprobs[first:])
