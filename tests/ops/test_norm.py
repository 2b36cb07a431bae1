import pytest
import torch

from dflash.ops.norm import add_norm
from tests.support.kernels import HALF, assert_near, both_dtypes, both_forms, kernel, noise, torch_form


@pytest.mark.kernel
@both_dtypes
@pytest.mark.parametrize(("splits", "width", "residual"), [(1, 32, False), (1, 576, True), (4, 2560, True)])
def test_add_norm(dtype, splits, width, residual):
    given = noise(splits, 5, width), noise(5, width, dtype=dtype) if residual else None, noise(width, dtype=dtype), 0.1
    for got, wanted in zip(kernel(add_norm)(*given), torch_form(add_norm)(*given), strict=True):
        assert got.dtype == dtype
        assert_near(got, wanted, dtype)


@both_forms
def test_one_plus_the_weight_is_not_rounded(form):
    x, weight = noise(1, 5, 256, dtype=HALF), noise(256, dtype=HALF) / 50
    wanted = torch.rms_norm(x[0].double(), [256], 1 + weight.double(), 0.1).to(HALF)
    assert (form(add_norm)(x, None, weight, 0.1, 1.0)[0] == wanted).float().mean() > 0.99
