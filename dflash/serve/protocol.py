"""From a body's bytes to what it asks of the engine, with the limits of one request."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dflash import checks
from dflash.chat.options import ChatOptionError, response_schema
from dflash.errors import DFlashError, OptionError
from dflash.request import GRAMMAR_OPTIONS, MAX_LOGPROBS, SamplingParams
from dflash.serve.bodies import GRAMMAR_ALIASES, SAMPLING, ChatBody, TextBody
from dflash.serve.errors import ApiError

MAX_DEPTH = 32
MAX_CHOICES = 128  # `n` times the prompts
# The engine's thread looks for the stops after each token.
MAX_STOPS, MAX_STOP_CHARS, MAX_STOP_TOKENS = 32, 256, 1024

_COMPLETION_TOKENS = 16  # OpenAI's default


def parse_json(content: bytes, model: str) -> Any:
    """Returns the body's value, unless it asks for another model than the served one."""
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
    if isinstance(body, dict) and body.get("model") is not None:
        check_model(body["model"], model)
    return body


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
    except ChatOptionError as error:
        raise ApiError(str(error), error.option, code="unsupported_parameter" if error.unsupported else None) from None
    except DFlashError as error:
        raise ApiError(str(error), param) from None


def prompts_of(body: TextBody) -> list[Any]:
    """Returns texts or lists of token ids."""
    prompt = body.prompt
    several = isinstance(prompt, list) and prompt and not checks.is_integer(prompt[0])
    prompts = prompt if several else [prompt]
    if not all(isinstance(one, str | list) for one in prompts):
        raise ApiError(f"prompt must be text, a list of token ids, or a list of either, not {prompt!r:.80}", "prompt")
    if body.n * len(prompts) > MAX_CHOICES:
        raise ApiError(f"{len(prompts)} prompts times n={body.n} is above the limit of {MAX_CHOICES} choices", "prompt")
    return prompts


def params_of(body: ChatBody | TextBody, defaults: Mapping[str, Any]) -> SamplingParams:
    with about("n"):
        checks.integer("n", body.n, 1, MAX_CHOICES)
    extra = body.model_extra or {}
    given = {name: value for name, value in extra.items() if name in SAMPLING and name not in GRAMMAR_OPTIONS}
    if isinstance(body, TextBody) and body.only_echoes:
        given["max_tokens"] = 1  # prefill gives a token in any case, and the reply leaves it out
    if given.get("top_k") == -1:  # other servers' way to switch it off
        given["top_k"] = 0
    if body.max_completion_tokens is not None:
        with about("max_completion_tokens"):
            most = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
            if given.setdefault("max_tokens", most) != most:
                raise OptionError("max_tokens and max_completion_tokens differ; give one of them")
    # The engine ends an answer where the context does.
    params = SamplingParams(**{"max_tokens": 2**31 if isinstance(body, ChatBody) else _COMPLETION_TOKENS, **defaults})
    given["logprobs"] = _chat_logprobs(body) if isinstance(body, ChatBody) else body.logprobs
    for name, value in given.items():
        with about(name):
            _check_stops(name, value)
            params = replace(params, **{name: value})
    if isinstance(body, TextBody) and body.echo and body.logprobs is not None:
        params = replace(params, prompt_logprobs=max(body.logprobs, params.prompt_logprobs or 0))
    return _with_grammar(params, body)


def _with_grammar(params: SamplingParams, body: ChatBody | TextBody) -> SamplingParams:
    """A request's own grammar takes the place of the server's default. A chat reads its `response_format` itself."""
    named = ((field, GRAMMAR_ALIASES.get(field, field), value) for field, value in (body.model_extra or {}).items())
    given = [(field, option, value) for field, option, value in named if option in GRAMMAR_OPTIONS]
    if body.structured_outputs:
        given += [("structured_outputs", *option) for option in body.structured_outputs.as_options()]
    with about("response_format"):
        if schema := response_schema(body.response_format):
            given.append(("response_format", "json_schema", schema))
    if not given:
        return params
    (field, option, value), *others = given
    if others:
        raise ApiError(f"a request can have one grammar, and this has {field} and {others[0][0]}", others[0][0])
    if field == "response_format" and isinstance(body, ChatBody):
        return params.without_grammar()
    with about(field):
        return replace(params.without_grammar(), **{option: value})


def _chat_logprobs(body: ChatBody) -> int | None:
    with about("top_logprobs"):
        count = checks.integer("top_logprobs", body.top_logprobs, 0, MAX_LOGPROBS)
        if count and not body.logprobs:
            raise OptionError("top_logprobs needs logprobs to be true")
    return count if body.logprobs else None


def _check_stops(name: str, value: Any) -> None:
    most = {"stop": MAX_STOPS, "stop_token_ids": MAX_STOP_TOKENS}.get(name)
    entries = value if isinstance(value, list) else [value]
    if most and len(entries) > most:
        raise OptionError(f"{name} has {len(entries)} entries, and the limit is {most}")
    if name == "stop" and any(isinstance(text, str) and len(text) > MAX_STOP_CHARS for text in entries):
        raise OptionError(f"stop holds a string of more than {MAX_STOP_CHARS} characters")
