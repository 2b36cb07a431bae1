"""One run with everything that can go wrong for a proposer's cache, compared with each request's solo run."""

from dataclasses import replace

from dflash import Engine, KvCacheConfig, SamplingParams
from tests.support import tiny
from tests.support.oracles import assert_idle, drain, preempt, trace

PROMPTS = tiny.random_prompts([13, 1, 8], seed=4)
PARAMS = [
    SamplingParams(max_tokens=12),
    SamplingParams(max_tokens=12, temperature=0.7, seed=1),
    SamplingParams(max_tokens=12, stop_token_ids=[1]),
]


def assert_like_solo_runs(pair, **options):
    """Three requests padded to four rows, in chunks, with a preemption; then a prompt that branches at a page's end."""
    cache = KvCacheConfig(page_size=4, kernel_page_size=2)
    engine = pair.engine(max_batch=4, max_prefill_tokens=7, kv_cache=cache, **options)
    ids = [engine.add(prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    pieces = [piece for _ in range(5) for piece in engine.step()] + preempt(engine)
    done = {piece.request_id: piece.completion for piece in pieces if piece.completion} | drain(engine)
    branch = [*PROMPTS[0][:12], (PROMPTS[0][12] + 1) % 6]
    outs = [done[number] for number in ids] + engine.generate([branch], PARAMS[0])
    assert (engine.stats().preemptions, engine.stats().prefix_hit_tokens) == (1, 12)
    assert_idle(engine)

    prompts, params = [*PROMPTS, branch], [*PARAMS, PARAMS[0]]
    alone = replace(engine.options, max_batch=1, max_prefill_tokens=64, kv_cache=KvCacheConfig())
    plainly = Engine.from_options(
        replace(alone, draft=None, lookup=None, max_batch=4), replace(engine.pair, drafter=None)
    )
    assert [out.token_ids for out in outs] == [out.token_ids for out in plainly.generate(prompts, params)]
    for out, prompt, own in zip(outs, prompts, params, strict=True):
        assert trace(out) == trace(Engine.from_options(alone, engine.pair).generate([prompt], own)[0])
    assert max(count for out in outs for count in out.emitted) > 1
