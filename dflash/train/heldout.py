"""Measures the acceptance length on held-out answers, without running the engine.

A greedy answer does not depend on the drafter. So the drafts at all its anchors tell what a chain would have emitted.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from dflash.train.batches import Example, Pack
from dflash.train.learner import Learner


def acceptance_length(learner: Learner, examples: Sequence[Example], tokens: int, blocks: int) -> float | None:
    """Returns the acceptance length pooled over all verify steps. It runs batches of the training shape."""
    emitted = steps = 0
    for group in _groups(examples, tokens):
        pack = Pack(group, tokens, learner.drafter.spec.block_size)
        gains = _gains(learner, pack, blocks)
        reached = 0
        for anchor, gain in zip(pack.anchors.tolist(), gains, strict=True):
            if anchor >= reached:
                left = int(pack.learned[anchor + 1 : anchor + 1 + gain].cumprod().sum())  # the answer may end sooner
                emitted, steps, reached = emitted + left, steps + 1, anchor + left
    return emitted / steps if steps else None


def _gains(learner: Learner, pack: Pack, blocks: int) -> list[int]:
    """Counts the tokens that a step from each anchor would emit: its accepted drafts and the target's own."""
    gains: list[int] = []
    features = None
    for start in range(0, len(pack.anchors), blocks):
        anchors = pack.anchors[start : start + blocks]
        batch = pack.batch(np.pad(anchors, (0, blocks - len(anchors)), "edge")).to(learner.device)
        features = learner.features(batch) if features is None else features
        hits = learner.drafts(batch, features) == batch.labels
        gains += (hits.long().cumprod(1).sum(1) + 1)[: len(anchors)].tolist()
    return gains


def _groups(examples: Sequence[Example], tokens: int) -> Iterator[list[Example]]:
    group: list[Example] = []
    for example in examples:
        if sum(len(member.tokens) for member in (*group, example)) > tokens:
            yield group
            group = []
        group.append(example)
    yield group
