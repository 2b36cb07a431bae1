"""What one GPU can show: NCCL's collectives in the step's graph, and sharded kernels in ranks that share the card.

Each case also runs on the CPU, which checks the test itself.
"""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from dflash import SamplingParams
from dflash.parallel import mesh
from dflash.parallel.group import Group
from dflash.parallel.world import join
from tests.support.oracles import solo, traces
from tests.support.ranks import results
from tests.support.tiny import random_prompts

PROMPTS = random_prompts([9, 1, 21], seed=5)
GREEDY = SamplingParams(max_tokens=12)
OPEN_AT_EXIT = []

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def with_collectives_forced(rank, pair, device):
    """The one rank is its own tensor group and its own context group."""
    on_gpu, issued = device == "cuda", Counter()
    place = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    real = mesh._mesh_in(join(), 1, 1, place)
    plain = pair.engine(device=device, max_batch=4)

    def counted(name, method):
        def call(group, tensor):
            if group.handle is real.replica.handle:
                issued[name, on_gpu and torch.cuda.is_current_stream_capturing()] += 1
            return method(group, tensor)

        return call

    with pytest.MonkeyPatch.context() as patch:
        forced = replace(real, tensor=real.replica, context=real.replica)
        patch.setattr("dflash.engine.startup.mesh_for", lambda *_: forced)
        engine = pair.engine(device=device, max_batch=4)
        for name in ("all_reduce", "all_gather", "broadcast"):
            patch.setattr(Group, name, counted(name, getattr(Group, name)))
        seen = {"got": traces(engine.generate(PROMPTS, GREEDY)), "issued": dict(issued)}
        graphs = engine.core.runner.graphs
        seen["graphs"] = Counter(kind for kind, *_ in graphs.captured) if on_gpu else None
        engine.add(PROMPTS[0], replace(GREEDY, max_tokens=60))
        for _ in range(3):
            engine.step()
        issued.clear()
        seen["tokens in later steps"] = sum(len(piece.token_ids) for _ in range(5) for piece in engine.step())
        seen["issued in later steps"] = issued.total()
    OPEN_AT_EXIT.append(engine)  # its graphs must not hold up the end of the process
    return seen | {"plain": traces(plain.generate(PROMPTS, GREEDY)), "backend": dist.get_backend(real.replica.handle)}


@on_both
def test_the_collectives_are_in_the_steps_graph(pair, device):
    on_gpu = device == "cuda"
    (seen,) = results(1, with_collectives_forced, pair, device, gpu=on_gpu, seconds=120 if on_gpu else 300)
    assert seen["got"] == seen["plain"] == solo(pair, PROMPTS, GREEDY)
    assert seen["tokens in later steps"] >= 5
    # Three target layers and two draft layers; the embedding and the head serve both models.
    a_step = {"all_reduce": 2 * (3 + 2) + 2, "all_gather": 3 + 2, "broadcast": 2}
    assert seen["backend"] == ("nccl" if on_gpu else "gloo")
    assert seen["issued in later steps"] == (0 if on_gpu else 5 * sum(a_step.values()))
    if on_gpu:
        captured = {name: count for (name, capturing), count in seen["issued"].items() if capturing}
        steps, passes = seen["graphs"]["decode"], seen["graphs"]["prefill"]
        a_pass = {"all_reduce": 2 * 3 + 1, "all_gather": 3 + 1, "broadcast": 1}
        assert passes == 1
        assert captured == {name: count * steps + a_pass[name] for name, count in a_step.items()}


def sharing_a_device(rank, pair, device):
    dist.init_process_group("gloo")  # NCCL refuses two ranks on one card
    seen = []
    for option in ("tensor_parallel", "context_parallel"):
        with pair.engine(device=device, max_batch=4, **{option: 2}) as engine:
            seen.append((engine.pair.device.type, traces(engine.generate(PROMPTS, GREEDY))))
    dist.destroy_process_group()
    return seen


@on_both
def test_two_ranks_share_a_device(pair, device):
    on_gpu = device == "cuda"
    got = results(2, sharing_a_device, pair, device, gpu=on_gpu, seconds=120 if on_gpu else 300)
    assert got == [[(device, solo(pair, PROMPTS, GREEDY))] * 2] * 2
