"""Reads a prompt's value, which is text, a list of turns or a list of messages, as a conversation."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.keys import PROMPT_KEYS, checked_text, filled_fields, has_key, is_blank, plain_key
from dflash.prompts.record import Message
from dflash.prompts.tools import read_tool_calls

Conversation = tuple[list[Message], list[str]]
"""The messages to answer, and the user turns that follow them."""

_ROLE_KEYS = ("role", "from")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text")
# Leaving these out of a message loses nothing: they only label it, or are read under another name.
_NEVER_UNUSED = frozenset((*_ROLE_KEYS, *_CONTENT_KEYS, "id", "type", "status", "tool_calls", "function_call"))


def is_message(value: Any) -> bool:
    return has_key(value, _ROLE_KEYS) and not has_key(value, PROMPT_KEYS)


def is_text_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, Mapping) and "text" in part for part in value)


def content_text(what: str, content: Any) -> str:
    """Returns a message's text. Text parts are joined by a line break, as the server joins them."""
    if is_text_parts(content):
        content = "\n".join(checked_text(what, part["text"]) for part in content)
    return checked_text(what, content)


def read_conversation(key: str, value: Any) -> Conversation:
    entries = value if isinstance(value, list) else [value]
    if all(isinstance(entry, list) for entry in entries) and any(map(is_message, entries[0])):
        return _grouped_turns(key, entries)
    if any(isinstance(entry, Mapping) for entry in entries):
        return _history(key, entries), []
    first, *later = (checked_text(key, entry) for entry in entries)
    if is_blank(first):
        raise PromptError(f"the first turn of {key} is empty")
    return [{"role": "user", "content": first}], [turn for turn in later if not is_blank(turn)]


def unused_fields(value: Any, messages: list[Message]) -> Iterator[tuple[str, Any]]:
    """Yields each key and value, such as a speaker's `name`, that `read_conversation` left out of these messages."""
    entries = value if isinstance(value, list) else [value]
    entries = [entry for turn in entries for entry in (turn if isinstance(turn, list) else [turn])]
    for entry, message in zip(entries, messages, strict=False):
        for key in entry if isinstance(entry, Mapping) else ():
            if plain_key(key) not in _NEVER_UNUSED and plain_key(key) not in message:
                yield key, entry[key]


def split_turns(messages: list[Message], follow_ups: list[str]) -> Conversation:
    """Makes follow-ups of the later user messages. Tool history stays whole: a result fits only the recorded call."""
    roles = [message["role"] for message in messages]
    later = roles.index("user") + 1
    if set(roles[later:]) != {"user", "assistant"} or any("tool_calls" in message for message in messages):
        return messages, follow_ups
    questions = [message["content"] for message in messages[later:] if message["role"] == "user"]
    return messages[:later], questions + follow_ups


def _grouped_turns(key: str, turns: list[list[Any]]) -> Conversation:
    """Reads BFCL's layout, in which each turn is a list of messages."""
    follow_ups = []
    for number, turn in enumerate(turns[1:], 2):
        what = f"turn {number} of {key}"
        messages = [_message(what, entry) for entry in turn]
        if any(message["role"] != "user" for message in messages):
            raise PromptError(f"{what} must hold only user messages")
        follow_ups.append("\n\n".join(message["content"] for message in messages))
    return _history(key, turns[0]), [turn for turn in follow_ups if not is_blank(turn)]


def _history(key: str, entries: list[Any]) -> list[Message]:
    """Returns the messages up to the last from the user or from a tool. The model writes what comes after it."""
    labelled = [(f"message {number} of {key}", entry) for number, entry in enumerate(entries, 1)]
    roles = [_ROLES[_speaker(what, entry)] for what, entry in labelled]
    if "user" not in roles:
        raise PromptError(f"{key} has no message from the user")
    end = max(number for number, role in enumerate(roles, 1) if role in ("user", "tool"))
    messages = [_message(what, entry) for what, entry in labelled[:end]]
    if roles[end - 1] == "user" and is_blank(messages[-1]["content"]):
        raise PromptError(f"message {end} of {key}, the one to answer, is empty")
    return messages


def _speaker(what: str, entry: Any) -> str:
    """Returns the role as the file spells it, in lower case."""
    if not is_message(entry):
        raise PromptError(f"{what} must have role and content (or from and value), not {entry!r:.60}")
    role = next(iter(filled_fields(entry, _ROLE_KEYS).values()), None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise PromptError(f"{what} has the role {role!r:.40}; the known ones are system, user, assistant and tool")
    return role.strip().lower()


def _message(what: str, entry: Any) -> Message:
    speaker = _speaker(what, entry)
    role = _ROLES[speaker]
    content = next((value for key, value in entry.items() if plain_key(key) in _CONTENT_KEYS), None)
    calls = entry.get("tool_calls") or entry.get("function_call")
    if speaker == "function_call":  # ShareGPT gives the call as the message's value
        content, calls = None, content

    extras: Message = {}
    if role == "tool":
        extras = filled_fields(entry, ("tool_call_id", "name"))
        if not isinstance(content, str) and not (content and is_text_parts(content)):
            content = "" if content is None else json.dumps(content, ensure_ascii=False)
    elif role == "assistant" and calls and (tool_calls := read_tool_calls(what, calls)):
        # Templates print the reasoning that led to a call.
        extras = filled_fields(entry, ("reasoning_content",)) | {"tool_calls": tool_calls}
        content = content or ""
    return {"role": role, "content": content_text(f"the content of {what}", content), **extras}
