"""What could differ between ranks is decided once, and what does differ is an error on all of them."""

import asyncio

import pytest
import torch.distributed as dist

from dflash import (
    AsyncEngine,
    CheckpointError,
    DFlashError,
    Engine,
    KvCacheConfig,
    OptionError,
    RankError,
    SamplingParams,
)
from dflash.engine import startup
from dflash.models.target import Target
from tests.support.oracles import plain, solo, traces
from tests.support.ranks import results
from tests.support.scripted import ScriptedPolicy
from tests.support.tiny import random_prompts

PROMPTS = random_prompts([9, 4], seed=5)
GREEDY = SamplingParams(max_tokens=12)


def failure(work):
    try:
        work()
    except DFlashError as error:
        return type(error), str(error)


def unequal_ranks(rank, pair):
    dist.init_process_group("gloo")  # the caller's own
    seen = {}
    engine = pair.engine(policy=ScriptedPolicy([-rank]), context_parallel=2, speculation="auto")
    seen["shapes"], seen["auto"] = engine.core.config.shapes, engine.generate(PROMPTS, GREEDY)
    with pytest.MonkeyPatch.context() as patch:  # only the second rank has too little memory
        patch.setattr(startup, "free_bytes", lambda device: (10**9, 10**5)[rank])
        seen["too large"] = failure(lambda: pair.engine(context_parallel=2, kv_cache=KvCacheConfig(10**6)))

    engine = pair.engine(tensor_parallel=2)
    seen["unseeded"] = engine.generate(PROMPTS[:1] * 2, SamplingParams(20, temperature=5.0))
    seen["streamed"] = [piece.text for piece in engine.stream(PROMPTS[0], GREEDY)]
    seen["shared pair"] = failure(lambda: Engine.from_options(pair.engine().options, engine.pair))

    with pytest.MonkeyPatch.context() as patch:  # far more than rounding
        argmax = Target.argmax
        patch.setattr(Target, "argmax", lambda self, hidden, batch_invariant: argmax(self, hidden * (1, -1)[rank]))
        seen["other bits"] = traces(pair.engine(context_parallel=2).generate(PROMPTS, GREEDY))

    def disagree(call):
        return failure(lambda: call(Engine.from_options(engine.options, engine.pair)))

    seen["disagreements"] = [
        disagree(lambda own: own.generate([PROMPTS[rank]])),
        disagree(lambda own: own.generate(PROMPTS, SamplingParams(temperature=1.0, seed=rank))),
        disagree(lambda own: ([own.add(prompt) for prompt in PROMPTS], own.abort(rank), own.step())),
        disagree(lambda own: (own, engine)[rank].step()),
        disagree(lambda own: own.step() if rank else pair.engine(tensor_parallel=2)),
        failure(lambda: pair.engine(tensor_parallel=2, max_batch=2 + rank)),
    ]
    seen["missing"] = failure(lambda: pair.engine(tensor_parallel=2, draft=(pair.draft, "/no/drafter")[rank]))
    seen["too many"] = failure(lambda: pair.engine(tensor_parallel=2, context_parallel=2))
    seen["afterwards"] = traces(engine.generate(PROMPTS, GREEDY))
    dist.destroy_process_group()
    return seen


def test_ranks_that_differ(pair):
    first, second = results(2, unequal_ranks, pair)
    missing = [seen.pop("missing") for seen in (first, second)]
    disagreements = first.pop("disagreements") + second.pop("disagreements")
    assert first == second
    wanted = solo(pair, PROMPTS, GREEDY)

    assert first["too large"][1].endswith("lower max_bytes")
    assert not any(shape.tree for shape in first["shapes"])
    assert [out.token_ids for out in first["auto"]] == [plain(pair.target, prompt, 12) for prompt in PROMPTS]
    assert set(first["auto"][0].drafted) == {0}
    assert first["unseeded"][0].token_ids != first["unseeded"][1].token_ids
    assert "".join(first["streamed"]) == "".join("abcdef"[token] for token in wanted[0][0])
    assert first["other bits"] == first["afterwards"] == wanted

    for kind, message in disagreements:
        assert (kind, "the ranks disagree" in message) == (RankError, True)
    assert [(kind, "/no/drafter" in message) for kind, message in missing] == [(CheckpointError, True)] * 2
    assert "on rank 1" in missing[0][1]
    assert first["shared pair"][0] is first["too many"][0] is OptionError
    assert "needs 4 ranks" in first["too many"][1]


def serve_from_the_first_rank(rank, pair):
    """Only the first rank makes calls, at times of its own: one is cancelled, one has no seed, and one streams."""

    async def main():
        options = {"draft": pair.draft, "device": "cpu", "speculation": "chain", "tensor_parallel": 2}
        async with AsyncEngine(pair.target, **options) as engine:
            if not engine.is_first_rank:
                with pytest.raises(RankError, match="only the first rank"):
                    await engine.generate(PROMPTS)
                return None
            await asyncio.sleep(0.6)  # idle ranks stay in touch
            dropped = engine.stream(PROMPTS[0], SamplingParams(200))
            await anext(dropped)
            calls = [engine.generate([prompt], GREEDY) for prompt in PROMPTS]
            *done, _ = await asyncio.gather(*calls, engine.generate(PROMPTS, SamplingParams(9, temperature=2.0)))
            await dropped.aclose()
            pieces = [piece async for piece in engine.stream(PROMPTS[1], SamplingParams(150))]
            return traces([out for (out,) in done] + [pieces[-1].completion]), engine.stats().running

    return asyncio.run(main())


def test_an_async_engine_on_two_ranks(pair):
    wanted = solo(pair, [*PROMPTS, PROMPTS[1]], [GREEDY, GREEDY, SamplingParams(150)])
    assert results(2, serve_from_the_first_rank, pair) == [(wanted, 0), None]
