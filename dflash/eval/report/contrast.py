"""Two answers to one prompt side by side: where their texts part, and where the new one lost its drafts."""

from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

from dflash.eval.answers import same_text
from dflash.eval.run import RequestResult, shared_length

_STRETCH = 32  # tokens


class Stretch(NamedTuple):
    """The tokens of the common text, counted from 1, on which the new answer took the most steps more."""

    first: int
    last: int
    base_steps: int
    new_steps: int


class Part(NamedTuple):
    text: str
    kind: str
    """Its class on the page: drafted, corrected, lost, parting (which has no text), or plain."""


@dataclass(frozen=True)
class Contrast:
    base: RequestResult
    new: RequestResult
    note: str
    """Why the request is shown."""

    @property
    def parts_at(self) -> int | None:
        """The count of characters that the texts share, or None if they are the same."""
        return None if same_text(self.base, self.new) else shared_length(self.base.text, self.new.text)

    @property
    def stretch(self) -> Stretch | None:
        if not (self.base.has_token_steps and self.new.has_token_steps):
            return None
        shared = shared_length(self.base.token_ids, self.new.token_ids)
        before, after = (_steps_so_far(request, shared) for request in (self.base, self.new))
        width = min(_STRETCH, shared)
        windows = (
            Stretch(
                start + 1, start + width, before[start + width] - before[start], after[start + width] - after[start]
            )
            for start in range(shared - width + 1)
        )
        worst = max(windows, key=lambda window: window.new_steps - window.base_steps)
        return worst if worst.new_steps > worst.base_steps else None

    def sides(self) -> tuple[list[Part], list[Part]]:
        """Returns both texts in parts. What the baseline drafted and the new run had to correct is `lost` there."""
        before, after = _kinds(self.base), _kinds(self.new)
        common = min(len(before), len(after)) if self.parts_at is None else self.parts_at
        if self.base.marks and self.new.marks:
            lost = [at for at in range(common) if (before[at], after[at]) == ("drafted", "corrected")]
        elif stretch := self.stretch:  # with no tokenizer, the stretch is placed by its share of the text
            scale = len(after) / self.new.token_count
            lost = list(range(int((stretch.first - 1) * scale), min(int(stretch.last * scale), common)))
        else:
            lost = []
        for at in lost:
            after[at] = "lost"
        return _parts(self.base.text, before, self.parts_at), _parts(self.new.text, after, self.parts_at)


def _steps_so_far(request: RequestResult, tokens: int) -> list[int]:
    """Entry n counts the steps that ended within the first n tokens."""
    ends = set(list(accumulate(request.emitted, initial=1))[1:])
    return list(accumulate((token in ends for token in range(1, tokens + 1)), initial=0))


def _kinds(request: RequestResult) -> list[str]:
    names = {True: "drafted", False: "corrected", None: "plain"}
    return [names[drafted] for text, drafted in request.spans for _ in text]


def _parts(text: str, kinds: list[str], parts_at: int | None) -> list[Part]:
    characters = [*zip(text, kinds, strict=True)]
    if parts_at is not None:
        characters.insert(parts_at, ("", "parting"))
    return [Part("".join(letter for letter, _ in same), kind) for kind, same in groupby(characters, lambda one: one[1])]
