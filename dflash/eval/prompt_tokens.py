"""Turns a prompt record into token ids, in the same way for eval, the doctor and the trainer."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from dflash.chat.history import fit_history
from dflash.chat.template import ChatTemplate
from dflash.errors import PromptError
from dflash.eval.workload import raw_text
from dflash.models.tokenizer import Tokenizer, check_conversation
from dflash.prompts.record import Message, PromptRecord, Tool

logger = logging.getLogger("dflash")
_checked: WeakKeyDictionary[Tokenizer, set[str]] = WeakKeyDictionary()  # the doctor builds many workloads


def template_keywords(tools: Sequence[Tool], thinking: bool | None) -> dict[str, Any]:
    """Returns the chat template's keywords. Those that are not set are left out, since templates test for that."""
    keywords: dict[str, Any] = {}
    if tools:
        keywords["tools"] = list(tools)
    if thinking is not None:
        keywords["enable_thinking"] = thinking
    return keywords


def as_in_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """Fits past tool turns to the template, as `Engine.chat` and the server do."""
    check_conversation(messages)
    return fit_history(messages, ChatTemplate(tokenizer.render_chat))


def encode_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool | None, raw: bool
) -> list[int]:
    if not raw:
        return tokenizer.encode_chat(as_in_chat(tokenizer, messages), **template_keywords(tools, thinking))
    return tokenizer.encode(raw_text(messages, tools))


def encode_record(
    tokenizer: Tokenizer, record: PromptRecord, thinking: bool | None = None, raw: bool = False
) -> list[int]:
    """Returns the tokens of the record's first turn, with its tools. An error names the record."""
    try:
        return encode_prompt(tokenizer, record.messages, record.tools, thinking, raw)
    except PromptError as error:
        raise PromptError(f"prompt {record.id!r:.60}: {error}") from None


def warn_of_ignored_tools(tokenizer: Tokenizer, records: Sequence[PromptRecord]) -> None:
    """Warns if the chat template drops the tools or the tool calls of these prompts, once for each tokenizer."""

    def check(what: str, record: PromptRecord, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
        if what in _checked.setdefault(tokenizer, set()):
            return
        _checked[tokenizer].add(what)
        with suppress(PromptError):  # a template that refuses one of the two forms does not ignore the difference
            whole = tokenizer.render_chat(record.messages, **template_keywords(record.tools, None))
            if whole == tokenizer.render_chat(messages, **template_keywords(tools, None)):
                logger.warning(
                    f"warning: the target's chat template ignores {what}, so the model does not see those of prompt "
                    f"{record.id!r} or of any other"
                )

    for record in records:
        if record.tools:
            check("tools", record, record.messages, ())
        if any("tool_calls" in message for message in record.messages):
            without_calls = [{key: each[key] for key in each if key != "tool_calls"} for each in record.messages]
            check("tool_calls", record, without_calls, record.tools)
