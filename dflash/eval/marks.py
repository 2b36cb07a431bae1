"""Which characters of an answer the drafter guessed, and which the target had to put itself."""

from collections.abc import Sequence
from itertools import groupby

from dflash.eval.run import CORRECTED, DRAFTED, UNDECIDED, RequestResult, Span
from dflash.models.token_bytes import TokenBytes
from dflash.request import Completion, Piece
from dflash.scheduler.detokenizer import Detokenizer


def mark_text(prompt: Sequence[int], result: RequestResult, spelling: TokenBytes) -> str:
    """Returns `RequestResult.marks` for a result that has only its `last_mark` there."""
    characters = _CharacterMarks(prompt, spelling)
    characters.add(result.token_ids, _of_tokens(result, result.marks), final=True)
    return "".join(f"{mark}{count}" for mark, count in characters.take(len(result.text)))


def last_mark(completion: Completion, step_tokens: int) -> str:
    """Marks an answer's last token. A step that was cut ends on a draft, and the counts do not tell whether it was."""
    may_be_cut = completion.emitted and completion.emitted[-1] < min(step_tokens, completion.drafted[-1] + 1)
    return UNDECIDED if may_be_cut else CORRECTED


class StreamMarks:
    """Marks an answer while it grows. Each piece must be one step, as it is for the only caller of an `Engine`."""

    def __init__(self, prompt: Sequence[int], step_tokens: int, spelling: TokenBytes) -> None:
        self._characters, self._step_tokens = _CharacterMarks(prompt, spelling), step_tokens

    def spans(self, piece: Piece) -> list[Span]:
        """Returns the parts of the piece's text."""
        count = len(piece.token_ids)
        whole = piece.completion
        marks = _of_tokens(whole, last_mark(whole, self._step_tokens)) if whole else _of_step(count)
        self._characters.add(piece.token_ids, marks[len(marks) - count :], final=piece.completion is not None)
        spans, start = [], 0
        for mark, length in self._characters.take(len(piece.text)):
            spans.append(Span(piece.text[start : start + length], None if mark == UNDECIDED else mark == DRAFTED))
            start += length
        return [span for span in (*spans, Span(piece.text[start:], None)) if span.text]


class _CharacterMarks:
    """Turns the marks of tokens into those of characters. One of several tokens is drafted only if all of them were."""

    def __init__(self, prompt: Sequence[int], spelling: TokenBytes) -> None:
        self._detokenizer = Detokenizer(spelling, prompt)
        self._state = self._detokenizer.start
        self._pending: set[str] = set()  # of the tokens since the last character
        self._marks: list[str] = []

    def add(self, tokens: Sequence[int], marks: Sequence[str], final: bool) -> None:
        for number, (token, mark) in enumerate(zip(tokens, marks, strict=True), 1):
            self._state, text = self._detokenizer.push(self._state, [token], final and number == len(tokens))
            self._pending.add(mark)
            if text:
                self._marks += [next(one for one in (CORRECTED, UNDECIDED, DRAFTED) if one in self._pending)] * len(
                    text
                )
                self._pending.clear()

    def take(self, count: int) -> list[tuple[str, int]]:
        """Returns the next characters' marks as runs. There may be more: a text leaves out its stop token or string."""
        taken, self._marks = self._marks[:count], self._marks[count:]
        return [(mark, len(list(same))) for mark, same in groupby(taken)]


def _of_step(count: int) -> list[str]:
    return [DRAFTED] * (count - 1) + [CORRECTED]


def _of_tokens(answer: Completion | RequestResult, last: str) -> list[str]:
    marks = [CORRECTED] if answer.token_ids else []
    for count in answer.emitted:
        marks += _of_step(count)
    if answer.emitted and last == UNDECIDED:
        marks[-1] = UNDECIDED
    return marks
