"""The bytes that each token stands for.

A tokenizer decodes only whole sequences: alone, a token loses its leading space or its part of a character. With byte
fallback, one incomplete character also spoils the whole run of bytes before it.
"""

import re
from collections.abc import Iterable
from functools import cache
from itertools import repeat
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}


class TokenBytes:
    """Spells tokens for a `transformers` tokenizer. Without one, no token has any text."""

    def __init__(self, backend: Any, shown: frozenset[int] = frozenset()) -> None:
        """The special tokens in `shown` count as text."""
        self._backend, self._shown = backend, shown
        self._added = {} if backend is None else backend.added_tokens_decoder
        # A tokenizer that is written in Python lists its special tokens, and does not always flag them.
        listed = set() if backend is None or hasattr(backend, "backend_tokenizer") else set(backend.all_special_ids)
        self.special = {
            token: entry.content
            for token, entry in self._added.items()
            if (entry.special or token in listed) and token not in shown
        }
        self._byte_level = "ByteLevel" in str(getattr(getattr(backend, "backend_tokenizer", None), "decoder", ""))
        self._cached = cache(self._spell)

    def in_text(self, token: int, first: bool = False) -> bytes:
        """Returns what a token adds to a text, or with `first` to an empty one. A special token adds nothing."""
        return self._cached(token, first)

    def joined(self, tokens: Iterable[int]) -> bytes:
        """Returns what these tokens add to a text that is not empty."""
        return b"".join(map(self._cached, tokens, repeat(False)))

    def any_has_text(self, tokens: Iterable[int]) -> bool:
        return self._backend is not None and any(map(self.in_text, tokens))

    def shown(self, token: int) -> bytes:
        """Returns a spelling for every token, as log-probabilities need."""
        return self.in_text(token) or self.special.get(token, f"token_id:{token}").encode()

    def _spell(self, token: int, first: bool) -> bytes:
        name = None if self._backend is None else self._backend.convert_ids_to_tokens(token)
        if name is None or token in self.special:  # a model's vocabulary is often padded beyond its tokenizer's
            return b""
        if token in self._shown:
            return name.encode()
        if self._byte_level:
            if token in self._added:
                return name.encode()
            return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in name)
        alone = self._decode([token])
        if alone == "\ufffd" and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", name):
            return bytes.fromhex(name[3:5])
        return (alone if first else self._decode([token, token])[len(alone) :]).encode()

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
