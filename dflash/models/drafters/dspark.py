"""What DSpark adds to the drafter: a low-rank term on each draft's logits that depends on the token before it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dflash.models.linear import Linear
from dflash.ops.draft_noise import DraftNoise, noisy_best
from dflash.ops.sample import sample
from dflash.ops.small_sums import batched_gemm, log_sum_exp
from dflash.ops.topk import top_tokens

TokenIds = Callable[[Tensor], Tensor]  # maps rows of the output head to token ids


class MarkovHead(nn.Module):
    """In both searches, `logits` `[requests, depth, head size]` are the drafter's own, without the term."""

    def __init__(self, vocabulary: int, head_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocabulary, rank)
        self.markov_w2 = Linear(rank, head_size)

    def forward(self, before: Tensor, batch_invariant: bool = False) -> Tensor:
        """Returns the term `[rows, head size]` after the tokens `before`."""
        return self.markov_w2.logits(self.markov_w1(before), batch_invariant)

    def chain(
        self,
        logits: Tensor,
        anchors: Tensor,
        k: int,
        token_ids: TokenIds,
        batch_invariant: bool,
        noise: DraftNoise | None,
    ) -> Tensor:
        """Takes the best token after the one before, depth by depth. It is -1 where the logits were not finite.

        With `noise`, the `k` likeliest tokens are ranked with it.
        """
        tokens = [anchors]
        for depth, own in enumerate(logits.unbind(1)):
            scores = own + self(tokens[-1].clamp(min=0), batch_invariant)
            if noise:
                top = top_tokens(scores, k)
                tokens.append(noisy_best(top.logprobs, token_ids(top.tokens), noise, depth))
            else:
                tokens.append(token_ids(sample(scores, None)))
        return torch.stack(tokens[1:], dim=1)

    def candidates(
        self, logits: Tensor, anchors: Tensor, k: int, token_ids: TokenIds, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns what `grow_tree` takes: `k` tokens for each depth, scored after each of those of the depth before.

        The whole vocabulary is searched once for a depth, after the parents' mean embedding. The chance that the `k`
        tokens have there is then shared out anew after each parent, by that parent's own term.
        """
        parents = anchors[:, None].expand(-1, k)
        shares = logits.new_full(parents.shape, 1 / k)  # of the parents, among the paths that reach them
        edges, tokens = [], []
        for own in logits.unbind(1):
            before = self.markov_w1(parents)
            mean = batched_gemm(shares[:, None], before)[:, 0].to(before.dtype)
            top = top_tokens(own + self.markov_w2.logits(mean, batch_invariant), k)
            terms = batched_gemm(before, self.markov_w2.look_up(top.tokens).mT)
            scores = own.gather(1, top.tokens)[:, None] + terms
            edges.append(scores.log_softmax(-1) + log_sum_exp(top.logprobs)[:, None])
            tokens.append(parents := token_ids(top.tokens))
            shares = batched_gemm(shares[:, None], scores.softmax(-1))[:, 0]
        return torch.stack(edges, dim=1), torch.stack(tokens, dim=1)


def confidence_head(width: int) -> nn.Module:
    """It is loaded and never run: the engine sizes its steps by the acceptance that it measures."""
    return nn.ModuleDict({"proj": nn.Linear(width, 1)})
