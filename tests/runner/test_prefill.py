"""A GPU pads a short prefill pass to the size of a graph. Here the CPU is made to pad too."""

import sys
from dataclasses import replace

import pytest
import torch

from dflash import SamplingParams
from dflash.runner.prefill import PrefillSize, padded_sizes
from dflash.runner.step import ModelStep
from tests.support.kernels import DEVICE
from tests.support.oracles import assert_idle, drain, shared_solo, traces
from tests.support.tiny import random_prompts

PROMPTS = random_prompts([9, 17, 1, 70, 3, 21, 16, 30], seed=8)
GREEDY = SamplingParams(max_tokens=20)
MIXED = [replace(GREEDY, temperature=n % 2, presence_penalty=n % 3 / 2, logprobs=n or None, seed=n) for n in range(8)]


def padding(pair, **options):
    engine = pair.engine(**options)
    engine.core.runner.prefill_sizes = padded_sizes(engine.options.max_prefill_tokens, engine.options.max_batch)
    return engine


def passes_of(monkeypatch):
    """Collects each pass's size with its padding, and without."""
    seen, prefill = [], ModelStep.prefill

    def noted(self, batch, *rest):
        real = PrefillSize(int(batch.starts[-1]), int((batch.slots != self.slot_table.dummy_slot).sum()))
        seen.append((PrefillSize(batch.total_rows, len(batch.slots)), real))
        return prefill(self, batch, *rest)

    monkeypatch.setattr(ModelStep, "prefill", noted)
    return seen


def test_the_sizes_stop_at_the_engines_limits():
    assert padded_sizes(50, 20) == [(16, 16), (32, 20), (50, 20)]
    assert padded_sizes(1, 8) == [(1, 1)]
    assert padded_sizes(10**6, 256)[-2:] == [(896, 32), (1024, 32)]


def test_padding_changes_no_token_and_no_acceptance(any_pair, monkeypatch):
    wanted, passes = shared_solo(any_pair, PROMPTS, MIXED), passes_of(monkeypatch)
    engine = padding(any_pair, max_batch=3, max_prefill_tokens=40)
    assert traces(engine.generate(PROMPTS, MIXED)) == wanted
    assert {size for size, _ in passes} == {(16, 3), (32, 3), (40, 3)}
    assert any(real.rows < size.rows and real.requests < size.requests for size, real in passes)
    assert_idle(engine)
    assert not any(cache.lengths[-1] for cache in engine.core.runner.caches.values())


def test_a_pass_that_fits_no_size_runs_as_it_is(pair, monkeypatch):
    prompts = random_prompts([1] * 33 + [40] * 30, seed=2)
    engine, passes = padding(pair, max_batch=40), passes_of(monkeypatch)
    for some in (prompts[:33], prompts[33:], prompts[:17]):
        engine.generate(some, SamplingParams(max_tokens=1))
    assert [size for size, _ in passes] == [(33, 33), (1200, 30), (32, 32)]


def test_padding_rows_leave_the_text_of_the_last_page_alone(pair):
    engine = padding(pair, speculation="tree")
    text, addresses = engine.core.runner.step.history, engine.core.runner.step.kv_cache.pool.shape[2]
    text.tokens[addresses - 1] = 5
    engine.generate(PROMPTS[:1], GREEDY)
    assert text.tokens[addresses - 1] == 5


def test_a_resumed_request_keeps_its_anchor(pair, monkeypatch):
    """In 16 bits a prefill can choose another token than the step did. Here it always does."""
    wanted, engine = shared_solo(pair, PROMPTS[:1], GREEDY), padding(pair)
    request = engine.add(PROMPTS[0], GREEDY)
    for _ in range(3):
        engine.step()
    choose = ModelStep.choose

    def otherwise(self, batch, *rest):
        choices = choose(self, batch, *rest)
        return choices if batch.uniform else choices._replace(tokens=(choices.tokens + 1) % 6)

    monkeypatch.setattr(ModelStep, "choose", otherwise)
    engine.core.scheduler.preempt()
    assert traces([drain(engine)[request]]) == wanted


def forbid_reads_in_prefill(monkeypatch):
    """A graph could not hold them. The interpreter's own reads do not count."""
    prefill = ModelStep.prefill

    def guarded(read):
        def call(tensor):
            assert not sys._getframe(1).f_globals["__name__"].startswith("dflash.")
            return read(tensor)

        return call

    def watched(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("tolist", "item", "nonzero", "__int__", "__bool__", "__index__"):
                patch.setattr(torch.Tensor, name, guarded(getattr(torch.Tensor, name)))
            return prefill(*arguments)

    monkeypatch.setattr(ModelStep, "prefill", watched)


@pytest.mark.kernel
def test_the_kernels_read_nothing_back_and_padding_rows_of_nan_harm_none(hybrid_pair, monkeypatch):
    params = SamplingParams(max_tokens=3)
    wanted, empty = shared_solo(hybrid_pair, PROMPTS[:2], params), torch.Tensor.new_empty

    def poisoned(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    monkeypatch.setattr("dflash.ops.dispatch.use_kernel", lambda tensor: True)
    forbid_reads_in_prefill(monkeypatch)
    assert traces(padding(hybrid_pair, device=DEVICE.type, max_batch=3).generate(PROMPTS[:2], params)) == wanted


@pytest.mark.gpu
def test_a_warm_engine_replays_its_passes(any_pair, monkeypatch):
    wanted, engine = (
        shared_solo(any_pair, PROMPTS, GREEDY),
        any_pair.engine(device="cuda", max_batch=3, max_prefill_tokens=40),
    )
    engine.warm_up()
    passes = passes_of(monkeypatch)
    assert traces(engine.generate(PROMPTS, GREEDY)) == wanted
    assert passes == []


@pytest.mark.gpu
def test_a_pass_captured_among_running_requests_harms_none(any_pair):
    wanted, engine = shared_solo(any_pair, PROMPTS, MIXED), any_pair.engine(device="cuda", max_batch=3)
    assert traces(engine.generate(PROMPTS, MIXED)) == wanted
    assert sum(kind == "prefill" for kind, *_ in engine.core.runner.graphs.captured) > 2
