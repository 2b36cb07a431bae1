import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash import KvCacheConfig, OptionError
from dflash.cache.groups import CacheGroup, CacheKind, CacheOwner
from dflash.cache.pages import SCRATCH_PAGE, PageAllocator
from dflash.cache.plan import CachePlanner
from dflash.config import EngineOptions

GROUPS = [  # pages of 1,536 and 512 bytes
    CacheGroup("target", CacheKind.FULL_ATTENTION, CacheOwner.TARGET, 3, "bfloat16", 1, 8),
    CacheGroup("draft", CacheKind.FULL_ATTENTION, CacheOwner.PROPOSER, 1, "bfloat16", 1, 8),
]


def sized(groups, options, positions, spare):
    planner = CachePlanner(groups, options, step_rows=16, step_tokens=16, max_positions=positions)
    return planner.plan(options.kv_cache.max_bytes or min(spare, planner.typical_bytes()))


def plan(max_seq_len=None, spare=10**9, **cache):
    options = EngineOptions(max_batch=4, max_seq_len=max_seq_len, kv_cache=KvCacheConfig(**cache))
    return sized(GROUPS, options, 1024, spare)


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


WINDOW = CacheGroup("draft_window", CacheKind.SLIDING_WINDOW, CacheOwner.PROPOSER, 1, "bfloat16", 1, 8, window=64)
STATES = CacheGroup("recurrent", CacheKind.RECURRENT, CacheOwner.TARGET, 1, "bfloat16", state_bytes=10_000)


def hybrid(spare=10**9, max_seq_len=800, **cache):
    """Pages of 1,536, 512 and 512 bytes, and states of 10,000."""
    options = EngineOptions(
        max_batch=4, max_seq_len=max_seq_len, max_prefill_tokens=128, kv_cache=KvCacheConfig(**cache)
    )
    return sized([*GROUPS, WINDOW, STATES], options, 10**6, spare)


def test_the_default_is_one_prefill_beside_a_batch_that_decodes():
    assert [pool.name for pool in hybrid().pools] == ["target", "draft", "draft_window", "recurrent"]
    assert pages(hybrid(prefix_caching=False)) == [1 + 4 * 51, 1 + 4 * 51, 1 + 15 + 3 * 7, 1 + 4]
    assert pages(hybrid(prefix_caching=False, avg_seq_len=32)) == [1 + 51 + 9, 1 + 51 + 9, 1 + 15 + 9, 1 + 4]
    assert pages(hybrid())[-1] == 1 + 4 + 14


def test_without_a_length_the_states_are_not_crowded_out():
    plan = hybrid(spare=10**7, max_seq_len=None)
    assert pages(plan)[2:] == [37, 19]
    assert plan.max_seq_len > 60_000


@pytest.mark.parametrize(("spare", "context", "states"), [(585_000, 4096, 4), (555_000, 4096, 1), (540_000, 2048, 4)])
def test_context_comes_before_the_batch_and_the_batch_before_snapshots(spare, context, states):
    """4,096 tokens take 532,480 bytes of pages, and one state with the scratch one 20,000."""
    plan = hybrid(spare=spare, max_seq_len=None)
    assert context <= plan.max_seq_len < 2 * context
    assert states <= plan.recurrent.pages - 1 < 2 * states + 2


@given(st.integers(130_000, 10**8), st.sampled_from([None, 1, 100, 800]), st.sampled_from([None, 800]))
def test_any_budget_is_used_and_holds_the_longest_request(budget, average, longest):
    plan = hybrid(max_bytes=budget, avg_seq_len=average, max_seq_len=longest)
    assert budget - 12_560 < plan.bytes <= budget
    assert plan.requests_that_fit(plan.max_seq_len) >= 1
    assert plan.max_seq_len >= (longest or average or 2)


@pytest.mark.parametrize("average", [None, 1, 800])
def test_a_ratio_overrides_the_average_length(average):
    ratio = [0.4, 0.3, 0.1, 0.2]
    plan = hybrid(max_bytes=10**6, pool_ratio=ratio, avg_seq_len=average)
    assert all(0 <= share * 10**6 - pool.bytes < pool.page_bytes for share, pool in zip(ratio, plan.pools, strict=True))


def test_a_ratio_of_the_wrong_length_lists_all_four_pools():
    with pytest.raises(OptionError, match="target, draft, draft_window, recurrent"):
        hybrid(pool_ratio=[0.5, 0.5])
