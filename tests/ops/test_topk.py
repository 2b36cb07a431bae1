import pytest
import torch

from dflash.ops.topk import top_tokens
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
