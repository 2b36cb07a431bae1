import pytest
import torch

from dflash.ops.lookup import look_up
from tests.ops.test_bigram_bonus import scattered
from tests.support.copying import copy_of
from tests.support.kernels import both_forms, ints


def random_text(length, vocabulary, seed=0):
    return torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


FAR = random_text(2500, 40)
TEXTS = [
    [7],  # as the dummy slot has it
    [7, 7],
    [1, 2, 3],  # no match
    [1, 2, 3, 4, 1, 2],  # the match begins the text, and the copy runs past its end
    [5, 1, 2, 8, 9, 1, 2, 6, 4, 1, 2],  # of two matches the later
    [5, 1, 2, 8, 9, 1, 2, 6, 5, 1, 2],  # but first the longer
    [5, 6, 0, 1, 8, 9, 1, 7, 5, 6, 4, 1],  # and the one that goes on after an edit
    [3] * 200,
    FAR + FAR[100:150],  # longer than the window that is compared, and many tiles back
    FAR[:300] + FAR[120:129],  # across the edge of a tile
    *(random_text(length, 3, length) for length in (31, 32, 33, 128, 129, 130)),
]


@both_forms
@pytest.mark.parametrize(("slots", "rows"), [(range(len(TEXTS))[::-1], 13), ([8], 64), ([3, 0, 0], 2)])
def test_the_copy_follows_the_best_match_in_the_whole_text(form, slots, rows):
    history = scattered([text[:-1] for text in TEXTS])
    copy = form(look_up)(ints([TEXTS[slot][-1] for slot in slots]), ints(list(slots)), history, rows)
    found = zip(copy.tokens.tolist(), copy.matched.tolist(), strict=True)
    assert list(found) == [copy_of(TEXTS[slot], rows) for slot in slots]
