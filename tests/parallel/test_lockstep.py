"""What could differ between ranks is decided once, and what does differ is an error on all of them."""

import pytest
import torch
import torch.distributed as dist

from dflash import CheckpointError, DFlashError, Engine, OptionError, RankError, SamplingParams
from dflash.config import EngineOptions
from dflash.engine import launch, sizing
from dflash.models.pair import PairSpec
from dflash.models.target import Target
from tests.support.oracles import plain, solo, traces
from tests.support.ranks import results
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
    with (
        pytest.MonkeyPatch.context() as patch
    ):  # the second rank has less memory, and its clock favours the largest step
        patch.setattr(sizing, "CPU_CACHE_BYTES", (10**7, 10**5)[rank])
        patch.setattr(launch.Stopwatch, "seconds", lambda watch: 1.0)
        engine = pair.engine(context_parallel=2, speculation="auto")
        budget = engine._core.runner.budget
        for shape in budget.shapes:
            for bucket in (1, 2):
                budget.time(bucket, shape, 1.0 if rank else shape.rows**3)
        seen["shapes"], seen["likely"] = budget.shapes, budget.likely(2)
        seen["auto"] = engine.generate(PROMPTS, GREEDY)
        seen["plan"] = engine._core.plan

    engine = pair.engine(tensor_parallel=2)
    seen["unseeded"] = engine.generate(PROMPTS[:1] * 2, SamplingParams(20, temperature=5.0))
    seen["streamed"] = [piece.text for piece in engine.stream(PROMPTS[0], GREEDY)]
    seen["shared pair"] = failure(lambda: Engine.from_options(pair.engine().options, engine.pair))

    with pytest.MonkeyPatch.context() as patch:  # far more than rounding
        argmax = Target.argmax
        patch.setattr(Target, "argmax", lambda self, hidden: argmax(self, hidden * (1, -1)[rank]))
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

    spec, options = PairSpec.read(str(pair.target), str(pair.draft)), EngineOptions(context_parallel=2)
    assert first["plan"] == sizing.plan_for(spec.target, spec.draft, options, torch.float32, 10**5)
    assert not any(shape.tree for shape in first["shapes"])
    assert [shape.rows for shape in first["likely"]] == [1]
    assert [out.token_ids for out in first["auto"]] == [plain(pair.target, prompt, 12) for prompt in PROMPTS]
    assert first["auto"][0].drafted[:3] == [0, 0, 0]
    assert first["unseeded"][0].token_ids != first["unseeded"][1].token_ids
    assert "".join(first["streamed"]) == "".join("abcdef"[token] for token in wanted[0][0])
    assert first["other bits"] == first["afterwards"] == wanted

    for kind, message in disagreements:
        assert (kind, "the ranks disagree" in message) == (RankError, True)
    assert [(kind, "/no/drafter" in message) for kind, message in missing] == [(CheckpointError, True)] * 2
    assert "on rank 1" in missing[0][1]
    assert first["shared pair"][0] is first["too many"][0] is OptionError
    assert "needs 4 ranks" in first["too many"][1]
