"""Turns an HTTP body into the engine's requests, on the threads that tokenise."""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE
from transformers.utils.chat_template_utils import render_jinja_template

from dflash.engine.async_engine import AsyncEngine
from dflash.request import SamplingParams
from dflash.scheduler.request import Request
from dflash.serve.errors import ApiError
from dflash.serve.options import ServeOptions
from dflash.serve.protocol import ApiRequest, about, parse_request


class RequestReader:
    def __init__(self, engine: AsyncEngine, options: ServeOptions, defaults: Mapping[str, Any]) -> None:
        self._engine, self._inputs = engine, engine.inputs
        self._model, self._defaults = options.served_model_name, defaults
        self._template_kwargs = {} if options.thinking is None else {"enable_thinking": options.thinking}
        self._reserved = _reserved_names(self._inputs.tokenizer.backend)

    async def read(self, content: bytes, chat: bool) -> tuple[ApiRequest, list[Request]]:
        """Returns what was asked, and a request for each choice."""
        return await self._engine.off_loop(self._read, content, chat)

    def _read(self, content: bytes, chat: bool) -> tuple[ApiRequest, list[Request]]:
        asked = parse_request(content, chat, self._model, self._defaults)
        for key in asked.template_kwargs:
            if key in self._reserved or not key.isidentifier():
                raise ApiError(f"chat_template_kwargs may not set {key!r:.80}", "chat_template_kwargs")
        prompts = [self._ids(asked, prompt) for prompt in asked.prompts]
        choices = [_for_choice(asked.params, index) for index in range(asked.n)]
        with about(None):
            return asked, [self._inputs.request(ids, params) for ids in prompts for params in choices]

    def _ids(self, asked: ApiRequest, prompt: Any) -> list[int]:
        param, tokenizer, longest = (
            "messages" if asked.chat else "prompt",
            self._inputs.tokenizer,
            self._inputs.max_seq_len,
        )
        with about(param):
            if asked.chat:
                prompt = tokenizer.encode_chat(prompt, **self._template_kwargs | asked.template_kwargs)
            ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if len(ids) >= longest:
            message = f"the prompt has {len(ids)} tokens, and the context holds {longest} with the answer"
            raise ApiError(message, param, code="context_length_exceeded")
        return ids


def _for_choice(params: SamplingParams, index: int) -> SamplingParams:
    """The first choice keeps the seed. With `seed + index`, requests with neighbouring seeds would share choices."""
    if params.seed is None or not index:
        return params
    return replace(params, seed=int.from_bytes(hashlib.sha256(f"{params.seed} {index}".encode()).digest()[:8]))


def _reserved_names(backend: Any) -> set[str]:
    """Lists the names that would be more than a variable of the template. They vary with `transformers`."""
    names = {"self", "messages", "raise_exception", "strftime_now", *DEFAULT_NAMESPACE}
    if backend is not None:
        names |= set(backend.SPECIAL_TOKENS_ATTRIBUTES) | set(backend.special_tokens_map)
        for function in (backend.apply_chat_template, render_jinja_template):
            names |= set(inspect.signature(function).parameters)
    return names
