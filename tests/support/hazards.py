"""One run with everything that can go wrong for a proposer's cache, compared with each request's solo run."""

from dflash import KvCacheConfig, SamplingParams
from tests.support import tiny
from tests.support.oracles import assert_idle, drain, preempt, solo, trace

PROMPTS = tiny.random_prompts([13, 1, 8], seed=4)
PARAMS = [
    SamplingParams(max_tokens=16),
    SamplingParams(max_tokens=16, temperature=0.7, seed=1),
    SamplingParams(max_tokens=16, stop_token_ids=[1]),
]


def assert_like_solo_runs(pair, **options):
    """Three requests padded to four rows, in chunks, with a preemption; then a prompt that branches at a page's end."""
    cache = KvCacheConfig(page_size=4, kernel_page_size=2)
    engine = pair.engine(max_batch=4, max_prefill_tokens=7, kv_cache=cache, **options)
    ids = [engine.add(prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    pieces = [piece for _ in range(6) for piece in engine.step()] + preempt(engine)
    done = {piece.request_id: piece.completion for piece in pieces if piece.completion} | drain(engine)
    branch = [*PROMPTS[0][:12], (PROMPTS[0][12] + 1) % 6]
    outs = [done[number] for number in ids] + engine.generate([branch], PARAMS[0])
    assert (engine.stats().preemptions, engine.stats().prefix_hit_tokens) == (1, 12)
    assert_idle(engine)

    prompts, params = [*PROMPTS, branch], [*PARAMS, PARAMS[0]]
    wanted = pair.engine(draft=None).generate(prompts, params)
    assert [out.token_ids for out in outs] == [out.token_ids for out in wanted]
    assert [trace(out) for out in outs] == solo(pair, prompts, params, **options)
    assert max(count for out in outs for count in out.emitted) > 1
