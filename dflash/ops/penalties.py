"""The repetition, presence and frequency penalties, applied to logits in place."""

from torch import Tensor

from dflash.ops.dispatch import op

IN_ANSWER = 2  # a token's tally is this times its count in the answer, plus 1 if it is in the prompt


@op
def apply_penalties(logits: Tensor, slots: Tensor, paths: Tensor | None, tallies: Tensor, settings: Tensor) -> None:
    """Penalises float32 `logits` `[rows, vocabulary]`, where row `i` belongs to `slots[i]`.

    `tallies` `[all slots, vocabulary]` counts the text before the anchor. `paths` `[rows, n]` holds the tokens from the
    anchor to each row, with -1 in between. `settings` `[all slots, 3]` holds the three penalties, in the order above.
    """
    own = tallies[slots]
    if paths is not None:
        own.scatter_add_(1, paths.clamp(min=0), (paths >= 0).int() * IN_ANSWER)
    repetition, presence, frequency = settings[slots, :, None].unbind(1)
    logits.copy_((logits / repetition).where(logits > 0, logits * repetition).where(own > 0, logits))
    counts = own.floor_divide_(IN_ANSWER)
    logits.addcmul_(counts, frequency, value=-1).addcmul_(counts.clamp_(max=1), presence, value=-1)
