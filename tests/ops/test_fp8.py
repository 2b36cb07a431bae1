import pytest
import torch

from dflash.ops.fp8 import in_groups, quantize_rows
from tests.support.kernels import DEVICE, both_forms, noise, torch_form


@both_forms
@pytest.mark.usefixtures("exact_fp8")
@pytest.mark.parametrize("group", [0, 128])
def test_groups_keep_three_bits_whatever_their_size(form, group):
    x = noise(5, 300) * torch.tensor([[1e-6], [1.0], [1e6], [0.0], [1.0]], device=DEVICE)
    x[4, 128:] *= 1e-3
    values, scales = form(quantize_rows)(x, group)
    values, groups = in_groups(values.float(), group), in_groups(x, group)
    assert values.abs().amax(2).T.tolist() == [[448, 448, 448, 0, 448]] * (3 if group else 1)
    assert ((values * scales[..., None] - groups).abs() <= groups.abs() / 16 + scales[..., None] / 1024).all()
    assert torch.equal(scales, torch_form(quantize_rows)(x, group).scales)
