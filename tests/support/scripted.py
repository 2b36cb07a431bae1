"""Stand-ins that force what a step accepts, or what the target says."""

from itertools import cycle

import torch

from dflash.engine.budget import Budget
from dflash.engine.speculator import Speculator
from dflash.sampling.sampler import Sampler
from dflash.sampling.tree import Tree


def script_drafter(monkeypatch, text, accepted):
    """Drafts from `text`, the prompt and its true continuation; step `i` has `accepted[i % len]` right drafts."""
    steps = iter(range(10**9))

    def propose(self, slots, anchors, shape, max_keys):
        right, size = accepted[next(steps) % len(accepted)], self.target.spec.vocab_size
        places = self.context.ctx_len[slots][:, None] + torch.arange(shape.rows)
        truth = torch.tensor(text)[places.clamp(max=len(text) - 1)]
        drafts = truth.where(torch.arange(shape.rows) != right + 1, (truth + 1) % size)
        return Tree.chain(torch.cat((anchors[:, None], drafts[:, 1:]), 1)), torch.zeros_like(anchors)

    monkeypatch.setattr(Speculator, "propose", propose)


def script_target(monkeypatch, text):
    """The target continues with `text`, which starts with the prompt."""

    def choose(self, head, hidden, slots, positions, needs, tree=None):
        return torch.tensor(text)[(positions + 1).clamp(max=len(text) - 1)], None

    monkeypatch.setattr(Sampler, "choose", choose)


def script_shapes(monkeypatch, rungs):
    """Under `speculation="auto"`, step `i` takes the shape `rungs[i % len]`."""
    steps = cycle(rungs)
    monkeypatch.setattr(Budget, "choose", lambda self, bucket: self.shapes[next(steps)])


def decoder_of(engine):
    return engine._core.runner.decoder
