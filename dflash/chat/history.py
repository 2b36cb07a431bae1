"""Brings a conversation from the shape that clients send into the one that its chat template takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from dflash.chat.call import load_json
from dflash.chat.template import ChatTemplate
from dflash.errors import PromptError

Message = dict[str, Any]


def fit_history(conversation: Sequence[Mapping[str, Any]], template: ChatTemplate) -> list[Message]:
    turns: list[tuple[Message, list[Message]]] = []  # each message, with the tool results that follow it
    for number, given in enumerate(conversation, 1):
        message = _fit_message(given, f"message {number}", template)
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    messages = [message for turn in turns for message in _fit_turn(*turn, template)]
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(system) > 1 and not template.takes_two_system_messages:
        messages[: len(system)] = [system[0] | {"content": "\n\n".join(message["content"] for message in system)}]
    return messages


def _fit_message(given: Mapping[str, Any], what: str, template: ChatTemplate) -> Message:
    """Templates test whether a key is there, so one that says nothing is left out."""
    message = {key: value for key, value in given.items() if value is not None}
    message.setdefault("content", "")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise PromptError(f"the tool_calls of {what} must be a list, not {calls!r:.80}")
        message["tool_calls"] = [_fit_call(call, what, template) for call in calls]
    return message


def _fit_call(call: Any, what: str, template: ChatTemplate) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PromptError(f"a tool call in {what} must be a dict that names a function, not {call!r:.80}")
    arguments = function.get("arguments")
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        arguments = {}
    elif isinstance(arguments, str) and template.call_format and not template.takes_arguments_as_text:
        arguments = _as_object(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _as_object(arguments: str) -> dict[str, Any]:
    """A client sends back a streamed call that broke off, with its error. The model must see it to try again."""
    with suppress(ValueError):
        if isinstance(parsed := load_json(arguments), dict):
            return parsed
    return {"invalid_json": arguments}


def _fit_turn(message: Message, results: list[Message], template: ChatTemplate) -> list[Message]:
    calls = message.get("tool_calls", ())
    if len(calls) < 2:
        return [message, *results]
    # Templates print no ids, so only the order tells the model which result is whose.
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    if len(places) == len(calls) and all(str(result.get("tool_call_id")) in places for result in results):
        results = sorted(results, key=lambda result: places[str(result.get("tool_call_id"))])
    if template.takes_parallel_calls or len(results) != len(calls):
        return [message, *results]
    replies = [message, *[{"role": message["role"], "content": ""}] * (len(calls) - 1)]
    pairs = zip(replies, calls, results, strict=True)
    return [one for reply, call, result in pairs for one in (reply | {"tool_calls": [call]}, result)]
