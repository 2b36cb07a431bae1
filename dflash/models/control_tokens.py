"""Keeps a control token's spelling inside a message as text.

A chat template joins its own control tokens and the messages into one string. To tell them apart afterwards, a mark
goes into each spelling that a message holds. In the rendered chat, a spelling without a mark is the template's.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

# No user can guess them. They are digits, which `tojson`, `trim` and `upper` leave alone.
_MARK, _ALIAS = (str(10**23 + secrets.randbelow(9 * 10**23)) for _ in range(2))
_PUNCTUATION = re.compile(r"[^\w\s]")


class ControlTokens:
    """The special tokens of a `transformers` tokenizer. Its other added tokens, such as `<think>`, are left alone."""

    def __init__(self, backend: Any, special: Mapping[int, str]) -> None:
        self._backend = backend
        self._added = backend.added_tokens_decoder
        self._ids = {entry.content: token for token, entry in self._added.items()}
        self._control = {
            token: text for token, text in special.items() if len(text) > 1
        }  # one letter has no other token
        spellings = self._control.values()
        self._any_control, self._any_added = _any_of(spellings), _any_of(self._ids)
        self._longest = max(map(len, spellings), default=0)
        self._all_spellings = "\0".join(spellings)
        # A plain word is no fragment: templates compare roles and types, and some build `<|user|>` from the role.
        halves = [(text[:cut], text[cut:]) for text in spellings for cut in range(1, len(text))]
        self._beginnings = {beginning for beginning, _ in halves if _PUNCTUATION.search(beginning)}
        self._endings = {ending for _, ending in halves if _PUNCTUATION.search(ending)}

    def mark(self, value: Any) -> Any:
        """Returns a copy of a template's input with marks in its strings, the keys included."""
        if isinstance(value, str):
            return self._mark_edges(self._mark_spellings(value))
        if isinstance(value, Mapping):
            return {self.mark(key): self.mark(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.mark(entry) for entry in value]
        if isinstance(value, tuple):
            return tuple(self.mark(entry) for entry in value)
        return value

    def has_marked_spelling(self, chat: str) -> bool:
        return len(self._any_control.findall(chat.replace(_MARK, ""))) > len(self._any_control.findall(chat))

    def encode(self, chat: str) -> list[int]:
        """Returns the tokens of a chat that was rendered with marks."""
        if not hasattr(self._backend, "backend_tokenizer"):
            return self._encode_in_parts(chat)
        pipeline, real_ids = self._aliased
        text = self._any_added.sub(lambda found: self._alias(self._ids[found[0]]), chat).replace(_MARK, "")
        ids = []
        for token in pipeline.encode_batch([text], add_special_tokens=False)[0].ids:  # a batch releases the GIL
            if token in real_ids:
                ids.append(real_ids[token])
            elif token in self._control and token != self._backend.unk_token_id:  # a Unigram model has it as a word
                ids += [piece.id for letter in self._control[token] for piece in pipeline.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    def _mark_spellings(self, text: str) -> str:
        return self._any_control.sub(lambda found: found[0][0] + _MARK + self._mark_spellings(found[0][1:]), text)

    def _mark_edges(self, text: str) -> str:
        """Marks each end at which a neighbouring string could complete a spelling, once the template has trimmed it."""
        core = marked = text.strip()
        sizes = range(1, min(len(core), self._longest) + 1)
        is_middle = len(core) < self._longest and core in self._all_spellings and _PUNCTUATION.search(core)
        if is_middle or any(core[:size] in self._endings for size in sizes):
            marked = _MARK + marked
        if is_middle or any(core[-size:] in self._beginnings for size in sizes):
            marked += _MARK
        return text if marked == core else text.replace(core, marked, 1)

    def _alias(self, token: int) -> str:
        return f"{_ALIAS}:{token};" if token in self._control else self._added[token].content

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer that knows the control tokens only by aliases, and the real id for each of its added tokens.

        The backend has a switch that reads special tokens as text, but all threads share it. And a chat that is encoded
        in parts gets other spaces around its control tokens.
        """
        own = self._backend.backend_tokenizer
        pipeline = tokenizers.Tokenizer(own.model)
        pipeline.normalizer, pipeline.pre_tokenizer = own.normalizer, own.pre_tokenizer
        settings = "single_word", "lstrip", "rstrip", "normalized"
        pipeline.add_tokens(
            [
                tokenizers.AddedToken(self._alias(token), **{name: getattr(entry, name) for name in settings})
                for token, entry in self._added.items()
            ]
        )
        return pipeline, {pipeline.token_to_id(self._alias(token)): token for token in self._added}

    def _encode_in_parts(self, chat: str) -> list[int]:
        """Serves the tokenizers that are written in Python, which take the switch as an argument."""
        ids = []
        for number, part in enumerate(self._any_added.split(chat)):
            if number % 2:
                ids.append(self._ids[part])
            else:
                text = part.replace(_MARK, "")
                ids += self._backend.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return ids


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest one, as the tokenizer does."""
    choices = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")
