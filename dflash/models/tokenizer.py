"""Between text and token ids."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import accumulate
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from transformers.utils import is_protobuf_available, is_sentencepiece_available

from dflash.checks import is_integer
from dflash.errors import CheckpointError, OptionError, PromptError
from dflash.models.control_tokens import ControlTokens
from dflash.models.loading.source import VOCABULARIES, Source
from dflash.models.token_bytes import TokenBytes
from dflash.request import SamplingParams

Conversation = Sequence[Mapping[str, Any]]

_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
)
# These would make `apply_chat_template` return something other than the whole prompt, as text.
_NOT_FOR_TEMPLATES = (
    "conversation",
    "tokenize",
    "truncation",
    "max_length",
    "padding",
    "return_tensors",
    "return_dict",
)
# A template passes over what it does not know, so these would be ignored.
_SAMPLING = ("sampling_params", "max_new_tokens", *(option.name for option in fields(SamplingParams)))

_BYTES_PER_TOKEN = 5  # a text with fewer for each token of the limit costs no more than one that fits
_PIECE_CHARACTERS = 16384
_CUT_TOKENS = 32  # far more than a cut through a word adds


class Tokenizer:
    """The target's tokenizer and its end-of-sequence ids. Without tokenizer files, only token ids work.

    Threads can share it, since no call changes the backend's settings.
    """

    def __init__(self, backend: Any = None, eos_ids: frozenset[int] = frozenset()) -> None:
        self.backend = backend
        self.eos_ids = eos_ids
        self.token_bytes = TokenBytes(backend)
        self.trusts_special_tokens = False
        self._spellings = {frozenset[int](): self.token_bytes}
        if backend is not None:
            self._control_tokens = ControlTokens(backend, self.token_bytes.special)
            # A first call may change the backend's settings, so it is made here.
            added = self._encode("", add_special_tokens=True)
            only_eos = added == [backend.eos_token_id] != [backend.bos_token_id]
            self._added_bos = added[0] if added and not only_eos else None

    @classmethod
    def load(cls, source: Source, vocabulary: float = math.inf) -> "Tokenizer":
        """An end-of-sequence id outside the target's `vocabulary` can never come, and is left out."""
        backend = _load_backend(source) if any(source.has(file) for file in VOCABULARIES) else None
        ids = [] if backend is None or backend.eos_token_id is None else [backend.eos_token_id]
        for file in filter(source.has, ("config.json", "generation_config.json")):
            config = source.json(file)
            for keys in (config, config.get("text_config")):
                value = keys.get("eos_token_id") if isinstance(keys, dict) else None
                ids += value if isinstance(value, list) else [] if value is None else [value]
                if not all(is_integer(token) for token in ids):
                    raise CheckpointError(f"{source.label}: eos_token_id in {file} is {value!r}, not token ids")
        return cls(backend, frozenset(token for token in ids if 0 <= token < vocabulary))

    def trusting(self, special_tokens: bool) -> "Tokenizer":
        """Returns a tokenizer with that setting of `trust_special_tokens`. This one, which others share, stays."""
        other = copy.copy(self)
        other.trusts_special_tokens = special_tokens
        return other

    def spelling(self, shown: frozenset[int]) -> TokenBytes:
        """Returns `token_bytes`, in which the special tokens of `shown` have their text."""
        if shown not in self._spellings:
            self._spellings[shown] = TokenBytes(self.backend, shown)
        return self._spellings[shown]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the tokens of raw text, in which a control token's spelling is that token."""
        self._require_backend()
        _check_unicode(text)
        ids = self._encode(text, add_special_tokens)
        has_own_bos = add_special_tokens and ids[:2] == [self._added_bos] * 2
        return ids[1:] if has_own_bos else ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """Returns the tokens with the one that `encode` puts before a text, if there is one and they lack it."""
        return ids if self._added_bos is None or ids[:1] == [self._added_bos] else [self._added_bos, *ids]

    def far_exceeds(self, text: str, limit: int) -> bool:
        """Tells cheaply whether a huge text has over `limit` tokens. If it says no, the text may still have more.

        It counts piece by piece and stops at the limit, since tokenising takes about 200 bytes for each character.
        """
        self._require_backend()
        _check_unicode(text)
        if len(text.encode()) <= max(_BYTES_PER_TOKEN * limit, _PIECE_CHARACTERS):
            return False
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
        return any(count > limit for count in accumulate(len(self._encode(piece)) - _CUT_TOKENS for piece in pieces))

    def encode_chat(self, conversation: Conversation, **template_kwargs: Any) -> list[int]:
        """Returns the tokens of a conversation. Unless special tokens are trusted, only the template can write one."""
        return self.encode_rendered(self.render_chat(conversation, **template_kwargs), conversation, template_kwargs)

    def encode_rendered(self, text: str, conversation: Conversation, template_kwargs: dict[str, Any]) -> list[int]:
        """Does what `encode_chat` does, given the `text` that `render_chat` has returned."""
        _check_unicode(text)
        marked = self._marked_chat(conversation, template_kwargs)
        return self._encode(text) if marked is None else self._control_tokens.encode(marked)

    def keeps_as_text(self, conversation: Conversation, **template_kwargs: Any) -> bool:
        """Tells whether `encode_chat` reads something as text that `trust_special_tokens` would make a token."""
        return self._marked_chat(conversation, template_kwargs) is not None

    def render_chat(self, conversation: Conversation, **template_kwargs: Any) -> str:
        check_conversation(conversation)
        self._require_backend()
        if not (self.backend.chat_template or template_kwargs.get("chat_template")):
            raise PromptError("the target has no chat template; give it raw text (generate, or --raw)")
        for key in template_kwargs:
            if key in _NOT_FOR_TEMPLATES + _SAMPLING:
                hint = "; pass a SamplingParams as params" if key in _SAMPLING else ""
                raise OptionError(f"{key} is not an argument for the chat template{hint}")
        template_kwargs.setdefault("add_generation_prompt", not template_kwargs.get("continue_final_message"))
        try:
            return self.backend.apply_chat_template([dict(m) for m in conversation], tokenize=False, **template_kwargs)
        except Exception as error:  # a template may raise anything
            raise PromptError(f"the chat template refused the conversation: {error}") from None

    def decode(self, ids: Sequence[int], is_answer: bool = False, shown: frozenset[int] = frozenset()) -> str:
        """Returns the text, with only the special tokens of `shown`. An answer keeps a first space."""
        parts, is_first, spelling = [], not is_answer, self.spelling(shown)
        for token in map(int, ids):
            parts.append(spelling.in_text(token, is_first))
            is_first = is_first and not spelling.in_text(token)
        return b"".join(parts).decode(errors="replace")

    def as_message(self, answer: str) -> dict[str, str]:
        """Returns the message that stands for an answer's text in the next turn's conversation."""
        if answer.startswith(" ") and self._drops_first_space():  # the template or the tokenizer puts it back
            answer = answer[1:]
        if "</think>" not in answer or "reasoning_content" not in str(self.backend.chat_template):
            return {"role": "assistant", "content": answer}
        # Some templates with that field cut the content like this themselves. The others would show it twice enclosed.
        thoughts, *_, content = answer.split("</think>")
        reasoning = thoughts.rpartition("<think>")[2].strip("\n")
        return {"role": "assistant", "content": content.lstrip("\n"), "reasoning_content": reasoning}

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _drops_first_space(self) -> bool:
        """Tells whether a text's first token is decoded without its space, as in SentencePiece."""
        ids = self._encode(" a")
        return self.decode(ids) != self.decode(ids, is_answer=True)

    def _marked_chat(self, conversation: Conversation, template_kwargs: dict[str, Any]) -> str | None:
        """Renders the chat with marks in the spellings that must stay text. Returns None if there are none."""
        if self.trusts_special_tokens:
            return None
        # The template and its variables such as `bos_token` are meant to hold control tokens.
        texts = {key: v for key, v in template_kwargs.items() if key != "chat_template" and not key.endswith("_token")}
        given = list(conversation), texts
        messages, variables = marked = self._control_tokens.mark(given)
        if marked == given:
            return None
        chat = self.render_chat(messages, **template_kwargs | variables)
        return chat if self._control_tokens.has_marked_spelling(chat) else None

    def _require_backend(self) -> None:
        if self.backend is None:
            raise PromptError("the target has no tokenizer, so a prompt must be a list of token ids")


def _load_backend(source: Source) -> Any:
    present = list(filter(source.has, _COMPANIONS))  # fetches them
    if "tokenizer_config.json" in present and source.json("tokenizer_config.json").get("auto_map"):
        raise CheckpointError(
            f"{source.label}: tokenizer_config.json asks for remote code (auto_map), which never runs"
        )
    keys = source.json("config.json")
    try:
        # The family and the name choose the tokenizer's class.
        config = AutoConfig.for_model(
            keys["model_type"], name_or_path=source.name, tokenizer_class=keys.get("tokenizer_class")
        )
        return AutoTokenizer.from_pretrained(
            source.folder, config=config, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # the readers behind it raise many kinds
        cause = _missing_packages(source) or " ".join(str(error).split())
        raise CheckpointError(f"{source.label}: its tokenizer does not load: {cause}") from None


def _missing_packages(source: Source) -> str | None:
    """Names what a SentencePiece file needs. Without those, `transformers` tries `tiktoken` and names only that."""
    installed = {"sentencepiece": is_sentencepiece_available(), "protobuf": is_protobuf_available()}
    missing = [package for package, found in installed.items() if not found]
    if not missing or source.has("tokenizer.json") or not source.has("tokenizer.model"):
        return None
    return f"it has no tokenizer.json, and reading tokenizer.model needs `pip install {' '.join(missing)}`"


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the prompt is not valid Unicode at character {error.start}") from None


def check_conversation(conversation: Any) -> None:
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise PromptError(f"a conversation must be a list of messages that is not empty, not {conversation!r:.80}")
    for number, message in enumerate(conversation, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"message {number} must be a dict with a role and a content, not {message!r:.80}")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise PromptError(f"the content of message {number} must be text, not {message.get('content')!r:.80}")
