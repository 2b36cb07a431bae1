"""Joins a copy from the request's text with a drafter's guesses, in a tree or in a chain.

The next token is taken to be the copy's with some chance, and else to be what the drafter expects. That chance grows
with the match's *strength*: its length, and more for each copied token above, since a drafter gets worse with depth.
"""

import torch
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.draft_tree import UNLIKELY, GrownTree
from dflash.ops.lookup import Copy

# All were fitted for the default pair, on its training prompts and on model-written requests to edit and to quote.
DEPTH_STRENGTH = 3  # for each copied token
EVEN_STRENGTH = 13.0  # at which a copy has an even chance; the odds grow with the square
MOST_CHANCE = 0.99
CHAIN_STRENGTH = 12  # from which a copy is right more often than a drafter that disagrees with it


def copy_chance(matched: Tensor, above: Tensor) -> Tensor:
    """Returns the chance of the copy's next token, if so many tokens `above` it have held."""
    odds = ((matched + DEPTH_STRENGTH * above) / EVEN_STRENGTH).square().where(matched > 0, 0)
    return MOST_CHANCE * odds / (1 + odds)


@op
def graft_on_chain(chain: Tensor, copy: Copy) -> Tensor:
    """Returns the copy where the match is strong at the first token on which the two differ, and else `chain`.

    Both begin with the anchor. The copy may be longer, and then always fills the rows past `chain`.
    """
    own = chain.shape[1]
    agreed = (chain == copy.tokens[:, :own]).cumprod(1).sum(1) - 1
    follows_copy = (copy.matched > 0) & (copy.matched + DEPTH_STRENGTH * agreed >= CHAIN_STRENGTH)
    return copy.tokens.where(follows_copy[:, None], torch.cat((chain, copy.tokens[:, own:]), dim=1))


@op
def graft_on_tree(
    tokens: Tensor, parents: Tensor, depths: Tensor, ancestors: Tensor, scores: Tensor, copy: Copy
) -> GrownTree:
    """Scores the paths of a tree and of the copy anew, and keeps the best: as many as the copy has rows, best first.

    The tree may have fewer rows than that. Where it holds the copy's first tokens, those rows and the copy's are one.
    """
    (requests, rows), device = copy.tokens.shape, tokens.device
    depth, own = torch.arange(rows, device=device), torch.arange(tokens.shape[1], device=device)
    above = (ancestors[..., None] >> own & 1).bool()  # [requests, row, its ancestor or itself]
    on_copy = ~(above & (tokens != copy.tokens.gather(1, depths))[:, None]).any(2)
    fork = (above & on_copy[:, None]).sum(2) - 1  # the depth at which a row's path leaves the copy

    # By the copy's depth: the drafter's score for the same path, and its probability for the last token of that path.
    drafted = scores[:, None].where(on_copy[:, None] & (depths[:, None] == depth[:, None]), UNLIKELY).amax(2)
    expected = (drafted - drafted.roll(1, 1)).clamp(max=0).exp().where(drafted > UNLIKELY, 0)
    chance = copy_chance(copy.matched[:, None], depth - 1)
    copy_scores = (chance + (1 - chance) * expected).log().clamp(UNLIKELY, 0).where(depth > 0, 0).cumsum(1)
    declined = (1 - chance).log().gather(1, (fork + 1).clamp(max=rows - 1))
    own_scores = (scores - drafted.gather(1, fork)).clamp(max=0) + declined + copy_scores.gather(1, fork)
    # No child may outrank its parent, whatever the rounding.
    own_scores = own_scores[:, None].where(above, 0).amin(2).minimum(copy_scores.gather(1, fork))

    # The candidates are the copy's rows and then the tree's, so a tie leaves a parent before its children.
    scores = torch.cat((copy_scores, own_scores.where(~on_copy, -torch.inf)), dim=1)
    order = scores.argsort(dim=1, descending=True, stable=True)
    ranks, kept = order.argsort(1), order[:, :rows]
    parents = torch.where(on_copy.gather(1, parents), fork, parents + rows)
    parents = ranks.gather(1, torch.cat(((depth - 1).clamp(min=0).expand(requests, -1), parents), dim=1))
    copy_bits, own_bits = (1 << ranks.clamp(max=rows - 1)).split((rows, len(own)), dim=1)
    copy_ancestors = copy_bits.cumsum(1)
    ancestors = copy_ancestors.gather(1, fork) + (own_bits[:, None] * (above & ~on_copy[:, None])).sum(2)
    columns = (
        torch.cat((copy.tokens, tokens), dim=1),
        parents,
        torch.cat((depth.expand(requests, -1), depths), dim=1),
        torch.cat((copy_ancestors, ancestors), dim=1),
        scores,
    )
    return GrownTree(*(column.gather(1, kept) for column in columns))
