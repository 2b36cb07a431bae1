import pytest
import torch

from dflash.ops.small_sums import batched_gemm, log_sum_exp
from tests.support.kernels import HALF, assert_near, both_forms, noise


@both_forms
@pytest.mark.parametrize(("rows", "inner", "columns"), [(3, 4, 3), (1, 16, 40), (18, 70, 16)])
def test_batched_gemm(form, rows, inner, columns):
    left, right = noise(2, rows, inner), noise(2, columns, inner, dtype=HALF).mT
    assert_near(form(batched_gemm)(left, right), left.double() @ right.double(), torch.float32)


def test_log_sum_exp():
    x = 30 * noise(5, 16)
    x[0, :3], x[1, 2] = -torch.inf, torch.nan
    torch.testing.assert_close(log_sum_exp(x), x.logsumexp(-1, keepdim=True), equal_nan=True)
