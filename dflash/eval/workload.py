"""The requests of a run, as tokens. All are checked before any runs."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dflash.errors import OptionError, PromptError
from dflash.eval.fingerprint import digest
from dflash.eval.prompt_tokens import encode_prompt, template_keywords, warn_of_ignored_tools
from dflash.models.tokenizer import Tokenizer
from dflash.prompts.record import Message, PromptRecord
from dflash.request import SamplingParams


@dataclass(frozen=True)
class Turn:
    """One request: a record's prompt (`number` 0), or one of its follow-ups."""

    record: PromptRecord
    number: int
    messages: tuple[Message, ...]
    token_ids: list[int]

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
    def __init__(
        self,
        records: Sequence[PromptRecord],
        params: SamplingParams,
        tokenizer: Tokenizer,
        max_seq_len: int,
        thinking: bool | None = None,
        raw: bool = False,
    ) -> None:
        if not records:
            raise PromptError("there are no prompts")
        if raw and thinking is not None:
            raise OptionError("thinking is for the chat template, which raw leaves out")
        self.params = replace(params, seed=(params.seed or 0) if params.temperature else None)
        self.thinking, self.raw, self._tokenizer = thinking, raw, tokenizer
        self.hashes = _hashes(records)
        """The hash of each request's content, by id, in the order of the records."""
        self.first_turns: list[Turn] = []
        self.longest = 0
        """The most tokens that a request can reach, with its answer."""
        self.keeps_tokens_as_text = False
        """Whether `trust_special_tokens` would change a prompt."""
        for record in records:
            try:
                self._admit(record, max_seq_len)
            except PromptError as error:
                raise PromptError(f"prompt {record.id!r}: {error}") from None
        warn_of_ignored_tools(tokenizer, records)
        self._seeds = _seeds(self.params.seed, self.hashes) if params.temperature else {}

    def params_for(self, turn: Turn) -> SamplingParams:
        return replace(self.params, seed=self._seeds[turn.id]) if self._seeds else self.params

    def after(self, turn: Turn, answer: str) -> Turn | None:
        """Returns the record's next turn, if it has one."""
        if turn.number == len(turn.record.follow_ups):
            return None
        reply = (
            self._tokenizer.as_message(answer),
            {"role": "user", "content": turn.record.follow_ups[turn.number]},
        )
        return self._turn(turn.record, turn.number + 1, turn.messages + reply)

    def _turn(self, record: PromptRecord, number: int, messages: tuple[Message, ...]) -> Turn:
        token_ids = encode_prompt(self._tokenizer, messages, record.tools, self.thinking, self.raw)
        if not self.raw:
            keywords = template_keywords(record.tools, self.thinking)
            self.keeps_tokens_as_text |= self._tokenizer.keeps_as_text(messages, **keywords)
        return Turn(record, number, messages, token_ids)

    def _admit(self, record: PromptRecord, max_seq_len: int) -> None:
        last = first = self._turn(record, 0, tuple(record.messages))
        while following := self.after(last, ""):
            last = following
        length = len(last.token_ids) + last.number * self.params.max_tokens
        if not first.token_ids:
            raise PromptError("it is empty")
        if length >= max_seq_len:
            size = f"with its earlier answers it can reach {length}" if last.number else f"it has {length}"
            raise PromptError(f"{size} tokens, which leaves no room under max_seq_len ({max_seq_len})")
        self.first_turns.append(first)
        self.longest = max(self.longest, length + self.params.max_tokens)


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
            hashes[name] = digest([*content, json.dumps(record.tools)] if record.tools else content)
    return hashes


def _seeds(seed: int | None, hashes: dict[str, str]) -> dict[str, int]:
    """Returns each request's seed, from its content and not its place. Each copy of a repeated prompt gets its own."""
    seeds, copies = {}, Counter[str]()
    for name, content in sorted(hashes.items()):
        seeds[name] = int(digest([seed, content, copies[content]]), 16)
        copies[content] += 1
    return seeds
