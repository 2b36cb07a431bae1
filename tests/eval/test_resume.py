"""Nothing finished is lost."""

import json
import multiprocessing
import os
import signal
from dataclasses import replace

import pytest

from dflash import Engine, SamplingParams, files
from dflash.cli.app import main
from dflash.eval import Journal, RunFileError, evaluate, load_run
from dflash.eval.journal import Entry
from dflash.prompts import PromptRecord
from tests.parallel.test_commands import run_commands
from tests.support.ranks import results

TEXTS = [first + second for first in "abcde" for second in ("ab", "cd")]
PARAMS = SamplingParams(max_tokens=8)


@pytest.fixture
def flags(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    return [*pair.flags, "--prompts", tmp_path / "prompts.txt", "--max-tokens", 8, "--max-batch", 2]


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach an engine."""
    prompts, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda self, prompt, params: prompts.append(prompt) or add(self, prompt, params))
    return prompts


def stopping_after(count, stop):
    """Returns a `Journal.add` that calls `stop` once so many answers are saved."""
    add = Journal.add

    def add_and_stop(self, entry: Entry):
        add(self, entry)
        if len(self.entries) == count:
            stop()

    return add_and_stop


def interrupt():
    raise KeyboardInterrupt


def killed_at_nine(arguments):
    Journal.add = stopping_after(9, lambda: os.kill(os.getpid(), signal.SIGKILL))
    main(arguments)


def test_killed_at_ninety_percent_and_resumed_equals_an_unbroken_run(cli, flags, tmp_path, asked):
    flags += ["--temperature", 1]
    out, partial = tmp_path / "run.json", tmp_path / "run.json.partial"
    arguments = [str(part) for part in ("eval", *flags, "--out", out)]
    process = multiprocessing.get_context("forkserver").Process(target=killed_at_nine, args=[arguments])
    process.start()
    process.join()
    assert (process.exitcode, out.exists()) == (-signal.SIGKILL, False)
    code, _, err = cli("check", *flags, "--baseline", partial)
    assert (code, "is a partial run" in err) == (2, True)
    with partial.open("a") as file:
        file.write('{"seconds":1.5,"plain":false,"requ')
    assert (cli(*arguments, "--resume")[0], len(asked), partial.exists()) == (0, 1, False)
    assert cli("eval", *flags, "--out", tmp_path / "whole.json")[0] == 0
    resumed, unbroken = load_run(out), load_run(tmp_path / "whole.json")
    assert (resumed.requests, resumed.settings) == (unbroken.requests, unbroken.settings)


def keeping_the_journals(rank, commands, cache):
    os.environ["XDG_CACHE_HOME"], Journal.discard = str(cache), lambda self: None
    return run_commands(rank, commands)


def test_ranks_resume_together(flags, tmp_path):
    commands = {}
    for name, more in (("replicas", []), ("sharded", ["--tensor-parallel=2"])):
        commands[name] = ["eval", *flags, *more, "--limit=3", "--out", tmp_path / name]
        commands[f"{name} again"] = [*commands[name], "--resume"]
    ended = results(2, keeping_the_journals, commands, tmp_path / "cache")
    assert [[(code, added) for code, _, _, added in own.values()] for own in ended] == [
        [(0, 2), (0, 0), (0, 3), (0, 0)],
        [(0, 1), (0, 0), (0, 3), (0, 0)],
    ]
    assert load_run(tmp_path / "replicas").requests == load_run(tmp_path / "sharded").requests


def test_with_no_out_the_answers_wait_in_the_cache_folder(cli, flags, tmp_path, monkeypatch, asked):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stopping_after(7, interrupt))
        code, out, err = cli("check", *flags)
    assert (code, out, "7 answers, with an acceptance length of" in err) == (130, "", True)
    folder = tmp_path / "cache" / "dflash" / "runs"
    assert folder.stat().st_mode & 0o077 == 0
    asked.clear()
    code, out, _ = cli("check", *flags, "--resume", "--max-batch", 1)
    assert (code, len(asked), "10 requests ended with no error" in out, list(folder.iterdir())) == (0, 3, True, [])


@pytest.mark.parametrize("saved", [3, 6])
def test_later_turns_and_the_plain_pass_go_on_too(pair, tmp_path, monkeypatch, asked, saved):
    talks = [PromptRecord(text, ({"role": "user", "content": text},), ("fe",)) for text in TEXTS[:2]]
    engine = pair.engine(max_batch=1)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stopping_after(saved, interrupt))
        with pytest.raises(KeyboardInterrupt):
            evaluate(engine, talks, PARAMS, speedup=True, journal=Journal(tmp_path / "saved"))
    earlier = max(json.loads(line)["seconds"] for line in (tmp_path / "saved").read_text().splitlines()[1:4])
    asked.clear()
    run = evaluate(engine, talks, PARAMS, speedup=True, journal=Journal(tmp_path / "saved", resume=True))
    assert (len(asked), run.speedup.plain_tokens, run.speedup.differences) == (8 - saved, 32, {})
    assert (run.requests, run.seconds > earlier) == (evaluate(engine, talks, PARAMS).requests, True)


def test_another_run_is_not_resumed_and_loses_nothing(pair, windowed_pair, tmp_path):
    path, engine = tmp_path / "saved", pair.engine()
    evaluate(engine, TEXTS[:2], PARAMS, journal=Journal(path, resume=True))
    before = path.read_bytes()
    for arguments, cause in (
        ((engine, TEXTS[:2], replace(PARAMS, max_tokens=9)), "max_tokens was 8 and is 9"),
        ((windowed_pair.engine(), TEXTS[:2], PARAMS), "draft.hash was"),
        ((engine, TEXTS[1:3], PARAMS), "its prompt '[12]'"),
    ):
        with pytest.raises(RunFileError, match=cause):
            evaluate(*arguments, journal=Journal(path, resume=True))
    assert path.read_bytes() == before
    path.write_text("[1]")
    with pytest.raises(RunFileError, match="first line"):
        evaluate(engine, TEXTS[:2], PARAMS, journal=Journal(path, resume=True))


def test_a_file_that_cannot_be_written_costs_nothing_else(cli, flags, tmp_path, monkeypatch, asked):
    out, write = tmp_path / "run.json", files._replace

    def full_disk(path, data):
        if path == out:
            raise OSError(28, "No space left on device")
        write(path, data)

    arguments = "check", *flags, "--out", out, "--junit", tmp_path / "gate.xml"
    with monkeypatch.context() as patch:
        patch.setattr(files, "_replace", full_disk)
        code, text, err = cli(*arguments)
    assert (code, "acceptance length" in text, "the gate passed" in text) == (2, True, True)
    assert ("run.json cannot be written: No space" in err, (tmp_path / "gate.xml").exists()) == (True, True)
    assert (cli(*arguments, "--resume")[0], len(asked), len(load_run(out).requests)) == (0, 10, 10)


def test_a_journal_that_cannot_be_written_does_not_stop_the_run(pair, tmp_path, caplog):
    (tmp_path / "file").touch()
    run = evaluate(pair.engine(), TEXTS[:2], PARAMS, journal=Journal(tmp_path / "file" / "saved"))
    assert (len(run.requests), caplog.text.count("no more answers are saved")) == (2, 1)
