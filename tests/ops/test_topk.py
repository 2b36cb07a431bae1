import pytest
import torch

from dflash.ops.topk import largest, top_tokens
from tests.support.kernels import both_forms, kernel, noise, torch_form


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("vocabulary", "count"), [(6, 6), (130, 1), (4500, 20), pytest.param(151_936, 16, marks=pytest.mark.gpu)]
)
def test_the_kernel_equals_the_torch_form(vocabulary, count):
    logits = 3 * noise(3, vocabulary)
    logits[1, -6:] += 30  # several of the best in the last tile
    torch.testing.assert_close(kernel(top_tokens)(logits, count), torch_form(top_tokens)(logits, count))


@both_forms
def test_rows_that_are_not_finite_give_nan_and_different_tokens(form):
    logits = noise(4, 300)
    logits[0, 200], logits[1, 7], logits[2], logits[3, :299] = torch.nan, torch.inf, -torch.inf, -torch.inf
    top = form(top_tokens)(logits, 3)
    assert top.logprobs[:3].isnan().all()
    assert (top.logprobs[3].tolist(), top.tokens[3, 0]) == ([0, -torch.inf, -torch.inf], 299)
    assert all(len(set(row) & set(range(300))) == 3 for row in top.tokens.tolist())


@pytest.mark.parametrize("vocabulary", [20, 259, 1000, 4096])
@pytest.mark.parametrize("count", [1, 8])
def test_searching_by_tiles_finds_what_a_whole_search_does(vocabulary, count):
    logits = torch.randn(5, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[1, -8:] += 10  # all in one tile
    logits[2, 13] = torch.nan
    logits[3, 8:] = -torch.inf
    torch.testing.assert_close(largest(logits, count), tuple(logits.topk(count)), rtol=0, atol=0, equal_nan=True)


def test_a_tie_for_the_best_goes_to_the_lowest_id():
    logits = torch.zeros(2, 4096)
    logits[0, [4000, 300, 301]] = 1
    assert largest(logits, 1)[1].tolist() == [[300], [0]]
