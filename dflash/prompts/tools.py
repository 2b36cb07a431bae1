"""Brings tool definitions and past tool calls into the shape that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.keys import is_blank
from dflash.prompts.record import Tool


def read_tools(value: Any) -> tuple[Tool, ...]:
    """Returns the functions that `value` defines. It returns none if `value` is anything else, such as source code."""
    functions = [_function(entry) for entry in _entries(value)]
    if not all(functions):
        return ()
    # The schemas stay as they are written, key order included, because templates print them.
    return tuple({"type": "function", "function": function} for function in functions)


def read_tool_choice(value: Any) -> str | dict[str, Any] | None:
    """Returns a choice that forces a call, in OpenAI's shape. Anthropic's and the Responses API's are read too."""
    value = _parsed(value)
    if function := _function(value):
        return {"type": "function", "function": {"name": function["name"]}}
    return "required" if value in ("required", {"type": "any"}) else None


def read_response_format(value: Any) -> dict[str, Any] | None:
    """Returns a format that asks for JSON. It returns None for anything else, such as a note on style."""
    value = _parsed(value)
    return dict(value) if isinstance(value, Mapping) and value.get("type") in ("json_object", "json_schema") else None


def read_tool_calls(what: str, value: Any) -> list[dict[str, Any]]:
    """Returns the calls with their arguments as dicts. Clients send JSON text, which some templates cannot iterate."""
    calls = []
    for entry in _entries(value):
        function = _function(entry)
        if not function:
            raise PromptError(f"a tool call in {what} must name a function, not {entry!r:.60}")
        arguments = function.get("arguments")
        # Arguments that are not valid JSON stay text: that is what the model wrote.
        called = {"name": function["name"], "arguments": {} if is_blank(arguments) else _parsed(arguments)}
        call_id = {} if is_blank(entry.get("id")) else {"id": entry["id"]}
        calls.append(call_id | {"type": "function", "function": called})
    return calls


def _entries(value: Any) -> list[Any]:
    """Returns a list's entries, or a lone entry as a list. The list and each entry may be JSON text."""
    value = _parsed(value)
    return [_parsed(entry) for entry in value] if isinstance(value, list) else [value]


def _function(entry: Any) -> dict[str, Any]:
    """Returns the function in an entry, bare or under the key `function`. The dict is empty if there is none."""
    if not isinstance(entry, Mapping):
        return {}
    function = entry.get("function")
    if not isinstance(function, Mapping):
        function = {key: value for key, value in entry.items() if key != "type"}
    if not isinstance(function.get("name"), str):
        return {}
    return {"parameters" if key == "input_schema" else key: value for key, value in function.items()}


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
