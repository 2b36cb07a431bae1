"""Calls that are a JSON object with a name and arguments: between tags as in Qwen3, or bare as in Llama 3.1."""

import json
import re
from typing import Any

from dflash.chat.call import OPENER, CallFormat, MalformedCallError, OpenCall, load_json, read_closer
from dflash.chat.scanner import Scanner, Sink, Waits

_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = ("name", "type", *_ARGUMENT_KEYS)
# With the keys in this order, which is the usual one, the arguments can be streamed.
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_PYTHON_TAG = "<|python_tag|>"  # Llama may put it before a call


def _begins_tagged(text: Scanner, at: int) -> Waits[bool]:
    return (yield from text.after(at, OPENER, "{")) is not None


def _read_tagged(text: Scanner, at: int, call: OpenCall) -> Waits[int]:
    end = yield from _read_object(text, at + len(OPENER), call)
    return (yield from read_closer(text, end))


def _begins_bare(text: Scanner, at: int) -> Waits[bool]:
    at = (yield from text.after(at, _PYTHON_TAG)) or at
    for key in _KEYS:
        if (yield from text.after(at, "{", f'"{key}"')):
            return True
    return False


def _read_bare(text: Scanner, at: int, call: OpenCall) -> Waits[int]:
    end = yield from _read_object(text, (yield from text.after(at, _PYTHON_TAG)) or at, call)
    return (yield from text.after(end, ";")) or end


def _read_object(text: Scanner, at: int, call: OpenCall) -> Waits[int]:
    start = yield from text.skip_space(at)
    end = yield from _skip_nested(text, start + 1, None, call)
    try:
        name, arguments = _name_and_arguments(load_json(text.text[start:end]))
        if call.name is None:
            call.begin(name)
            call.add(json.dumps(arguments, ensure_ascii=False)[1:-1])
        if (name, arguments) != (call.name, load_json(call.arguments)):
            raise ValueError("a later key has replaced what was streamed")
    except ValueError:
        raise MalformedCallError(end) from None
    return end


def _skip_nested(text: Scanner, at: int, sink: Sink | None, call: OpenCall | None = None) -> Waits[int]:
    """Returns the end of the object or list that has opened before `at`. `sink` gets all but its closing bracket.

    If the object is that of a `call`, the arguments in it are passed on.
    """
    start, depth = at - 1, 1
    while True:
        at, mark = yield from text.find(at, *'{}[]"<', sink=sink)
        if mark is None or mark == "<":
            raise MalformedCallError(at)
        at += 1
        if call and call.name is None and depth == 1 and (head := _HEAD.fullmatch(text.text, start, at)):
            call.begin(head[1])
            at = yield from _skip_nested(text, at, call.add)
            continue
        depth += (mark in "{[") - (mark in "}]")
        if not depth:
            return at
        if sink:
            sink(mark)
        if mark == '"':
            at = yield from _skip_string(text, at, sink)


def _skip_string(text: Scanner, at: int, sink: Sink | None) -> Waits[int]:
    while True:
        at, mark = yield from text.find(at, '"', '\\"', "\\\\", sink=sink)
        if mark is None:
            raise MalformedCallError(at)
        at += len(mark)
        if sink:
            sink(mark)
        if mark == '"':
            return at


def _name_and_arguments(members: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    given = [members[key] for key in _ARGUMENT_KEYS if key in members]
    if not given and members.keys() - set(_KEYS):
        raise ValueError("the arguments stand beside the name")
    name, arguments = members.get("name"), given[0] if given else {}
    if isinstance(arguments, str):  # as OpenAI's API spells them, which some models have learnt
        arguments = load_json(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict) or len(given) > 1:
        raise ValueError("it lacks a name or an object of arguments")
    return name, arguments


TAGGED_JSON = CallFormat("qwen_3", OPENER, _begins_tagged, _read_tagged)
BARE_JSON = CallFormat("llama", None, _begins_bare, _read_bare)
