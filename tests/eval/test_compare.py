import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from dflash import OptionError
from dflash.eval import ComparisonError, compare, save_run
from tests.eval.runs import changed, diverged, even, request, run_of, steps

BASE = run_of(*(steps(4, seed) for seed in range(32)))


def with_more_steps(run, share):
    return run_of(*(even(round(len(entry.emitted) * (1 + share))) for entry in run.requests))


def all_diverged(run, at=40):
    return replace(run, requests=[diverged(entry, at) for entry in run.requests])


def collapsed(base, new):
    return [fall.id for fall in compare(base, new, tolerance=0.9).collapsed]


def test_identical_runs_pass_in_any_order():
    result = compare(BASE, replace(BASE, requests=BASE.requests[::-1]))
    assert (result.regression, result.change, result.interval, result.fallen) == (False, 0, (0, 0), [])


@pytest.mark.parametrize("texts", [lambda run: run, all_diverged])
def test_a_uniform_loss_of_five_percent_is_a_regression(texts):
    result = compare(BASE, texts(with_more_steps(BASE, 0.053)))
    assert result.change == pytest.approx(-0.05, abs=0.005)
    assert result.interval[0] < result.change < result.interval[1] < 0
    assert (result.regression, result.collapsed, len(result.fallen)) == (True, [], 32)
    assert not compare(BASE, texts(with_more_steps(BASE, 0.053)), tolerance=0.06).regression
    assert not compare(texts(with_more_steps(BASE, 0.053)), BASE).regression


def test_the_loss_must_be_above_the_tolerance():
    base = run_of(even(98))
    assert [compare(base, run_of(even(count))).regression for count in (100, 101)] == [False, True]


def test_only_where_texts_differ_must_the_interval_exclude_zero():
    base, new = run_of(*[even(60)] * 4), run_of(even(75), even(52), even(70), even(55))
    assert compare(base, new).regression
    result = compare(base, changed(new, 0, token_ids=diverged(new.requests[0], 9).token_ids))
    assert result.change < -0.02 < 0 < result.interval[1]
    assert (result.regression, result.different_texts) == (False, 1)


@pytest.mark.parametrize("at", [None, 1, 100])
def test_one_collapse_in_32_is_named(at):
    fallen = request(7, steps(1.55, 0))
    new = changed(BASE, 7, **vars(fallen if at is None else diverged(fallen, at)))
    assert collapsed(BASE, new) == ["7"]
    assert compare(BASE, new, tolerance=0.9).regression


@pytest.mark.parametrize(
    ("before", "after", "is_collapse"),
    [
        ([4] * 10, [2] * 20, True),
        ([1, 5, 2, 1, 3, 1, 6, 2, 1, 4, 3, 2], [1] * 31, True),
        ([6] * 200, [4] * 300, False),  # exactly a third
        ([4], [2, 2], False),
        ([1, 16, 1, 16], [5] * 6 + [4], False),
    ],
)
def test_a_collapse_is_over_a_third_and_beyond_noise(before, after, is_collapse):
    assert collapsed(changed(BASE, 0, **vars(request(0, before))), changed(BASE, 0, **vars(request(0, after)))) == (
        ["0"] if is_collapse else []
    )


@pytest.mark.parametrize("others", [0, 31])
def test_a_baseline_that_fell_into_a_loop_raises_no_alarm(others):
    start, rest = [2, 1, 3, 2], BASE.requests[1 : 1 + others]
    loop = request(0, start + [13] * 19, token_ids=list(range(9)) + [50, 51, 52] * 82 + [50])
    result = compare(run_of(loop, *rest), run_of(request(0, start + steps(1.8, 1, 247)), *rest))
    assert result.fallen[0].change < -0.8
    assert (result.regression, result.shared_change) == (False, 0)


def test_an_easy_answer_in_the_baseline_raises_no_alarm():
    base = changed(BASE, 0, emitted=steps(12, 0))
    assert collapsed(base, changed(BASE, 0, **vars(diverged(request(0, steps(3, 0)), 2)))) == []


def test_a_collapse_before_a_loop_is_seen_on_the_common_text():
    start, tokens = steps(4, 0, 80), list(range(81))
    loop = request(0, start + [7] * 25, token_ids=tokens + [500] * 175)
    assert collapsed(run_of(loop), run_of(request(0, [1] * 255))) == ["0"]


def test_a_collapse_is_seen_where_both_texts_loop():
    base, new = request(0, even(64), token_ids=[5] * 256), request(0, [1] * 255, token_ids=[5, 6, 7] + [5] * 253)
    assert collapsed(run_of(base), run_of(new)) == ["0"]


def test_noise_in_many_requests_raises_no_alarm():
    rng = random.Random(0)
    sizes = [(rng.uniform(1.5, 8), rng.choice([8, 30, 100])) for _ in range(3000)]
    base, new = (run_of(*(steps(mean, rng.random(), size) for mean, size in sizes)) for _ in range(2))
    result = compare(base, run_of(*new.requests, draft={"hash": "another"}))
    assert sum(fall.change < -1 / 3 for fall in result.fallen) > 200
    assert result.collapsed == []


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("model", {"name": "target", "hash": "ff"}, "target model"),
        ("template", None, "template"),
        ("thinking", True, "thinking"),
        ("block_size", 8, "block_size"),
        ("speculation", "tree", "speculation"),
        ("tree_size", 32, "tree_size"),
        ("max_tokens", 128, "max_tokens"),
        ("max_seq_len", 300, "max_seq_len"),
        ("sampling", {"temperature": 0.7}, "temperature"),
        ("sampling", {"stop": ["x"]}, "stop"),
    ],
)
def test_what_must_agree(setting, value, named):
    with pytest.raises(ComparisonError, match=named):
        compare(BASE, run_of(*BASE.requests, **{setting: value}))


def test_what_may_differ():
    others = {"draft": {"hash": "ff"}, "options": {"max_batch": 1}, "hardware": {"device": "cuda"}, "versions": {}}
    others |= {"model": {"name": "moved", "hash": "1a"}, "sampling": {"temperature": 0.0, "top_p": 1.0, "stop": []}}
    assert not compare(BASE, run_of(*BASE.requests, **others)).regression


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (run_of(*BASE.requests[:-1]), "prompts differ: the new run lacks '31'"),
        (run_of(*BASE.requests, request("x", [2])), "prompts differ: the baseline lacks 'x'"),
        (changed(BASE, 3, prompt_hash="other"), "content differs in '3'"),
        (changed(BASE, 3, finish_reason="abort"), "partial: request '3'"),
        (run_of(), "holds no requests"),
        (run_of([]), "holds no verify step"),
    ],
)
def test_other_prompts_and_partial_runs_are_refused(new, message):
    with pytest.raises(ComparisonError, match=message):
        compare(BASE, new)


@pytest.mark.parametrize(
    "quantised", [{"model": {"hash": "ff"}, "template": "reworded"}, {"options": {"quantization": "fp8"}}]
)
def test_another_precision_is_compared_when_asked_to(cli, tmp_path, quantised):
    def exit_code(run, *flags):
        save_run(run_of(*run.requests, **quantised), tmp_path / "new.json")
        code, _, err = cli("compare", tmp_path / "base.json", tmp_path / "new.json", *flags)
        assert ("pass --across-precision" in err) == (not flags)
        return code

    save_run(BASE, tmp_path / "base.json")
    assert exit_code(BASE) == 2
    runs = all_diverged(BASE, 4), all_diverged(BASE, 0), with_more_steps(BASE, 0.053)
    assert [exit_code(run, "--across-precision") for run in runs] == [0, 1, 1]
    with pytest.raises(ComparisonError, match="max_tokens"):
        compare(BASE, run_of(*BASE.requests, **quantised, max_tokens=9), across_precision=True)


def test_an_error_never_passes():
    errored = changed(BASE, 3, finish_reason="error")
    assert compare(BASE, errored).regression
    with pytest.raises(ComparisonError, match="baseline is partial"):
        compare(errored, BASE)


def test_numbered_prompts_in_another_order_are_paired_by_content():
    renumbered = [replace(entry, id=str(n)) for n, entry in enumerate(BASE.requests[::-1])]
    assert compare(BASE, run_of(*renumbered)).fallen == []


def test_without_the_requests_hashes_the_sets_hash_decides():
    bare = [replace(entry, prompt_hash=None) for entry in BASE.requests]
    assert not compare(BASE, run_of(*bare)).regression
    with pytest.raises(ComparisonError, match="prompts differ"):
        compare(BASE, run_of(*bare, prompts={"hash": "ff"}))


@pytest.mark.parametrize("tolerance", [-0.1, 1, 2, float("nan"), "2%"])
def test_a_bad_tolerance(tolerance):
    with pytest.raises(OptionError, match="tolerance"):
        compare(BASE, BASE, tolerance=tolerance)


def test_the_command_computes_from_the_four_fields_of_edited_requests(cli, tmp_path):
    base, new = tmp_path / "base.json", tmp_path / "new.json"
    save_run(BASE, base)
    content = json.loads(base.read_text())
    kept = ("id", "token_ids", "emitted", "finish_reason")
    content["requests"] = [{key: entry[key] for key in kept} for entry in content["requests"]]
    content["requests"][5]["emitted"] = [1] * 90
    new.write_text(json.dumps({key: content[key] for key in ("format_version", "settings", "requests")}))
    assert cli("compare", base, base)[0] == 0
    code, out, _ = cli("compare", base, new)
    assert code == 1
    assert "collapsed: 5" in out
    assert "in 1 requests emitted does not add up" in out
    save_run(with_more_steps(BASE, 0.053), new)
    assert [cli("compare", base, new, "--tolerance", t)[0] for t in ("0.04", "4%", "6%", "6", "x")] == [1, 1, 0, 2, 2]
    save_run(run_of(*BASE.requests, thinking=True), new)
    code, out, err = cli("compare", base, new)
    assert (code, out, "thinking" in err) == (2, "", True)


@pytest.mark.parametrize("arguments", [["--help"], ["compare", "run.json", "run.json"]])
def test_no_torch_is_imported(arguments, tmp_path):
    save_run(BASE, tmp_path / "run.json")
    command = [sys.executable, "-X", "importtime", "-m", "dflash", *arguments]
    paths = [str(tmp_path / part) if part == "run.json" else part for part in command]
    imports = subprocess.run(paths, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "transformers"}
