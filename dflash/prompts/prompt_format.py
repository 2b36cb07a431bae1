"""`prompt_format`: the user's own recipe for making a message of a row's columns."""

import json
import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

from dflash.errors import OptionError, PromptError
from dflash.prompts.keys import filled_fields, has_key, plain_key
from dflash.prompts.messages import is_message

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}  # a shell passes them on as they were typed
_USAGE = 'name a column as in "{context}\\n\\n{input}", and write a literal brace twice'


class PromptFormat:
    """Text with `{column}` fields. A field is only a name, so unlike `str.format` it reaches no attributes."""

    def __init__(self, template: str) -> None:
        if not isinstance(template, str):
            raise OptionError(f"prompt_format must be text, not {template!r:.80}")
        unescaped = re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], template)
        try:
            parts = list(Formatter().parse(unescaped))
        except ValueError:
            raise OptionError(f"prompt_format has an unmatched brace; {_USAGE}") from None
        for _, name, spec, conversion in parts:
            if name is not None and (not name.strip() or spec or conversion):
                raise OptionError(f"prompt_format has braces that hold no plain column name; {_USAGE}")
        self._parts = [(literal, name and plain_key(name)) for literal, name, _, _ in parts]
        self.columns = tuple(dict.fromkeys(name for _, name in self._parts if name))
        """The plain keys of the columns that the format names."""
        if not self.columns:
            raise OptionError(f"prompt_format names no column; {_USAGE}")

    def fill(self, row: Mapping[str, Any]) -> str:
        for name in self.columns:
            if not has_key(row, (name,)):
                raise PromptError(
                    f"prompt_format names {name!r}, but the row has only {', '.join(map(repr, row)):.200}"
                )
        values = {name: _as_text(name, value) for name, value in filled_fields(row, self.columns).items()}
        if not values:
            raise PromptError("the columns that prompt_format names are empty")
        return "".join(literal + values.get(name or "", "") for literal, name in self._parts)


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list) and any(map(is_message, value)):
        raise PromptError(f"{name} is a conversation, which prompt_format cannot put into one message")
    return json.dumps(value, ensure_ascii=False)
