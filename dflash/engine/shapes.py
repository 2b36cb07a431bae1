"""What a step may verify for each request."""

from typing import NamedTuple

from dflash.config import MAX_BLOCK_SIZE, EngineOptions
from dflash.errors import OptionError
from dflash.models.draft_spec import DraftSpec
from dflash.models.spec import ModelSpec

_DEFAULT_TREE = 64
_LONGEST_SHORT_CHAIN = 8  # with so few rows a tree gains little over a chain


class Shape(NamedTuple):
    rows: int  # the anchor included; with 1 the drafter rests
    tree: bool = False


PLAIN = Shape(1)


def shapes_for(target: ModelSpec, draft: DraftSpec | None, options: EngineOptions) -> tuple[Shape, ...]:
    """From the smallest to the largest. There are several only where the engine is to choose."""
    if options.deterministic and (reason := not_deterministic(target, draft)):
        raise OptionError(f"deterministic=True cannot be promised: {reason}")
    if draft is None:
        return (PLAIN,)
    block = options.block_size or draft.block_size
    if options.speculation == "chain" or options.deterministic:
        return (Shape(block),)
    if target.delta and (options.speculation == "tree" or options.tree_size):
        raise OptionError("a target with recurrent layers cannot verify trees; use speculation='auto' or 'chain'")
    paths = sum(draft.branches**depth for depth in range(block))
    chains_only = bool(target.delta) or options.context_parallel > 1  # a tree's rows would have to change ranks
    most = block if chains_only else min(options.tree_size or _DEFAULT_TREE, paths)
    if options.speculation == "tree":
        return (Shape(most, tree=True),)
    sizes = sorted({min(2**power, most) for power in range(MAX_BLOCK_SIZE.bit_length())})
    return tuple(Shape(rows, not chains_only and rows > min(block, _LONGEST_SHORT_CHAIN)) for rows in sizes)


def not_deterministic(target: ModelSpec, draft: DraftSpec | None) -> str | None:
    """Why this pair's bits may depend on the batch."""
    if target.delta or target.experts:
        return f"the target has {'recurrent layers' if target.delta else 'experts'}"
    return "the drafter is a DFlash 2" if draft and draft.dflash2 else None
