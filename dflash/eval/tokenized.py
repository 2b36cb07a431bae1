"""The requests of a run as tokens, for a target whose tokenizer is at hand. All are checked before any runs."""

from collections.abc import Sequence

from dflash.errors import PromptError
from dflash.eval.prompt_tokens import as_in_chat, encode_prompt, template_keywords, warn_of_ignored_tools
from dflash.eval.workload import Turn, Workload
from dflash.models.tokenizer import Tokenizer
from dflash.prompts.record import Message, PromptRecord
from dflash.request import SamplingParams


class TokenizedWorkload(Workload):
    def __init__(
        self,
        records: Sequence[PromptRecord],
        params: SamplingParams,
        tokenizer: Tokenizer,
        max_seq_len: int,
        thinking: bool | None = None,
        raw: bool = False,
    ) -> None:
        self._tokenizer, self._max_seq_len = tokenizer, max_seq_len
        self.longest = 0
        """The most tokens that a request can reach, with its answer."""
        self.keeps_tokens_as_text = False
        """Whether `trust_special_tokens` would change a prompt."""
        super().__init__(records, params, thinking, raw)
        warn_of_ignored_tools(tokenizer, records)

    def _as_message(self, answer: str) -> Message:
        return self._tokenizer.as_message(answer)

    def _turn(self, record: PromptRecord, number: int, messages: tuple[Message, ...]) -> Turn:
        token_ids = encode_prompt(self._tokenizer, messages, record.tools, self.thinking, self.raw)
        if not self.raw:
            keywords = template_keywords(record.tools, self.thinking)
            self.keeps_tokens_as_text |= self._tokenizer.keeps_as_text(
                as_in_chat(self._tokenizer, messages), **keywords
            )
        return Turn(record, number, messages, token_ids)

    def _check(self, first: Turn, last: Turn) -> None:
        length = len(last.token_ids) + last.number * self.params.max_tokens
        if not first.token_ids:
            raise PromptError("it is empty")
        if length >= self._max_seq_len:
            size = f"with its earlier answers it can reach {length}" if last.number else f"it has {length}"
            raise PromptError(f"{size} tokens, which leaves no room under max_seq_len ({self._max_seq_len})")
        self.longest = max(self.longest, length + self.params.max_tokens)
