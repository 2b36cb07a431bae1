"""From a request's bytes to token ids, on threads that neither decode nor serve."""

import asyncio
import copy
import hashlib
import inspect
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE
from transformers.utils.chat_template_utils import render_jinja_template

from dflash.engine.engine import Engine
from dflash.engine.intake import new_request
from dflash.models.tokenizer import Tokenizer
from dflash.request import SamplingParams
from dflash.serve.errors import ApiError
from dflash.serve.fields import Ask, about, read_ask
from dflash.serve.options import ServeOptions

_THREADS = 2  # so that one huge prompt holds up no other

Order = tuple[list[int], SamplingParams]
"""The prompt and the options of one choice."""


class Reader:
    def __init__(self, engine: Engine, options: ServeOptions, defaults: Mapping[str, Any]) -> None:
        self._pair, self._max_seq_len = engine.pair, engine.max_seq_len
        self._model, self._defaults = options.served_model_name, defaults
        self._template_kwargs = {} if options.thinking is None else {"enable_thinking": options.thinking}
        self._reserved = _reserved_names(self._pair.tokenizer.backend)
        self._threads = ThreadPoolExecutor(_THREADS, "dflash-reader")
        # Encoding may change a tokenizer's settings, which fails while another thread uses it. So each has a copy.
        self._tokenizers: SimpleQueue[Tokenizer] = SimpleQueue()
        for _ in range(_THREADS):
            self._tokenizers.put(copy.deepcopy(self._pair.tokenizer))

    async def read(self, content: bytes, chat: bool) -> tuple[Ask, list[Order]]:
        """The engine accepts every order that this returns."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._read, content, chat)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _read(self, content: bytes, chat: bool) -> tuple[Ask, list[Order]]:
        ask = read_ask(content, chat, self._model, self._defaults)
        for key in ask.template_kwargs:
            if key in self._reserved or not key.isidentifier():
                raise ApiError(f"chat_template_kwargs may not set {key!r:.80}", "chat_template_kwargs")
        prompts = [self._ids(ask, prompt) for prompt in ask.prompts]
        return ask, [(ids, _for_choice(ask.params, index)) for ids in prompts for index in range(ask.n)]

    def _ids(self, ask: Ask, prompt: Any) -> list[int]:
        param, tokenizer = "messages" if ask.chat else "prompt", self._tokenizers.get()
        try:
            with about(param):
                if ask.chat:
                    prompt = tokenizer.encode_chat(prompt, **self._template_kwargs | ask.template_kwargs)
                ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        finally:
            self._tokenizers.put(tokenizer)
        if len(ids) >= self._max_seq_len:
            message = f"the prompt has {len(ids)} tokens, and the context holds {self._max_seq_len} with the answer"
            raise ApiError(message, param, code="context_length_exceeded")
        with about(None):
            return new_request(0, ids, ask.params, self._pair, self._max_seq_len).prompt


def _for_choice(params: SamplingParams, index: int) -> SamplingParams:
    """The first keeps the seed. With `seed + index`, requests with neighbouring seeds would share choices."""
    if params.seed is None or not index:
        return params
    return replace(params, seed=int.from_bytes(hashlib.sha256(f"{params.seed} {index}".encode()).digest()[:8]))


def _reserved_names(backend: Any) -> set[str]:
    """Names that would be more than a variable of the template. They vary with the release of `transformers`."""
    names = {"self", "messages", "raise_exception", "strftime_now", *DEFAULT_NAMESPACE}
    if backend is not None:
        names |= set(backend.SPECIAL_TOKENS_ATTRIBUTES) | set(backend.special_tokens_map)
        for function in (backend.apply_chat_template, render_jinja_template):
            names |= set(inspect.signature(function).parameters)
    return names
