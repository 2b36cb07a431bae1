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
from dflash.request import schema_text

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
        if schema := response_schema(options.variables.pop("response_format", None)):
            options.reply = replace(options.reply, json_schema=schema)
        options._read_switches()
        options._read_effort()
        return options

    def reply_to(self, messages: Sequence[Mapping[str, Any]], prompt: str) -> ReplyFormat:
        """Returns the form of the reply that continues `prompt`, which was rendered from `messages`."""
        if self.variables.get("continue_final_message"):
            begun = messages[-1]["content"]
            is_open = begun.lstrip().startswith(THINK) and THINK_END not in begun
            return replace(self.reply, start="reasoning" if is_open else "content")
        if opens_reasoning(prompt):
            return replace(self.reply, start="reasoning")
        return replace(self.reply, may_reason=self.template.may_reason and not prompt.rstrip().endswith(THINK_END))

    def _read_tools(self) -> None:
        tools, choice = self.variables.pop("tools", None), self.variables.pop("tool_choice", None)
        parallel = self.variables.pop("parallel_tool_calls", None)
        parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
        tools = [] if tools is None else [_described(tool) for tool in checks.items("tools", tools)]
        schemas = _schemas(tools)
        required = _required(choice, schemas)
        if not tools or choice == "none":
            return
        self.variables["tools"] = tools
        strict = frozenset(function["name"] for function in map(_function, tools) if function.get("strict"))
        template = self.template
        if template.call_format:
            parallel = parallel and not isinstance(choice, Mapping)  # a named tool is called once
            self.reply = ReplyFormat(
                "either", template.call_format, schemas, parallel, required=required, strict=strict
            )
            return
        if template.shows_tools:
            self.unheeded["tools"] = "the target's chat template writes tool calls in a format that cannot be parsed"
        else:
            self.unheeded["tools"] = "the target's chat template ignores tools"
        if required or strict:  # a warning would not do for a promise
            raise ChatOptionError(f"tools is not supported: {self.unheeded['tools']}", "tools", unsupported=True)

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


def constrains_calls(keywords: Mapping[str, Any]) -> bool:
    """Tells from a chat's keywords, before they are checked, whether its calls could be forced or strict."""
    tools = keywords.get("tools") or ()
    if keywords.get("tool_choice") not in (None, "auto", "none") or not isinstance(tools, list | tuple):
        return True
    return any(isinstance(function, Mapping) and function.get("strict") for function in map(_function, tools))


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


def _required(choice: Any, schemas: Schemas) -> tuple[str, ...]:
    """Returns the tools of which `tool_choice` demands one."""
    if choice in (None, "auto", "none"):
        return ()
    function = _function(choice)
    if choice == "required":
        if not schemas:
            raise ChatOptionError("tool_choice='required' needs tools", "tool_choice")
        return tuple(schemas)
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        message = f"tool_choice must be 'auto', 'none', 'required' or a dict that names a function, not {choice!r:.80}"
        raise ChatOptionError(message, "tool_choice")
    if name not in schemas:
        raise ChatOptionError(f"tool_choice names {name!r:.80}, which is none of the tools", "tool_choice")
    return (name,)


def response_schema(response_format: Any) -> str | None:
    """Returns the JSON schema that a `response_format` in OpenAI's shape asks for, or None for plain text."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format is None or kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        message = f"response_format must have the type text, json_object or json_schema, not {response_format!r:.80}"
        raise ChatOptionError(message, "response_format", unsupported=kind is not None)
    described = response_format.get("json_schema") if kind == "json_schema" else response_format
    schema = described.get("schema") if isinstance(described, Mapping) else None
    if schema is None and kind == "json_schema":
        raise ChatOptionError("response_format must have its schema in json_schema.schema", "response_format")
    try:
        return schema_text("the schema of response_format", {"type": "object"} if schema is None else schema)
    except OptionError as error:
        raise ChatOptionError(str(error), "response_format") from None
