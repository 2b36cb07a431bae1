"""The calls of Qwen3-Coder and of Qwen3.5 and later: `<function=NAME>`, and `<parameter=KEY>` around each value.

A value is not escaped, so it may hold any of these tags itself. A closing tag ends the value only if it closes nothing
inside the value, and if the call goes on properly after it.
"""

import json
from collections.abc import Collection
from functools import partial

from dflash.chat.call import OPENER, CallFormat, MalformedCallError, OpenCall, load_json, read_closer
from dflash.chat.scanner import Scanner, Sink, Waits
from dflash.chat.schema import json_type, parameter_types

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # some templates print these
_NULLS = ("null", "None")

_to_json = partial(json.dumps, ensure_ascii=False, allow_nan=False)


def _begins(text: Scanner, at: int) -> Waits[bool]:
    return (yield from text.after(at, OPENER, _FUNCTION)) is not None


def _read(text: Scanner, at: int, call: OpenCall) -> Waits[int]:
    function = yield from _named_tag(text, at + len(OPENER), _FUNCTION)
    if function is None:
        raise MalformedCallError(at + len(OPENER))
    name, at = function
    call.begin(name)
    types, seen = parameter_types(call.schemas.get(name)), set[str]()
    while parameter := (yield from _named_tag(text, at, _PARAMETER)):
        key, at = parameter
        if key in seen:
            raise MalformedCallError(at)
        call.add(f", {_to_json(key)}: " if seen else f"{_to_json(key)}: ")
        seen.add(key)
        value = _Value(types.get(key, frozenset()), call.add)
        at = yield from _read_value(text, at, value.add, types.keys() - seen)
        try:
            value.close()
        except ValueError:
            raise MalformedCallError(at) from None
    end = yield from text.after(at, _FUNCTION_END)
    if end is None:
        raise MalformedCallError(at)
    return (yield from read_closer(text, end))


def _named_tag(text: Scanner, at: int, tag: str) -> Waits[tuple[str, int] | None]:
    """Returns the name and the end of a tag such as `<function=NAME>`, if one comes next."""
    start = yield from text.after(at, tag)
    if start is None:
        return None
    end, mark = yield from text.find(start, ">", "<", "\n")
    return (text.text[start:end].strip(), end + 1) if mark == ">" else None


def _read_value(text: Scanner, start: int, sink: Sink, expected: Collection[str]) -> Waits[int]:
    """Returns the position after the value's closing tag. `expected` are the keys that the call has yet to give."""
    at, inner = start, list[bool]()  # for each parameter that is open inside the value, whether it began a line
    while True:
        at, tag = yield from text.find(at, f"\n{_PARAMETER_END}", _PARAMETER_END, _PARAMETER, sink=sink)
        if tag is None:
            raise MalformedCallError(at)
        end, begins_line = at + len(tag), tag.startswith("\n")
        if tag == _PARAMETER:
            if (yield from _named_tag(text, at, _PARAMETER)):
                inner.append(text.text[at - 1] == "\n")
        elif inner and (inner[-1] or not begins_line):
            inner.pop()
        elif following := (yield from _named_tag(text, end, _PARAMETER)):
            if begins_line or text.text[start] != "\n" or following[0] in expected:
                return end
        elif (yield from _call_ends(text, end)):
            return end
        sink(tag)
        at = end


def _call_ends(text: Scanner, at: int) -> Waits[bool]:
    """Tells whether the tags that close a call come next, and are not part of a value that goes on after them."""
    function_end = yield from text.after(at, _FUNCTION_END)
    if function_end is None:
        return False
    try:
        end = yield from read_closer(text, function_end)
    except MalformedCallError:
        return False
    _, tag = yield from text.find(end, _PARAMETER_END, _PARAMETER, OPENER)
    if tag is None and text.cut_off:  # other text could be the rest of the value
        return OPENER.startswith(text.text[end:].strip())
    return tag != _PARAMETER_END


class _Value:
    """Writes one value as JSON. Only the schema tells whether `12` is a number. A string is passed on as it comes."""

    def __init__(self, types: frozenset[str], sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._held = ""
        self._has_begun = self._streams = False

    def add(self, text: str) -> None:
        self._held += text if self._has_begun else text.removeprefix("\n")  # that line break belongs to the tag
        self._has_begun = True
        if not self._streams and self._is_string():
            self._streams = True
            self._sink('"')
        if self._streams:
            self._sink(_to_json(self._held)[1:-1])
            self._held = ""

    def close(self) -> None:
        """Raises `ValueError` if the value may not be a string, and is nothing else either."""
        self._sink('"' if self._streams else _to_json(self._cast()))

    def _is_string(self) -> bool:
        if self._types == {"string", "null"}:
            return not any(word.startswith(self._held) for word in _NULLS)
        return self._types == {"string"}

    def _cast(self) -> object:
        word, may_be_text = self._held.strip(), not self._types or "string" in self._types
        try:
            value = load_json(_PYTHON_WORDS.get(word, word))
        except ValueError:
            if may_be_text:
                return self._held
            raise
        if may_be_text and (isinstance(value, str) or (self._types and not json_type(value) & self._types)):
            return self._held
        return value


XML = CallFormat("qwen_3_coder", OPENER, _begins, _read)
