import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from dflash.ops.address import PageLayout, Rows, map_addresses, move_rows
from tests.support.kernels import DEVICE, both_forms, ints, kernel, noise, torch_form

UNTOUCHED = -7


def mapped(function, layout, requests, size=None):
    """A request is (pages, cached tokens, new rows). Its slot is not its place in the batch."""
    slots = list(range(len(requests), 0, -1))
    table = torch.zeros(len(requests) + 1, max(len(r[0]) for r in requests) * layout.parts, dtype=torch.int32)
    lengths = [0] * len(table)
    for slot, (pages, cached, _) in zip(slots, requests, strict=True):
        table[slot, : len(pages) * layout.parts] = layout.kernel_pages(torch.tensor(pages)).flatten()
        lengths[slot] = cached
    counts = [count for _, _, count in requests]
    rows = Rows(
        ints(slots), ints([0, *accumulate(counts)]), ints(lengths), table.to(DEVICE), layout, max(counts), False
    )
    addresses, positions = (ints([UNTOUCHED] * (size or sum(counts))) for _ in range(2))
    function(addresses, positions, rows)
    return addresses.tolist(), positions.tolist()


def dealt(layout, requests, size):
    """The reference computes no address: it deals tokens out to the ranks, and each rank fills its pages in turn."""
    out = []
    for pages, cached, count in requests:
        places = (page * layout.page_size + offset for page in pages for offset in range(layout.page_size))
        addresses, turn = [], 0
        while len(addresses) < cached + count:
            addresses += [next(places) if turn == layout.rank else -1 for _ in range(layout.interleave)]
            turn = 0 if turn == layout.world - 1 else turn + 1
        out += addresses[cached : cached + count]
    return out + [-1] * (size - len(out))


def scattered(layout, spans, seed=0):
    """Requests for (cached, new) spans, on shuffled pages."""
    free = random.Random(seed).sample(range(1, 2000), 1999)
    covered = layout.page_size * layout.world
    return [([free.pop() for _ in range((cached + new) // covered + 1)], cached, new) for cached, new in spans]


BY_HAND = [
    (PageLayout(16, 16), [([5, 2], 14, 4)], [94, 95, 32, 33]),
    (PageLayout(16, 16), [([5, 2], 0, 1), ([9, 1, 7], 31, 2)], [80, 31, 112]),
    (PageLayout(32, 16), [([5, 2], 15, 3)], [175, 176, 177]),
    (PageLayout(32, 16), [([5, 2], 31, 2)], [191, 64]),
    (PageLayout(64, 16), [([3, 1], 47, 2), ([2, 4], 63, 2)], [239, 240, 191, 256]),
    (PageLayout(16, 16, world=2, rank=1), [([5, 2], 31, 3)], [95, -1, 32]),
    (PageLayout(16, 16, world=2, rank=0), [([5, 2], 30, 4)], [95, -1, 32, -1]),
    (PageLayout(16, 16, world=2, rank=1, interleave=4), [([5, 2], 3, 10)], [-1, 80, 81, 82, 83, -1, -1, -1, -1, 84]),
    (PageLayout(16, 16, world=4, rank=3, interleave=4), [([5, 2], 62, 3), ([7, 4], 75, 2)], [94, 95, -1, -1, 64]),
]


@both_forms
@pytest.mark.parametrize(("layout", "requests", "addresses"), BY_HAND)
def test_cases_computed_by_hand(form, layout, requests, addresses):
    assert mapped(form(map_addresses), layout, requests)[0] == addresses
    assert dealt(layout, requests, len(addresses)) == addresses


def test_a_page_is_a_run_of_kernel_pages():
    assert PageLayout(32, 16).kernel_pages(torch.tensor([5, 2])).tolist() == [[10, 11], [4, 5]]
    assert PageLayout(64, 16).kernel_pages(torch.tensor([3])).tolist() == [[12, 13, 14, 15]]


SPANS = [(0, 1), (15, 2), (16, 16), (37, 1030), (63, 1), (0, 65)]  # 1,030 rows cross the kernel's tile


@both_forms
@pytest.mark.parametrize(("page", "kernel_page"), [(16, 16), (32, 16), (64, 16)])
@pytest.mark.parametrize(("world", "interleave"), [(1, 1), (2, 1), (2, 4), (4, 1), (4, 4)])
def test_each_token_has_one_owner_and_the_reference_address(form, page, kernel_page, world, interleave):
    layout = PageLayout(page, kernel_page, world, interleave=interleave)
    requests, tokens = scattered(layout, SPANS), sum(new for _, new in SPANS)
    size = tokens + 1100  # the padded tail crosses a tile too
    by_rank = []
    for rank in range(world):
        addresses, positions = mapped(form(map_addresses), replace(layout, rank=rank), requests, size)
        assert addresses == dealt(replace(layout, rank=rank), requests, size)
        assert positions == [cached + i for cached, new in SPANS for i in range(new)] + [0] * 1100
        by_rank.append(addresses)
    assert [sum(address >= 0 for address in row) for row in zip(*by_rank, strict=True)] == [1] * tokens + [0] * 1100


@both_forms
def test_without_mapping_the_buffer_is_untouched(form):
    addresses, positions = mapped(form(map_addresses), PageLayout(16, 16, mapped=False), [([5, 2], 14, 4)], 6)
    assert addresses == [UNTOUCHED] * 6
    assert positions == [14, 15, 16, 17, 0, 0]


OFF_BY_ONE = {
    "position": lambda rows: replace(rows, lengths=rows.lengths + 1),
    "page": lambda rows: replace(rows, table=rows.table.roll(1, 1)),
    "last row": lambda rows: replace(rows, starts=rows.starts.clamp(max=rows.starts[-1] - 1)),
    "rank": lambda rows: replace(rows, layout=replace(rows.layout, rank=rows.layout.rank + 1)),
}


@both_forms
@pytest.mark.parametrize("fault", OFF_BY_ONE)
def test_a_planted_off_by_one_is_seen(form, fault):
    def faulty(addresses, positions, rows):
        form(map_addresses)(addresses, positions, OFF_BY_ONE[fault](rows))

    layout = PageLayout(32, 16, world=2, interleave=4)
    requests = scattered(layout, SPANS)
    assert mapped(faulty, layout, requests, 1200)[0] != dealt(layout, requests, 1200)
    assert any(mapped(faulty, own, case)[0] != addresses for own, case, addresses in BY_HAND)


@pytest.mark.parametrize("sizes", [(32, 12), (16, 16, 2, 0, 3)])
def test_sizes_must_divide_the_page(sizes):
    with pytest.raises(ValueError, match="must divide"):
        PageLayout(*sizes)


@pytest.mark.kernel
def test_moving_rows():
    pool = noise(2, 2, 24, 3, 100)
    addresses = ints([[9, 10, 11, 4, 5, 6], [20, 21, 22, 23, 12, 13]])
    path = ints([[0, 2, 3, 5, 4], [0, 1, 2, 3, 4]])
    wanted = pool.clone()
    wanted[:, :, [10, 11, 4]] = pool[:, :, [11, 4, 6]]
    for form in (torch_form, kernel):
        moved = pool.clone()
        form(move_rows)(moved, addresses, path)
        assert torch.equal(moved, wanted)
