"""Reads a request's answer as pieces. Reading changes nothing in the request, so any thread can do it at any time."""

from typing import NamedTuple

from dflash.errors import CheckpointError, DFlashError
from dflash.request import Completion, Piece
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
        self.cursor = Cursor(state, progress.tokens, cursor.pieces + 1)
        return Piece(request.id, text, tokens, self._completion(progress), logprobs)

    def _completion(self, progress: Progress) -> Completion | None:
        if progress.finish_reason is None:
            return None
        request = self.request
        return Completion(
            text="".join(self._texts),
            token_ids=request.tokens,
            prompt_token_ids=request.prompt,
            finish_reason=progress.finish_reason,
            emitted=request.emitted,
            nonfinite_drafts=progress.nonfinite_drafts,
            drafted=request.drafted,
            logprobs=None if request.params.logprobs is None else request.logprobs,
            error=progress.failure.message if progress.failure else None,
        )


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
