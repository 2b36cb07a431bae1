import random
from itertools import accumulate

import pytest
import torch

from dflash.ops.address import PageLayout, Rows
from dflash.ops.attention import Mask, paged_attention
from dflash.ops.fp8 import FP8
from tests.support.kernels import DEVICE, HALF, assert_near, both_dtypes, both_forms, ints, kernel, noise


def attend(function, spans, shape, dtype, sees, mask, uniform, page=16, poison=None, padding=0, fp8=False):
    """Runs (cached, new) spans over scattered pages in a pool of NaN; returns that and a row-by-row reference."""
    heads, kv_heads, dim = shape
    width = max(sum(span) for span in spans) // page + 1
    pages = random.Random(0).sample(range(1, len(spans) * width + 1), len(spans) * width)
    table = ints(pages, torch.int32).view(len(spans), width)
    cache = torch.full((2, (len(pages) + 1) * page, kv_heads, dim), torch.nan, dtype=dtype, device=DEVICE)
    counts = [new for _, new in spans]
    q, wanted = noise(sum(counts), heads, dim, dtype=dtype), []
    for slot, ((cached, new), queries) in enumerate(zip(spans, q.split(counts), strict=True)):
        kv = noise(2, cached + new, kv_heads, dim, dtype=dtype, seed=slot)
        if fp8:
            kv = kv.to(FP8).to(dtype)
        if poison is not None:
            kv[0, cached + poison] = torch.nan
        cache[:, [pages[slot * width + p // page] * page + p % page for p in range(cached + new)]] = kv
        window = mask.window or cached + new
        for gone in range(cached - window + 1):
            cache[:, pages[slot * width + gone // page] * page + gone % page] = torch.nan
        for row, query in enumerate(queries.double()):
            seen = [*range(mask.skip_first, cached), *(cached + other for other in range(new) if sees(row, other))]
            seen = [key for key in seen if abs(cached + row - key) < window]
            k, v = kv[:, seen].double().repeat_interleave(heads // kv_heads, 2)
            wanted.append((((k * query).sum(-1) / dim**0.5).softmax(0)[..., None] * v).sum(0).flatten())
    order = ints(list(range(len(spans))))
    lengths, starts = ints([cached for cached, _ in spans]).flip(0), ints([0, *accumulate(counts)])
    rows = Rows(order.flip(0), starts, lengths, table.flip(0), PageLayout(page, page), max(counts), uniform)
    cache = cache.to(FP8).view(torch.uint8) if fp8 else cache
    got = function(torch.cat((q, q.new_full((padding, heads, dim), torch.nan))), cache, rows, mask, width * page)
    assert len(got) == len(q) + padding
    return got[: len(q)], torch.stack(wanted)


def causal(row, other):
    return other <= row


@both_forms
@both_dtypes
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(
    ("shape", "rows", "cached", "page"),
    [
        ((8, 2, 128), 16, [300], 16),  # split keys
        ((9, 3, 64), 16, [0, 63, 64, 49], 16),
        ((4, 1, 256), 16, [100], 16),
        ((2, 1, 8), 1, [0, 130], 3),  # plain decoding
        ((4, 1, 24), 33, [70], 32),  # several tiles of rows
    ],
)
def test_blocks(form, dtype, is_causal, shape, rows, cached, page):
    sees, spans = causal if is_causal else lambda row, other: True, [(length, rows) for length in cached]
    assert_near(*attend(form(paged_attention), spans, shape, dtype, sees, Mask(is_causal), True, page), dtype)


@both_forms
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(("window", "cached"), [(3, [0, 40]), (70, [200]), (64, [5, 63, 64, 127, 128, 150, 9, 9, 9])])
def test_windows(form, is_causal, window, cached):
    sees, spans = causal if is_causal else lambda row, other: True, [(length, 8) for length in cached]
    mask = Mask(is_causal, window=window)
    assert_near(*attend(form(paged_attention), spans, (2, 1, 16), torch.float32, sees, mask, True), torch.float32)


@both_forms
def test_the_first_cached_token_can_be_hidden(form):
    spans, mask = [(length, 3) for length in (0, 1, 150)], Mask(skip_first=True)
    assert_near(*attend(form(paged_attention), spans, (2, 1, 16), torch.float32, causal, mask, True), torch.float32)


@both_forms
@both_dtypes
def test_ragged_chunks(form, dtype):
    spans = [(0, 70), (100, 1), (17, 40), (0, 1)]
    assert_near(*attend(form(paged_attention), spans, (4, 2, 16), dtype, causal, Mask(), False), dtype)


@pytest.mark.kernel
@pytest.mark.parametrize("dim", [16, 128, 256])
def test_chunks_that_take_the_large_tiles(monkeypatch, dim):
    monkeypatch.setattr("dflash.ops.kernels.attention.sm_count", lambda device: 1)
    monkeypatch.setattr("dflash.ops.kernels.attention.has_gluon", lambda device: False)
    spans = [(150, 75), (0, 3), (64, 33)]
    assert_near(*attend(kernel(paged_attention), spans, (3, 1, dim), HALF, causal, Mask(), False, padding=9), HALF)


@both_forms
@pytest.mark.parametrize(
    ("spans", "padding"),
    [
        ([(200, 5), (0, 0), (0, 0)], 11),  # split keys
        ([(0, 64), (3, 21), (0, 0), (9, 22), (70, 1), (0, 43), (0, 0)], 41),  # ends on and near the tiles' edges
    ],
)
def test_padded_chunks(form, spans, padding):
    got = attend(form(paged_attention), spans, (3, 1, 16), torch.float32, causal, Mask(), False, padding=padding)
    assert_near(*got, torch.float32)


def random_tree(rows, requests):
    generator = random.Random(rows)
    parents = [0] + [generator.randrange(max(0, row - 5), row) for row in range(1, rows)]

    def sees(row, other):
        return row == other or (row > 0 and sees(parents[row], other))

    bits = [sum(sees(row, other) << other for other in range(rows)) for row in range(rows)]
    return sees, Mask(ancestors=ints([(word + 2**63) % 2**64 - 2**63 for word in bits] * requests))


@both_forms
@pytest.mark.parametrize("rows", [7, 64])
def test_a_row_of_a_tree_sees_its_ancestors_only(form, rows):
    sees, mask = random_tree(rows, 2)
    got, wanted = attend(form(paged_attention), [(5, rows), (90, rows)], (2, 1, 16), torch.float32, sees, mask, True)
    assert_near(got, wanted, torch.float32)


@both_forms
@pytest.mark.parametrize("cached", [[3], [200], [3, 200, 9, 9, 9, 9, 9, 9, 9]])
def test_a_key_of_nan_reaches_the_rows_that_see_it_and_no_other(form, cached):
    spans = [(length, 4) for length in cached]
    got, wanted = attend(form(paged_attention), spans, (2, 1, 16), torch.float32, causal, Mask(), True, poison=2)
    sound = wanted.isfinite().all(1)
    assert sound.tolist() == [True, True, False, False] * len(cached)
    assert got[~sound].isnan().all()
    assert_near(got[sound], wanted[sound], torch.float32)


@both_forms
@both_dtypes
@pytest.mark.parametrize("spans", [[(3, 4), (200, 4)], [(0, 40), (70, 5)]], ids=["blocks", "chunks"])
def test_an_fp8_cache(form, dtype, spans):
    uniform = spans[0][1] == spans[1][1]
    poison = 3 if uniform else None
    got, wanted = attend(form(paged_attention), spans, (2, 1, 16), dtype, causal, Mask(), uniform, 16, poison, fp8=True)
    sound = wanted.isfinite().all(1)
    assert got[~sound].isnan().all()
    assert_near(got[sound], wanted[sound], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [1, 132], ids=["large tiles", "split keys"])
@pytest.mark.parametrize(
    ("shape", "dtype", "page", "fp8"),
    [
        ((9, 3, 64), torch.float16, 16, False),
        *(((8, 2, 128), torch.bfloat16, 16, fp8) for fp8 in (False, True)),
        *(((6, 1, 256), torch.bfloat16, 48, fp8) for fp8 in (False, True)),
    ],
)
class TestHopper:
    """Its kernel copies runs of 16 keys, so the requests end at many places in a run, and in a tile."""

    @pytest.fixture(autouse=True)
    def hopper_only(self, monkeypatch, sms):
        from dflash.ops.kernels import attention

        if not attention.has_gluon(DEVICE):
            pytest.skip("needs an H100 or H200")
        monkeypatch.setattr(attention, "sm_count", lambda device: sms)
        monkeypatch.delattr(attention, "attend")

    @pytest.mark.parametrize("kind", ["causal", "whole block", "tree"])
    def test_blocks(self, shape, dtype, page, fp8, kind):
        spans = [(cached, 24) for cached in (0, 7, 104, 105, 1011)]
        masks = {"causal": (causal, Mask()), "whole block": (lambda row, other: True, Mask(causal=False))}
        sees, mask = masks.get(kind) or random_tree(24, len(spans))
        assert_near(*attend(kernel(paged_attention), spans, shape, dtype, sees, mask, True, page, fp8=fp8), dtype)

    def test_padded_chunks(self, shape, dtype, page, fp8):
        spans = [(0, 150), (900, 1), (0, 0), (121, 40), (0, 1), (0, 0)]
        got = attend(kernel(paged_attention), spans, shape, dtype, causal, Mask(), False, page, padding=9, fp8=fp8)
        assert_near(*got, dtype)

    def test_a_key_of_nan_reaches_only_the_rows_that_see_it(self, shape, dtype, page, fp8):
        spans = [(3, 24), (700, 24)]
        got, wanted = attend(kernel(paged_attention), spans, shape, dtype, causal, Mask(), True, page, 20, fp8=fp8)
        sound = wanted.isfinite().all(1)
        assert sound.tolist() == ([True] * 20 + [False] * 4) * 2
        assert got[~sound].isnan().all()
        assert_near(got[sound], wanted[sound], dtype)
