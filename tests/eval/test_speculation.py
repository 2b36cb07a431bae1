"""Runs with trees, with the adaptive speculation policy, with the prefix cache, and with batch-invariant kernels."""

from dataclasses import replace

import pytest

from dflash import Engine, SamplingParams
from dflash.config import EngineOptions
from dflash.eval import ComparisonError, compare, evaluate, load_run, save_run, summarize
from dflash.eval.fingerprint import checkpoint_hash
from dflash.eval.report import render_report
from dflash.eval.settings import deterministic_if_possible
from dflash.eval.text import format_run
from dflash.models.loading.source import Source
from dflash.models.pair import PairSpec
from tests.models.test_drafter import DFLASH2
from tests.support import families, tiny
from tests.support.scripted import ScriptedPolicy

TEXTS, SHORT = ["abc", "fedfed", "cab"], SamplingParams(max_tokens=12)


@pytest.fixture
def same_bits_anywhere(monkeypatch):
    monkeypatch.setattr("dflash.engine.resolve.can_be_batch_invariant", lambda dtype, device: True)


def test_a_run_records_the_tree_size_that_was_used(pair, tmp_path):
    runs = [evaluate(pair.engine(speculation="tree", tree_size=size), TEXTS, SHORT) for size in (None, 64, 16)]
    assert [(run.settings["tree_size"], summarize(run).checked_drafts) for run in runs] == [
        (64, 63),
        (64, 63),
        (16, 15),
    ]
    assert compare(*runs[:2]).change == 0
    with pytest.raises(ComparisonError, match="tree_size is 64 in the baseline and 16"):
        compare(runs[0], runs[2])
    assert len(summarize(runs[0]).reach) == 3
    assert "tree, 64 rows; 63.0 drafts checked a step" in render_report(runs[0])
    assert evaluate(pair.engine(), TEXTS, SHORT).settings["tree_size"] is None


def test_steps_in_which_speculation_is_off_are_counted_and_marked(pair, tmp_path):
    run = evaluate(pair.engine(policy=ScriptedPolicy([0]), speculation="auto"), TEXTS, SHORT)
    assert {request.marks for request in run.requests} == {"c12"}
    assert "auto, trees of up to 64 rows; speculation was off in 33 of 33 steps" in format_run(run)
    run = evaluate(pair.engine(policy=ScriptedPolicy([0, 2]), speculation="auto"), TEXTS[:1], SHORT)
    (request,) = run.requests
    drafting = len(request.emitted) - request.plain_steps
    assert abs(request.plain_steps - drafting) <= 1
    assert request.checked_drafts == 3 * drafting
    save_run(run, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == run


def test_speedup_is_timed_without_the_prefix_cache(pair, cli, monkeypatch):
    engine, texts, hits, step = pair.engine(max_batch=1), ["abcdef" * 6] * 2, [], Engine.step
    evaluate(engine, texts, SHORT)
    assert engine.stats().prefix_hit_tokens
    monkeypatch.setattr(Engine, "step", lambda self: hits.append(self.stats().prefix_hit_tokens) or step(self))
    run = evaluate(engine, texts, SHORT, speedup=True)
    assert set(hits) == {0}
    assert run.settings["options"]["kv_cache"]["prefix_caching"] is False
    code, _, error = cli("eval", *pair.flags, "--speedup", "--prefix-caching")
    assert code == 2
    assert "leave out --prefix-caching" in error


def test_a_multimodal_targets_hash_ignores_how_its_text_config_was_saved(tmp_path):
    folder = families.write_family(tmp_path, "qwen3_5")

    def hash_with(**keys):
        tiny.edit_config(folder, text_config=tiny.read_config(folder)["text_config"] | keys)
        return checkpoint_hash(Source(str(folder), "target"))

    assert hash_with() == hash_with(dtype="bfloat16", use_cache=False) != hash_with(rms_norm_eps=0.1)


@pytest.mark.parametrize(
    ("command", "keys", "flags", "wanted"),
    [
        ("check", "", [], True),
        ("check", "", ["--no-deterministic"], False),
        ("check", "deterministic: false", [], False),
        ("check", "", ["--speculation", "tree"], True),
        ("check", "", ["--speculation", "auto"], False),
        ("eval", "", [], False),
        ("eval", "baseline: absent.json", [], True),
        ("eval", "min_acceptance: 1", ["--no-deterministic"], False),
    ],
)
@pytest.mark.usefixtures("same_bits_anywhere")
def test_a_gate_is_deterministic_by_default(pair, cli, tmp_path, command, keys, flags, wanted):
    (tmp_path / "prompts.txt").write_text("abc")
    (config := tmp_path / "gate.yaml").write_text(f"prompts: prompts.txt\nmax_tokens: 4\nout: run.json\n{keys}")
    code, out, _ = cli(command, "--config", config, *pair.flags, *flags)
    assert code == 0
    assert load_run(tmp_path / "run.json").settings["deterministic"] == wanted == ("deterministic" in out)


def test_deterministic_is_turned_on_only_where_it_is_supported(pair, tmp_path, request):
    options = EngineOptions(device="cpu", speculation="chain")

    def chosen(target, draft):
        return deterministic_if_possible(options, PairSpec.read(str(target), str(draft)))

    assert chosen(pair.target, pair.draft) == options
    request.getfixturevalue("same_bits_anywhere")
    assert chosen(pair.target, pair.draft) == replace(options, deterministic=True)
    assert chosen(pair.target, tiny.write_drafter(tmp_path / "second", pair.target, **DFLASH2)).deterministic
    assert chosen(**vars(families.write_pair(tmp_path / "hybrid", "qwen3_5_moe"))).deterministic
    options = replace(options, speculation="tree", tree_size=8)
    assert chosen(pair.target, pair.draft) == replace(options, deterministic=True)
    options = replace(options, speculation="auto")
    assert chosen(pair.target, pair.draft) == options


@pytest.mark.gpu
def test_check_is_deterministic_on_a_gpu(pair, cli, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    code, out, _ = cli("check", *pair.flags, "--device", "cuda", "--prompts", prompts, "--max-tokens", 8)
    assert (code, "; deterministic" in out) == (0, True)
