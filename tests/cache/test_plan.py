import pytest

from dflash import KvCacheConfig, OptionError
from dflash.cache.pages import SCRATCH_PAGE, PageAllocator
from dflash.cache.plan import PoolShape, plan_cache
from dflash.config import EngineOptions

SHAPES = [PoolShape("target", 3, 1, 8, 2), PoolShape("draft", 1, 1, 8, 2)]  # pages of 1,536 and 512 bytes


def plan(max_seq_len=None, spare=10**9, **cache):
    options = EngineOptions(max_batch=4, max_seq_len=max_seq_len, kv_cache=KvCacheConfig(**cache))
    return plan_cache(SHAPES, options, rows=16, position_limit=1024, spare_bytes=spare)


def pages(plan):
    return [pool.pages for pool in plan.pools]


def test_by_default_every_request_fits_with_its_last_block():
    assert pages(plan(160)) == [1 + 4 * 11] * 2
    assert pages(plan(160, avg_seq_len=32)) == [1 + 11 + 3 * 3] * 2


def test_without_a_length_the_memory_sets_it():
    assert plan().max_seq_len == 1024
    assert plan(spare=2048 * 10).max_seq_len == 8 * 16


def test_a_ratio_shares_out_the_bytes():
    assert pages(plan(160, max_bytes=102_400, pool_ratio=[0.5, 0.5], avg_seq_len=1)) == [33, 100]


@pytest.mark.parametrize("ratio", [[], [1.0], [0.5, 0.25, 0.25], [1.0, 0.0], [float("nan"), 0.5], [0.6, 0.6]])
def test_a_wrong_ratio_lists_the_pools(ratio):
    with pytest.raises(OptionError, match=r"pool_ratio.*target, draft"):
        plan(pool_ratio=ratio)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_seq_len": 1025}, "only 1024 positions"),
        ({"max_seq_len": 160, "avg_seq_len": 161}, "avg_seq_len"),
        ({"max_seq_len": 160, "max_bytes": 12 * 2048 - 1}, "at least 24,576"),
    ],
)
def test_sizes_that_cannot_be_met(options, cause):
    with pytest.raises(OptionError, match=cause):
        plan(**options)


def test_a_page_has_one_holder_and_is_never_the_scratch_page():
    allocator = PageAllocator(6)
    first, second = allocator.take(2), allocator.take(2)
    allocator.give_back(first)
    assert sorted([SCRATCH_PAGE, *second, *allocator.take(3)]) == list(range(6))
    with pytest.raises(RuntimeError, match="0 are free"):
        allocator.take(1)
