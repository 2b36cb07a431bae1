"""Stand-ins that force what a step drafts, which shape it takes, or what the target says."""

from itertools import cycle

import torch

from dflash.sampling.sampler import Choices, Sampler
from dflash.sampling.tree import Tree
from dflash.speculation.proposer import NullProposer, Proposal


class ScriptedProposer(NullProposer):
    """Drafts from `text`, the prompt and its true continuation; step `i` has `accepted[i % len]` right drafts."""

    max_depth = 3
    max_children = 1

    def __init__(self, text, accepted):
        self._text, self._accepted = torch.tensor(text), cycle(accepted)

    def needs_history(self, shapes):
        return True

    def build(self, resources):
        self._lengths, self._vocabulary = resources.history.lengths, resources.pair.target.spec.vocab_size
        return self

    def propose(self, batch, anchors, shape):
        places = self._lengths[batch.slots][:, None] + torch.arange(shape.rows)
        truth = self._text[places.clamp(max=len(self._text) - 1)]
        drafts = truth.where(torch.arange(shape.rows) != next(self._accepted) + 1, (truth + 1) % self._vocabulary)
        return Proposal(Tree.chain(torch.cat((anchors[:, None], drafts[:, 1:]), 1)), torch.zeros_like(anchors))


class ScriptedPolicy:
    """Step `i` takes the shape number `sizes[i % len]`; by default each in turn. An instance is its own factory."""

    def __init__(self, sizes=None):
        self._sizes = sizes

    def __call__(self, shapes):
        self.shapes, self._steps = shapes, cycle(self._sizes or range(len(shapes)))
        return self

    def choose(self, load):
        return self.shapes[next(self._steps)]

    def likely(self, load):
        return list(self.shapes)

    def record_time(self, load, shape, seconds):
        pass

    def record_acceptance(self, shape, counts, paths):
        pass


def script_target(monkeypatch, text):
    """The target continues with `text`, which starts with the prompt."""

    def choose(self, head, hidden, slots, positions, *_):
        return Choices(torch.tensor(text)[(positions + 1).clamp(max=len(text) - 1)])

    monkeypatch.setattr(Sampler, "choose", choose)
