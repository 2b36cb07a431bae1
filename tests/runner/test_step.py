"""The step as a GPU runs it: with kernels, in a graph, and with nothing read back."""

from dataclasses import replace

import pytest
import torch

from dflash import SamplingParams
from dflash.cache.batch import ForwardBatch
from dflash.config import EngineOptions
from dflash.engine.resolve import resolve
from dflash.models.views import run_target
from dflash.parallel.mesh import SINGLE
from dflash.request import SamplingNeeds
from dflash.runner.runner import build_step
from tests.support import faults
from tests.support.kernels import DEVICE
from tests.support.oracles import assert_idle, solo, trace, traces
from tests.support.tiny import random_prompts

PROMPTS = random_prompts([9, 17, 5, 40, 3, 21, 12, 30], seed=5)
GREEDY = SamplingParams(max_tokens=40)
MIXED = [replace(GREEDY, temperature=n % 2 * 1.5, top_k=n % 4, top_p=0.9, seed=n) for n in range(8)]
LONG = [replace(params, max_tokens=100) for params in MIXED]


@pytest.mark.parametrize("needs", [SamplingNeeds(), SamplingNeeds(True, True, True, True, True)])
def test_the_step_reads_nothing_back(any_pair, needs):
    """A tensor on the `meta` device has no values, so any read fails."""
    loaded = any_pair.engine().pair
    loaded.target.to("meta"), loaded.drafter.to("meta").freeze()
    config = resolve(EngineOptions(), loaded.target.spec, loaded.drafter.spec, torch.float32, loaded.device)
    step, _ = build_step(loaded, config, config.cache_planner().plan(2**24), SINGLE, 4)
    slots = torch.zeros(4, dtype=torch.int64, device="meta")
    for shape in config.shapes:
        assert step.decode(slots, shape, needs, 64).tokens.shape == (4, shape.rows)


@pytest.mark.kernel
@pytest.mark.parametrize("options", [{}, {"speculation": "tree", "tree_size": 5}], ids=["chain", "tree"])
def test_kernels_give_the_tokens_and_acceptance_of_the_torch_forms(pair, monkeypatch, options):
    params = [replace(own, max_tokens=5) for own in MIXED[:3]]
    wanted = solo(pair, PROMPTS[:3], params, **options)
    monkeypatch.setattr("dflash.ops.dispatch.use_kernel", lambda tensor: True)
    assert traces(pair.engine(device=DEVICE.type, max_batch=4, **options).generate(PROMPTS[:3], params)) == wanted


def breathe(engine):
    """The live requests go 1, 5, 2, 8, 3. Returns each request's prompt number and completion."""
    live, numbers, done = [], {}, {}
    for count in (1, 5, 2, 8, 3, 0):
        while len(live) < count:
            live.append(engine.add(PROMPTS[len(numbers) % 8], LONG[len(numbers) % 8]))
            numbers[live[-1]] = len(numbers) % 8
        while len(live) > count:
            engine.abort(live.pop(len(live) // 2))
        assert engine.stats().running + engine.stats().waiting == count
        done |= {piece.request_id: piece.completion for _ in range(4) for piece in engine.step() if piece.completion}
    assert_idle(engine)
    return [(numbers[request], trace(done[request])) for request in sorted(done)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_that_grows_and_shrinks(pair, device):
    alone = solo(pair, PROMPTS, LONG)
    for number, (tokens, emitted) in breathe(pair.engine(device=device)):
        assert emitted
        assert (tokens, emitted) == (alone[number][0][: len(tokens)], alone[number][1][: len(emitted)])


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", ["chain", "tree"])
def test_graph_replay_equals_eager(pair, speculation):
    replayed, eager = (pair.engine(device="cuda", dtype="bfloat16", speculation=speculation) for _ in range(2))
    eager.core.runner.graphs = None
    assert breathe(replayed) == breathe(eager)
    graphs = replayed.core.runner.graphs
    assert {size for kind, size, *_ in graphs.captured if kind == "decode"} == {1, 2, 4, 8}
    assert len({size for kind, size, *_ in graphs.captured if kind == "prefill"}) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("planted", [False, True])
def test_padding_under_graphs(pair, monkeypatch, planted):
    alone = solo(pair, PROMPTS[:3], GREEDY)
    if planted:
        faults.send_padding_to_slot_zero(monkeypatch)
    engine = pair.engine(device="cuda", max_batch=4)
    engine.warm_up()
    done = traces(engine.generate(PROMPTS[:3], GREEDY))
    assert [mine == own for mine, own in zip(done, alone, strict=True)] == [not planted, True, True]


@pytest.mark.gpu
def test_the_host_never_waits_while_it_launches(pair):
    engine = pair.engine(device="cuda", max_prefill_tokens=16)
    wanted = traces(engine.generate(PROMPTS, MIXED))
    torch.cuda.set_sync_debug_mode("error")  # waiting on the event of the step before is not counted
    try:
        assert traces(engine.generate(PROMPTS, MIXED)) == wanted
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("taps", "last_layer_rows"), [((0, 1), 3), ((0, 2), 16)])
def test_prefill_runs_an_untapped_last_layer_on_the_last_rows_alone(pair, taps, last_layer_rows):
    """Two requests and one that pads. Their hidden states and features are those of the whole sequences."""
    loaded = pair.engine().pair
    config = resolve(EngineOptions(), loaded.target.spec, loaded.drafter.spec, torch.float32, loaded.device)
    step, _ = build_step(loaded, config, config.cache_planner().plan(2**24), SINGLE, 4)
    step.taps, seen = taps, []
    slots, starts = torch.tensor([0, 1, step.slot_table.dummy_slot]), torch.tensor([0, 9, 14, 14])
    step.kv_cache.assign(slots[:2], torch.tensor([0, 0]), torch.tensor([1, 2]))
    tokens = torch.tensor([*PROMPTS[0], *PROMPTS[2], 0, 0])
    with torch.no_grad(), loaded.target.layers[-1].mlp.register_forward_pre_hook(lambda _, x: seen.append(len(x[0]))):
        output = step.forward(ForwardBatch(slots, starts, 16, 16, False, 16), tokens)
    assert seen == [last_layer_rows]
    for request, rows in enumerate((slice(0, 9), slice(9, 14))):
        hidden, features = run_target(loaded.target, tokens[None, rows], taps)
        torch.testing.assert_close(output.hidden[request], hidden[-1], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output.features[rows], features, atol=1e-4, rtol=1e-4)
