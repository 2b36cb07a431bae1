"""One prompt, whatever it was read from."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(frozen=True)
class PromptRecord:
    id: str
    """Unique in its set: the source's own id, else the record's number, from 1."""
    messages: tuple[Message, ...]
    """Each has a `role` and a text `content`, and may have `tool_calls`. The last is from the user or from a tool."""
    follow_ups: tuple[str, ...] = ()
    """Later user turns, each asked after the model's own answer."""
    category: str | None = None
    tools: tuple[Tool, ...] = ()
    """The functions that the model may call, in OpenAI's shape. The chat template gets them at every turn."""
