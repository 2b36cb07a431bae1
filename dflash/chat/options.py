"""Turns a chat's options, such as `tools` and `reasoning_effort`, into template variables and the form of its reply."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.utils import get_json_schema

from dflash import checks
from dflash.chat.call import Schemas
from dflash.chat.reply import THINK, THINK_END, ReplyFormat
from dflash.chat.template import EFFORTS, ChatTemplate, opens_reasoning
from dflash.errors import OptionError

# Templates test these with `is false`, which the text "false" and the number 0 would fail.
_SWITCHES = ("enable_thinking", "preserve_thinking")
_SWITCH_WORDS = {"true": True, "1": True, "false": False, "0": False}


class ChatOptionError(OptionError):
    """One of a chat's options is refused. `option` names it."""

    def __init__(self, message: str, option: str | None = None, unsupported: bool = False) -> None:
        super().__init__(message)
        self.option, self.unsupported = option, unsupported


@dataclass
class ChatOptions:
    template: ChatTemplate
    variables: dict[str, Any]
    reply: ReplyFormat = field(default_factory=ReplyFormat)
    unheeded: dict[str, str] = field(default_factory=dict)  # by option, why this template cannot honour it

    @classmethod
    def read(cls, keywords: Mapping[str, Any], template: ChatTemplate) -> "ChatOptions":
        options = cls(template, dict(keywords))
        options._read_tools()
        options._read_switches()
        options._read_effort()
        return options

    def reply_to(self, messages: Sequence[Mapping[str, Any]], prompt: str) -> ReplyFormat:
        """Returns the form of the reply that continues `prompt`, which was rendered from `messages`."""
        if self.variables.get("continue_final_message"):
            begun = messages[-1]["content"]
            is_open = begun.lstrip().startswith(THINK) and THINK_END not in begun
            return replace(self.reply, start="reasoning" if is_open else "content")
        return replace(self.reply, start="reasoning") if opens_reasoning(prompt) else self.reply

    def _read_tools(self) -> None:
        tools, choice = self.variables.pop("tools", None), self.variables.pop("tool_choice", None)
        parallel = self.variables.pop("parallel_tool_calls", None)
        parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
        tools = [] if tools is None else [_described(tool) for tool in checks.items("tools", tools)]
        schemas = _schemas(tools)
        _refuse_what_needs_a_grammar(tools, choice)
        if not tools or choice == "none":
            return
        self.variables["tools"] = tools
        template = self.template
        if template.call_format:
            self.reply = ReplyFormat(calls=template.call_format, schemas=schemas, parallel=parallel)
        elif template.shows_tools:
            self.unheeded["tools"] = "the target's chat template writes tool calls in a format that cannot be parsed"
        else:
            self.unheeded["tools"] = "the target's chat template ignores tools"

    def _read_switches(self) -> None:
        for name in _SWITCHES:
            if (value := self.variables.get(name)) is not None:
                if (word := str(value).lower()) not in _SWITCH_WORDS:
                    raise ChatOptionError(f"{name} must be true or false, not {value!r:.80}", "chat_template_kwargs")
                self.variables[name] = _SWITCH_WORDS[word]

    def _read_effort(self) -> None:
        """A value that is not one of the usual ones is the template's to judge."""
        template, effort = self.template, self.variables.pop("reasoning_effort", None)
        if effort == "none":
            self.variables.setdefault("enable_thinking", False)
            if template.always_thinks or (template.efforts and not template.has_thinking_switch):
                self.unheeded["reasoning_effort"] = "the target's chat template cannot turn reasoning off"
        elif effort in EFFORTS:
            self.variables.setdefault("enable_thinking", True)
            self.variables["reasoning_effort"] = _nearest(effort, template.efforts)
            if not (template.efforts or template.has_thinking_switch or template.always_thinks):
                self.unheeded["reasoning_effort"] = "the target's chat template has no reasoning"
        elif effort is not None:
            self.variables["reasoning_effort"] = effort


def _nearest(effort: str, taken: Sequence[str]) -> str:
    """Of two levels that are equally near, it takes the higher."""
    return min(reversed(taken), key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort)), default=effort)


def _described(tool: Any) -> Any:
    if not inspect.isroutine(tool):
        return tool
    try:
        return get_json_schema(tool)
    except Exception as error:  # it has several kinds of its own
        raise ChatOptionError(f"the function {tool.__name__} cannot be a tool: {error}", "tools") from None


def _function(tool: Any) -> Any:
    return tool.get("function", tool) if isinstance(tool, Mapping) else None


def _schemas(tools: list[Any]) -> Schemas:
    schemas = {}
    for tool in tools:
        function = _function(tool)
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name:
            raise ChatOptionError(f"a tool must be a dict that names a function, not {tool!r:.80}", "tools")
        if name in schemas:
            raise ChatOptionError(f"two tools have the name {name!r:.80}", "tools")
        schemas[name] = function.get("parameters")
    return schemas


def _refuse_what_needs_a_grammar(tools: list[Any], choice: Any) -> None:
    lacking = "is not supported, because it needs constrained decoding"
    if choice == "required" or isinstance(choice, Mapping):
        message = f"tool_choice={choice!r:.80} {lacking}; use 'auto' or 'none'"
        raise ChatOptionError(message, "tool_choice", unsupported=True)
    if choice not in (None, "auto", "none"):
        raise ChatOptionError(f"tool_choice must be 'auto' or 'none', not {choice!r:.80}", "tool_choice")
    for function in map(_function, tools):
        if function.get("strict") and choice != "none":
            message = f"strict (of the tool {function['name']!r:.80}) {lacking}; set it to false"
            raise ChatOptionError(message, "tools", unsupported=True)
