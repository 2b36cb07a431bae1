"""Turns an HTTP body into the engine's requests, or into tokens. None of it runs on the event loop."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE
from transformers.utils.chat_template_utils import render_jinja_template

from dflash.engine.inputs import Encoded, InputProcessor, PromptTooLongError, needs_grammar
from dflash.request import SamplingParams
from dflash.scheduler.request import Request
from dflash.serve.bodies import ChatBody, ChatPrompt, DetokenizeBody, TextBody, TokenizeChatBody, TokenizeTextBody
from dflash.serve.errors import ApiError
from dflash.serve.fields import UnknownFields
from dflash.serve.options import ServeOptions
from dflash.serve.protocol import about, params_of, parse_json, prompts_of

_TOKENIZE_CONTEXTS = 2  # clients use `/tokenize` to learn by how much a prompt is too long

MakeRequests = Callable[[], list[Request]]


class RequestReader:
    def __init__(self, inputs: InputProcessor, options: ServeOptions, defaults: Mapping[str, Any]) -> None:
        self._inputs, self._tokenizer = inputs, inputs.tokenizer
        self._options, self._defaults = options, defaults
        self._reserved = _reserved_names(self._tokenizer.backend)
        self._special = frozenset(self._tokenizer.token_bytes.special)
        self._unknown = UnknownFields()

    def generation(self, content: bytes, chat: bool) -> tuple[ChatBody | TextBody, list[Request] | MakeRequests]:
        """Returns what was asked, and a request for each choice. With a grammar, it leaves making them for later."""
        limit = self._inputs.max_seq_len
        value = self._parse(content, limit)
        body = ChatBody.read(value, self._unknown) if chat else TextBody.read(value, self._unknown)
        params = params_of(body, self._defaults)
        choices = [_for_choice(params, index) for index in range(body.n)]
        if isinstance(body, ChatBody):
            prompts = [self._fitting(self._chat(body, limit, params), "messages")]
        else:
            prompts = [self._fitting(self._text(one, body.add_special_tokens, limit)) for one in prompts_of(body)]
        if not body.skip_special_tokens:
            prompts = [prompt._replace(shown=self._special) for prompt in prompts]
        make = partial(self._requests, prompts, choices)
        return body, make if needs_grammar(params, prompts[0]) else make()

    def _requests(self, prompts: list[Encoded], choices: list[SamplingParams]) -> list[Request]:
        with about(None):
            return self._inputs.choices(prompts, choices)

    def tokenize(self, content: bytes) -> dict[str, Any]:
        limit = _TOKENIZE_CONTEXTS * self._inputs.max_seq_len
        value = self._parse(content, limit)
        body: TokenizeChatBody | TokenizeTextBody
        if isinstance(value, dict) and value.get("messages") is not None:
            body = TokenizeChatBody.read(value, self._unknown)
            ids = self._chat(body, limit).ids
        else:
            body = TokenizeTextBody.read(value, self._unknown)
            ids = self._text(body.prompt, body.add_special_tokens, limit).ids
        names = self._tokenizer.backend.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": self._inputs.max_seq_len, "tokens": ids, "token_strs": names}

    def detokenize(self, content: bytes) -> dict[str, Any]:
        ids = DetokenizeBody.read(parse_json(content, self._options.served_model_name), self._unknown).tokens
        if len(ids) > (limit := _TOKENIZE_CONTEXTS * self._inputs.max_seq_len):
            raise ApiError(f"tokens has {len(ids)} entries, and the limit is {limit}", "tokens")
        if self._tokenizer.backend is None:
            raise ApiError("the target has no tokenizer")
        with about("tokens"):
            self._inputs.check_ids(ids)
        return {"prompt": self._tokenizer.decode(ids, shown=self._special)}

    def _parse(self, content: bytes, limit: int) -> Any:
        """Each message, and each part of one, takes a token at least. Checking 100,000 of them would take a second."""
        value = parse_json(content, self._options.served_model_name)
        messages = value.get("messages") if isinstance(value, dict) else None
        if isinstance(messages, list):
            contents = (message.get("content") if isinstance(message, dict) else None for message in messages)
            if sum(max(1, len(parts)) if isinstance(parts, list) else 1 for parts in contents) > limit:
                raise self._too_long(f"more than {limit}", "messages")
        return value

    def _text(self, prompt: str | list[int], add_special_tokens: bool, limit: int) -> Encoded:
        if not isinstance(prompt, str):
            return Encoded(prompt)
        with self._encoding("prompt", limit):
            return self._inputs.encode_text(prompt, add_special_tokens, limit)

    def _chat(self, body: ChatPrompt, limit: int, params: SamplingParams | None = None) -> Encoded:
        with about("chat_template_kwargs"):
            options = self._inputs.chat_options(self._keywords(body))
        for option, reason in options.unheeded.items():
            if getattr(body, option):  # as a template variable, it is the template's to ignore
                raise ApiError(f"{option} is not supported: {reason}", option, code="unsupported_parameter")
        if any(message.tool_calls for message in body.messages) and not options.template.shows_tools:
            reason = "tool_calls is not supported: the target's chat template ignores tools"
            raise ApiError(reason, "messages", code="unsupported_parameter")
        if self._options.thinking is not None:
            options.variables.setdefault("enable_thinking", self._options.thinking)
        with self._encoding("messages", limit):
            prompt = self._inputs.encode_chat([message.for_template() for message in body.messages], options, limit)
        ids = self._tokenizer.with_bos(prompt.ids) if body.add_special_tokens else prompt.ids
        is_parsed = body.tools or body.reasoning_effort or self._options.parse_reasoning
        return prompt._replace(ids=ids) if is_parsed or (params and needs_grammar(params, prompt)) else Encoded(ids)

    def _keywords(self, body: ChatPrompt) -> dict[str, Any]:
        for key in body.chat_template_kwargs:
            if key in self._reserved or not key.isidentifier():
                raise ApiError(f"chat_template_kwargs may not set {key!r:.80}", "chat_template_kwargs")
        own = {
            "tools": [{"type": tool.type, "function": tool.function} for tool in body.tools],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "response_format": body.response_format if isinstance(body, ChatBody) else None,
            "reasoning_effort": body.reasoning_effort,
            "enable_thinking": body.enable_thinking,
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        return {key: value for key, value in own.items() if value is not None} | body.chat_template_kwargs

    def _fitting(self, prompt: Encoded, param: str = "prompt") -> Encoded:
        if len(prompt.ids) >= self._inputs.max_seq_len:
            raise self._too_long(str(len(prompt.ids)), param)
        return prompt

    @contextmanager
    def _encoding(self, param: str, limit: int) -> Iterator[None]:
        with about(param):
            try:
                yield
            except PromptTooLongError:
                raise self._too_long(f"more than {limit}", param) from None

    def _too_long(self, count: str, param: str) -> ApiError:
        message = f"the prompt has {count} tokens, and the context holds {self._inputs.max_seq_len} with the answer"
        return ApiError(message, param, code="context_length_exceeded")


def _for_choice(params: SamplingParams, index: int) -> SamplingParams:
    """The first choice keeps the seed. With `seed + index`, requests with neighbouring seeds would share choices."""
    if params.seed is None or not index:
        return params
    return replace(params, seed=int.from_bytes(hashlib.sha256(f"{params.seed} {index}".encode()).digest()[:8]))


def _reserved_names(backend: Any) -> set[str]:
    """Lists the names that would be more than a variable of the template. They vary with `transformers`."""
    names = {"self", "messages", "raise_exception", "strftime_now", "response_format", *DEFAULT_NAMESPACE}
    if backend is not None:
        names |= set(backend.SPECIAL_TOKENS_ATTRIBUTES) | set(backend.special_tokens_map)
        for function in (backend.apply_chat_template, render_jinja_template):
            names |= set(inspect.signature(function).parameters)
    return names
