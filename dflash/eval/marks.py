"""Which characters of an answer the drafter guessed, and which the target had to put itself."""

from itertools import groupby

from dflash.eval.run import CORRECTED, DRAFTED, UNDECIDED
from dflash.models.token_bytes import TokenBytes
from dflash.request import Completion
from dflash.scheduler.detokenizer import Detokenizer


def mark_text(completion: Completion, block_size: int, spelling: TokenBytes) -> str:
    """Returns `RequestResult.marks`. A character of several tokens is drafted only if all of them were."""
    detokenizer = Detokenizer(spelling, completion.prompt_token_ids)
    state, pending, marks = detokenizer.start, set(), []
    for number, (token, mark) in enumerate(zip(completion.token_ids, _of_tokens(completion, block_size), strict=True)):
        state, text = detokenizer.push(state, [token], final=number == len(completion.token_ids) - 1)
        pending.add(mark)
        if text:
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
