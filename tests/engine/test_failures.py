"""An interrupt loses nothing, and a pass that raises fails only its own requests."""

from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch

from dflash import DFlashError, Engine, SamplingParams
from dflash.cache.paged import PagedCache
from dflash.eval import evaluate
from dflash.models.target import Target
from tests.support.lines import at_each_line
from tests.support.oracles import assert_idle, drain, shared_solo, trace, traces
from tests.support.tiny import random_prompts

PROMPTS, PARAMS = random_prompts([9, 21, 5], seed=6), SamplingParams(max_tokens=20)
HOST = "dflash.engine.", "dflash.scheduler.", "dflash.cache.pages"


def test_an_interrupt_at_any_line_of_the_host_loses_nothing(pair):
    """Each line is interrupted where it first runs in a later step, in which one request ends at its stop."""
    engine = pair.engine(max_batch=2)
    (text,) = (out.text for out in engine.generate(PROMPTS[:1], SamplingParams(8)))
    params = [SamplingParams(8, stop=text[3:6], logprobs=0), SamplingParams(3), SamplingParams(2)]
    wanted = engine.generate(PROMPTS, params)
    tried, interrupts = set(), 0

    def interrupt_once(frame):
        place = frame.f_code, frame.f_lineno
        if armed and frame.f_code is not Engine.step.__code__ and place not in tried:
            tried.add(place)
            armed.clear()
            raise KeyboardInterrupt

    armed = []
    for first_step in (3, 2, 1, 0):
        while not armed:
            numbers = [engine.add(prompt, own) for prompt, own in zip(PROMPTS, params, strict=True)]
            pieces = defaultdict(list)
            for step in range(60):
                armed += [True] * (step == first_step)
                try:
                    with at_each_line(interrupt_once, HOST) if armed else nullcontext():
                        news = engine.step()
                except KeyboardInterrupt:
                    interrupts += 1
                    continue
                for piece in news:
                    pieces[piece.request_id].append(piece)
                if not engine.busy:
                    break
            for number, own in zip(numbers, wanted, strict=True):
                *_, out = (piece.completion for piece in pieces[number])
                assert (trace(out), out.text, len(out.logprobs or ())) == (
                    trace(own),
                    own.text,
                    len(own.logprobs or ()),
                )
                assert [token for piece in pieces[number] for token in piece.token_ids] == own.token_ids
                assert "".join(piece.text for piece in pieces[number]) == own.text
            assert_idle(engine)
        armed.clear()
    assert interrupts > 250


def failing(monkeypatch, error, when):
    forward = Target.forward

    def fail(self, tokens, positions, view, *rest):
        result = forward(self, tokens, positions, view, *rest)
        if when(view.rows):
            raise error
        return result

    monkeypatch.setattr(Target, "forward", fail)


def test_a_prefill_that_runs_out_of_memory_spares_the_running_requests(any_pair, monkeypatch, caplog):
    wanted, engine = shared_solo(any_pair, PROMPTS, PARAMS), any_pair.engine()
    running = engine.add(PROMPTS[0], PARAMS)
    engine.step()
    with monkeypatch.context() as patch:
        failing(patch, torch.OutOfMemoryError("none left"), lambda rows: not rows.uniform)
        (failed,) = engine.generate(PROMPTS[1:2], PARAMS)
        assert trace(drain(engine)[running]) == wanted[0]
    assert (failed.finish_reason, failed.token_ids, "out of memory" in failed.error) == ("error", [], True)
    assert "out of memory" in caplog.text
    assert traces(engine.generate(PROMPTS[1:], PARAMS)) == wanted[1:]  # the failed prefill left no pages in the cache
    assert_idle(engine)


def test_a_step_that_runs_out_of_memory_fails_its_batch_and_keeps_their_tokens(any_pair, monkeypatch):
    wanted, engine, steps = shared_solo(any_pair, PROMPTS, PARAMS), any_pair.engine(max_batch=2), iter(range(1000))
    failing(monkeypatch, torch.OutOfMemoryError("none left"), lambda rows: rows.uniform and next(steps) == 2)
    *failed, queued = engine.generate(PROMPTS, PARAMS)
    for out, (tokens, emitted) in zip(failed, wanted, strict=False):
        assert (out.finish_reason, trace(out)) == ("error", (tokens[: len(out.token_ids)], emitted[:2]))
    assert trace(queued) == wanted[2]
    assert_idle(engine)


@pytest.mark.parametrize("where", ["in a pass", "between passes"])
def test_any_other_exception_reaches_the_caller_and_loses_nothing(pair, monkeypatch, where):
    """It may be a signal handler's, such as a timeout."""
    wanted, engine = shared_solo(pair, PROMPTS, PARAMS), pair.engine()
    with monkeypatch.context() as patch:
        if where == "in a pass":
            failing(patch, ZeroDivisionError(), lambda rows: rows.uniform)
        else:
            patch.setattr(PagedCache, "assign", lambda *_: 1 / 0)
        number = engine.add(PROMPTS[0], PARAMS)
        for call in (lambda: drain(engine), lambda: engine.generate(PROMPTS), lambda: [*engine.stream(PROMPTS[0])]):
            with pytest.raises(ZeroDivisionError):
                call()
    assert trace(drain(engine)[number]) == wanted[0]
    assert traces(engine.generate(PROMPTS, PARAMS)) == wanted
    assert_idle(engine)


def test_eval_does_not_take_running_out_of_memory_for_a_result(pair, monkeypatch):
    failing(monkeypatch, torch.OutOfMemoryError("none left"), lambda rows: rows.uniform)
    with pytest.raises(DFlashError, match="out of memory"):
        evaluate(pair.engine(), ["abc"], PARAMS)


@pytest.mark.gpu
def test_running_out_of_memory_inside_a_capture(pair, monkeypatch):
    wanted, engine = shared_solo(pair, PROMPTS, PARAMS), pair.engine(device="cuda")
    with monkeypatch.context() as patch:

        def too_much(rows):
            return torch.cuda.is_current_stream_capturing() and torch.empty(2**42, device="cuda")

        failing(patch, AssertionError(), too_much)
        assert [out.finish_reason for out in engine.generate(PROMPTS, PARAMS)] == ["error"] * 3
    assert traces(engine.generate(PROMPTS, PARAMS)) == wanted


def test_warming_up_counts_no_prefix_hits(pair, monkeypatch):
    """Only a GPU warms up, so the engine is told that it has one."""

    class OnAGpu:
        device = torch.device("cuda")

        def __getattr__(self, name):
            return getattr(loaded, name)

    engine = pair.engine(max_batch=2)
    loaded, passes = engine.pair, []
    monkeypatch.setattr(Engine, "pair", OnAGpu())
    failing(monkeypatch, None, when=passes.append)
    engine.warm_up()
    assert sum(not rows.uniform for rows in passes) == 4
    engine.generate([[0] * 40], SamplingParams(1))
    assert engine.stats().prefix_hit_tokens == 0


@pytest.mark.gpu
def test_warming_up_is_no_use_of_the_prefix_cache(hybrid_pair):
    engine = hybrid_pair.engine(device="cuda", max_batch=2, max_prefill_tokens=32)
    engine.warm_up(params=SamplingParams(presence_penalty=1.0))
    captured = set(engine.core.runner.graphs.captured)
    engine.generate([[0] * 40], SamplingParams(8, presence_penalty=0.5))
    assert (engine.stats().prefix_hit_tokens, set(engine.core.runner.graphs.captured)) == (0, captured)
