"""Whole numbers up to 7, times a scale for each row, are exact in FP8: so these results must be too."""

import pytest
import torch
import torch.nn.functional as F

from dflash.ops.fp8 import fp8_gated_project, fp8_head_argmax, fp8_logits, fp8_project, quantize_rows
from dflash.ops.sample import NOT_FINITE
from tests.support.kernels import DEVICE, HALF, assert_near, both_forms, kernel, noise, torch_form

SIZES = pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 48, 40), (17, 512, 96), (130, 256, 320)])


def exact(rows, width, seed):
    whole = torch.randint(-7, 8, (rows, width), generator=torch.Generator().manual_seed(seed))
    whole[:, 0] = 7
    return (whole * 2.0 ** -(4 + torch.arange(rows)[:, None] % 3)).to(DEVICE, HALF)


@pytest.mark.parametrize("form", [torch_form, pytest.param(kernel, marks=pytest.mark.gpu)])
def test_rows_keep_three_bits_whatever_their_size(form):
    """The interpreter halves a value that should round up to a power of two, so the kernel needs a GPU here."""
    x = noise(4, 300) * torch.tensor([[1e-6], [1.0], [1e6], [0.0]], device=DEVICE)
    values, scales = form(quantize_rows)(x)
    assert values.float().abs().amax(1).tolist() == [448, 448, 448, 0]
    assert ((values.float() * scales[:, None] - x).abs() <= x.abs() / 16 + scales[:, None] / 1024).all()


@both_forms
@SIZES
def test_the_gemms(form, rows, inputs, outputs):
    x, weight, bias = exact(rows, inputs, 0), exact(outputs, inputs, 1), noise(outputs, dtype=HALF)
    stored, logits = torch_form(quantize_rows)(weight), F.linear(x.double(), weight.double())
    gate, up = (logits + bias).chunk(2, dim=-1)
    assert_near(form(fp8_project)(x, stored, bias).sum(0), logits + bias, HALF)
    assert_near(form(fp8_gated_project)(x, stored, bias), F.silu(gate) * up, HALF)
    assert_near(form(fp8_logits)(x, stored), logits, HALF)
    best = logits.gather(1, form(fp8_head_argmax)(x, stored)[:, None])[:, 0]
    assert best.tolist() == pytest.approx(logits.amax(1).tolist(), rel=1e-3)


@both_forms
def test_a_row_that_is_not_finite_gives_no_token_and_harms_no_other(form):
    x, stored = exact(3, 64, 0), torch_form(quantize_rows)(exact(40, 64, 1))
    wanted = form(fp8_head_argmax)(x, stored).tolist()
    x[0, 5], x[1, 9] = torch.nan, torch.inf
    assert form(fp8_head_argmax)(x, stored).tolist() == [NOT_FINITE, NOT_FINITE, wanted[2]]
