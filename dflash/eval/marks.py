"""Which characters of an answer the drafter guessed, and which the target had to put itself."""

from collections.abc import Callable, Sequence
from itertools import groupby

from dflash.engine.text import TextStream
from dflash.eval.run import CORRECTED, DRAFTED, UNDECIDED
from dflash.request import Completion


def mark_text(completion: Completion, block_size: int, decode: Callable[[Sequence[int]], str]) -> str:
    """`RequestResult.marks`. A character of several tokens is drafted only if all of them were."""
    stream, pending, marks = TextStream(decode, ()), set(), []
    for number, (token, mark) in enumerate(zip(completion.token_ids, _of_tokens(completion, block_size), strict=True)):
        stream.push([token])
        pending.add(mark)
        if text := stream.take(final=number == len(completion.token_ids) - 1):
            marks += [next(mark for mark in (CORRECTED, UNDECIDED, DRAFTED) if mark in pending)] * len(text)
            pending.clear()
    del marks[len(completion.text) :]  # the text leaves out a stop token or string
    return "".join(f"{mark}{len(list(same))}" for mark, same in groupby(marks))


def _of_tokens(completion: Completion, block_size: int) -> list[str]:
    marks = [CORRECTED] if completion.token_ids else []
    for count in completion.emitted:
        marks += [DRAFTED] * (count - 1) + [CORRECTED]
    if completion.emitted and completion.emitted[-1] < min(block_size, completion.drafted[-1] + 1):
        marks[-1] = UNDECIDED  # a step that was cut ends on a draft, and the counts do not tell whether it was
    return marks
