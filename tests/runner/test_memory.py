"""How a GPU's memory is divided, planned from the configs of published pairs."""

import json
import re
from dataclasses import replace

import pytest
import torch

from dflash import KvCacheConfig, OptionError
from dflash.bench.shapes import shape_configs, shape_spec
from dflash.config import EngineOptions
from dflash.engine.footprint import footprint
from dflash.engine.resolve import resolve
from dflash.parallel.mesh import SINGLE
from dflash.runner.memory import plan_memory
from dflash.runner.peaks import Peaks, estimate_peaks, measure_peaks
from dflash.speculation.shapes import shapes_at

GIB = 2**30


def used(memory):
    return memory.cache.bytes + memory.reserve_bytes + memory.journal_bytes + memory.config.proposer.extra_bytes


def planned(shape, gib, measure=None, **options):
    """Returns the plan, and the bytes that it leaves unused."""
    size = footprint(EngineOptions(**options), int(gib * GIB), shape_spec(shape))
    free = size.device_bytes - size.target_bytes - size.drafter_bytes
    memory = plan_memory(size.config, free, measure)
    return memory, free - used(memory)


@pytest.mark.parametrize(("shape", "gib", "least"), [("qwen3-4b", 11.5, 4096), ("qwen3.5-9b", 22.5, 8192)])
def test_small_cards_get_a_real_context(cli, tmp_path, shape, gib, least):
    for name, config in zip(("target", "draft"), shape_configs(shape), strict=True):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    code, out, _ = cli("plan", "--model", tmp_path / "target", "--draft", tmp_path / "draft", "--gpu-memory", gib)
    assert code == 0
    assert int(re.search(r"max_seq_len ([\d,]+)", out)[1].replace(",", "")) >= least
    assert out.count("To fit the memory") == 1


@pytest.mark.parametrize("shape", ["qwen3-4b", "qwen3.5-9b"])
def test_any_memory_gives_2048_tokens_or_an_error_and_is_never_overrun(shape):
    size = footprint(EngineOptions(), GIB, shape_spec(shape))
    contexts = []
    for free in range(GIB // 16, 5 * GIB, GIB // 16):
        try:
            memory = plan_memory(size.config, free)
        except OptionError as error:
            assert not contexts
            assert "2,048 tokens needs" in str(error)  # noqa: PT017
            continue
        assert used(memory) <= free
        assert memory.cache.requests_that_fit(memory.cache.max_seq_len) >= 1
        contexts.append(memory.cache.max_seq_len)
    goals = [min(16384, 1 << context.bit_length() - 1) for context in contexts]
    assert goals == sorted(goals)
    assert set(goals) == {2048, 4096, 8192, 16384}


def test_snapshots_give_way_first_and_then_the_batch_and_the_chunks():
    ample, short, tight = (planned("qwen3.5-9b", gib, max_seq_len=16384)[0] for gib in (80, 22.5, 20.7))
    assert ample.notice is None
    assert re.fullmatch(r"to fit the memory, the prefix cache has \d+ of 22 snapshots", short.notice)
    assert re.search(r"max_batch is [124] instead of 8; max_prefill_tokens is \d+ instead of 2,048", tight.notice)
    assert tight.cache.max_seq_len == 16384


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_seq_len": 40960}, r"40,960 tokens needs 6\.4\d GiB.*lower max_seq_len"),
        ({"kv_cache": KvCacheConfig(int(2.9 * GIB))}, "lower max_bytes"),
    ],
)
def test_an_explicit_size_cannot_overrun_the_reserve(options, advice):
    with pytest.raises(OptionError, match=advice):
        planned("qwen3-4b", 11.5, **options)


@pytest.mark.parametrize(
    ("gib", "options", "fp8"),
    [
        (80, {}, True),
        (23, {}, True),
        (14, {}, False),
        (14, {"draft_quantization": "fp8"}, True),
        (80, {"draft_quantization": None}, False),
        (80, {"speculation": "chain"}, False),
        (80, {"deterministic": True}, False),
    ],
)
def test_the_drafter_is_quantised_under_auto_where_memory_is_ample(monkeypatch, gib, options, fp8):
    monkeypatch.setattr("dflash.engine.resolve.has_fp8", lambda device: True)
    memory, unused = planned("qwen3-4b", gib, **options)
    assert (memory.config.proposer.fp8, unused >= 0) == (fp8, True)


@pytest.mark.parametrize(("shape", "gib"), [("qwen3.5-4b", 11.5), ("qwen3.5-4b", 22.5), ("qwen3.5-9b", 22.5)])
def test_a_hybrids_trees_do_not_cost_it_its_context(shape, gib):
    (auto, unused), (chain, _) = (
        planned(shape, gib, speculation=kind, draft_quantization=None) for kind in ("auto", "chain")
    )
    assert auto.cache.max_seq_len >= 0.98 * chain.cache.max_seq_len
    assert (auto.config.options.max_batch, unused >= 0) == (chain.config.options.max_batch, True)
    assert shapes_at(1, auto.config.shapes)[-1][:2] == (64, True)


def test_a_hybrid_with_ample_memory_has_a_journal_for_a_batch_of_trees():
    assert [planned("qwen3.5-4b", gib)[0].config.batch_rows(8) for gib in (22.5, 140)] == [8 * 16, 8 * 64]
    assert planned("qwen3.5-4b", 22.5, speculation="tree")[0].config.batch_rows(8) == 8 * 64


def test_a_short_context_can_be_asked_for():
    with pytest.raises(OptionError, match="set a max_seq_len below 2,048"):
        planned("qwen3-4b", 9.2)
    assert planned("qwen3-4b", 9.2, max_seq_len=512)[0].cache.max_seq_len == 512


def test_the_measured_peak_decides_where_it_can_matter():
    def larger(config):
        return Peaks(*(peak * 3 // 2 for peak in estimate_peaks(config)))

    (estimated, _), (measured, unused) = (planned("qwen3-4b", 14, measure) for measure in (None, larger))
    assert measured.reserve_bytes > estimated.reserve_bytes
    assert measured.cache.max_seq_len < estimated.cache.max_seq_len
    assert unused >= 0
    planned("qwen3-4b", 80, lambda config: pytest.fail("it measured"), max_seq_len=4096)


def test_an_engine_says_in_one_line_what_it_gave_up(pair, caplog):
    assert pair.engine(kv_cache=KvCacheConfig(max_bytes=2**17)).max_seq_len == 108
    assert [record.message for record in caplog.records] == [
        "to fit the memory, max_seq_len is 108 of the target's 256"
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["qwen3-4b", "qwen3.5-4b", "qwen3-30b-a3b"])
def test_the_estimate_is_near_the_measured_peak(shape):
    """The peak does not depend on the number of layers, so a few stand for all."""
    spec = shape_spec(shape)
    kept = 4 * len(spec.draft.taps)
    target = replace(spec.target, layers=kept, recurrent=frozenset(n for n in spec.target.recurrent if n < kept))
    if target.experts:
        target = replace(target, experts=replace(target.experts, count=16))
    spec = replace(spec, target=target, draft=replace(spec.draft, taps=tuple(range(1, kept - 2, 4))))
    pair = spec.build(torch.bfloat16, torch.device("cuda", 0))
    for batch, chunk in ((1, 512), (8, 2048)):
        options = EngineOptions(max_batch=batch, max_prefill_tokens=chunk)
        config = resolve(options, spec.target, spec.draft, pair.dtype, pair.device)
        assert estimate_peaks(config) == pytest.approx(measure_peaks(pair, SINGLE, config), rel=0.15)
