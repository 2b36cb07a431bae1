from collections import Counter

import pytest
import torch

from dflash.ops.penalties import IN_ANSWER, apply_penalties
from tests.support.kernels import DEVICE, both_forms, ints, noise

SETTINGS = [(1.5, 0.7, 0.3), (1.0, 0.0, 0.0), (0.6, -0.5, 1.1)]


@both_forms
@pytest.mark.parametrize("vocabulary", [7, 9001])
@pytest.mark.parametrize("drafts", [False, True])
def test_each_row_is_penalised_for_its_own_text_and_path(form, vocabulary, drafts):
    last = vocabulary - 1
    prompts, answers = [[0, 3], [1], [last]], [[3, 3, last], [2], []]
    slots, paths = [2, 0, 0, 1], [[5, -1, 5], [last, 0, -1], [6, last // 2, last], [2, 2, 2]]
    tallies = torch.zeros(3, vocabulary, dtype=torch.int32, device=DEVICE)
    for slot in range(3):
        tallies[slot, prompts[slot]] = 1
        for token in answers[slot]:
            tallies[slot, token] += IN_ANSWER
    logits, before = noise(4, vocabulary), tallies.clone()
    wanted = logits.clone()
    for row, slot in enumerate(slots):
        repetition, presence, frequency = SETTINGS[slot]
        answer = Counter(answers[slot] + [token for token in paths[row] if drafts and token >= 0])
        for token in {*prompts[slot], *answer}:
            wanted[row, token] *= 1 / repetition if wanted[row, token] > 0 else repetition
        for token, count in answer.items():
            wanted[row, token] -= presence + count * frequency
    settings = torch.tensor(SETTINGS, device=DEVICE)
    form(apply_penalties)(logits, ints(slots), ints(paths) if drafts else None, tallies, settings)
    torch.testing.assert_close(logits, wanted)
    assert torch.equal(tallies, before)
