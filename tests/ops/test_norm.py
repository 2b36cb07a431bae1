import pytest

from dflash.ops.norm import add_norm
from tests.support.kernels import assert_near, both_dtypes, kernel, noise, torch_form


@pytest.mark.kernel
@both_dtypes
@pytest.mark.parametrize(("splits", "width", "residual"), [(1, 32, False), (1, 576, True), (4, 2560, True)])
def test_add_norm(dtype, splits, width, residual):
    given = noise(splits, 5, width), noise(5, width, dtype=dtype) if residual else None, noise(width, dtype=dtype), 0.1
    for got, wanted in zip(kernel(add_norm)(*given), torch_form(add_norm)(*given), strict=True):
        assert got.dtype == dtype
        assert_near(got, wanted, dtype)
