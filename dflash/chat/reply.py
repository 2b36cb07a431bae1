"""Splits a model's reply into reasoning, content and tool calls, as it grows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dflash.chat.call import CLOSER, CallFormat, MalformedCallError, OpenCall, Schemas, load_json
from dflash.chat.scanner import SPACE, Scanner, Waits
from dflash.request import ToolCall, ToolCallDelta

THINK, THINK_END = "<think>", "</think>"
REASONING, ANSWER, TOOL_CALL = "r", "a", "t"  # the parts of a reply


@dataclass(frozen=True)
class ReplyFormat:
    """All that is known of a reply's form before it begins. The parser and the grammar both follow it."""

    start: Literal["either", "reasoning", "content"] = "either"  # with "either", the model may open its reasoning
    calls: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    parallel: bool = True  # else only the first call counts
    may_reason: bool = False  # whether a grammar lets the model open its reasoning, where `start` is "either"
    required: tuple[str, ...] = ()  # if there are any, the reply must call one of these tools
    strict: frozenset[str] = frozenset()  # the tools whose arguments must fit their schema
    json_schema: str | None = None  # that of the content

    @property
    def is_constrained(self) -> bool:
        return bool(self.required or self.strict or self.json_schema)


class ReplyDelta(NamedTuple):
    reasoning: str
    content: str
    tool_calls: list[ToolCallDelta]


class _Text:
    """The reasoning or the content. It holds back the characters at its end that may be the framing of a tag."""

    def __init__(self, framing: str) -> None:
        self._framing = framing
        self._parts: list[str] = []
        self._taken = 0
        self._held = ""
        self.skips = ""  # characters to drop until any other comes

    def __str__(self) -> str:
        return "".join(self._parts)

    def write(self, text: str) -> None:
        if text := text.lstrip(self.skips):
            self.skips = ""
        if body := text.rstrip(self._framing):
            self._parts.append(self._held + body)
            self._held = ""
        self._held += text[len(body) :]

    def interrupt(self) -> None:
        """Drops the framing around a call. One line break joins the texts before and after it."""
        self._held, self.skips = "\n" if self._parts else "", SPACE

    def close(self) -> None:
        if not self.skips:
            self._parts.append(self._held)

    def take_news(self) -> str:
        news, self._taken = self._parts[self._taken :], len(self._parts)
        return "".join(news)


class ReplyParser:
    """The deltas add up to the same reply, however its text was cut. `call_id` names the call with a given index."""

    def __init__(self, form: ReplyFormat, call_id: Callable[[int], str]) -> None:
        self.tool_calls: list[ToolCall] = []
        self.malformed_calls = 0
        self.part = REASONING if form.start == "reasoning" else ANSWER  # to which the next text belongs
        self._form, self._call_id = form, call_id
        self._text = Scanner()
        self._reasoning, self._content = _Text("\n"), _Text(SPACE if form.calls else "")
        self._has_reasoning = False
        self._deltas: list[ToolCallDelta] = []
        self._announced = 0
        self._reading = self._read()

    @property
    def reasoning(self) -> str | None:
        return str(self._reasoning) if self._has_reasoning else None

    @property
    def content(self) -> str:
        return str(self._content)

    def push(self, text: str, final: bool = False, cut_off: bool = False) -> ReplyDelta:
        """Returns what `text` has made certain. A `final` text is `cut_off` if the model had not finished."""
        self._text.text += text
        self._text.ended, self._text.cut_off = final, final and cut_off
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return ReplyDelta(self._reasoning.take_news(), self._content.take_news(), deltas)

    def _read(self) -> Waits[None]:
        text, form, at = self._text, self._form, 0
        if form.start != "content":
            opened = yield from text.after(0, THINK)
            if opened or form.start == "reasoning":
                self.part = REASONING
                at = yield from self._read_reasoning(opened or 0)
        self.part = ANSWER
        if form.calls and form.calls.opener:
            at = yield from self._read_tagged_calls(form.calls, form.calls.opener, at)
        elif form.calls:
            at = yield from self._read_bare_calls(form.calls, at)
        self.part = ANSWER
        yield from text.find(at, sink=self._content.write)
        self._content.close()

    def _read_reasoning(self, at: int) -> Waits[int]:
        """A call inside the reasoning is only a thought, unless the model finishes without closing its reasoning."""
        text, calls = self._text, self._form.calls
        self._has_reasoning = True
        self._reasoning.skips = self._content.skips = "\n"
        openers = [calls.opener] if calls and calls.opener else []
        while True:
            at, tag = yield from text.find(at, THINK_END, *openers, sink=self._reasoning.write)
            if tag is None or tag == THINK_END:
                return at + len(tag or "")
            if calls and (yield from calls.begins(text, at)):
                _, closed = yield from text.find(at, THINK_END)
                if not closed and not text.cut_off:
                    return at
                openers = []
            self._reasoning.write(tag)
            at += len(tag)

    def _read_tagged_calls(self, calls: CallFormat, opener: str, at: int) -> Waits[int]:
        text, write = self._text, self._content.write
        while True:
            self.part = ANSWER
            start, tag = yield from text.find(at, opener, sink=write)
            if tag is None:
                return start
            self.part = TOOL_CALL
            if not (yield from calls.begins(text, start)):
                at = start + len(opener)
                write(opener)
                continue
            try:
                at = yield from self._read_call(calls, start, self._open_call())
            except MalformedCallError as error:
                self.malformed_calls += 1
                write(text.text[start : error.end])
                at = error.end
                if not text.text.endswith(CLOSER, start, at):  # until it closes, a call in it would be part of a value
                    at, _ = yield from text.find(at, CLOSER, sink=write)

    def _read_bare_calls(self, calls: CallFormat, at: int) -> Waits[int]:
        while (yield from calls.begins(self._text, at)):
            self.part, call = TOOL_CALL, self._open_call()
            try:
                at = yield from self._read_call(calls, at, call)
            except MalformedCallError:
                self.malformed_calls += call.is_known  # any other object may be an ordinary answer
                break
        return at

    def _open_call(self) -> OpenCall:
        if self._is_full:
            return OpenCall(self._form.schemas, announce=lambda name: None, send=lambda text: None)
        return OpenCall(self._form.schemas, self._announce, self._send)

    def _read_call(self, calls: CallFormat, start: int, call: OpenCall) -> Waits[int]:
        end = yield from calls.read(self._text, start, call)
        if call.name is None or not call.is_known:
            raise MalformedCallError(end)
        try:
            arguments = load_json(call.arguments)
        except ValueError:
            raise MalformedCallError(end) from None
        if not self._is_full:
            self._send("}")
            self.tool_calls.append(ToolCall(call.name, arguments, self._call_id(self._announced - 1), call.arguments))
        self._content.interrupt()
        return end

    @property
    def _is_full(self) -> bool:
        return bool(self.tool_calls) and not self._form.parallel

    def _announce(self, name: str) -> None:
        self._deltas.append(ToolCallDelta(self._announced, "", name, self._call_id(self._announced)))
        self._announced += 1

    def _send(self, text: str) -> None:
        if self._deltas:
            self._deltas[-1] = replace(self._deltas[-1], arguments=self._deltas[-1].arguments + text)
        elif text:
            self._deltas.append(ToolCallDelta(self._announced - 1, text))
