import pytest
import torch

from dflash.ops.norm import add_norm
from tests.support.kernels import HALF, assert_near, both_dtypes, both_forms, kernel, noise, torch_form


@pytest.mark.kernel
@both_dtypes
@pytest.mark.parametrize(("splits", "width", "residual"), [(1, 32, False), (1, 576, True), (4, 2560, True)])
def test_add_norm(dtype, splits, width, residual):
    given = noise(splits, 5, width), noise(5, width) if residual else None, noise(width, dtype=dtype), 0.1
    results = kernel(add_norm)(*given), torch_form(add_norm)(*given), (dtype, torch.float32)
    for got, wanted, own in zip(*results, strict=True):
        assert got.dtype == wanted.dtype == own
        assert_near(got, wanted, own)


@both_forms
def test_a_small_branch_is_not_lost_in_a_large_stream(form):
    weight = noise(32, dtype=HALF)
    _, stream = form(add_norm)(torch.full_like(weight, 8192)[None, None], None, weight, 0.1)
    _, stream = form(add_norm)(torch.ones_like(weight)[None, None], stream, weight, 0.1)
    assert stream.tolist() == [[8193] * 32]


@both_forms
def test_one_plus_the_weight_is_not_rounded(form):
    x, weight = noise(1, 5, 256, dtype=HALF), noise(256, dtype=HALF) / 50
    wanted = torch.rms_norm(x[0].double(), [256], 1 + weight.double(), 0.1).to(HALF)
    assert (form(add_norm)(x, None, weight, 0.1, 1.0)[0] == wanted).float().mean() > 0.99
