import numpy as np
import pytest
import torch

from dflash.ops.token_mask import apply_token_masks
from tests.support.kernels import DEVICE, both_forms, ints, noise


@both_forms
@pytest.mark.parametrize("vocabulary", [7, 4133])
def test_each_row_takes_its_own_mask_or_none(form, vocabulary):
    allowed = np.random.default_rng(0).random((3, -(-vocabulary // 32) * 32)) < 0.5
    masks = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32)).to(DEVICE)
    logits, entries = noise(4, vocabulary), [2, -1, 0, 2]
    wanted = logits.clone()
    for row, entry in enumerate(entries):
        if entry >= 0:
            wanted[row, np.flatnonzero(~allowed[entry, :vocabulary]).tolist()] = -torch.inf
    form(apply_token_masks)(logits, masks, ints(entries))
    assert torch.equal(logits, wanted)
