import pytest
import torch

from dflash.ops.head import head_argmax
from dflash.ops.kernels import head
from dflash.ops.sample import NOT_FINITE
from tests.support.kernels import DEVICE, HALF, both_forms, kernel, noise, torch_form


def whole_numbers(rows, width):
    """Their products are exact in every type, and often tie."""
    return noise(rows, width).round().clamp(-1, 1).to(HALF)


@both_forms
@pytest.mark.parametrize(
    ("rows", "width", "vocabulary"),
    [
        (1, 48, 6),
        (16, 200, 700),
        (17, 64, 129),
        (100, 72, 300),
        (300, 136, 1300),  # a program takes several tiles
        (5, 12, 300),  # rows that the copy engine cannot load
        pytest.param(512, 192, 151_936, marks=pytest.mark.gpu),
    ],
)
def test_it_takes_the_lowest_of_the_best(form, rows, width, vocabulary):
    x, weight = whole_numbers(rows, width), whole_numbers(vocabulary, width)
    logits = x.double() @ weight.double().T
    lowest = torch.arange(vocabulary, device=DEVICE).where(logits == logits.amax(1, keepdim=True), vocabulary).amin(1)
    assert form(head_argmax)(x, weight).tolist() == lowest.tolist()


@pytest.mark.kernel
def test_rows_that_start_off_a_16_byte_boundary():
    x, weight = whole_numbers(1, 65)[0, 1:].view(2, 32), whole_numbers(40, 32)
    assert torch.equal(kernel(head_argmax)(x, weight), torch_form(head_argmax)(x.clone(), weight))


@both_forms
def test_negative_logits_beat_what_lies_past_the_vocabulary(form):
    weight = -torch.ones(130, 16, dtype=HALF, device=DEVICE)
    weight[[129, 40], 0] = 0
    assert form(head_argmax)(-weight[:2], weight).tolist() == [40, 40]


@both_forms
@pytest.mark.parametrize("rows", [5, 140])
def test_rows_that_are_not_finite_are_marked(form, rows):
    x, weight = whole_numbers(rows, 32), whole_numbers(300, 32)
    weight[:, 3] = 1
    wanted = torch_form(head_argmax)(x, weight).tolist()
    x[0, 7], x[1, 3], x[2, 3] = torch.nan, torch.inf, -torch.inf
    assert form(head_argmax)(x, weight).tolist() == [NOT_FINITE] * 3 + wanted[3:]
    weight[200, 0] = torch.nan
    assert form(head_argmax)(x, weight).tolist() == [NOT_FINITE] * rows


@pytest.mark.kernel
@pytest.mark.parametrize("deterministic", [False, True])
def test_only_a_batch_invariant_pass_needs_the_logits(monkeypatch, deterministic):
    calls, logits = [], head.logits
    monkeypatch.setattr(head, "logits", lambda *given: calls.append(1) or logits(*given))
    kernel(head_argmax)(whole_numbers(3, 32), whole_numbers(40, 32), batch_invariant=deterministic)
    assert len(calls) == (deterministic or not head.has_large_tiles(DEVICE))
