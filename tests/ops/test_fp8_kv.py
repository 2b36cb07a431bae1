import pytest
import torch

from dflash.ops.fp8 import FP8
from dflash.ops.fp8_kv import from_cache
from dflash.ops.rope import HeadSpec, Rotation, rope_and_cache
from tests.support.kernels import DEVICE, HALF, both_forms, ints


def stored_by(function, values):
    """Stores each row of 64 values as both a key and a value, at position 0, where nothing is rotated."""
    rows, values = len(values), values.to(DEVICE)
    rotation = Rotation(ints([0] * rows), torch.ones(32, device=DEVICE), 1.0)
    cache = torch.zeros(2, rows, 1, 64, dtype=torch.uint8, device=DEVICE)
    spec = HeadSpec(1, 1, 64, None, None, 1e-6, rotation)
    assert function(values.repeat(1, 3)[None], spec, cache, ints(list(range(rows))), HALF).dtype == HALF
    return from_cache(cache, torch.float32)[:, :, 0].cpu()


@both_forms
def test_every_value_and_every_tie_rounds_to_the_nearest_even_code(form):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties, is_even = (codes[:-1] + codes[1:]) / 2, torch.arange(126) % 2 == 0
    given = [
        codes,
        ties,
        ties.nextafter(codes[:-1]),
        ties.nextafter(codes[1:]),
        torch.tensor([449, 464, 500, 6e4, 1e-9]),
    ]
    wanted = [codes, codes[:-1].where(is_even, codes[1:]), codes[:-1], codes[1:], torch.tensor([448] * 4 + [0])]
    given, wanted = (torch.cat((*own, -torch.cat(own), torch.zeros(4))).view(-1, 64) for own in (given, wanted))
    assert torch.equal(stored_by(form(rope_and_cache), given), wanted.expand(2, -1, -1))


@both_forms
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_does_not_saturate(form, bad):
    values = torch.ones(2, 64)
    values[1, 5] = bad
    keys, values = stored_by(form(rope_and_cache), values)
    assert keys.isnan().all(1).tolist() == [False, True]
    assert values.isfinite().all()
