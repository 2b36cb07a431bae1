import random
from itertools import accumulate

import pytest
import torch

from dflash.ops.address import PageLayout, Rows
from dflash.ops.context_parallel import merge_partial_attention, partial_attention
from tests.support.kernels import DEVICE, HALF, assert_near, both_forms, ints, kernel, noise, torch_form

PAGE = 8


def spread(spans, shape, dtype, world, interleave, poison=None):
    """For (cached, new) spans: each rank's arguments, with scattered pages in a pool of NaN; and the whole result."""
    (heads, kv_heads, dim), counts = shape, [new for _, new in spans]
    width = max(map(sum, spans)) // (PAGE * world) + 1
    pages = random.Random(0).sample(range(1, len(spans) * width + 1), len(spans) * width)
    caches = torch.full((world, 2, (len(pages) + 1) * PAGE, kv_heads, dim), torch.nan, dtype=dtype, device=DEVICE)
    q, wanted = noise(sum(counts), heads, dim, dtype=dtype), []
    for slot, ((cached, new), queries) in enumerate(zip(spans, q.split(counts), strict=True)):
        kv, p = noise(2, cached + new, kv_heads, dim, dtype=dtype, seed=slot), ints(range(cached + new))
        if poison is not None:
            kv[0, cached + poison] = torch.nan
        page, offset = ints(pages)[slot * width + p // (PAGE * world)], p % (PAGE * world)
        address = page * PAGE + offset // (world * interleave) * interleave + offset % interleave
        caches[offset // interleave % world, :, address] = kv.transpose(0, 1)
        k, v = kv.double().repeat_interleave(heads // kv_heads, 2).transpose(1, 2)
        scores = (queries.double().transpose(0, 1) @ k.mT / dim**0.5).where(p <= p[cached:, None], -torch.inf)
        wanted.append((scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
    batch = ints(range(len(spans))), ints([0, *accumulate(counts)]), ints([cached for cached, _ in spans])
    table, arguments = ints(pages, torch.int32).view(len(spans), width), []
    for rank, cache in enumerate(caches):
        rows = Rows(*batch, table, PageLayout(PAGE, PAGE, world, rank, interleave), max(counts), len(set(counts)) == 1)
        arguments.append((q, cache, rows, width * PAGE * world))
    return arguments, torch.cat(wanted)


def parts(form, arguments):
    return torch.stack([form(partial_attention)(*own) for own in arguments])


@both_forms
@pytest.mark.parametrize(
    ("spans", "shape", "dtype", "world", "interleave"),
    [
        ([(300, 16)], (8, 2, 128), HALF, 2, 1),  # split keys
        ([(0, 4), (5, 4), (130, 4)], (3, 1, 24), torch.float32, 3, 4),  # ranks with no key at all
        ([(0, 270), (100, 1), (17, 40), (0, 1)], (2, 1, 16), HALF, 2, 8),  # prompts
    ],
)
def test_the_ranks_shares_merge_into_attention(form, spans, shape, dtype, world, interleave):
    arguments, wanted = spread(spans, shape, dtype, world, interleave)
    got = parts(form, arguments)
    assert_near(form(merge_partial_attention)(got, dtype), wanted, dtype)
    if form is kernel:
        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        torch.testing.assert_close(got, parts(torch_form, arguments), atol=tolerance, rtol=0)


@both_forms
def test_a_key_of_nan_on_one_rank_reaches_the_rows_that_see_it_and_no_other(form):
    arguments, wanted = spread([(0, 4), (5, 4), (130, 4)], (3, 1, 24), torch.float32, 3, 4, poison=2)
    got, sound = form(merge_partial_attention)(parts(form, arguments), torch.float32), wanted.isfinite().all(1)
    assert sound.tolist() == [True, True, False, False] * 3
    assert got[~sound].isnan().all()
    assert_near(got[sound], wanted[sound], torch.float32)
