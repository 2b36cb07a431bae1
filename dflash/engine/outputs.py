"""Reads a request's answer as pieces. Reading changes nothing in the request, so any thread can do it at any time."""

from array import array
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

from dflash.chat.reply import ReplyDelta, ReplyFormat, ReplyParser
from dflash.errors import CheckpointError, DFlashError
from dflash.request import Completion, Piece, TokenLogprobs
from dflash.scheduler.detokenizer import TextState
from dflash.scheduler.request import NOT_FINITE, Progress, Request

STREAM_LEAD = 64  # the steps that a stream may run ahead of its reader


class Cursor(NamedTuple):
    """How far a reader has come. Setting an earlier one again takes back the pieces since."""

    text: TextState
    tokens: int = 0
    pieces: int = 0


class AnswerReader:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.cursor = Cursor(request.detokenizer.start)
        self._texts: list[str] = []
        self._parser: ReplyParser | None = None
        self._parsed: int | None = None  # the pieces that the parser has had, unless it was interrupted

    def has_news(self) -> bool:
        progress = self.request.progress
        return progress.tokens > self.cursor.tokens or progress.finish_reason is not None

    def read(self) -> Piece:
        """Returns what the request has gained since the last piece."""
        request, progress, cursor = self.request, self.request.progress, self.cursor
        final = progress.finish_reason is not None
        tokens = request.tokens[cursor.tokens : progress.tokens]
        spoken = tokens[:-1] if tokens and tokens[-1] in request.stop_ids else tokens
        state, text = request.detokenizer.push(cursor.text, spoken, final)
        self._texts[cursor.pieces :] = [text]
        logprobs = None if request.params.logprobs is None else request.logprobs[cursor.tokens : progress.tokens]
        delta = self._parse(request.reply, cursor.pieces, progress) if request.reply else ReplyDelta("", text, [])
        self.cursor = Cursor(state, progress.tokens, cursor.pieces + 1)
        completion = self._completion(progress)
        return Piece(request.id, text, tokens, completion, logprobs, delta.content, delta.reasoning, delta.tool_calls)

    def _parse(self, reply: ReplyFormat, piece: int, progress: Progress) -> ReplyDelta:
        """A parser cannot go back, so after an earlier cursor a new one reads the text up to there."""
        parsed, self._parsed = self._parsed, None
        if self._parser is None or parsed != piece:
            self._parser = ReplyParser(reply, partial(_call_id, self.request))
            self._parser.push("".join(self._texts[:piece]))
        reason = progress.finish_reason
        delta = self._parser.push(self._texts[piece], final=reason is not None, cut_off=reason != "stop")
        self._parsed = piece + 1
        return delta

    def _completion(self, progress: Progress) -> Completion | None:
        if progress.finish_reason is None:
            return None
        request, text, parser = self.request, "".join(self._texts), self._parser
        return Completion(
            text=text,
            token_ids=request.tokens,
            prompt_token_ids=request.prompt,
            finish_reason=progress.finish_reason,
            emitted=request.emitted,
            nonfinite_drafts=progress.nonfinite_drafts,
            drafted=request.drafted,
            logprobs=None if request.params.logprobs is None else request.logprobs,
            error=progress.failure.message if progress.failure else None,
            content=parser.content if parser else text,
            reasoning=parser.reasoning if parser else None,
            tool_calls=parser.tool_calls if parser else [],
            malformed_calls=parser.malformed_calls if parser else 0,
            prompt_logprobs=prompt_logprobs(request),
        )


def prompt_logprobs(request: Request) -> list[TokenLogprobs | None] | None:
    """Returns them if they were asked for, and prefill has ended."""
    if request.params.prompt_logprobs is None or not request.progress.tokens:
        return None
    return [None, *request.prompt_logprobs]


def _call_id(request: Request, index: int) -> str:
    """Returns an id that all ranks agree on, and that differs from turn to turn even with a fixed seed."""
    return "call_" + blake2b(array("q", [request.seed, index, *request.prompt]).tobytes(), digest_size=12).hexdigest()


def require_no_error(completion: Completion) -> None:
    """Raises for callers that have no use for an answer that failed."""
    if completion.error == NOT_FINITE.message:
        raise CheckpointError("the target's logits are not finite: its weights are damaged or overflow")
    if completion.error:
        raise DFlashError(completion.error)


def raise_internal_failure(request: Request) -> None:
    """An exception that nobody expected must reach the caller, and not pass for an answer."""
    failure = request.progress.failure
    if failure and failure.exception:
        raise failure.exception
