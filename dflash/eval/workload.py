"""The requests of a run: their ids, hashes and seeds, and each conversation's later turns."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dflash.errors import OptionError, PromptError
from dflash.eval.digest import digest
from dflash.eval.run import RequestResult
from dflash.prompts.record import Message, PromptRecord, Tool
from dflash.request import SamplingParams


@dataclass(frozen=True)
class Turn:
    """One request: a record's prompt (`number` 0), or one of its follow-ups."""

    record: PromptRecord
    number: int
    messages: tuple[Message, ...]
    token_ids: list[int] = field(default_factory=list)
    """Empty where a server does the tokenising."""

    @property
    def id(self) -> str:
        return _turn_id(self.record, self.number)

    @property
    def text(self) -> str:
        """The prompt as reports show it. A follow-up is shown without the turns before it."""
        if self.number or (len(self.messages) == 1 and not self.record.tools):
            return self.messages[-1]["content"]
        parts = [_shown(message) for message in self.messages]
        if self.record.tools:
            parts.insert(0, f"tools: {json.dumps(self.record.tools, ensure_ascii=False)}")
        return "\n\n".join(parts)


class Workload:
    """The requests as messages, which is how a server takes them. `TokenizedWorkload` adds their tokens."""

    def __init__(
        self, records: Sequence[PromptRecord], params: SamplingParams, thinking: bool | None = None, raw: bool = False
    ) -> None:
        if not records:
            raise PromptError("there are no prompts")
        if raw and thinking is not None:
            raise OptionError("thinking is for the chat template, which raw leaves out")
        self.params = replace(params, seed=(params.seed or 0) if params.temperature else None)
        self.thinking, self.raw = thinking, raw
        self.hashes = _hashes(records)
        """The hash of each request's content, by id, in the order of the records."""
        self.first_turns = [self._first_turn(record) for record in records]
        self._seeds = _seeds(self.params.seed, self.hashes) if params.temperature else {}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of a run that no backend has a say in."""
        sampling = json.loads(json.dumps(asdict(self.params)))  # settings must equal what comes back from a file
        return {
            "prompts": {"hash": digest(sorted(self.hashes.values()))},
            "thinking": self.thinking,
            "max_tokens": sampling.pop("max_tokens"),
            "sampling": sampling,
        }

    def params_for(self, turn: Turn) -> SamplingParams:
        return replace(self.params, seed=self._seeds[turn.id]) if self._seeds else self.params

    def after(self, turn: Turn, answer: str) -> Turn | None:
        """Returns the record's next turn, if it has one."""
        if turn.number == len(turn.record.follow_ups):
            return None
        reply = self._as_message(answer), {"role": "user", "content": turn.record.follow_ups[turn.number]}
        return self._turn(turn.record, turn.number + 1, turn.messages + reply)

    def turns(self, answers: Mapping[str, RequestResult]) -> Iterator[Turn]:
        """Yields each conversation's turns, up to and including the first that `answers` lacks."""
        for first in self.first_turns:
            turn: Turn | None = first
            while turn:
                yield turn
                turn = self.after(turn, answers[turn.id].text) if turn.id in answers else None

    def _first_turn(self, record: PromptRecord) -> Turn:
        try:
            if record.response_format and (option := self.params.grammar_option):
                raise PromptError(f"it has a response_format, which cannot go with {option}")
            last = first = self._turn(record, 0, tuple(record.messages))
            while following := self.after(last, ""):
                last = following
            self._check(first, last)
        except PromptError as error:
            raise PromptError(f"prompt {record.id!r}: {error}") from None
        return first

    def _as_message(self, answer: str) -> Message:
        thoughts, has_thoughts, content = answer.rpartition("</think>")
        if not has_thoughts:
            return {"role": "assistant", "content": answer}
        reasoning = thoughts.rpartition("<think>")[2].strip("\n")
        return {"role": "assistant", "content": content.lstrip("\n"), "reasoning_content": reasoning}

    def _turn(self, record: PromptRecord, number: int, messages: tuple[Message, ...]) -> Turn:
        return Turn(record, number, messages)

    def _check(self, first: Turn, last: Turn) -> None:
        """Refuses a conversation that cannot run. In `last`, the answers before it are empty."""
        if self.raw and not raw_text(last.messages, last.record.tools):
            raise PromptError("it is empty")


def raw_text(messages: Sequence[Message], tools: Sequence[Tool]) -> str:
    """Returns a prompt's text for a run with no chat template."""
    if len(messages) != 1:
        raise PromptError("it is a conversation, which needs the chat template that raw leaves out")
    if tools:
        raise PromptError("it has tools, which need the chat template that raw leaves out")
    return messages[0]["content"]


def _shown(message: Message) -> str:
    calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
    text = "\n".join(filter(None, [message.get("content"), *calls]))
    return f"{message['role']}: {text}"


def _turn_id(record: PromptRecord, number: int) -> str:
    return f"{record.id}#{number + 1}" if number else record.id


def _hashes(records: Sequence[PromptRecord]) -> dict[str, str]:
    hashes = {}
    for record in records:
        for number in range(1 + len(record.follow_ups)):
            name = _turn_id(record, number)
            if name in hashes:
                raise PromptError(f"two prompts have the id {name!r}")
            content = [record.messages, record.follow_ups[:number]]
            # Stored runs hold these hashes, so a prompt without tools adds nothing to its own.
            # Tools go in as text: templates print their keys in order, and `digest` would sort them.
            hashes[name] = digest(content + [json.dumps(own) for own in (record.tools, record.constraints) if own])
    return hashes


def _seeds(seed: int | None, hashes: dict[str, str]) -> dict[str, int]:
    """Returns each request's seed, from its content and not its place. Each copy of a repeated prompt gets its own."""
    seeds, copies = {}, Counter[str]()
    for name, content in sorted(hashes.items()):
        seeds[name] = int(digest([seed, content, copies[content]]), 16)
        copies[content] += 1
    return seeds
