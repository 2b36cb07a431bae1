import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

from dflash import KvCacheConfig, OptionError, SamplingParams, known
from dflash.cli.config_file import read_config
from dflash.cli.eval_options import EVAL_FLAGS, GATE_FLAGS
from dflash.eval import check, evaluate, load_run, render_junit, render_markdown, summarize
from dflash.runner.graphs import bucket_for
from tests.eval.runs import changed, even, request, run_of
from tests.support import faults, tiny
from tests.support.oracles import traces
from tests.support.trained import TAPS, trained_prompts

ROOT = Path(__file__).parents[2]
PROMPTS, PARAMS = trained_prompts(19), SamplingParams(max_tokens=40)
GOOD = run_of(*[[4] * 20] * 3)


def failed(verdict):
    assert bool(verdict) == verdict.passed == all(outcome.passed for outcome in verdict.outcomes)
    return [outcome.name for outcome in verdict.outcomes if not outcome.passed]


def test_one_collapse_passes_a_floor_on_the_mean_and_nothing_else():
    run = changed(GOOD, 2, emitted=even(52, 80))  # 4.0, 4.0 and 1.54
    assert failed(check(run, min_acceptance=2.5)) == []
    assert failed(check(run, min_acceptance=2.5, min_request_acceptance=2.5)) == ["request acceptance"]
    assert failed(check(run, min_acceptance=2.7, baseline=GOOD)) == ["acceptance", "baseline"]
    assert failed(check(GOOD, min_acceptance=4, min_request_acceptance=4, baseline=GOOD)) == []


@pytest.mark.parametrize(
    "run", [run_of(), run_of([]), changed(GOOD, 1, finish_reason="abort"), changed(GOOD, 1, finish_reason="error")]
)
def test_empty_and_partial_runs_never_pass(run):
    assert failed(check(run)) == ["complete"]
    assert failed(check(run, min_request_acceptance=1, baseline=GOOD)) == ["complete", "baseline"]


@pytest.mark.parametrize("rule", ["min_acceptance", "min_request_acceptance", "tolerance"])
def test_a_rule_that_could_never_fail_is_refused(rule):
    with pytest.raises(OptionError, match=rule):
        check(GOOD, **{rule: float("nan")})


def test_users_text_stays_text_in_junit_and_markdown():
    name = '<img src=x> ]]> & "a" | *b* `c` [d](e) \\ \x00\x1b\n# f \ud800\uffff &lt; https://x.test www.x.test'
    shown = name.replace("\x00\x1b\n", "\\x00\\x1b\\n").replace("\ud800\uffff", "\\ud800\\uffff")
    verdict = check(run_of(request(name, [1] * 80)), baseline=run_of(request(name, [4] * 20)))
    suite = ElementTree.fromstring(render_junit(verdict).encode())[0]
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert shown in suite.find("testcase[@name='baseline']/failure").get("message")
    blocks = MarkdownIt().enable("table").parse(render_markdown(verdict))
    naming = [block.children for block in blocks if "img" in block.content]
    assert [[(part.type, shown in part.content) for part in parts] for parts in naming] == [[("text", True)]] * 2
    assert "https://" not in render_markdown(verdict)


@pytest.fixture(scope="module")
def baseline(trained_pair):
    return evaluate(trained_pair.engine(max_batch=1), PROMPTS, PARAMS)


def test_a_sound_engine_passes_in_any_order_and_batch(trained_pair, baseline):
    assert summarize(baseline).acceptance_length > 3
    for max_batch in (4, 7):
        run = evaluate(trained_pair.engine(max_batch=max_batch), PROMPTS[::-1], PARAMS)
        assert failed(check(run, min_acceptance=3, min_request_acceptance=2, baseline=baseline, tolerance=0)) == []


@pytest.mark.parametrize(
    "plant", [faults.send_padding_to_slot_zero, faults.keep_the_last_context, faults.shift_the_taps]
)
def test_planted_faults_fail(trained_pair, baseline, monkeypatch, plant):
    plant(monkeypatch)
    verdict = check(evaluate(trained_pair.engine(max_batch=4), PROMPTS, PARAMS), baseline=baseline)
    assert (failed(verdict), verdict.comparison.different_texts) == (["baseline"], 0)


@pytest.mark.parametrize("by", [-1, 1])
def test_a_config_with_taps_off_by_one_fails(trained_pair, baseline, tmp_path, by):
    draft = shutil.copytree(trained_pair.draft, tmp_path / "draft")
    tiny.edit_config(draft, dflash_config={"target_layer_ids": [tap + by for tap in TAPS], "mask_token_id": 0})
    assert failed(check(evaluate(trained_pair.engine(draft=draft), PROMPTS, PARAMS), baseline=baseline)) == ["baseline"]


def test_nan_in_the_target_ends_one_request_and_fails(byte_pair):
    engine = byte_pair.engine(max_batch=1, kv_cache=KvCacheConfig(prefix_caching=False))  # the weights change below
    texts, params = ["one", "tw§", "three"], SamplingParams(max_tokens=6)
    sound = evaluate(engine, texts, params)
    engine.pair.target.embed_tokens.weight["§".encode()[1]] = torch.nan
    run = evaluate(engine, texts, params)
    assert [entry.finish_reason for entry in run.requests] == ["length", "error", "length"]
    assert [entry.token_ids for entry in run.requests[::2]] == [entry.token_ids for entry in sound.requests[::2]]
    assert traces(run.requests[2:]) == traces(sound.requests[2:])
    assert failed(check(run)) == ["complete"]
    assert "2 (error)" in str(check(run))


def test_nan_in_the_drafter_is_counted_and_fails(trained_pair, baseline):
    engine = trained_pair.engine()
    engine.pair.drafter.norm.weight[0] = torch.nan
    run = evaluate(engine, PROMPTS[:2], PARAMS)
    assert [entry.token_ids for entry in run.requests] == [entry.token_ids for entry in baseline.requests[:2]]
    assert summarize(run).nonfinite_drafts == summarize(run).steps
    assert failed(check(run)) == ["finite drafts"]


@pytest.fixture
def gate(trained_pair, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:7]))
    keys = {"model": trained_pair.target, "draft": trained_pair.draft, "device": "cpu", "prompts": "prompts.txt"}
    keys |= {"max_tokens": 40, "max_batch": 4, "min_acceptance": 2.8, "baseline": "base.json", "junit": "gate.xml"}
    (tmp_path / "gate.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    return ["--config", tmp_path / "gate.yaml"]


def test_one_file_makes_the_baseline_and_checks_against_it(cli, gate, tmp_path, monkeypatch):
    code, out, err = cli("eval", *gate, "--out", tmp_path / "base.json")
    run = load_run(tmp_path / "base.json")
    assert (code, run.settings["speculation"], (tmp_path / "gate.xml").exists()) == (0, "chain", False)
    assert f"acceptance length  {summarize(run).acceptance_length:.2f}" in out
    assert "7/7" in err
    assert cli("check", *gate, "--max-batch", 3)[0] == 0
    assert ElementTree.parse(tmp_path / "gate.xml").getroot().get("failures") == "0"
    faults.keep_the_last_context(monkeypatch)
    code, out, _ = cli("check", *gate, "--markdown", tmp_path / "gate.md", "--out", tmp_path / "new.json")
    assert (code, "FAIL  baseline" in out) == (1, True)
    assert ElementTree.parse(tmp_path / "gate.xml").find(".//testcase[@name='baseline']/failure") is not None
    assert (tmp_path / "gate.md").read_text().startswith("## dflash check failed")
    assert cli("compare", tmp_path / "base.json", tmp_path / "new.json")[0] == 1


def test_the_commands_refuse_bad_input_and_lose_nothing(cli, gate, tmp_path):
    base = tmp_path / "base.json"
    assert "base.json cannot be read" in cli("check", *gate)[2]
    assert cli("check", *gate, "--no-baseline", "--out", base)[0] == 0
    before = base.read_bytes()
    for command, *flags, message in (
        ("check", "--out", base, "would overwrite"),
        ("check", "--limit", 5, "the new run lacks '6', '7'"),
        ("check", "--block-size", 4, "block_size is 6 in the baseline"),
        ("check", "--min-acceptance", "nan", "min_acceptance"),
        ("eval", "--out", tmp_path / "prompts.txt", "would overwrite"),
        ("eval", "--out", tmp_path, "is a folder"),
        ("eval", "--raw", "--no-thinking", "--thinking"),
        ("eval", "--min-acceptance", 9, "No such option"),
    ):
        code, out, err = cli(command, *gate, *flags)
        assert (code, out, message in err) == (2, "", True), err
    assert base.read_bytes() == before


@pytest.mark.parametrize("name", ["qwen3-4b", "qwen3-8b", "qwen3.5-4b"])
def test_the_ready_gates(name):
    gate = read_config(ROOT / "configs" / f"gate-{name}.yaml", GATE_FLAGS + EVAL_FLAGS)
    assert known.by_target(gate["model"]).drafter == gate["draft"]
    assert 1 < gate["min_request_acceptance"] < gate["min_acceptance"]
    for running in (gate["max_batch"] - 1, gate["limit"] % gate["max_batch"]):
        assert bucket_for(running, gate["max_batch"]) > running


def test_the_false_alarm_script(trained_pair, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:5]))
    flags = ["--prompts", prompts, "--max-tokens", 12, "--runs", 2, "--out", tmp_path]
    command = [sys.executable, ROOT / "scripts" / "false_alarms.py", *trained_pair.flags, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    assert "0 alarms in 2 runs" in done.stdout
    (saved,) = tmp_path.glob("*.jsonl")
    assert [len(json.loads(line)["requests"]) for line in saved.read_text().splitlines()] == [5] * 3
