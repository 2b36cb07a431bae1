"""Commands on several ranks: one run file, one voice, one exit code, and a clear end when a rank is lost."""

import fcntl
import io
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from itertools import count

import pytest

from dflash import Engine
from dflash.cli.app import main
from dflash.eval import load_run
from dflash.train.learner import Learner
from tests.support.ranks import launch, loopback, results

TEXTS = ["abcabc", "fed", "ccccaf", "b", "deadbeef"]
SAMPLED = ("--temperature=1.2", "--seed=3", "--all-turns", "--speedup")


@pytest.fixture
def flags(pair, tmp_path):
    rows = [{"id": f"p{n}", "turns": [text, "ab"][: 1 + n % 2]} for n, text in enumerate(TEXTS)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [*pair.flags, f"--prompts={tmp_path / 'prompts.jsonl'}", "--max-tokens=10", "--max-batch=4"]


def run_commands(rank, commands):
    """For each: the exit code, stdout, stderr, and how many requests this rank took."""
    ended, added, add = {}, [], Engine.add
    Engine.add = lambda *arguments: added.append(1) or add(*arguments)
    for name, arguments in commands.items():
        added.clear()
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            try:
                main([str(argument).replace("{rank}", str(rank)) for argument in arguments])
            except SystemExit as stop:
                ended[name] = stop.code, out.getvalue(), err.getvalue(), len(added)
    return ended


def test_two_ranks(pair, flags, cli, tmp_path):
    def out(name):
        return f"--out={tmp_path / name}-{{rank}}.json"

    assert cli("eval", *flags, "--out", tmp_path / "greedy.json")[0] == 0
    assert cli("eval", *flags, *SAMPLED, "--out", tmp_path / "sampled.json")[0] == 0
    bench = ["bench", *pair.flags, "--context=8", "--steps=2"]
    doctor = ["doctor", *flags, "--limit=2", flags[-3].replace("prompts=", "reference=")]
    first, second = results(
        2,
        run_commands,
        {
            "greedy": ["eval", *flags, out("greedy")],
            "sampled": ["eval", *flags, *SAMPLED, out("sampled")],
            "sharded": ["eval", *flags, *SAMPLED, "--tensor-parallel=2", out("sharded")],
            "one prompt": ["eval", *flags, "--limit=1"],
            "passes": ["check", *flags, "--baseline", tmp_path / "greedy.json", "--context-parallel=2"],
            "fails": ["check", *flags, "--min-acceptance=3.9", f"--junit={tmp_path}/junit-{{rank}}.xml"],
            "doctor": [*doctor, "--tensor-parallel=2"],
            "bench": [*bench, "--tensor-parallel=2", f"--json={tmp_path}/bench-{{rank}}.json"],
            "bad flag": ["generate", "abc", *pair.flags, "--tensor-parallel=3"],
            "bad file": ["eval", *flags, "--out", tmp_path],
            "other prompts": ["eval", *flags, "--max-tokens=1{rank}"],
        },
    )
    for name, (code, text, errors, _) in second.items():
        assert (code, text, errors) == (first[name][0], "", ""), name
    assert not list(tmp_path.glob("*-1.*"))
    assert {name: ended[0] for name, ended in first.items() if ended[0] and name != "doctor"} == {
        "fails": 1,
        "bad flag": 2,
        "bad file": 2,
        "other prompts": 2,
    }
    for name, one_process in (("greedy", "greedy"), ("sampled", "sampled"), ("sharded", "sampled")):
        got, wanted = load_run(tmp_path / f"{name}-0.json"), load_run(tmp_path / f"{one_process}.json")
        assert got.requests == wanted.requests
        assert got.settings["hardware"].get("replicas") == (None if name == "sharded" else 2)
    assert [(ended["greedy"][3], ended["one prompt"][3]) for ended in (first, second)] == [(3, 1), (2, 0)]
    code, text, _ = cli(*doctor)
    assert (first["doctor"][0], first["doctor"][1].split("\n\n", 1)[1]) == (code, text.split("\n\n", 1)[1])
    assert (tmp_path / "junit-0.xml").exists()
    assert json.loads((tmp_path / "bench-0.json").read_text())["results"]
    for name, cause in (("bad flag", "needs 3 ranks"), ("bad file", "is a folder"), ("other prompts", "disagree")):
        assert first[name][2].count("error: ") == 1
        assert cause in first[name][2]


def test_replicas_of_two_ranks_each(flags, cli, tmp_path):
    cli("eval", *flags, "--out", tmp_path / "one.json")
    ended = results(4, run_commands, {"eval": ["eval", *flags, "--tensor-parallel=2", "--out", tmp_path / "four.json"]})
    assert [(own["eval"][0], own["eval"][3]) for own in ended] == [(0, 3), (0, 3), (0, 2), (0, 2)]
    assert load_run(tmp_path / "four.json").requests == load_run(tmp_path / "one.json").requests


def lose_a_rank(rank, victim, how, arguments):
    owner, calls = Learner if arguments[0] == "train" else Engine, count()
    step, alive = owner.step, os.open(__file__, os.O_RDONLY)
    if how == "hangs" and rank != victim:
        fcntl.flock(alive, fcntl.LOCK_SH)

    def fatal(*arguments):
        if next(calls) == 3 and rank == victim:
            if how == "hangs":  # until the other rank has ended, however long that takes
                fcntl.flock(alive, fcntl.LOCK_EX)
            os.kill(os.getpid(), signal.SIGKILL)
        return step(*arguments)

    owner.step = fatal
    main(arguments)


@pytest.mark.parametrize(
    ("victim", "how", "sharing"),
    [
        (1, "killed", ["--tensor-parallel=2"]),
        (1, "killed", []),
        (0, "killed", []),
        (1, "hangs", ["--context-parallel=2"]),
    ],
)
def test_a_lost_rank_ends_the_others_and_leaves_no_run(flags, tmp_path, victim, how, sharing):
    files = f"--out={tmp_path / 'run.json'}", f"--junit={tmp_path / 'junit.xml'}"
    arguments = ["check", *flags, *sharing, "--min-acceptance=1", *files]
    survivor = launch(2, lose_a_rank, victim, how, arguments, DFLASH_TIMEOUT="8" if how == "hangs" else "120")[
        1 - victim
    ]
    assert (survivor.code, survivor.out) == (2, "")
    assert f"error: rank {1 - victim} lost contact with another rank" in survivor.err
    assert ("Timed out" in survivor.err) == (how == "hangs")
    assert "Traceback" not in survivor.err
    assert {path.name for path in tmp_path.iterdir()} - {"run.json.partial"} == {"prompts.jsonl"}


def test_a_rank_that_is_lost_in_training(pair, flags, tmp_path):
    sizes = ["--steps=9", "--max-tokens=12", "--block-size=4", "--held-out=0", "--batch-tokens=64", "--batch-anchors=8"]
    arguments = ["train", f"--model={pair.target}", "--device=cpu", flags[-3], f"--out={tmp_path / 'out'}", *sizes]
    survivor, victim = launch(2, lose_a_rank, 1, "killed", arguments, LOCAL_WORLD_SIZE="2")
    assert (survivor.code, victim.code) == (2, -signal.SIGKILL), survivor.err
    assert "error: rank 0 lost contact with another rank" in survivor.err
    assert not (tmp_path / "out" / "config.json").exists()


def test_under_torchrun(pair, cli):
    meeting, arguments = loopback(2), ["generate", "abcd", *pair.flags, "--max-tokens=12", "--speculation=chain"]
    where = f"--master-addr={meeting['MASTER_ADDR']}", f"--master-port={meeting['MASTER_PORT']}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *where, "-m", "dflash"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": meeting["GLOO_SOCKET_IFNAME"]}
    done = subprocess.run(
        [*command, *arguments, "--tensor-parallel=2"], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.rpartition(", ")[0] == cli(*arguments)[1].rpartition(", ")[0]  # all but the speed
