import torch

from dflash.ops.host_table import gather_rows
from tests.support.kernels import DEVICE, HALF, both_forms, ints, noise


@both_forms
def test_rows_come_from_the_host_to_the_device(form):
    table, ids = noise(5, 1100, dtype=HALF).cpu(), [4, 0, 4, 2]
    table = table.pin_memory() if DEVICE.type == "cuda" else table
    assert torch.equal(form(gather_rows)(ints(ids), table), table[ids].to(DEVICE))
