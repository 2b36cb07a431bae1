"""Log-probabilities in the shapes of the two routes."""

import codecs
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from dflash.models.token_bytes import TokenBytes
from dflash.request import TokenLogprobs

_LOWEST = -9999.0  # JSON has no infinity


def _text(spelling: TokenBytes, token: int) -> str:
    return spelling.shown(token).decode(errors="backslashreplace")


def by_token_id(
    spelling: TokenBytes, tokens: Sequence[int], reports: Sequence[TokenLogprobs], top: int
) -> list[dict[str, Any] | None]:
    """Formats `prompt_logprobs` as vLLM does. A prompt's own token has no rank where it is not among the likeliest."""
    entries: list[dict[str, Any] | None] = [None]
    for token, report in zip(tokens[1:], reports, strict=True):
        ranks = {other: rank for rank, other in enumerate(report.top, 1)}
        logprobs = {token: report.logprob} | dict(islice(report.top.items(), top))
        entries.append(
            {
                str(one): {
                    "logprob": max(_LOWEST, value),
                    "rank": ranks.get(one),
                    "decoded_token": _text(spelling, one),
                }
                for one, value in logprobs.items()
            }
        )
    return entries


class ChatLogprobs:
    def __init__(self, spelling: TokenBytes) -> None:
        self._spelling = spelling

    def __call__(self, tokens: Sequence[int], reports: Sequence[TokenLogprobs]) -> dict[str, Any]:
        content = [
            self._entry(token, report.logprob) | {"top_logprobs": [self._entry(*top) for top in report.top.items()]}
            for token, report in zip(tokens, reports, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._spelling
        return {"token": _text(spelling, token), "logprob": max(_LOWEST, logprob), "bytes": list(spelling.shown(token))}


class TextLogprobs:
    """Formats one choice, whose text offsets go on from call to call."""

    def __init__(self, spelling: TokenBytes) -> None:
        self._spelling, self._offset = spelling, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, tokens: Sequence[int], reports: Sequence[TokenLogprobs]) -> dict[str, Any]:
        text = partial(_text, self._spelling)
        tops = [report.top | {token: report.logprob} for token, report in zip(tokens, reports, strict=True)]
        return {
            "tokens": [text(token) for token in tokens],
            "token_logprobs": [max(_LOWEST, report.logprob) for report in reports],
            "top_logprobs": [{text(token): max(_LOWEST, logprob) for token, logprob in top.items()} for top in tops],
            "text_offset": [self._pass(token) for token in tokens],
        }

    def of_prompt(self, tokens: Sequence[int], reports: Sequence[TokenLogprobs], characters: int) -> dict[str, Any]:
        """Formats an echoed prompt of so many `characters`. Its first token has no report."""
        first = {"tokens": _text(self._spelling, tokens[0]), "text_offset": self._pass(tokens[0])}
        columns = {name: [first.get(name), *column] for name, column in self(tokens[1:], reports).items()}
        self._offset = characters
        return columns

    def _pass(self, token: int) -> int:
        """Returns the index of the character that holds the token's first byte."""
        spelled, start = self._spelling.in_text(token), self._offset
        if spelled:
            self._offset += len(self._decoder.decode(spelled[:1]))
            start = self._offset - (not self._decoder.getstate()[0])
            self._offset += len(self._decoder.decode(spelled[1:]))
        return start
