"""One conversation of `dflash chat`: it keeps the messages, and prints each answer as it grows."""

import sys
import time
from contextlib import closing
from typing import Any

from dflash.cli.answers import figures
from dflash.cli.terminal import DIM, GREEN, harmless, styled
from dflash.engine.engine import Engine
from dflash.engine.outputs import require_no_error
from dflash.errors import PromptError
from dflash.eval.marks import StreamMarks
from dflash.request import Completion, Piece, SamplingParams

_MAKE_ROOM = "make room with /undo or /clear, or raise --max-seq-len"


class ChatSession:
    def __init__(
        self, engine: Engine, params: SamplingParams, opening: list[dict[str, str]], template_kwargs: dict[str, Any]
    ) -> None:
        self._engine, self._params, self._template_kwargs = engine, params, template_kwargs
        self._opening = opening
        self._turns: list[tuple[dict[str, str], dict[str, str]]] = []  # the user's message, and the answer
        self._prompt({"role": "user", "content": ""})  # what is wrong for every message shows before the first

    def clear(self) -> None:
        self._turns.clear()

    def undo(self) -> None:
        del self._turns[-1:]

    def answer(self, text: str) -> bool:
        """Returns False if Ctrl-C stopped the answer. What it had said until then stays in the conversation."""
        message = {"role": "user", "content": text}
        prompt, pieces = self._prompt(message), list[Piece]()
        marks = StreamMarks(prompt, self._engine.step_tokens, self._engine.pair.tokenizer.token_bytes)
        start = time.perf_counter()
        try:
            with closing(self._engine.stream(prompt, self._params)) as stream:  # type: ignore[type-var]
                for piece in stream:
                    if not pieces:
                        start = time.perf_counter()
                    pieces.append(piece)
                    for span in marks.spans(piece):
                        sys.stdout.write(styled(harmless(span.text), GREEN) if span.drafted else harmless(span.text))
                    sys.stdout.flush()
        except KeyboardInterrupt:
            pass
        seconds, completion = time.perf_counter() - start, _completion(prompt, pieces)
        print("\n")
        require_no_error(completion)
        if pieces:
            self._turns.append((message, self._engine.pair.tokenizer.as_message(completion.text)))
        print(styled(figures(completion, seconds), DIM), end="\n\n", flush=True)
        if completion.finish_reason == "length" and len(prompt) + len(completion.token_ids) >= self._engine.max_seq_len:
            print(f"The context of {self._engine.max_seq_len} tokens is full; {_MAKE_ROOM}.", file=sys.stderr)
        return completion.finish_reason != "abort"

    def _prompt(self, message: dict[str, str]) -> list[int]:
        messages = [*self._opening, *(earlier for turn in self._turns for earlier in turn), message]
        prompt = self._engine.pair.tokenizer.encode_chat(messages, **self._template_kwargs)
        if len(prompt) >= (most := self._engine.max_seq_len):
            advice = f"shorten the message, or {_MAKE_ROOM if self._turns else 'raise --max-seq-len'}"
            raise PromptError(f"the context is full: it holds {most} tokens, and this takes {len(prompt)}; {advice}")
        return prompt


def _completion(prompt: list[int], pieces: list[Piece]) -> Completion:
    """An answer that was stopped has no last piece. Each of its pieces after the first is one step."""
    if pieces and pieces[-1].completion:
        return pieces[-1].completion
    text, tokens = "".join(piece.text for piece in pieces), [token for piece in pieces for token in piece.token_ids]
    return Completion(text, tokens, prompt, "abort", [len(piece.token_ids) for piece in pieces[1:]])
