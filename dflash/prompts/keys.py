"""The keys and column names that have a meaning, and the checks that all values share."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from dflash.errors import PromptError

MAX_CHARACTERS = 2**22  # of one message

Rows = Iterable[tuple[str, Any]]  # each row with its place, such as "line 7"

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
PROMPT_KEYS = (*CONVERSATION_KEYS, "prompt", "question")
# These have other meanings too, so they are the prompt only in a row with none of the above. The first wins.
FALLBACK_KEYS = ("instruction", "problem", "query", "input", "text")
SYSTEM_KEYS = ("system", "system_prompt")
TOOL_KEYS = ("tools", "functions", "function")
CONSTRAINT_KEYS = ("tool_choice", "response_format")
ID_KEYS = ("id", "question_id", "task_id", "prompt_id", "unique_id")
CATEGORY_KEYS = ("category", "tag")
COMPANION_KEYS = frozenset((*SYSTEM_KEYS, "context", *TOOL_KEYS, *CONSTRAINT_KEYS, *ID_KEYS, *CATEGORY_KEYS))
KNOWN_KEYS = COMPANION_KEYS.union(PROMPT_KEYS, FALLBACK_KEYS)

WANTED = "prompt, question, instruction, input, text, turns, messages or conversations"
FORMAT_HINT = 'name the columns to read with prompt_format (--prompt-format "{COLUMN}")'


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    """Returns the spelling by which keys are compared: `Question ID` and `questionId` are both `question_id`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=I[dD]$)", "_", key.strip()).lower()


def has_key(row: Any, keys: Collection[str]) -> bool:
    return isinstance(row, Mapping) and any(plain_key(key) in keys for key in row)


def filled_fields(row: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Returns the wanted values that are not blank, by their plain keys."""
    fields: dict[str, Any] = {}
    for key, value in row.items():
        plain = plain_key(key)
        if plain in wanted and not is_blank(value) and fields.setdefault(plain, value) != value:
            raise PromptError(f"{plain} is given twice, with different values")
    return fields


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value  # pandas writes an empty cell as NaN


def checked_text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise PromptError(f"{what} must be text, not {value!r:.60}")
    if len(value) > MAX_CHARACTERS:
        raise PromptError(f"{what} has {len(value):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"{what} holds half a surrogate pair at character {error.start + 1}") from None
    return value
