import pytest
import torch

from dflash.ops.block_conv import block_conv
from tests.support.kernels import assert_near, both_dtypes, both_forms, noise


@both_forms
@both_dtypes
@pytest.mark.parametrize(("splits", "size", "width", "groups"), [(1, 2, 32, 4), (2, 3, 520, 13)])
def test_each_row_sums_its_blocks_earlier_rows(form, dtype, splits, size, width, groups):
    partials, base = noise(splits, 6, width, dtype=dtype), noise(size, width, dtype=dtype)
    terms = noise(3 - splits, 6, 2, size, groups)[:, :, 1]
    x, each = partials.double().sum(0), base.double() + terms.double().sum(0).repeat_interleave(width // groups, -1)
    rows = [sum(x[row - back] * each[row, back] for back in range(min(size, row % 3 + 1))) for row in range(6)]
    assert_near(form(block_conv)(partials, base, terms, 3), torch.stack(rows), dtype)
