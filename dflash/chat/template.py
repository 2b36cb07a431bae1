"""Learns what a chat template does with tools and reasoning, by rendering small conversations."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from dflash.chat.call import CallFormat
from dflash.chat.json_calls import BARE_JSON, TAGGED_JSON
from dflash.chat.reply import THINK, ReplyFormat, ReplyParser
from dflash.chat.xml_calls import XML
from dflash.errors import PromptError

CALL_FORMATS = (TAGGED_JSON, XML, BARE_JSON)
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_NAME, _ARGUMENTS = "probe_tool", {"probe_key": "probe value"}
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}}]
_SYSTEM, _QUESTION = {"role": "system", "content": "A rule."}, {"role": "user", "content": "A question?"}


class ChatTemplate:
    """Each trait is found on first use. `render` takes a conversation and the template's variables."""

    def __init__(self, render: Callable[..., str], has_think_token: bool = False) -> None:
        self._render, self._has_think_token = render, has_think_token

    @cached_property
    def shows_tools(self) -> bool:
        return self._try([_QUESTION], tools=_TOOLS) != self._try([_QUESTION])

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format whose parser reads back the call that the template writes."""
        return next((calls for calls in CALL_FORMATS if self._writes(calls, _ARGUMENTS)), None)

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether a past call's arguments can stay as the model spelt them, which keeps its prefix cached."""
        return self.call_format is not None and self._writes(self.call_format, json.dumps(_ARGUMENTS))

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._with_calls(_ARGUMENTS, 2) is not None or self._with_calls(_ARGUMENTS, 1) is None

    @cached_property
    def takes_two_system_messages(self) -> bool:
        return self._try([_SYSTEM, _SYSTEM, _QUESTION]) is not None

    @cached_property
    def has_thinking_switch(self) -> bool:
        return self._try([_QUESTION], enable_thinking=True) != self._try([_QUESTION], enable_thinking=False)

    @property
    def may_reason(self) -> bool:
        """Whether the model is one that can open its reasoning by itself."""
        return self._has_think_token or self.has_thinking_switch

    @cached_property
    def always_thinks(self) -> bool:
        return opens_reasoning(self._try([_QUESTION], enable_thinking=False) or "")

    @cached_property
    def efforts(self) -> tuple[str, ...]:
        """The values of `reasoning_effort` that the template takes, from the lowest. Empty if it has no levels."""
        prompts = {effort: self._try([_QUESTION], enable_thinking=True, reasoning_effort=effort) for effort in EFFORTS}
        taken = {effort: prompt for effort, prompt in prompts.items() if prompt is not None}
        return tuple(taken) if len(set(taken.values())) > 1 else ()

    def _writes(self, calls: CallFormat, arguments: Any) -> bool:
        chat = self._with_calls(arguments, 1) or ""
        if calls.opener:
            start = chat.rfind(calls.opener)
        else:
            prompt = self._try([_QUESTION], tools=_TOOLS)
            start = len(prompt) if prompt and chat.startswith(prompt) else -1
        if start < 0:
            return False
        parser = ReplyParser(ReplyFormat("content", calls, {_NAME: _SCHEMA}), str)
        parser.push(chat[start:], final=True)
        # The parser also takes arguments that were encoded twice, but a template must not teach the model that.
        return [call.arguments for call in parser.tool_calls] == [_ARGUMENTS] and '\\"' not in chat[start:]

    def _with_calls(self, arguments: Any, count: int) -> str | None:
        function = {"name": _NAME, "arguments": arguments}
        calls = [{"id": f"probe{number:04}", "type": "function", "function": function} for number in range(count)]
        reply = {"role": "assistant", "content": "", "tool_calls": calls}
        return self._try([_QUESTION, reply], tools=_TOOLS, add_generation_prompt=False)

    def _try(self, conversation: list[Any], **variables: Any) -> str | None:
        try:
            return self._render(conversation, **variables)
        except PromptError:
            return None


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)
