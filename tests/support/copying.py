"""Lookup and its graft, written straight from their definitions, on lists."""

import math

from dflash.ops.graft import CHAIN_STRENGTH, DEPTH_STRENGTH, EVEN_STRENGTH, MOST_CHANCE
from dflash.ops.lookup import MAX_MATCH


def copy_of(text, rows):
    """Returns the anchor with the tokens that lookup drafts after it, and the length of the match."""

    def rank(end):
        same = [old == new for old, new in zip(text[end::-1], text[::-1], strict=False)][:MAX_MATCH]
        return [*same, False].index(False), sum(same), end

    matched, _, end = max((rank(end) for end in range(len(text) - 1) if text[end] == text[-1]), default=(0, 0, 0))
    longer = list(text)
    for at in range(end + 1, end + rows):
        longer.append(longer[min(at, len(longer) - 1)])
    return longer[-rows:], matched


def grafted_chain(chain, copy, matched):
    agreed = next((at for at, token in enumerate(chain) if token != copy[at]), len(chain)) - 1
    return copy if matched and matched + DEPTH_STRENGTH * agreed >= CHAIN_STRENGTH else chain + copy[len(chain) :]


def grafted_tree(scores, copy, matched):
    """`scores` holds a tree's log-probabilities by path, the anchor left out. Returns the best paths' new ones."""
    drafts = tuple(copy[1:])

    def score(path):
        if not path:
            return 0.0
        parent = path[:-1]
        drafted = math.exp(scores[path] - scores[parent]) if path in scores else 0
        on_copy = matched and parent == drafts[: len(parent)]
        chance = MOST_CHANCE / (1 + (EVEN_STRENGTH / (matched + DEPTH_STRENGTH * len(parent))) ** 2) if on_copy else 0
        probability = chance * (path == drafts[: len(path)]) + (1 - chance) * drafted
        return score(parent) + (math.log(probability) if probability else -math.inf)

    new = {path: score(path) for path in (*scores, *(drafts[:depth] for depth in range(len(copy))))}
    return dict(sorted(new.items(), key=lambda item: -item[1])[: len(copy)])
