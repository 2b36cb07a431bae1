"""Chunked prefill, the queue, cancelling and preemption change nobody's answer and nobody's acceptance."""

import pytest

from dflash import DFlashError, KvCacheConfig, SamplingParams
from dflash.cache.slots import SlotTable
from dflash.runner.graphs import bucket_for
from dflash.runner.step import ModelStep
from dflash.speculation.dflash import DFlashProposer
from tests.support.oracles import assert_idle, drain, shared_solo, trace, traces
from tests.support.tiny import random_prompts

PARAMS = SamplingParams(max_tokens=30)
PROMPTS = random_prompts([23, 23, 8, 15, 4, 30, 11, 19, 2, 26], seed=3)


@pytest.fixture(scope="module")
def alone(pair):
    return shared_solo(pair, PROMPTS, PARAMS)


@pytest.mark.parametrize("chunk", [1, 5, 22, 23, 64])
def test_every_chunk_of_a_prompt_reaches_the_drafter(pair, alone, monkeypatch, chunk):
    sizes, prefill = [], ModelStep.prefill
    monkeypatch.setattr(
        ModelStep, "prefill", lambda self, b, *rest: sizes.append(b.total_rows) or prefill(self, b, *rest)
    )
    assert traces(pair.engine(max_prefill_tokens=chunk).generate(PROMPTS[:3], PARAMS)) == alone[:3]
    assert (max(sizes), sum(sizes)) == (min(chunk, 54), 54)


@pytest.mark.parametrize("beside_a_stream", [False, True])
def test_chunks_shrink_along_a_prompt_only_beside_requests_that_decode(byte_pair, monkeypatch, beside_a_stream):
    (prompt,), params = random_prompts([1000], 256), SamplingParams(max_tokens=4, ignore_eos=True)
    wanted, engine = shared_solo(byte_pair, [prompt], params), byte_pair.engine(max_prefill_tokens=384)
    if beside_a_stream:
        engine.add([1], SamplingParams(max_tokens=50, ignore_eos=True))
        engine.step()
    sizes, prefill = [], ModelStep.prefill
    monkeypatch.setattr(ModelStep, "prefill", lambda s, b, *rest: sizes.append(b.total_rows) or prefill(s, b, *rest))
    assert traces(engine.generate([prompt], params)) == wanted
    assert sizes == ([384, 128, 128, 128, 128, 104] if beside_a_stream else [384, 384, 232])


def test_a_drafter_that_misses_the_first_chunk_is_seen(pair, alone, monkeypatch):
    observe = DFlashProposer.observe

    def forgetful(self, batch, tokens, features, counts):
        observe(self, batch, tokens, features * (self.contexts["draft"].ctx_len[batch.slots[0]] > 0), counts)

    monkeypatch.setattr(DFlashProposer, "observe", forgetful)
    (out,) = pair.engine(max_prefill_tokens=22).generate(PROMPTS[:1], PARAMS)
    assert out.token_ids == alone[0][0]
    assert out.emitted != alone[0][1]


def test_requests_join_a_running_batch(pair, alone):
    engine, done = pair.engine(max_batch=3, max_prefill_tokens=10), {}
    for prompt in PROMPTS:
        engine.add(prompt, PARAMS)
        done |= {piece.request_id: piece.completion for _ in range(3) for piece in engine.step() if piece.completion}
        assert engine.stats().running <= 3
    assert engine.stats().waiting > 0
    done |= drain(engine)
    assert [trace(done[number]) for number in range(10)] == alone
    assert engine.step() == []
    assert_idle(engine)


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4, 8])  # queued, between chunks, with the first token in flight, later
def test_abort_frees_everything_and_spares_the_others(pair, alone, steps):
    engine = pair.engine(max_batch=2, max_prefill_tokens=8)
    victim, other, heir = (engine.add(prompt, PARAMS) for prompt in PROMPTS[:3])
    seen = [token for _ in range(steps) for p in engine.step() if p.request_id == victim for token in p.token_ids]
    engine.abort(victim)
    engine.abort(victim)
    done = drain(engine)
    engine.abort(victim)
    assert (done[victim].finish_reason, done[victim].token_ids) == ("abort", seen)
    assert seen == alone[0][0][: len(seen)]
    assert [trace(done[other]), trace(done[heir])] == alone[1:3]
    assert_idle(engine)


@pytest.mark.parametrize("request_id", [1, -1, None, "0", False])
def test_an_unknown_id_is_refused(pair, alone, request_id):
    engine = pair.engine()
    number = engine.add(PROMPTS[0], PARAMS)
    with pytest.raises(DFlashError, match="no request"):
        engine.abort(request_id)
    assert trace(drain(engine)[number]) == alone[0]


@pytest.mark.parametrize("pieces", [0, 1, 3])
def test_dropping_a_stream_cancels_it(pair, alone, pieces):
    engine = pair.engine(max_batch=1)
    stream = engine.stream(PROMPTS[0], PARAMS)
    for _ in range(pieces):
        next(stream)
    del stream
    assert_idle(engine)
    assert traces(engine.generate(PROMPTS[1:2], PARAMS)) == alone[1:2]


def test_streams_generate_and_add_share_one_engine(pair, alone):
    engine = pair.engine()
    added, stream = engine.add(PROMPTS[0], PARAMS), engine.stream(PROMPTS[1], PARAMS)
    pieces = [next(stream)]
    assert traces(engine.generate(PROMPTS[2:4], PARAMS)) == alone[2:4]
    pieces += stream
    assert [trace(drain(engine)[added]), trace(pieces[-1].completion)] == alone[:2]
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text


def test_two_engines_take_turns(pair, alone):
    first, second = (pair.engine().stream(prompt, PARAMS) for prompt in PROMPTS[:2])
    next(first), next(second), next(first)
    assert [trace([*stream][-1].completion) for stream in (first, second)] == alone[:2]


def test_a_closed_engine_says_so(pair):
    with pair.engine() as engine:
        stream = engine.stream([1])
        next(stream)
    for use in (engine.step, engine.stats, lambda: engine.generate([[1]]), lambda: list(stream)):
        with pytest.raises(DFlashError, match="closed"):
            use()


def cramped(pair, tokens):
    token_bytes = 4 * 2 * 2 * (3 * 16 + 2 * 8)
    return pair.engine(max_seq_len=60, kv_cache=KvCacheConfig(max_bytes=tokens * token_bytes, page_size=4))


@pytest.mark.parametrize("tokens", [68, 120])
def test_a_full_cache_preempts_and_resumes(pair, alone, tokens):
    engine = cramped(pair, tokens)
    assert traces(engine.generate(PROMPTS, PARAMS)) == alone
    assert engine.stats().preemptions > 0
    assert_idle(engine)


@pytest.mark.parametrize("at", range(1, 9))
def test_an_interrupt_in_any_pass_loses_nothing(pair, monkeypatch, at):
    params = SamplingParams(max_tokens=12, temperature=1.0, seed=3)
    wanted, commit, calls = shared_solo(pair, PROMPTS[:3], params), SlotTable.advance, iter(range(1, 1000))

    def interrupted(*arguments):
        commit(*arguments)
        if next(calls) == at:
            raise KeyboardInterrupt

    monkeypatch.setattr(SlotTable, "advance", interrupted)
    engine = pair.engine(max_prefill_tokens=16)
    numbers = [engine.add(prompt, params) for prompt in PROMPTS[:3]]
    with pytest.raises(KeyboardInterrupt):
        drain(engine)
    done = drain(engine)
    assert [trace(done[number]) for number in numbers] == wanted
    assert_idle(engine)


def test_buckets():
    assert [bucket_for(n, 33) for n in (1, 2, 3, 5, 9, 13, 17, 25, 33)] == [1, 2, 4, 8, 12, 16, 24, 32, 33]
    assert bucket_for(3, 3) == 3
