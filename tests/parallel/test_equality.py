"""Several ranks give one process's tokens and acceptance, and each holds only its part."""

import pytest
import torch

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.config import DEFAULT_TARGET
from dflash.runner.prefill import padded_sizes
from tests.support.oracles import assert_idle, traces
from tests.support.ranks import results
from tests.support.tiny import random_prompts, with_pages

LONG = random_prompts([37], seed=3)[0]
PROMPTS = [LONG, [2], *random_prompts([9], seed=1)]  # of the second, most ranks hold no key
GREEDY = SamplingParams(max_tokens=10)
CROWD = [LONG, *random_prompts([20, 20], seed=2)]
MIXED = [
    SamplingParams(22, temperature=1.5, top_k=4, seed=1, logprobs=3),
    SamplingParams(22, repetition_penalty=1.5, frequency_penalty=0.3),
    SamplingParams(22, temperature=1.0, top_p=0.9, seed=2),
]


def case(pair, tensor=1, context=1, interleave=None, **options):
    return pair, tensor, context, interleave, options


def name_of(case):
    pair, tensor, context, interleave, options = case
    return "-".join(
        filter(None, (pair, f"t{tensor}c{context}", interleave and f"i{interleave}", *map(str, options.values())))
    )


CASES = [
    *(case(pair, tensor=2) for pair in ("dense", "odd", "hybrid", "experts", "hybrid_experts")),
    case("dense", tensor=2, speculation="tree"),
    case("dense", context=2, interleave=2, draft_quantization="fp8"),
    case("second", tensor=2, speculation="tree"),
    case("hybrid", tensor=2, speculation="tree"),
    case("dense", context=2, interleave=1),
    case("dense", context=2, interleave=4),
    case("dense", context=2, interleave=2, draft="lookup", block_size=4),
    case("hybrid", context=2, interleave=2),
    case("dense", context=4, interleave=1),
    case("dense", context=4, interleave=4),
    case("dense", tensor=2, context=2),
    case("dense", tensor=4),  # two ranks for each K/V head, and one with no token of the vocabulary
]


def with_room_for_one(pair, **options):
    """The target's pool holds one request of `max_seq_len`, and the others never run out."""
    plan = pair.engine(**options).core.plan
    pages = [1 + plan.pages_for(pool, plan.max_seq_len) * (1 if pool is plan.target else 8) for pool in plan.pools]
    return pair.engine(**options | {"kv_cache": with_pages(options["kv_cache"], plan, pages)})


def exercise(pair, tensor, context, interleave, options):
    """Three requests padded to four, in storage that starts as NaN; then three that overrun it, with a known prefix."""
    cache = KvCacheConfig(page_size=4, kernel_page_size=2, interleave=interleave)
    sizes = {"max_batch": 4, "max_seq_len": 112, "max_prefill_tokens": 30, "kv_cache": cache}
    if options.get("speculation") == "tree":
        sizes["tree_size"] = 8
    engine = with_room_for_one(pair, tensor_parallel=tensor, context_parallel=context, **sizes | options)
    if tensor * context == 2:  # these pad their prefill passes, as GPUs do
        engine.core.runner.prefill_sizes = padded_sizes(30, 4)
    for cache in engine.core.runner.caches.values():
        cache.pool.fill_(torch.nan)
    greedy = engine.generate(PROMPTS, GREEDY)
    mixed = engine.generate(CROWD, MIXED)
    assert_idle(engine)
    assert engine.stats().preemptions
    assert engine.stats().prefix_hit_tokens
    plan, pool = engine.core.plan, engine.core.runner.step.kv_cache.pool
    return {
        "traces": traces(greedy + mixed),
        "logprobs": [[own.logprob, *own.top.values()] for own in mixed[0].logprobs],
        "weight bytes": sum(weight.nbytes for weight in engine.pair.target.parameters()),
        "token bytes": pool.nbytes / (plan.pools[0].pages * plan.page_size),
    }


def exercise_all(rank, pairs, cases):
    return {name_of(case): exercise(pairs[case[0]], *case[1:]) for case in cases}


@pytest.fixture(scope="module")
def one_process(pairs):
    done = {}

    def run(pair, options):
        key = pair, str(options)
        if key not in done:
            done[key] = exercise(pairs[pair], 1, 1, None, options)
        return done[key]

    return run


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_equal_one_process_and_hold_a_part_each(pairs, one_process, ranks):
    cases = [case for case in CASES if case[1] * case[2] == ranks]
    first, *others = results(ranks, exercise_all, pairs, cases)
    assert others == [first] * (ranks - 1)
    for case in cases:
        (pair, tensor, context, _, options), name = case, name_of(case)
        got, wanted = first[name], one_process(pair, options)
        assert got["traces"] == wanted["traces"], name
        assert max(count for _, emitted in got["traces"] for count in emitted) > 1, name
        torch.testing.assert_close(got["logprobs"], wanted["logprobs"], atol=1e-3, rtol=0)
        if tensor <= 2 and pair not in ("odd", "hybrid_experts"):  # else ranks hold the same key heads
            assert got["weight bytes"] <= 1.1 / tensor * wanted["weight bytes"], name
            assert got["token bytes"] == wanted["token bytes"] / (tensor * context), name


def answer(rank, draft, options):
    chats = [[{"role": "user", "content": text}] for text in ("What is 12 times 12?", "Count to ten.", "Name a fish.")]
    params = [SamplingParams(12), SamplingParams(12), SamplingParams(12, temperature=0.7, seed=1)]
    sizes = {"max_batch": 4, "max_seq_len": 128, "device": "cpu", "speculation": "chain"}
    with Engine(DEFAULT_TARGET, draft=draft, **sizes, **options) as engine:
        weights = sum(weight.nbytes for weight in engine.pair.target.parameters())
        pool = engine.core.plan.pools[0].page_bytes / engine.core.plan.page_size
        return traces(engine.chat(chats, params)), weights, pool


@pytest.mark.hub
def test_the_default_pair():
    draft = "auto"
    wanted, weights, token_bytes = answer(0, draft, {})
    for got, own, _ in results(3, answer, draft, {"tensor_parallel": 3}):
        assert got == wanted
        assert own <= 1.1 / 3 * weights
    for got, _, own in results(2, answer, draft, {"context_parallel": 2}):
        assert got == wanted
        assert own <= 1.1 / 2 * token_bytes
