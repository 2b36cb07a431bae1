"""The OpenAI protocol's requests. Each field is honoured, is without effect, or is refused by name."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from dflash import checks
from dflash.errors import DFlashError, OptionError
from dflash.request import MAX_LOGPROBS, SamplingParams
from dflash.serve.errors import ApiError
from dflash.suggestions import meant

MAX_DEPTH = 32
MAX_CHOICES = 128  # `n` times the prompts
# The engine's thread looks for the stops after each token.
MAX_STOPS, MAX_STOP_CHARS, MAX_STOP_TOKENS = 32, 256, 1024

_COMPLETION_TOKENS = 16  # OpenAI's default
_SAMPLING = tuple(option.name for option in fields(SamplingParams) if option.name != "logprobs")
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
_RETURNS = ("return_token_ids", "return_emitted")
_SHARED = (*_SAMPLING, *_LABELS, *_RETURNS, "model", "n", "stream", "stream_options", "logprobs")
_CHAT = (*_SHARED, "messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs")
# What is not supported, with the values that ask for nothing. Null always is one.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("echo", "store", "include_obfuscation"), (False,)),
    **dict.fromkeys(("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options", "refusal"), ()),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "best_of": (1,),
    "suffix": ("",),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class ApiRequest:
    """A request whose prompts are yet to be tokenised."""

    chat: bool
    prompts: list[Any]  # texts or lists of token ids; for a chat, one conversation
    template_kwargs: dict[str, Any]
    params: SamplingParams
    n: int
    stream: bool
    include_usage: bool
    return_token_ids: bool
    return_emitted: bool


def parse_request(content: bytes, chat: bool, model: str, defaults: Mapping[str, Any]) -> ApiRequest:
    body = _entries(_parse(content), "", _CHAT if chat else (*_SHARED, "prompt"))
    check_model(body.get("model", model), model)
    prompts = [_conversation(body.get("messages"))] if chat else _prompts(body.get("prompt"))
    with about("n"):
        n = checks.integer("n", body.get("n", 1), 1, MAX_CHOICES)
    if n * len(prompts) > MAX_CHOICES:
        raise ApiError(f"{len(prompts)} prompts times n={n} is above the limit of {MAX_CHOICES} choices", "prompt")
    template_kwargs = body.get("chat_template_kwargs", {})
    if not isinstance(template_kwargs, dict):
        raise ApiError("chat_template_kwargs must be a JSON object", "chat_template_kwargs")
    stream_options = _entries(body.get("stream_options", {}), "stream_options", ["include_usage"])
    flags = _flag(body, "stream"), _flag(stream_options, "include_usage"), *(_flag(body, name) for name in _RETURNS)
    return ApiRequest(chat, prompts, template_kwargs, _params(body, chat, defaults), n, *flags)


def check_model(asked: Any, served: str) -> None:
    if not isinstance(asked, str):
        raise ApiError(f"model must be text, not {asked!r:.80}", "model")
    if asked != served:
        raise ApiError(f"there is no model {asked!r:.200}; this server has {served!r}", "model", 404, "model_not_found")


@contextmanager
def about(param: str | None) -> Iterator[None]:
    """Makes a 400 of the engine's own refusals."""
    try:
        yield
    except ApiError:
        raise
    except DFlashError as error:
        raise ApiError(str(error), param) from None


def _parse(content: bytes) -> Any:
    too_deep = ApiError(f"the body is nested more than {MAX_DEPTH} levels deep")
    try:
        body = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    level = [body] if type(body) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise too_deep
    return body


def _entries(value: Any, where: str, known: Collection[str]) -> dict[str, Any]:
    """Returns the `known` entries of an object, without its nulls."""
    if not isinstance(value, dict):
        raise ApiError(f"{where or 'the body'} must be a JSON object, not {value!r:.80}", where or None)
    for key, entry in value.items():
        if key not in known and entry is not None and entry not in _NEUTRAL.get(key, ()):
            param = f"{where}.{key:.80}".removeprefix(".")
            if key in _NEUTRAL or not meant(f"{key:.80}", known):
                raise ApiError(f"{param} is not supported", param, code="unsupported_parameter")
            with about(param):
                checks.known_keys(f"field of {where}" if where else "field", [f"{key:.80}"], known)
    return {key: entry for key, entry in value.items() if key in known and entry is not None}


def _flag(body: dict[str, Any], name: str) -> bool:
    with about(name):
        return checks.flag(name, body.get(name, False))


def _prompts(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and not checks.is_integer(prompt[0])
    prompts = prompt if several else [prompt]
    if not all(isinstance(one, str | list) for one in prompts):
        raise ApiError(f"prompt must be text, a list of token ids, or a list of either, not {prompt!r:.80}", "prompt")
    return prompts


def _conversation(messages: Any) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not messages:
        raise ApiError(f"messages must be a list that is not empty, not {messages!r:.80}", "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(value: Any, where: str) -> dict[str, str]:
    if isinstance(value, dict):  # first, since a tool's message has other fields too
        with about(f"{where}.role"):
            checks.choice(f"{where}.role", value.get("role"), _ROLES)
    message = _entries(value, where, ("role", "content", "name", "reasoning_content"))
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    message |= {"role": _ROLES[message["role"]], "content": content}
    return {key: _text(text, f"{where}.{key}") for key, text in message.items()}


def _part(part: Any, where: str) -> str:
    if isinstance(part, dict) and (kind := part.get("type")) != "text":
        raise ApiError(f"{where} has the type {kind!r:.80}, and only text is supported", f"{where}.type")
    return _text(_entries(part, where, ("type", "text")).get("text"), f"{where}.text")


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise ApiError(f"{where} must be text, not {value!r:.80}", where)
    return value


def _params(body: dict[str, Any], chat: bool, defaults: Mapping[str, Any]) -> SamplingParams:
    given = {name: body[name] for name in _SAMPLING if name in body}
    if given.get("top_k") == -1:  # other servers' way to switch it off
        given["top_k"] = 0
    if "max_completion_tokens" in body:
        with about("max_completion_tokens"):
            most = checks.integer("max_completion_tokens", body["max_completion_tokens"], 1)
            if given.setdefault("max_tokens", most) != most:
                raise OptionError("max_tokens and max_completion_tokens differ; give one of them")
    # The engine ends an answer where the context does.
    params = SamplingParams(**{"max_tokens": 2**31 if chat else _COMPLETION_TOKENS, **defaults})
    given["logprobs"] = _chat_logprobs(body) if chat else body.get("logprobs")
    for name, value in given.items():
        with about(name):
            _check_stops(name, value)
            params = replace(params, **{name: value})
    return params


def _chat_logprobs(body: dict[str, Any]) -> int | None:
    with about("top_logprobs"):
        count = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, MAX_LOGPROBS)
        if count and not _flag(body, "logprobs"):
            raise OptionError("top_logprobs needs logprobs to be true")
    return count if _flag(body, "logprobs") else None


def _check_stops(name: str, value: Any) -> None:
    most = {"stop": MAX_STOPS, "stop_token_ids": MAX_STOP_TOKENS}.get(name)
    entries = value if isinstance(value, list) else [value]
    if most and len(entries) > most:
        raise OptionError(f"{name} has {len(entries)} entries, and the limit is {most}")
    if name == "stop" and any(isinstance(text, str) and len(text) > MAX_STOP_CHARS for text in entries):
        raise OptionError(f"stop holds a string of more than {MAX_STOP_CHARS} characters")
