from itertools import pairwise

import pytest
import torch

from dflash.ops import bigram_bonus
from dflash.ops.bigram_bonus import TokenHistory, add_bigram_bonus
from tests.support.kernels import both_forms, ints, noise

PAGE, VOCABULARY, DEPTH = 4, 40, 3


def scattered(texts):
    """On shuffled pages. What lies past a length holds tokens too."""
    pages = max(map(len, texts)) // PAGE + 2
    table = noise(len(texts) * pages).argsort().view(len(texts), pages).int()
    tokens = noise(table.numel() * PAGE, VOCABULARY).argmax(1)
    for own, text in zip(table.tolist(), texts, strict=True):
        tokens[ints([own[at // PAGE] * PAGE + at % PAGE for at in range(len(text))])] = ints(text)
    return TokenHistory(tokens, ints([len(text) for text in texts]), table, PAGE)


def by_softmax(logits, candidates, text):
    seen, wanted = set(pairwise(text)), []
    for depth, children in enumerate(candidates):
        for parent in candidates[depth - 1] if depth else text[-1:] * len(children):
            bonus = [
                bigram_bonus.BONUS * (token in children and (parent, token) in seen) for token in range(VOCABULARY)
            ]
            wanted.append(
                (logits[depth] + logits.new_tensor(bonus)).log_softmax(-1)[children] - bigram_bonus.DEPTH_PENALTY
            )
    return torch.stack(wanted).unflatten(0, (DEPTH, -1))


@both_forms
@pytest.mark.parametrize(("k", "broadcast"), [(3, False), (16, False), (3, True)])
def test_a_pair_from_the_requests_recent_text_gains(form, monkeypatch, k, broadcast):
    monkeypatch.setattr(bigram_bonus, "WINDOW", 300)
    texts = [noise(length, VOCABULARY, seed=1).argmax(1).tolist() for length in (0, 1, 90, 300, 700)]
    slots, logits = [4, 2, 0, 3, 1], noise(5, 1 + DEPTH, VOCABULARY)
    logprobs, candidates = (part[:, 1:] for part in logits.log_softmax(-1).topk(k))
    if broadcast:  # to other ranks, which leaves a copy for each parent
        logprobs = logprobs[:, :, None].repeat(1, 1, k, 1)[:, :, 0]
    anchors = candidates[:, 1, 0].tolist()
    for slot, own in zip(slots, candidates.tolist(), strict=True):
        texts[slot][-1:] = own[0][:1] * bool(texts[slot])  # so the pair that ends in the anchor is asked for
    got = form(add_bigram_bonus)(logprobs, candidates, ints(anchors), ints(slots), scattered(texts))
    for request, slot in enumerate(slots):
        wanted = by_softmax(logits[request, 1:], candidates[request].tolist(), [*texts[slot][-300:], anchors[request]])
        torch.testing.assert_close(got[request], wanted, atol=1e-5, rtol=1e-5)
