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
    tool_choice: str | dict[str, Any] | None = None
    """Set if the model must call a tool: "required", or one that is named in OpenAI's shape."""
    response_format: dict[str, Any] | None = None
    """Set if the answer must be JSON, in OpenAI's shape. Like `tool_choice`, it holds at every turn."""

    @property
    def constraints(self) -> dict[str, Any]:
        """Those of the last two fields that are set, as a request has them."""
        given = {"tool_choice": self.tool_choice, "response_format": self.response_format}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def has_strict_tool(self) -> bool:
        return any(tool.get("function", tool).get("strict") for tool in self.tools)
