"""Replays a finished request with no KV cache, no batch and no scheduler.

Each live step is drafted again at its own anchor. So steps compare one by one, and a draft that rounding flips does
not move the steps after it.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.models.drafters.mtp import MtpHead
from dflash.models.pair import Pair
from dflash.models.target import Target
from dflash.models.views import run_drafter, run_mtp_head, run_target
from dflash.ops.dispatch import drafter_dtype
from dflash.ops.fp8 import FP8
from dflash.ops.linear import sum_partials
from dflash.sampling.sampler import HEAD_ROWS

Taps = tuple[int, ...]
Counts = dict[int, int]  # for the position of an anchor, the tokens that a step from it emits

# The logit margin that rounding can overturn, as a share of the row's largest logit.
ROUNDING = {torch.float32: 2**-10, torch.float16: 2**-7, torch.bfloat16: 2**-5, FP8: 2**-4}
_STRETCH = 128  # the anchors of one draft pass lie within this many positions, which bounds its memory


@dataclass(frozen=True)
class Case:
    """One prompt, with the answer and the steps that the engine gave it."""

    id: str
    prompt: list[int]
    answer: list[int]
    emitted: list[int]

    @property
    def anchors(self) -> range:
        """The positions at which a step could have begun."""
        return range(len(self.prompt), len(self.prompt) + len(self.answer) - 1)


class Precision(NamedTuple):
    """How the live run rounded, where the pair's type does not tell."""

    dtype: torch.dtype | None = None  # the coarsest that it used
    fp8_kv: bool = False


AS_THE_PAIR = Precision()


class Drafted(NamedTuple):
    counts: Counts
    contradicted: list[bool]  # for each live step: whether its count differs by more than rounding explains
    finite: bool


class _Guess(NamedTuple):
    """Whether drafts equal the text; and whether they would, or would not, under any rounding."""

    right: Tensor
    surely_right: Tensor
    surely_wrong: Tensor
    finite: bool


class Replay:
    def __init__(
        self, pair: Pair, block_size: int, case: Case, layers: Collection[int], precision: Precision = AS_THE_PAIR
    ) -> None:
        """Runs the target once, and keeps the outputs of `layers`: all that may be asked for as taps."""
        self.pair, self.block_size, self.case, self._precision = pair, block_size, case, precision
        self.tokens = torch.tensor([case.prompt + case.answer], device=pair.device)
        self.hidden, self._outputs = _layer_outputs(pair.target, self.tokens, layers, precision.fp8_kv)
        self.live = dict(zip(accumulate(case.emitted, initial=len(case.prompt)), case.emitted, strict=False))

    def text_margins(self) -> tuple[list[float], list[bool]]:
        """Returns how far each answer token's logit is below the best, and whether that is more than rounding."""
        margins, beyond = [], []
        start = len(self.case.prompt)
        rows, labels = self.hidden[start - 1 : -1].split(HEAD_ROWS), self.tokens[0, start:].split(HEAD_ROWS)
        for hidden, label in zip(rows, labels, strict=True) if self.case.answer else ():
            logits = self.pair.target.logits(hidden)
            margin = logits.amax(-1) - logits.gather(1, label[:, None])[:, 0]
            margins += margin.tolist()
            beyond += (margin > _rounding_margin(logits, self._precision.dtype or self.pair.dtype)).tolist()
        return margins, beyond

    def draft(self, taps: Taps, anchors: Iterable[int], window: int | None = None) -> Drafted:
        """Drafts a block at each of `anchors`, which ascend.

        With a `window`, the drafter gets about that much context, as if the text began there.
        """
        drafter, target = self.pair.drafter, self.pair.target
        assert drafter
        run = partial(run_mtp_head, drafter) if isinstance(drafter, MtpHead) else partial(run_drafter, drafter)
        ahead = self.block_size if isinstance(drafter, MtpHead) else 1  # an MTP head reads the drafts before each
        features = torch.cat([self._outputs[tap] for tap in taps], dim=-1)
        counts, contradicted, finite = Counts(), [], True
        for _, group in groupby(anchors, lambda anchor: anchor // _STRETCH):
            part = list(group)
            seen = slice(max(0, part[0] - window) if window else 0, part[-1] + ahead)
            at, live = self.tokens.new_tensor([part, [self.live.get(anchor, 0) for anchor in part]])
            arguments = self.tokens[:, seen], features[seen], at[None] - seen.start, self.block_size
            scored = self._score(run(target, *arguments, self._precision.fp8_kv)[0], at, live)
            counts |= scored.counts
            contradicted += scored.contradicted
            finite &= scored.finite
        return Drafted(counts, contradicted, finite)

    def steps(self, taps: Taps) -> int:
        """Counts the steps in which a sound engine would write the answer."""
        counts = self.draft(taps, self.case.anchors).counts
        anchor, steps = len(self.case.prompt), 0
        while anchor in counts:
            anchor, steps = anchor + counts[anchor], steps + 1
        return steps

    def _score(self, hidden: Tensor, anchors: Tensor, live: Tensor) -> Drafted:
        """Counts the tokens that each block would emit, and checks the `live` counts against the logits.

        A live count says that the drafts before it were right and the one at it was wrong. 0 says nothing.
        """
        assert self.pair.drafter
        text, finite = self.tokens[0], bool(hidden.isfinite().all())
        counts, contradicted = torch.ones_like(live), torch.zeros_like(live, dtype=torch.bool)
        for row in range(1, self.block_size):
            # The text's last token is left out: a step emits it whether or not its draft was right.
            blocks = ((counts.maximum(live) >= row) & (anchors + row < len(text) - 1)).nonzero()[:, 0]
            if not len(blocks):
                break
            at = anchors[blocks] + row
            guess = self._guess(hidden[blocks, row], text[at - 1], text[at])
            contradicted[blocks] |= guess.surely_wrong.where(
                live[blocks] > row, guess.surely_right & (live[blocks] == row)
            )
            counts[blocks] += (counts[blocks] == row) & guess.right
            finite &= guess.finite
        return Drafted(
            dict(zip(anchors.tolist(), counts.tolist(), strict=True)), contradicted[live > 0].tolist(), finite
        )

    def _guess(self, hidden: Tensor, before: Tensor, label: Tensor) -> _Guess:
        """Judges one row of many blocks, given that the drafts up to the token `before` were accepted."""
        drafter = self.pair.drafter
        assert drafter
        if isinstance(drafter, MtpHead):
            logits, selector = self.pair.target.logits(hidden), None
            ids = torch.arange(logits.shape[1], device=logits.device)
        else:
            logits, selector = drafter.logits(self.pair.target, hidden), drafter.candidate_selector
            ids = drafter.token_ids(torch.arange(logits.shape[1], device=logits.device))
            if drafter.markov_head:
                logits = logits + drafter.markov_head(before)
        scores = logits
        slack, is_label = _rounding_margin(logits, self._precision.dtype or hidden.dtype), ids == label[:, None]
        kept = surely_kept = maybe_kept = torch.ones_like(is_label)
        if selector:
            # It chooses among the best few, and rounding can move a token across that edge too.
            query = selector.predecessor_codebook[before].float() * sum_partials(selector.hidden_projection(hidden))
            scores = logits + query @ selector.successor_codebook[ids].float().T
            best = F.pad(logits, (0, 1), value=-torch.inf).topk(drafter.spec.branches + 1).values
            last_in, first_out = best[:, -2:-1], best[:, -1:]
            kept, maybe_kept = logits >= last_in, logits >= last_in - slack[:, None]
            surely_kept = logits > first_out + slack[:, None]

        def top(among: Tensor) -> Tensor:
            return scores.where(among, -torch.inf).amax(-1)

        return _Guess(
            right=ids[scores.where(kept, -torch.inf).argmax(-1)] == label,
            surely_right=top(surely_kept & is_label) > top(maybe_kept & ~is_label) + slack,
            surely_wrong=top(maybe_kept & is_label) + slack < top(surely_kept & ~is_label),
            finite=bool(slack.isfinite().all()),
        )


def _rounding_margin(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.abs().amax(-1) * ROUNDING[dtype]


def _layer_outputs(
    target: Target, tokens: Tensor, layers: Collection[int], fp8_kv: bool
) -> tuple[Tensor, dict[int, Tensor]]:
    """Reads the layers' outputs through hooks. Asking the target for taps would repeat any fault in picking them."""
    outputs, dtype = {}, drafter_dtype(target.dtype, target.device)

    def keep(before: int, layer: Any, inputs: Any, returned: tuple[Tensor, Tensor, Tensor]) -> None:
        outputs[before] = returned[2].to(dtype)  # a layer returns the output of the one before it

    last = len(target.layers) - 1
    hooks = [target.layers[tap + 1].register_forward_hook(partial(keep, tap)) for tap in layers if tap < last]
    try:
        hidden, _ = run_target(target, tokens, fp8_kv=fp8_kv)
    finally:
        for hook in hooks:
            hook.remove()
    return hidden, outputs | {last: hidden.to(dtype)}
