"""The scripts beside the package, on the tiny pair."""

import json
import runpy
import subprocess
import sys
from itertools import accumulate, count
from pathlib import Path
from types import SimpleNamespace

import pytest

from dflash import SamplingParams
from dflash.errors import OptionError
from dflash.runner.step import ModelStep
from tests.support.peer import PEER
from tests.support.reference_drafter import reference_trace
from tests.support.tiny import random_prompts

SCRIPTS = Path(__file__).parents[2] / "scripts"


def load(name, **options):
    """`inspect`, which torch calls on import, needs the path as a string."""
    return runpy.run_path(str(SCRIPTS / f"{name}.py"), **options)


@pytest.fixture(scope="module")
def rows(pair):
    traces = [(prompt, *reference_trace(pair, prompt, 20)) for prompt in random_prompts([9, 17])]
    return [{"prompt_ids": p, "max_tokens": 20, "token_ids": t, "emitted": e} for p, t, e in traces]


@pytest.fixture
def check(pair, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    main = load("check_expected")["main"]

    def run(rows, *flags):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return main([str(tmp_path / "rows.jsonl"), *pair.flags, "--max-batch", "1,2", *flags]), *capsys.readouterr()

    return run


def test_float32_must_match_exactly(check, rows):
    code, out, _ = check(rows)
    assert (code, out.count("token_ids 2/2, emitted 2/2")) == (0, 2)
    code, out, _ = check([rows[0], rows[1] | {"emitted": sorted(rows[1]["emitted"])}])
    assert (code, out.count("token_ids 2/2, emitted 1/2"), out.count("+0.0%")) == (1, 2, 2)


def test_other_types_must_be_near_in_acceptance(check, rows):
    assert check([row | {"token_ids": []} for row in rows], "--dtype", "float16")[0] == 0
    assert check([row | {"emitted": [4]} for row in rows], "--dtype", "float16")[0] == 1


@pytest.mark.parametrize(("bad", "words"), [([], "no verify step"), ([{"prompt_ids": [1]}], "line 1: max_tokens")])
def test_a_bad_record_never_passes(check, bad, words):
    code, _, err = check(bad)
    assert (code, words in err) == (2, True)


@pytest.mark.peer
def test_time_peer(pair, tmp_path):
    flags = [*pair.flags, "--context", "20", "--steps", "3", "--json", tmp_path / "peer.json"]
    subprocess.run([sys.executable, SCRIPTS / "time_peer.py", PEER, *flags], check=True, timeout=200)
    result = json.loads((tmp_path / "peer.json").read_text())
    assert [result[key] for key in ("version", "dtype", "rows", "context", "steps")] == ["0.1.0", "bfloat16", 4, 20, 3]
    assert 0 < result["step_ms"] <= result["step_ms_p90"]


@pytest.mark.parametrize("name", ["count_differences", "time_auto", "time_answers", "time_stream_gap"])
def test_bad_input_gets_one_message(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--model", "./absent"])
    with pytest.raises(SystemExit, match="2"):
        load(name, run_name="__main__")
    assert capsys.readouterr().err == "error: the target ./absent: there is no such folder\n"


def test_the_copy_workload_shows_each_solution_and_begins_it_again(tmp_path, monkeypatch, caplog):
    problem = {"prompt": "def f(x):\n", "canonical_solution": "    return {x}\n" * 9, "test": "assert f(1) == {1}"}
    source, out, code = tmp_path / "in.jsonl", tmp_path / "out.jsonl", "def f(x):\n" + "    return {x}\n" * 9
    source.write_text((json.dumps(problem) + "\n") * 3)
    monkeypatch.setattr(sys, "argv", ["copy_workload", str(source), str(out), "--limit", "2"])
    with caplog.at_level("WARNING", "dflash"):  # which restores the level that the script sets
        load("copy_workload")["main"]()
    wanted = f"Before:\n```python\n{code}```\n\nAfter, with no change:\n```python\n{code[:60]}"
    assert [json.loads(line)["prompt"] for line in out.read_text().splitlines()] == [wanted] * 2


@pytest.mark.parametrize(("least", "code"), [("0", 0), ("1000", 1)])
def test_time_auto_fails_under_its_least_ratio(pair, tmp_path, monkeypatch, capsys, least, code):
    (tmp_path / "prompts.txt").write_text("abcabc\n")
    flags = ["--model", pair.target, "--draft", "lookup", "--prompts", tmp_path / "prompts.txt", "--temperature", 100]
    flags += ["--max-tokens", 6, "--least", 1, "--batches", 1, "--repeats", 2, "--least-ratio", least]
    monkeypatch.setattr(sys, "argv", ["time_auto", *map(str, flags)])
    assert load("time_auto")["main"]() == code
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_the_stream_gap_is_the_longest_prefill_pass(byte_pair, monkeypatch, capsys):
    """On this clock only prefill takes time, 1 ms for each token."""
    clock, prefill = [0.0], ModelStep.prefill

    def timed(step, batch, *rest):
        clock[0] += batch.total_rows / 1e3
        return prefill(step, batch, *rest)

    monkeypatch.setattr(ModelStep, "prefill", timed)
    flags = ["--model", byte_pair.target, "--draft", byte_pair.draft, "--streams", 2, "--context", 5, "--prompt", 600]
    monkeypatch.setattr(sys, "argv", ["gap", *map(str, flags), "--max-prefill-tokens", "256", "--repeats", "1"])
    main = load("time_stream_gap")["main"]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    main()
    assert capsys.readouterr().out.splitlines() == [
        "longest gap of 2 streams: 256.0 ms",
        "first token: 600.0 ms beside them and 600.0 alone, a ratio of 1.00",
    ]


@pytest.mark.parametrize(("steps", "max_tokens", "step_ms", "cut_to"), [(4, 50, 6.5, None), (50, 12, 9.5, "7 to 12")])
def test_time_grammar_times_the_later_half_of_the_steps_until_an_answer_ends(
    byte_pair, monkeypatch, capsys, steps, max_tokens, step_ms, cut_to
):
    """On this clock, the nth step takes n ms. It gives the token of the step before, so the 13th gives the 12th."""
    timed = load("time_grammar")["timed"]
    engine, clock = byte_pair.engine(draft=None, max_batch=2), accumulate(count())
    monkeypatch.setitem(timed.__globals__, "time", SimpleNamespace(perf_counter=lambda: next(clock) / 1e3))
    capsys.readouterr()
    assert timed(engine, SamplingParams(max_tokens, ignore_eos=True), steps) == pytest.approx((step_ms, 2e3 / step_ms))
    warning = f"warning: an answer ended, so the next row has steps {cut_to} only\n" if cut_to else ""
    assert capsys.readouterr().err == warning
    assert not engine.busy
    with pytest.raises(OptionError, match="did not run together"):
        timed(engine, SamplingParams(1), steps)


@pytest.mark.parametrize(
    ("name", "flag"),
    [("time_grammar", "--steps"), ("bench_train", "--steps"), ("false_alarms", "--runs"), ("time_serve", "--rounds")],
)
def test_a_count_of_zero_is_refused(name, flag, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(sys, "argv", [name, flag, "0"])
    with pytest.raises(SystemExit, match="2"):
        load(name, run_name="__main__")
    assert f"{flag}: it must be a whole number of at least 1, not '0'" in capsys.readouterr().err


@pytest.mark.parametrize(("has_gpu", "words"), [(False, "need a GPU"), (True, "pip install vllm")])
def test_gate_vllm_says_what_it_lacks_before_any_work(has_gpu, words, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    main = load("gate_vllm")["main"]
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    monkeypatch.setitem(main.__globals__, "find_spec", lambda name: None)
    monkeypatch.setattr(sys, "argv", ["gate_vllm", "--out", str(tmp_path / "out")])
    with pytest.raises(OptionError, match=words):
        main()
    assert not (tmp_path / "out").exists()
