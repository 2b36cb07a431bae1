"""What a row of a file or of a data set means: its conversation, tools, id and category."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.keys import (
    CATEGORY_KEYS,
    COMPANION_KEYS,
    FALLBACK_KEYS,
    FORMAT_HINT,
    ID_KEYS,
    PROMPT_KEYS,
    SYSTEM_KEYS,
    TOOL_KEYS,
    WANTED,
    checked_text,
    filled_fields,
    has_key,
    is_blank,
    plain_key,
)
from dflash.prompts.messages import (
    Conversation,
    content_text,
    is_text_parts,
    read_conversation,
    split_turns,
    unused_fields,
)
from dflash.prompts.prompt_format import PromptFormat
from dflash.prompts.record import Message, PromptRecord, Tool
from dflash.prompts.tools import read_response_format, read_tool_choice, read_tools

_ANY_PROMPT_KEY = (*PROMPT_KEYS, *FALLBACK_KEYS)
_REQUEST_KEYS = ("body", "params", "request", "input")  # batch and preference files nest the request under one
# Leaving these out loses nothing: the model writes its own answers, and the rest only label or route a request.
_NEVER_PROMPT = frozenset(
    (
        *("answer", "answers", "output", "response", "completion", "solution", "canonical_solution", "reference"),
        *("preferred_output", "non_preferred_output", "method", "url", "model", "_id", "custom_id"),
        *ID_KEYS,
        *CATEGORY_KEYS,
    )
)
# These are part of the question even if they hold only numbers.
_PART_OF_QUESTION = frozenset((*FALLBACK_KEYS, "context", "choices", "options"))
_MOST_NAMED = 20  # keys in one warning


def holds_prompt(row: Any) -> bool:
    return has_key(row, _ANY_PROMPT_KEY) or (isinstance(row, Mapping) and _request_key(row) is not None)


def is_empty(row: Any) -> bool:
    return all(map(is_blank, row.values())) if isinstance(row, Mapping) else is_blank(row)


def with_shared_fields(row: Any, wrapper: Mapping[str, Any]) -> Any:
    """Gives a row the text and the tools that stand beside its list, as in `{"system": ..., "prompts": [...]}`.

    The row's own values win, and nothing is added that would replace its prompt or its labels.
    """
    if is_empty(row) or not isinstance(row, str | list | Mapping):
        return row
    row = row if isinstance(row, Mapping) else {"prompt": row}
    excluded = {plain_key(key) for key, value in row.items() if not is_blank(value)}
    excluded.update(_NEVER_PROMPT, PROMPT_KEYS if has_key(row, PROMPT_KEYS) else _ANY_PROMPT_KEY)
    shared = {
        key: value
        for key, value in wrapper.items()
        if plain_key(key) not in excluded and (isinstance(value, str) or plain_key(key) in COMPANION_KEYS)
    }
    return {**row, **shared}


class RowReader:
    """Makes a record of each row of one source, and notes the columns whose text reached no prompt."""

    def __init__(self, all_turns: bool, prompt_format: PromptFormat | None) -> None:
        self._all_turns, self._format = all_turns, prompt_format
        self.unused: list[str] = []
        self.unused_in_messages: list[str] = []

    def read(self, row: Any, number: int) -> PromptRecord:
        """Returns the row's record. An error says what is wrong, and the caller adds where."""
        if isinstance(row, str | list):
            row = {"prompt": row}
        if not isinstance(row, Mapping):
            raise PromptError(f"expected text or an object with a prompt, not {row!r:.60}")
        # Beside a prompt key, `_id` is no id: stored runs know those prompts by their numbers.
        id_keys = ID_KEYS if has_key(row, PROMPT_KEYS) else (*ID_KEYS, "custom_id", "_id")
        if not (self._format and has_key(row, self._format.columns)):
            row = _with_request_unpacked(row)
        fields = filled_fields(row, COMPANION_KEYS.union(id_keys))

        used: set[str] = set()
        follow_ups: list[str] = []
        if self._format:
            messages = [{"role": "user", "content": checked_text("the prompt", self._format.fill(row))}]
            used.update(self._format.columns)
        else:
            messages, follow_ups = _conversation(row, fields, used)
            self._note_unused_in_messages(row, used, messages)
            _add_context(messages, fields, used)
        _add_system(messages, fields, used)
        tools = _tools(fields, used)
        tool_choice = read_tool_choice(fields.get("tool_choice")) if tools else None
        response_format = read_response_format(fields.get("response_format"))
        used.update(key for key, value in (("tool_choice", tool_choice), ("response_format", response_format)) if value)
        if self._all_turns:
            messages, follow_ups = split_turns(messages, follow_ups)
        self._note_unused(row, used)
        return PromptRecord(
            id=_label(fields, id_keys) or str(number),
            messages=tuple(messages),
            follow_ups=tuple(follow_ups) if self._all_turns else (),
            category=_label(fields, CATEGORY_KEYS),
            tools=tools,
            tool_choice=tool_choice,
            response_format=response_format,
        )

    def _note_unused(self, row: Mapping[str, Any], used: set[str]) -> None:
        for key, value in row.items():
            plain = plain_key(key)
            if plain in used or plain in _NEVER_PROMPT or len(self.unused) == _MOST_NAMED or key in self.unused:
                continue
            if _holds_words(value) or (plain in _PART_OF_QUESTION and not is_blank(value)):
                self.unused.append(key)

    def _note_unused_in_messages(self, row: Mapping[str, Any], used: set[str], messages: list[Message]) -> None:
        noted = self.unused_in_messages
        for conversation in (value for key, value in row.items() if plain_key(key) in used):
            for key, value in unused_fields(conversation, messages):
                if key not in noted and len(noted) < _MOST_NAMED and _holds_words(value):
                    noted.append(key)


def _request_key(row: Mapping[str, Any]) -> str | None:
    return next((key for key in row if plain_key(key) in _REQUEST_KEYS and has_key(row[key], _ANY_PROMPT_KEY)), None)


def _with_request_unpacked(row: Mapping[str, Any]) -> Mapping[str, Any]:
    key = None if has_key(row, PROMPT_KEYS) else _request_key(row)
    if key is None:
        return row
    # In OpenAI's Responses API, `instructions` is the system message.
    request = {"system" if name == "instructions" else name: value for name, value in row[key].items()}
    return {name: value for name, value in row.items() if name != key} | request


def _conversation(row: Mapping[str, Any], fields: dict[str, Any], used: set[str]) -> Conversation:
    if has_key(row, PROMPT_KEYS):
        used.update(PROMPT_KEYS)
        return _agreed_conversation(filled_fields(row, PROMPT_KEYS))
    key = next((key for key in FALLBACK_KEYS if has_key(row, (key,))), None)
    if key is None:
        raise PromptError(f"there is no {WANTED}, only {', '.join(map(repr, row)):.200}; {FORMAT_HINT}")
    given = filled_fields(row, (key, "input"))
    used.add(key)
    if key == "instruction" and "input" in given:  # Alpaca
        used.add("input")
        parts = [checked_text(name, given[name]) for name in (key, "input") if name in given]
        return read_conversation(key, "\n\n".join(parts))
    if key in given:
        return read_conversation(key, given[key])
    if key == "input" and isinstance(fields.get("context"), str):  # LongBench's summaries and code ask no question
        return read_conversation("context", fields["context"])
    raise PromptError("the prompt is empty")


def _agreed_conversation(fields: dict[str, Any]) -> Conversation:
    """Returns the conversation of the first prompt key. Another key may repeat its question, but not ask a new one."""
    given = {key: read_conversation(key, fields[key]) for key in PROMPT_KEYS if key in fields}
    if not given:
        raise PromptError("the prompt is empty")
    (key, (messages, follow_ups)), *others = given.items()
    for other, (theirs, _) in others:
        if theirs[-1]["content"].strip() not in (message["content"].strip() for message in messages):
            raise PromptError(f"{key} and {other} hold different prompts; keep one of them, or {FORMAT_HINT}")
    return messages, follow_ups


def _add_context(messages: list[Message], fields: dict[str, Any], used: set[str]) -> None:
    """Puts the context before the first user message, unless the conversation already quotes it."""
    context: Any = fields.get("context")
    passages = context if isinstance(context, list) else [context]
    if not all(isinstance(passage, str) for passage in passages):
        return
    used.add("context")
    if all(any(passage.strip() in message["content"] for message in messages) for passage in passages):
        return
    first = next(message for message in messages if message["role"] == "user")
    first["content"] = checked_text("the prompt with its context", "\n\n".join([*passages, first["content"]]))


def _add_system(messages: list[Message], fields: dict[str, Any], used: set[str]) -> None:
    """Adds the row's system message. If the conversation has a different one of its own, that one stays."""
    for key in SYSTEM_KEYS:
        value = fields.get(key)
        if key in used or not (isinstance(value, str) or is_text_parts(value)):
            continue
        system = content_text(key, value)
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if messages[0]["content"].strip() == system.strip():
            used.add(key)


def _tools(fields: dict[str, Any], used: set[str]) -> tuple[Tool, ...]:
    for key in TOOL_KEYS:
        if key in fields and key not in used and (tools := read_tools(fields[key])):
            used.add(key)
            return tools
    return ()


def _label(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    key = next((key for key in keys if key in fields), None)
    if key is None:
        return None
    value = fields[key]
    if isinstance(value, Mapping):
        value = value.get("$oid", value)  # as MongoDB exports an id
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ", ".join(value)
    if type(value) in (int, float):
        value = str(value).removesuffix(".0")
    return unicodedata.normalize("NFC", checked_text(key, value).strip())


def _holds_words(value: Any) -> bool:
    """Says whether there is a letter anywhere in the value. In a CSV file, numbers and dates are text too."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_holds_words, value))
    return isinstance(value, str) and re.search(r"[^\W\d_]", value) is not None
