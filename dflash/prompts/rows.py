"""What a row of a file or of a data set means: its conversation, id and category."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.record import PromptRecord

MAX_CHARACTERS = 2**22  # of one message

Message = dict[str, str]
Rows = Iterable[tuple[str, Any]]  # each row with its place, such as "line 7"

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
PROMPT_KEYS = (*CONVERSATION_KEYS, "prompt", "question")
ID_KEYS = ("id", "question_id", "task_id", "prompt_id", "unique_id")
CATEGORY_KEYS = ("category", "tag")
KNOWN_KEYS = frozenset((*PROMPT_KEYS, *ID_KEYS, *CATEGORY_KEYS, "system"))
WANTED = "prompt, question, turns, messages or conversations"

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    """`Question ID` and `questionId` are both `question_id`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=I[dD]$)", "_", key.strip()).lower()


def holds_prompt(row: Any) -> bool:
    return isinstance(row, Mapping) and any(plain_key(key) in PROMPT_KEYS for key in row)


def is_message(value: Any) -> bool:
    speaks = isinstance(value, Mapping) and any(plain_key(key) in ("role", "from") for key in value)
    return speaks and not holds_prompt(value)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == []


def is_empty(row: Any) -> bool:
    return all(map(is_blank, row.values())) if isinstance(row, Mapping) else is_blank(row)


def to_record(row: Any, number: int, all_turns: bool) -> PromptRecord:
    """The errors say what is wrong; the caller adds where."""
    if isinstance(row, str | list):
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise PromptError(f"expected text or an object with a prompt, not {row!r:.60}")
    if not holds_prompt(row):
        raise PromptError(f"there is no {WANTED}, only {', '.join(map(repr, row)):.200}")
    fields = _fields(row, KNOWN_KEYS)
    messages, follow_ups = _agreed_turns(fields, all_turns)
    return PromptRecord(
        id=_label(fields, ID_KEYS) or str(number),
        messages=tuple(messages),
        follow_ups=tuple(follow_ups) if all_turns else (),
        category=_label(fields, CATEGORY_KEYS),
    )


def _fields(row: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in row.items():
        plain = plain_key(key)
        if plain in wanted and not is_blank(value) and fields.setdefault(plain, value) != value:
            raise PromptError(f"{plain} is given twice, with different values")
    return fields


def _label(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    key = next((key for key in keys if key in fields), None)
    if key is None:
        return None
    value = fields[key]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ", ".join(value)
    if type(value) in (int, float):
        if value != value:  # pandas writes an empty cell as NaN
            return None
        value = str(value).removesuffix(".0")
    return unicodedata.normalize("NFC", _text(key, value).strip())


def _agreed_turns(fields: dict[str, Any], all_turns: bool) -> tuple[list[Message], list[str]]:
    """Many data sets repeat a conversation's question beside it. Two keys that ask different things are ambiguous."""
    given = {key: _conversation(key, fields[key]) for key in PROMPT_KEYS if key in fields}
    if not given:
        raise PromptError("the prompt is empty")
    (key, (messages, follow_ups)), *others = given.items()
    for other, (theirs, _) in others:
        if theirs[-1]["content"].strip() not in (message["content"].strip() for message in messages):
            raise PromptError(f"{key} and {other} hold different prompts; keep one of them")
    if key in CONVERSATION_KEYS and "system" in fields and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text("system", fields["system"])})
    if all_turns:
        roles = [message["role"] for message in messages]
        later = roles.index("user") + 1
        if set(roles[later:]) == {"user", "assistant"}:
            return messages[:later], [message["content"] for message in messages[later:] if message["role"] == "user"]
    return messages, follow_ups


def _conversation(key: str, value: Any) -> tuple[list[Message], list[str]]:
    """The messages up to the user's last, and the user turns that follow them unanswered."""
    entries = value if isinstance(value, list) else [value]
    if not any(isinstance(entry, Mapping) for entry in entries):
        first, *later = (_text(key, entry) for entry in entries)
        if is_blank(first):
            raise PromptError(f"the first turn of {key} is empty")
        return [{"role": "user", "content": first}], [turn for turn in later if not is_blank(turn)]
    labelled = [(f"message {number} of {key}", entry) for number, entry in enumerate(entries, 1)]
    roles = [_role(*entry) for entry in labelled]
    if "user" not in roles:
        raise PromptError(f"{key} has no message from the user")
    end = len(roles) - roles[::-1].index("user")
    messages = [{"role": role, "content": _content(*entry)} for role, entry in zip(roles[:end], labelled, strict=False)]
    if is_blank(messages[-1]["content"]):
        raise PromptError(f"message {end} of {key}, the one to answer, is empty")
    return messages, []


def _role(what: str, entry: Any) -> str:
    if not is_message(entry):
        raise PromptError(f"{what} must have role and content (or from and value), not {entry!r:.60}")
    role = next(iter(_fields(entry, ("role", "from")).values()), None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise PromptError(f"{what} has the role {role!r:.40}; the known ones are system, user, assistant and tool")
    return _ROLES[role.strip().lower()]


def _content(what: str, entry: Mapping[str, Any]) -> str:
    content = next((value for key, value in entry.items() if plain_key(key) in ("content", "value", "text")), None)
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(_text(what, part["text"]) for part in content)
    return _text(f"the content of {what}", content)


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise PromptError(f"{what} must be text, not {value!r:.60}")
    if len(value) > MAX_CHARACTERS:
        raise PromptError(f"{what} has {len(value):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"{what} holds half a surrogate pair at character {error.start + 1}") from None
    return value
