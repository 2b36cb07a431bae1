"""Tokenises and checks prompts, and makes requests of them. Nothing here touches a running request."""

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dflash.checks import is_integer
from dflash.errors import OptionError, PromptError
from dflash.models.tokenizer import Conversation, Tokenizer
from dflash.request import SamplingParams
from dflash.scheduler.detokenizer import Detokenizer
from dflash.scheduler.request import Request

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class InputProcessor:
    """Any number of threads can use it at once."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, max_seq_len: int) -> None:
        self.tokenizer, self.max_seq_len = tokenizer, max_seq_len
        self.issued = 0  # the number of request ids so far
        self._vocabulary = vocabulary
        self._issuing = threading.Lock()

    def from_prompts(self, prompts: Sequence[Prompt], params: Params) -> list[Request]:
        entries = [prompts] if isinstance(prompts, str) else _as_list(prompts, "prompts must be a list")
        return self._requests(entries, params, self.token_ids)

    def from_conversations(
        self, conversations: Sequence[Conversation], params: Params, template_kwargs: dict[str, Any]
    ) -> list[Request]:
        entries = _as_list(conversations, "conversations must be a list of conversations")
        return self._requests(entries, params, lambda chat: self.tokenizer.encode_chat(chat, **template_kwargs))

    def from_either(
        self, prompt: Prompt | Conversation, params: SamplingParams | None, template_kwargs: dict[str, Any]
    ) -> Request:
        return self.request(self.token_ids(prompt, template_kwargs), params)

    def token_ids(self, prompt: Prompt | Conversation, template_kwargs: dict[str, Any] | None = None) -> list[int]:
        """Returns the tokens of raw text, of a list of token ids, or of a conversation."""
        if not isinstance(prompt, str):
            entries = _as_list(prompt, "a prompt must be text, a list of token ids or a conversation")
            if entries and isinstance(entries[0], Mapping):
                return self.tokenizer.encode_chat(entries, **template_kwargs or {})
        if template_kwargs:
            names = ", ".join(template_kwargs)
            raise OptionError(f"{names} is for the chat template, but the prompt is no conversation")
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else entries

    def request(self, ids: list[int], params: SamplingParams | None) -> Request:
        params = SamplingParams() if params is None else params
        self._check(ids, params)
        prompt = list(map(int, ids))
        seed = secrets.randbits(64) if params.seed is None else params.seed
        eos_ids = frozenset() if params.ignore_eos else self.tokenizer.eos_ids
        with self._issuing:
            number, self.issued = self.issued, self.issued + 1
        return Request(
            id=number,
            prompt=prompt,
            params=params,
            seed=(seed + 2**63) % 2**64 - 2**63,  # its 64 bits, as the device's signed integer
            max_tokens=min(params.max_tokens, self.max_seq_len - len(ids)),
            stop_ids=eos_ids.union(params.stop_token_ids),
            detokenizer=Detokenizer(self.tokenizer.token_bytes, prompt, params.stop),
        )

    def _requests(self, entries: list[Any], params: Params, encode: Callable[[Any], list[int]]) -> list[Request]:
        requests = []
        for index, (entry, own) in enumerate(zip(entries, _params_for_each(params, len(entries)), strict=True)):
            try:
                requests.append(self.request(encode(entry), own))
            except PromptError as error:
                raise PromptError(f"prompt {index}: {error}" if len(entries) > 1 else str(error)) from None
        return requests

    def _check(self, ids: list[int], params: SamplingParams) -> None:
        last_id = self._vocabulary - 1
        if not isinstance(params, SamplingParams):
            raise OptionError(f"params must be a SamplingParams, not {params!r:.80}")
        if not ids:
            raise PromptError("the prompt is empty")
        if len(ids) >= self.max_seq_len:
            raise PromptError(
                f"the prompt has {len(ids)} tokens, which leaves no room under max_seq_len ({self.max_seq_len})"
            )
        for token in ids:
            if not (type(token) is int or is_integer(token)) or not 0 <= token <= last_id:
                raise PromptError(f"the prompt holds {token!r:.40}, which is no token id from 0 to {last_id}")
        if max(params.stop_token_ids, default=0) > last_id:
            raise OptionError(f"stop_token_ids holds {max(params.stop_token_ids)}; the last token id is {last_id}")
        if params.stop and self.tokenizer.backend is None:
            raise OptionError("stop strings need a tokenizer, and the target has none; use stop_token_ids")


def _as_list(value: Any, what: str) -> list[Any]:
    if hasattr(value, "tolist"):  # arrays and tensors
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        raise PromptError(f"{what}, not {value!r:.80}")
    return list(value)


def _params_for_each(params: Params, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, list | tuple):
        return [params] * count  # type: ignore[list-item]
    if len(params) != count:
        raise OptionError(f"there are {count} prompts, but params holds {len(params)} entries")
    return params
