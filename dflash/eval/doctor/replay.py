"""A finished request, computed again with no cache, no batch and no scheduler.

Each live step is drafted again at its own anchor. So steps compare one by one, and a draft that rounding flips does
not move the steps after it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash.models.pair import Pair
from dflash.models.target import Target
from dflash.models.views import run_drafter, run_target
from dflash.sampling.sampler import HEAD_ROWS

Taps = tuple[int, ...]

# The logit margin that rounding can overturn, as a share of the row's largest logit.
ROUNDING = {torch.float32: 2**-10, torch.float16: 2**-7, torch.bfloat16: 2**-4}
_STRETCH = 128  # the anchors of one draft pass lie within this many positions, which bounds its memory


@dataclass(frozen=True)
class Case:
    """What the engine made of one prompt."""

    id: str
    prompt: list[int]
    answer: list[int]
    emitted: list[int]


class Drafted(NamedTuple):
    """For each step."""

    counts: list[int]  # the tokens that it emits without a cache
    contradicted: list[bool]  # whether the live count differs by a margin that rounding does not explain
    finite: bool


class Replay:
    def __init__(self, pair: Pair, block_size: int, case: Case, layers: Collection[int]) -> None:
        """`layers` are all that may be asked for as taps."""
        self.pair, self.block_size, self.case = pair, block_size, case
        self.tokens = torch.tensor([case.prompt + case.answer], device=pair.device)
        self.hidden, self._outputs = _layer_outputs(pair.target, self.tokens, layers)
        self.anchors = list(accumulate(case.emitted, initial=len(case.prompt)))[:-1]

    def text_margins(self) -> tuple[list[float], list[bool]]:
        """How far each answer token's logit is below the best, and whether that is more than rounding."""
        margins, beyond = [], []
        start = len(self.case.prompt)
        rows, labels = self.hidden[start - 1 : -1].split(HEAD_ROWS), self.tokens[0, start:].split(HEAD_ROWS)
        for hidden, label in zip(rows, labels, strict=True) if self.case.answer else ():
            lead, slack = self._lead(self.pair.target.logits(hidden), label)
            margins += (-lead).clamp(min=0).tolist()
            beyond += (-lead > slack).tolist()
        return margins, beyond

    def draft(self, taps: Taps, steps: Sequence[int], window: int | None = None) -> Drafted:
        """With a `window`, the drafter gets only about that much context, as if the text began there."""
        assert self.pair.drafter
        features = torch.cat([self._outputs[tap] for tap in taps], dim=-1)
        counts, contradicted, finite = [], [], True
        for _, group in groupby(steps, lambda step: self.anchors[step] // _STRETCH):
            part = list(group)
            at = [self.anchors[step] for step in part]
            seen = slice(max(0, at[0] - window) if window else 0, at[-1] + 1)
            anchors = torch.tensor(at, device=self.pair.device)
            arguments = self.tokens[:, seen], features[seen], anchors[None] - seen.start, self.block_size
            hidden = run_drafter(self.pair.drafter, self.pair.target, *arguments)[0]
            scored = self._score(hidden, anchors, anchors.new_tensor([self.case.emitted[step] for step in part]))
            counts += scored.counts
            contradicted += scored.contradicted
            finite &= scored.finite
        return Drafted(counts, contradicted, finite)

    def _score(self, hidden: Tensor, anchors: Tensor, live: Tensor) -> Drafted:
        """A live count says that the drafts before it were right and the one at it was wrong."""
        assert self.pair.drafter
        text, finite = self.tokens[0], bool(hidden.isfinite().all())
        counts, contradicted = torch.ones_like(live), torch.zeros_like(live, dtype=torch.bool)
        for row in range(1, self.block_size):
            # The text's last token is left out: a step emits it whether or not its draft was right.
            blocks = ((counts.maximum(live) >= row) & (anchors + row < len(text) - 1)).nonzero()[:, 0]
            if not len(blocks):
                break
            logits, label = self.pair.drafter.logits(self.pair.target, hidden[blocks, row]), text[anchors[blocks] + row]
            lead, slack = self._lead(logits, label)
            contradicted[blocks] |= ((live[blocks] > row) & (-lead > slack)) | ((live[blocks] == row) & (lead > slack))
            counts[blocks] += (counts[blocks] == row) & (logits.argmax(-1) == label)
            finite &= bool(lead.isfinite().all())
        return Drafted(counts.tolist(), contradicted.tolist(), finite)

    def _lead(self, logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """How far `label` is ahead of every other token, and how much of that rounding could account for."""
        rival = logits.scatter(1, label[:, None], -torch.inf).amax(-1)
        return logits.gather(1, label[:, None])[:, 0] - rival, logits.abs().amax(-1) * ROUNDING[self.pair.dtype]


def _layer_outputs(target: Target, tokens: Tensor, layers: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
    """Hooks read the layers themselves. Asking the target for taps would repeat any fault in how it picks them."""
    outputs = {}

    def keep(before: int, layer: Any, inputs: Any, returned: tuple[Tensor, Tensor, Tensor]) -> None:
        outputs[before] = returned[2]  # a layer returns the output of the one before it

    last = len(target.layers) - 1
    hooks = [target.layers[tap + 1].register_forward_hook(partial(keep, tap)) for tap in layers if tap < last]
    try:
        hidden, _ = run_target(target, tokens)
    finally:
        for hook in hooks:
            hook.remove()
    return hidden, outputs | {last: hidden}
