"""One `Engine` under several threads, and under the garbage collector."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from dflash import DFlashError, SamplingParams
from dflash.models.target import Target
from tests.support.lines import at_each_line
from tests.support.oracles import assert_idle, drain, shared_solo, trace, traces
from tests.support.tiny import random_prompts

PROMPTS, PARAMS = random_prompts([9, 17, 5, 30, 12, 3], seed=6), SamplingParams(max_tokens=40)
PATIENCE = 120
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def in_every_pass(monkeypatch, action):
    forward = Target.forward

    def watched(self, tokens, *rest):
        action(tokens)
        return forward(self, tokens, *rest)

    monkeypatch.setattr(Target, "forward", watched)


@DEVICES
def test_six_threads_get_their_own_answers_from_shared_batches(pair, monkeypatch, device):
    wanted, engine, rows = shared_solo(pair, PROMPTS, PARAMS), pair.engine(device=device), []
    in_every_pass(monkeypatch, lambda tokens: rows.append(len(tokens)))

    async def main():
        calls = [asyncio.to_thread(engine.generate, [prompt], PARAMS) for prompt in PROMPTS]
        return await asyncio.wait_for(asyncio.gather(*calls), PATIENCE)

    assert traces([out for (out,) in asyncio.run(main())]) == wanted
    assert len(rows) < sum(len(emitted) for _, emitted in wanted)
    assert_idle(engine)


def test_threads_that_stream_step_and_ask_for_stats(pair):
    wanted, engine = shared_solo(pair, PROMPTS, PARAMS), pair.engine(max_batch=3)

    def stream(prompt):
        *_, last = pieces = list(engine.stream(prompt, PARAMS))
        assert "".join(piece.text for piece in pieces) == last.completion.text
        return last.completion

    def step(prompt):
        number = engine.add(prompt, PARAMS)
        return drain(engine)[number]

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        calls = [threads.submit(stream if number else step, prompt) for number, prompt in enumerate(PROMPTS)]
        while not all(call.done() for call in calls):
            engine.check_invariants()
        assert traces([call.result() for call in calls]) == wanted
    assert_idle(engine)


def test_closing_tells_the_threads_that_wait(pair, monkeypatch):
    engine, running = pair.engine(), threading.Event()
    in_every_pass(monkeypatch, lambda tokens: running.set())
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(engine.generate, PROMPTS * 50, SamplingParams(200)) for _ in range(2)]
        assert running.wait(PATIENCE)
        engine.close()
        for call in calls:
            with pytest.raises(DFlashError, match="closed"):
                call.result(PATIENCE)


def test_a_stream_that_is_collected_in_the_middle_of_a_step_harms_nobody(pair):
    """The collector finds a running stream at each line of the host's step in turn."""
    (wanted,), engine = shared_solo(pair, PROMPTS[1:2], PARAMS), pair.engine()
    tried, garbage, done = set(), [], []

    def collect_once(frame):
        place = frame.f_code, frame.f_lineno
        if garbage and place not in tried:
            tried.add(place)
            stream = garbage.pop()
            gc.collect(0)
            assert stream() is None

    gc.disable()  # so that each cycle stays in the youngest generation, which is quick to collect
    try:
        while not garbage:
            if not engine.busy:
                engine.add(PROMPTS[1], PARAMS)
            cycle = [engine.stream(PROMPTS[5], SamplingParams(200))]
            cycle.append(cycle)
            next(cycle[0])
            garbage.append(weakref.ref(cycle[0]))
            del cycle
            with at_each_line(collect_once, ("dflash.engine.", "dflash.scheduler.", "dflash.runner.runner")):
                done += [piece.completion for piece in engine.step() if piece.completion]
        gc.collect(0)
    finally:
        gc.enable()
    done += drain(engine).values()
    assert traces(done) == [wanted] * len(done)
    assert len(tried) > 150
    assert_idle(engine)


@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_stream_that_nobody_reads_stops_and_can_go_on(pair, max_batch):
    long = SamplingParams(max_tokens=230)
    wanted, engine = shared_solo(pair, PROMPTS[:2], long), pair.engine(max_batch=max_batch)
    stream = engine.stream(PROMPTS[0], long)
    next(stream)
    assert traces(engine.generate(PROMPTS[1:2], long)) == wanted[1:]  # with one slot, it has to take the stream's
    for _ in range(200):
        engine.step()
    assert next(stream).completion is None
    assert trace([*stream][-1].completion) == wanted[0]
    assert_idle(engine)


def test_a_signal_handler_that_asks_for_stats_while_its_thread_waits_its_turn(pair, monkeypatch):
    engine, stepping, asked = pair.engine(), threading.Event(), threading.Event()
    in_every_pass(monkeypatch, lambda tokens: (stepping.set(), asked.wait(PATIENCE)))

    def handler(frame):
        if engine.core.turns.is_mine and not asked.is_set():
            engine.stats()
            asked.set()

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(engine.generate, PROMPTS[:1], PARAMS)
        assert stepping.wait(PATIENCE)
        with at_each_line(handler, "dflash.engine.turns"):
            engine.check_invariants()
        assert traces(other.result(PATIENCE)) == shared_solo(pair, PROMPTS[:1], PARAMS)


def test_calls_from_inside_a_step_as_a_signal_handler_makes_them(pair, monkeypatch):
    wanted, engine, passes, running = shared_solo(pair, PROMPTS[:1], PARAMS), pair.engine(), iter(range(1000)), []
    kept, victim = engine.add(PROMPTS[0], PARAMS), engine.add(PROMPTS[1], PARAMS)

    def handler(tokens):
        if next(passes) == 3:
            engine.abort(victim)
            running.append(engine.stats().running)
            with pytest.raises(DFlashError, match="inside one of its own calls"):
                engine.step()

    in_every_pass(monkeypatch, handler)
    done = drain(engine)
    assert (traces([done[kept]]), done[victim].finish_reason, running) == (wanted, "abort", [2])
