"""`AsyncEngine`: concurrent calls share a batch, and cancelling one frees it."""

import asyncio
import gc
import random
import threading
from contextlib import aclosing

import pytest
import torch

from dflash import AsyncEngine, DFlashError, OptionError, PromptError, SamplingParams
from dflash.models.target import Target
from dflash.models.tokenizer import Tokenizer
from dflash.runner.runner import ModelRunner
from dflash.runner.step import ModelStep
from tests.support.oracles import assert_idle, shared_solo, trace, traces
from tests.support.tiny import random_prompts

PROMPTS, PARAMS = random_prompts([9, 17, 5], seed=6), SamplingParams(max_tokens=20)
PATIENCE = 300


def run(pair, program, **options):
    """Returns what `program(engine)` does. Afterwards the engine must hold nothing."""

    async def main():
        defaults = {"draft": pair.draft, "device": "cpu", "dtype": "float32", "speculation": "chain"}
        async with AsyncEngine(pair.target, **defaults | options) as engine:
            result = await asyncio.wait_for(program(engine), PATIENCE)
            stats = engine.stats()
            assert (stats.running, stats.waiting) == (0, 0)
            assert_idle(engine.engine)
            return result

    return asyncio.run(main())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_200_concurrent_calls_of_which_a_fifth_are_cancelled(pair, monkeypatch, device):
    generator = random.Random(0)
    prompts = random_prompts([generator.randint(1, 40) for _ in range(200)])
    params = [SamplingParams(200 if n % 5 == 0 else 10, temperature=n % 3 / 2, seed=n) for n in range(200)]
    kept = [number for number in range(200) if number % 5]
    alone = pair.engine(max_batch=1)
    wanted = [trace(*alone.generate([prompts[number]], params[number])) for number in kept]
    batches, launch = [], ModelRunner.launch
    monkeypatch.setattr(
        ModelRunner, "launch", lambda s, out, *r: batches.append(len(out.decodes)) or launch(s, out, *r)
    )

    async def call(engine, number):
        if number % 2:
            return (await engine.generate([prompts[number]], params[number]))[0]
        pieces = [piece async for piece in engine.stream(prompts[number], params[number])]
        assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text
        return pieces[-1].completion

    async def program(engine):
        tasks = [asyncio.create_task(call(engine, number)) for number in range(200)]
        for number in range(0, 200, 5):  # while tokenising, queued or running
            await (tasks[number - 1] if number and number % 3 else asyncio.sleep(0))
            tasks[number].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    done = run(pair, program, max_batch=16, device=device)
    assert traces([done[number] for number in kept]) == wanted
    assert sum(isinstance(out, asyncio.CancelledError) for out in done) == 40
    assert sum(batches) > 4 * sum(map(bool, batches))


def test_chat_and_refusals_are_those_of_engine(pair):
    chat = [{"role": "user", "content": "abc"}]

    async def program(engine):
        with pytest.raises(PromptError, match="prompt 1: the prompt is empty"):
            await engine.generate([[1], []])
        with pytest.raises(OptionError, match="for the chat template"):
            await anext(engine.stream("abc", enable_thinking=False))
        return await engine.generate([]), await engine.chat([chat], PARAMS, enable_thinking=False)

    assert run(pair, program) == ([], pair.engine().chat([chat], PARAMS, enable_thinking=False))
    with pytest.raises(OptionError, match="did you mean 'max_batch'"):
        AsyncEngine(pair.target, max_batch_size=2)


def test_tokenising_holds_up_neither_the_event_loop_nor_the_batch(pair, monkeypatch):
    encode, release = Tokenizer.encode, threading.Event()

    def slowly(self, text, *rest):
        assert text != "fff" or release.wait(PATIENCE)
        return encode(self, text, *rest)

    monkeypatch.setattr(Tokenizer, "encode", slowly)

    async def program(engine):
        slow = asyncio.create_task(engine.generate(["fff"], PARAMS))
        await asyncio.sleep(0)
        await engine.generate(["abc"], PARAMS)
        assert not slow.done()
        release.set()
        return await slow

    assert traces(run(pair, program)) == shared_solo(pair, ["fff"], PARAMS)


@pytest.mark.parametrize("ending", ["closed", "dropped", "read on"])
def test_a_stream_that_is_left_gives_up_its_slot(pair, ending):
    long = SamplingParams(max_tokens=230)

    async def program(engine):
        stream = engine.stream(PROMPTS[0], long)
        pieces = [await anext(stream)]
        other = await engine.generate(PROMPTS[1:2], PARAMS)
        assert engine.stats().waiting == 1
        if ending == "read on":
            other += [[piece async for piece in stream][-1].completion]
        elif ending == "closed":
            async with aclosing(stream):
                pass
        else:
            del stream, pieces
            gc.collect()
            while engine.stats().waiting:
                await asyncio.sleep(0.01)
        return traces(other)

    got = run(pair, program, max_batch=1)
    assert got == shared_solo(pair, PROMPTS[1::-1], [PARAMS, long])[: 1 + (ending == "read on")]


def test_a_step_that_raises_fails_only_its_batch(pair, monkeypatch):
    errors, prefill = [torch.OutOfMemoryError(), ZeroDivisionError()], ModelStep.prefill
    wanted = shared_solo(pair, PROMPTS, PARAMS)

    def failing(*arguments):
        if errors:
            raise errors.pop(0)
        return prefill(*arguments)

    async def program(engine):
        monkeypatch.setattr(ModelStep, "prefill", failing)
        assert (await engine.generate(PROMPTS[:1]))[0].finish_reason == "error"
        with pytest.raises(ZeroDivisionError):
            await engine.generate(PROMPTS[:1])
        return await engine.generate(PROMPTS, PARAMS)

    assert traces(run(pair, program)) == wanted


@pytest.mark.parametrize("cause", ["closed", "has died"])
def test_calls_that_wait_and_later_ones_are_told_when_it_stops(pair, monkeypatch, cause):
    async def main():
        engine = AsyncEngine.from_engine(pair.engine(max_batch=1))
        stream = engine.stream(PROMPTS[0], SamplingParams(200))
        await anext(stream)
        waiting = asyncio.create_task(engine.generate(PROMPTS * 100, SamplingParams(200)))
        if cause == "closed":
            await asyncio.to_thread(engine.close)
        else:
            monkeypatch.setattr(Target, "forward", lambda *_: 1 / 0)
            monkeypatch.setattr(ModelRunner, "check_device", lambda self: 1 / 0)

        async def read_on():
            return [piece async for piece in stream]

        for call in (waiting, read_on(), engine.generate(PROMPTS)):
            with pytest.raises(DFlashError, match=cause):
                await asyncio.wait_for(call, PATIENCE)
        assert cause in engine.stopped
        if cause == "closed":
            assert_idle(engine.engine)

    asyncio.run(main())


def test_a_listener_that_raises_keeps_no_other_from_its_pieces(pair, caplog):
    async def program(engine):
        ends = asyncio.Queue()
        requests = engine.inputs.from_prompts(PROMPTS, SamplingParams(1))
        engine.submit(requests, [lambda piece: (ends.put_nowait(piece), 1 / 0)] * 3)
        return [(await ends.get()).completion.finish_reason for _ in requests]

    assert run(pair, program) == ["length"] * 3
    assert "a listener raised" in caplog.text


def test_the_callers_torch_modes_change_nothing(pair):
    with torch.inference_mode():
        assert traces(run(pair, lambda engine: engine.generate(PROMPTS, PARAMS))) == shared_solo(pair, PROMPTS, PARAMS)
    params = SamplingParams(5, logprobs=0)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = pair.engine().generate(PROMPTS, params)
    assert under_autocast == pair.engine().generate(PROMPTS, params)


def test_an_engine_that_is_dropped_ends_its_thread(pair):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name == "dflash-engine"]

    gc.collect()
    before = threads()
    engine = AsyncEngine.from_engine(pair.engine())
    assert [asyncio.run(engine.generate(PROMPTS[:1], PARAMS))[0].finish_reason for _ in range(2)] == ["length"] * 2
    del engine
    gc.collect()
    assert threads() == before
