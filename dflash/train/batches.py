"""Packs answered prompts into batches of one fixed shape, and draws anchors among their answers.

Batch `n` of a run is a function of the examples, the seed and `n` alone, which makes resuming exact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash.runner.transfer import upload
from dflash.train.loss import NO_LABEL

LONG_CONTEXT = 4096  # tokens; sequences are joined until they pass this


class Example(NamedTuple):
    prompt: int  # the hash of the prompt that it answers
    tokens: np.ndarray
    learned: np.ndarray  # true at the target's own greedy tokens, so never at the first
    sampled: bool = False  # its answer has a sampled opening

    @property
    def anchors(self) -> np.ndarray:
        return anchors_in(self.learned)

    def cut(self, length: int) -> "Example":
        if length >= len(self.tokens):
            return self
        return self._replace(tokens=self.tokens[:length], learned=self.learned[:length])


def anchors_in(learned: np.ndarray) -> np.ndarray:
    """Returns the positions of the answer tokens that have a label after them."""
    return np.flatnonzero(learned[:-1] & learned[1:])


@dataclass(frozen=True)
class TrainBatch:
    tokens: Tensor  # [tokens]
    starts: Tensor  # [tokens]: where each token's sequence starts
    context_starts: Tensor  # [tokens]: where the drafter's context starts; earlier, if sequences are joined
    anchors: Tensor  # [blocks], in rising order
    labels: Tensor  # [blocks, block_size - 1]

    def to(self, device: torch.device) -> "TrainBatch":
        return TrainBatch(*(upload(getattr(self, field.name).numpy(), device) for field in fields(self)))


class Pack:
    """Examples packed end to end. Each token of the padding after them is a sequence of its own."""

    def __init__(self, examples: Sequence[Example], size: int, block_size: int, joined: bool = False) -> None:
        self.block_size = block_size
        self.tokens, self.learned = np.zeros(size + block_size, np.int64), np.zeros(size + block_size, bool)
        self.starts, self.context_starts = np.arange(size), np.arange(size)
        start = context_start = 0
        for example in examples:
            end = start + len(example.tokens)
            if not joined or start - context_start >= LONG_CONTEXT:
                context_start = start
            self.tokens[start:end], self.learned[start:end] = example.tokens, example.learned
            self.starts[start:end], self.context_starts[start:end] = start, context_start
            start = end
        self.anchors = anchors_in(self.learned)

    def batch(self, anchors: np.ndarray) -> TrainBatch:
        rows = anchors[:, None] + np.arange(1, self.block_size)
        labels = np.where(np.logical_and.accumulate(self.learned[rows], axis=1), self.tokens[rows], NO_LABEL)
        arrays = self.tokens[: len(self.starts)], self.starts, self.context_starts, anchors, labels
        return TrainBatch(*map(torch.from_numpy, arrays))


@dataclass(frozen=True)
class Batches:
    examples: Sequence[Example]  # each has an anchor, and at most `tokens` tokens
    tokens: int
    blocks: int
    block_size: int
    long_share: float
    seed: int

    def stream(self, first: int = 0, stride: int = 1) -> Iterator[TrainBatch]:
        """Yields the batches `first`, `first + stride` and so on, without end."""
        for number, examples in islice(enumerate(self._groups()), first, None, stride):
            random = np.random.default_rng((self.seed, 1, number))
            pack = Pack(examples, self.tokens, self.block_size, joined=random.random() < self.long_share)
            yield pack.batch(np.sort(np.resize(random.permutation(pack.anchors), self.blocks)))

    def _groups(self) -> Iterator[list[Example]]:
        """Fills each batch with examples. One that does not fit is cut, or moved on if that would leave no anchor."""
        group: list[Example] = []
        room = self.tokens
        for epoch in count():
            for index in np.random.default_rng((self.seed, 0, epoch)).permutation(len(self.examples)).tolist():
                example = self.examples[index]
                if len(example.tokens) > room and not len(example.cut(room).anchors):
                    yield group
                    group, room = [], self.tokens
                group.append(example.cut(room))
                room -= len(group[-1].tokens)
