import pytest
import torch

from dflash.ops import draft_noise
from dflash.ops.draft_noise import DraftNoise, add_draft_noise
from dflash.ops.sample import Draw, sample
from tests.support.kernels import DEVICE, both_forms, ints, noise, torch_form

# By slot: temperature, top-k, top-p and min-p.
KNOBS = [
    [1, 0, 1, 0],
    [0, 0, 1, 0],
    [0.6, 0, 1, 0],
    [2, 1, 1, 0],
    [1.5, 0, 1e-3, 0],
    [1.5, 0, 1, 1],
    [0.8, 5, 0.9, 0.1],
]
SLOTS, GREEDY, NARROW = [4, 2, 0, 5, 1, 3, 6], [4], [0, 3, 5]  # the last two count requests
DEPTH, FIRST, K = 3, 2, 11


def scored(form, parents):
    """The candidates are a whole vocabulary in shuffled order, with 0.9 of the probability."""
    logits = 2 * noise(len(SLOTS), DEPTH, parents, K)
    candidates = noise(*logits.shape, seed=1).argsort()
    logprobs = logits.log_softmax(-1).gather(-1, candidates) - 0.105
    settings = DraftNoise(
        ints(SLOTS), torch.tensor(KNOBS, device=DEVICE), ints([5, 6, -7, 8, 9, 2**40, 1]), ints(range(10, 17))
    )
    return logits, logprobs, candidates, settings, form(add_draft_noise)(logprobs, candidates, settings, FIRST)


@both_forms
@pytest.mark.parametrize("parents", [1, 5])
def test_a_drafter_with_the_targets_logits_guesses_its_sample(form, parents, monkeypatch):
    torch.testing.assert_close(scored(form, parents)[-1], scored(torch_form, parents)[-1], atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(draft_noise, "WEIGHT", 1.0)
    logits, logprobs, candidates, (slots, knobs, seeds, lengths), scores = scored(form, parents)
    owners = slots.repeat_interleave(DEPTH * parents)
    depths = ints(range(DEPTH)).repeat_interleave(parents).repeat(len(slots))
    draw = Draw(knobs[owners], seeds[owners], lengths[owners] + FIRST + depths)
    wanted = torch_form(sample)(logits.flatten(0, 2), draw)
    assert candidates.gather(-1, scores.argmax(-1, keepdim=True)).flatten().tolist() == wanted.tolist()
    assert not torch.equal(wanted, logits.argmax(-1).flatten())
    torch.testing.assert_close(scores.logsumexp(-1), logprobs.logsumexp(-1))
    assert torch.equal(scores[GREEDY], logprobs[GREEDY])
    assert torch.equal(scores[NARROW].argmax(-1), logprobs[NARROW].argmax(-1))


@both_forms
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_were_not_finite_stay_so(form):
    _, logprobs, candidates, settings, _ = scored(torch_form, 1)
    assert form(add_draft_noise)(logprobs.fill_(torch.nan), candidates, settings, 0).isnan().all()
