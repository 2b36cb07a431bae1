"""Log-probabilities in the shapes of the two routes."""

import codecs
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from dflash.models.tokenizer import Tokenizer
from dflash.request import TokenLogprobs

_LOWEST = -9999.0  # JSON has no infinity


class Spelling:
    """The bytes of single tokens. Decoding one would lose those that are no whole character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = backend = tokenizer.backend
        added = {} if backend is None else backend.added_tokens_decoder
        self._added = {token: entry.content for token, entry in added.items()}
        self.silent = {token for token, entry in added.items() if entry.special}  # an answer's text leaves them out
        byte_level = "ByteLevel" in str(getattr(getattr(backend, "backend_tokenizer", None), "decoder", ""))
        self._bytes = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()} if byte_level else None
        self.of = cache(self._spell)

    def _spell(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        name = None if self._backend is None else self._backend.convert_ids_to_tokens(token)
        if name is None:  # a model's vocabulary is often padded beyond its tokenizer's
            self.silent.add(token)
            return f"token_id:{token}".encode()
        if self._bytes:
            return b"".join(self._bytes.get(letter, letter.encode()) for letter in name)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return name.replace("\u2581", " ").encode()

    def text(self, token: int) -> str:
        return self.of(token).decode(errors="backslashreplace")


class ChatLogprobs:
    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling

    def __call__(self, tokens: Sequence[int], reports: Sequence[TokenLogprobs]) -> dict[str, Any]:
        content = [
            self._entry(token, report.logprob) | {"top_logprobs": [self._entry(*top) for top in report.top.items()]}
            for token, report in zip(tokens, reports, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._spelling
        return {"token": spelling.text(token), "logprob": max(_LOWEST, logprob), "bytes": list(spelling.of(token))}


class TextLogprobs:
    """For one choice, whose offsets go on from call to call."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling, self._offset = spelling, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, tokens: Sequence[int], reports: Sequence[TokenLogprobs]) -> dict[str, Any]:
        text = self._spelling.text
        tops = [report.top | {token: report.logprob} for token, report in zip(tokens, reports, strict=True)]
        return {
            "tokens": [text(token) for token in tokens],
            "token_logprobs": [max(_LOWEST, report.logprob) for report in reports],
            "top_logprobs": [{text(token): max(_LOWEST, logprob) for token, logprob in top.items()} for top in tops],
            "text_offset": [self._pass(token) for token in tokens],
        }

    def _pass(self, token: int) -> int:
        """The index of the character that holds the token's first byte."""
        spelled, start = self._spelling.of(token), self._offset
        if token not in self._spelling.silent and spelled:
            self._offset += len(self._decoder.decode(spelled[:1]))
            start = self._offset - (not self._decoder.getstate()[0])
            self._offset += len(self._decoder.decode(spelled[1:]))
        return start
