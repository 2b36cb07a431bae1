"""`dflash tune` on real engines. The clock counts steps, so the candidate that accepts the most is the fastest."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from dflash import Engine, SamplingParams
from dflash.cli.app import main
from dflash.engine import startup
from dflash.eval import evaluate, load_run
from dflash.eval.measure import as_records
from dflash.eval.tokenized import TokenizedWorkload
from dflash.runner.memory import DoesNotFitError
from dflash.tune import timing, trials
from tests.support import tiny
from tests.support.oracles import traces
from tests.support.ranks import launch

TEXTS = ["abcabc", "fed", "ccccaf", "b", "deadbeef", "facade"]
FEW = ("--speculation=chain", "--no-lookup", "--no-draft-quantization", "--kv-cache-dtype=auto")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Its `batches` has the requests that each step had."""
    step, clock = Engine.step, SimpleNamespace(batches=[])
    clock.perf_counter = lambda: len(clock.batches)
    monkeypatch.setattr(Engine, "step", lambda engine: clock.batches.append(len(engine._added)) or step(engine))
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "_WARM_UP_STEPS", 2)
    return clock


@pytest.fixture
def flags(pair, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    return [*pair.flags, f"--prompts={tmp_path / 'prompts.txt'}", "--max-tokens=16", "--max-batch=3"]


def rows_of(out):
    return out.split("\n\n")[1].splitlines()[1:]


def test_timed_requests_run_in_a_full_batch_and_miss_the_prefix_cache(pair, clock):
    texts, params = [text * 7 for text in TEXTS], SamplingParams(max_tokens=12, temperature=1.0)
    engine = pair.engine(max_batch=4)
    workload = TokenizedWorkload(as_records(texts), params, engine.pair.tokenizer, engine.max_seq_len)
    timed = timing.time_workload(engine, workload)
    assert set(clock.batches) == {4}
    # A request also waits for its prefill, and the host reads each step one step late.
    assert timed.seconds == [len(answer.emitted) + 2 for answer in timed.answers]
    assert traces(timed.answers) == traces(evaluate(pair.engine(), texts, params).requests)
    fillers = timing._fillers(engine, workload)
    assert all(next(fillers)[0].token_ids[:16] != turn.token_ids[:16] for turn in workload.first_turns)


def test_a_prompts_grammar_holds_while_it_is_timed(byte_pair):
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes"]}}}
    records, engine = [replace(one, response_format=schema) for one in as_records(TEXTS[:2])], byte_pair.engine()
    workload = TokenizedWorkload(records, SamplingParams(12), engine.pair.tokenizer, engine.max_seq_len)
    answers = timing.time_workload(engine, workload).answers
    assert [engine.pair.tokenizer.decode(answer.token_ids).strip() for answer in answers] == ['"yes"'] * 2


def test_the_choice_is_written_and_every_command_reads_it(cli, pair, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pair.draft, "1e3: odd")  # a relative path, which YAML would not leave as it is
    tiny.write_drafter(tmp_path / "short", pair.target, block_size=2)
    flags[2:4] = "--draft=short", "--draft=1e3: odd"
    code, out, _ = cli(
        "tune", *flags, "--no-draft-quantization", "--speculation=tree", "--tree-size=2,32", "--out=configs/best.yaml"
    )
    rates = [float(row[2:].split()[0]) for row in rows_of(out)]
    assert (code, rates) == (0, sorted(rates, reverse=True))
    assert "skipped --draft mtp --speculation tree" in out
    for tried in ("--draft lookup", "--lookup", "--kv-cache-dtype fp8"):
        assert any(tried in row for row in rows_of(out)), out
    assert [path.name for path in (tmp_path / "configs").iterdir()] == ["best.yaml"]
    config = yaml.safe_load((tmp_path / "configs/best.yaml").read_text())
    assert (config["tree_size"], config["max_batch"], "quantization" in config) == (32, 3, False)
    assert all("!" in row[:2] for row in rows_of(out) if "--quantization" in row or "--kv-cache-dtype" in row)

    (chosen,) = (row for row in rows_of(out) if row.lstrip().startswith("*"))
    monkeypatch.chdir(pair.target)
    use = f"--config={tmp_path / 'configs/best.yaml'}"
    code, out, _ = cli("eval", use, *flags[-3:-1], f"--out={tmp_path / 'run.json'}")
    assert (code, load_run(tmp_path / "run.json").settings["tree_size"]) == (0, 32)
    assert f" {out.split()[2]} " in chosen  # the acceptance length
    for command in (["generate", "abc", "--max-tokens=2"], ["plan"], ["bench", "--context=8", "--steps=2"]):
        assert cli(*command, use)[0] == 0
    monkeypatch.setattr("dflash.serve.server.serve", lambda options, *_: options.tree_size == 32)
    assert cli("serve", use, "--port=0")[0] == 0


def test_a_switch_that_needs_a_drafter_spares_plain_decoding(cli, flags):
    more = "--speculation=tree", "--tree-size=4", "--no-lookup", "--sampled-drafts"
    code, out, err = cli("tune", *flags, "--no-draft-quantization", "--limit=2", "--max-tokens=6", *more)
    assert code == 0, err
    assert all("--no-draft" in row.split() or "--sampled-drafts" in row for row in rows_of(out)), out


def test_what_cannot_run_is_skipped_with_its_reason(cli, flags, monkeypatch):
    plan, time_workload = startup.plan_memory, trials.time_workload

    def cramped(config, *rest):
        if config.options.block_size == 8:
            raise DoesNotFitError("0.10 GiB are left")
        return plan(config.limited_to(2, 2048) if config.options.block_size == 6 else config, *rest)

    def broken(engine, workload):
        timed = time_workload(engine, workload)
        garbage = [replace(answer, token_ids=[9] * 16) for answer in timed.answers]
        return replace(timed, answers=garbage) if engine.options.block_size == 3 else timed

    monkeypatch.setattr(startup, "plan_memory", cramped)
    monkeypatch.setattr(trials, "time_workload", broken)
    code, out, _ = cli("tune", *flags, *FEW, "--limit=2", "--block-size=4,8,6,3")
    reasons = {line.split("--block-size ")[1][0]: line for line in out.splitlines() if "skipped --draft /" in line}
    assert (code, sorted(reasons)) == (0, ["3", "6", "8"])
    assert reasons["8"].endswith("0.10 GiB are left")
    assert reasons["6"].endswith("the memory holds a batch of only 2")
    assert reasons["3"].endswith("degenerated into repetition")


def test_an_interrupt_keeps_what_was_timed(cli, flags, tmp_path, monkeypatch, clock):
    command = ["tune", *flags, *FEW, "--limit=2", "--max-tokens=6", f"--out={tmp_path / 'best.yaml'}"]
    calls, time_workload = [], trials.time_workload
    _, unbroken, _ = cli(*command)
    steps, config = len(clock.batches), (tmp_path / "best.yaml").read_text()
    (tmp_path / "best.yaml").write_text("old")

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return time_workload(*arguments)

    monkeypatch.setattr(trials, "time_workload", interrupted)
    code, out, err = cli(*command)
    assert (code, len(rows_of(out)), "--resume" in err, (tmp_path / "best.yaml").read_text()) == (130, 2, True, "old")
    code, _, err = cli(*command, "--resume", "--max-tokens=5")
    assert (code, "these have changed: the sampling options" in err) == (2, True)
    assert cli(*command, "--resume")[:2] == (0, unbroken)
    assert (len(clock.batches), (tmp_path / "best.yaml").read_text()) == (2 * steps, config)

    (tmp_path / "best.yaml.partial").write_text(json.dumps({"job": 3}))
    code, _, err = cli(*command, "--resume")
    assert (code, "it is damaged" in err) == (2, True)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--draft=./missing"], "missing"),
        (["--block-size=4,1"], "block_size must be"),
        (["--speculation=chain", "--tree-size=8"], "tree_size needs"),
        (["--limit=1"], "at least 2 prompts"),
        (["--draft=auto", "--draft-revision=v1"], "exactly one drafter"),
        (["--config=own.yaml", "--out=own.yaml"], "which is also --config"),
        (["--deterministic"], "plain decoding, which all else is measured against, cannot run"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(cli, flags, clock, tmp_path, monkeypatch, more, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.yaml").write_text("max_tokens: 9")
    code, out, err = cli("tune", *flags, *more)
    assert (code, out, said in err, clock.batches) == (2, "", True, []), err


def _tune(rank, *flags):
    timing._WARM_UP_STEPS = 2
    main(["tune", *flags])


def test_ranks_search_as_one(flags, tmp_path):
    """Each has a real clock of its own, so they would part ways if they did not share one rank's timings."""
    more = "--limit=2", "--max-tokens=6", "--tensor-parallel=2", f"--out={tmp_path / 'best.yaml'}"
    first, second = launch(2, _tune, *flags, *FEW, *more)
    assert (first.code, second.code, second.out) == (0, 0, ""), first.err + second.err
    assert yaml.safe_load((tmp_path / "best.yaml").read_text())["tensor_parallel"] == 2
