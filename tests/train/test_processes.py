"""Kills, failures, and several processes."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dflash import CheckpointError, OptionError
from dflash.cli.app import main
from dflash.models.drafters import export
from dflash.train import DivergedError, train, writer
from dflash.train.checkpoint import read_record
from dflash.train.learner import Learner
from tests.support.ranks import results

CHECKPOINT = "training/checkpoint.safetensors"


def flags_of(options):
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if key != "log"]


def start(options):
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "MKL_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-m", "dflash", "train", *flags_of(options)]
    return subprocess.Popen(command, env=os.environ | threads, stderr=subprocess.PIPE, text=True)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_killed_and_resumed_run_equals_an_unbroken_one(quick, tmp_path):
    options = quick | {"steps": 100, "accumulate": 2, "answers_per_prompt": 2}
    with start(options | {"checkpoint_seconds": 0}) as process:
        assert any(line.startswith("step") and "held-out" in line for line in process.stderr)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert 0 < (reached := read_record(quick["out"] / CHECKPOINT).progress.step) < 100

    lines = []
    resumed = train(**options | {"resume": True, "log": lines.append})
    unbroken = train(**options | {"out": tmp_path / "unbroken"})
    assert f"resuming after step {reached}" in lines
    assert weights(resumed.drafter) == weights(unbroken.drafter)
    assert (resumed.steps, resumed.acceptance_length) == (100, unbroken.acceptance_length)


@pytest.fixture
def diverged(quick, monkeypatch):
    """A run whose fourth step had a loss of NaN."""
    calls, real = iter(range(1, 100)), Learner.features
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "features", lambda *arguments: real(*arguments) * (torch.nan if next(calls) == 4 else 1))
        with pytest.raises(DivergedError, match="not finite at step 4"):
            train(**quick | {"checkpoint_seconds": 0, "evaluations": 1})
    return quick


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(diverged, tmp_path):
    assert read_record(diverged["out"] / CHECKPOINT).progress.step == 3
    assert not (diverged["out"] / "config.json").exists()
    with pytest.raises(OptionError, match="unfinished run"):
        train(**diverged)
    resumed, fresh = train(**diverged, resume=True), train(**diverged | {"out": tmp_path / "fresh"}, resume=True)
    assert weights(resumed.drafter) == weights(fresh.drafter)


def test_resuming_with_other_settings_is_refused_by_name(diverged):
    for change, name in (
        ({"steps": 7}, "steps was 6 and is now 7"),
        ({"limit": 39}, "prompts"),
        ({"layers": 1}, "layers"),
    ):
        with pytest.raises(OptionError, match=name):
            train(**diverged | change, resume=True)


def test_an_export_that_fails_is_finished_by_resuming(quick, tmp_path, monkeypatch):
    def write(path, content, real=export.write_atomically):
        if path.name == "README.md":
            raise OptionError("the disk is full")
        real(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(export, "write_atomically", write)
        with pytest.raises(OptionError, match="full"):
            train(**quick)
    assert not (quick["out"] / "config.json").exists()
    resumed, fresh = train(**quick, resume=True), train(**quick | {"out": tmp_path / "fresh"})
    assert weights(resumed.drafter) == weights(fresh.drafter)


def test_a_damaged_or_newer_checkpoint_is_refused(diverged):
    path = diverged["out"] / CHECKPOINT
    whole = path.read_bytes()
    with safe_open(path, "pt") as file:
        header, tensors = file.metadata(), {name: tensor.clone() for name, tensor in load_file(path).items()}
    for damage, message in (
        (lambda: path.write_bytes(whole[:-5]), "damaged"),
        (lambda: save_file(tensors, path), "damaged"),
        (lambda: save_file(tensors, path, header | {"record": json.dumps([])}), "damaged"),
        (lambda: save_file(tensors | {"scales": torch.ones(1)}, path, header), "scales"),
        (lambda: save_file(tensors, path, header | {"format_version": "2"}), "newer"),
    ):
        damage()
        with pytest.raises(CheckpointError, match=message):
            train(**diverged, resume=True)


def train_as_rank(rank, flags):
    with pytest.raises(SystemExit) as stop:
        main(["train", *flags])
    return stop.value.code


def test_two_processes_equal_one_that_accumulates(quick, tmp_path):
    options = quick | {"limit": 300, "steps": 10}
    assert results(2, train_as_rank, flags_of(options), LOCAL_WORLD_SIZE="2") == [0, 0]
    assert "| `processes` | 2 |" in (quick["out"] / "README.md").read_text()

    one = train(**options | {"out": tmp_path / "one", "accumulate": 2})
    got, wanted = (load_file(folder / "model.safetensors") for folder in (quick["out"], one.drafter))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0.01)


def test_a_further_worker_writes_the_same_answers(quick, tmp_path, monkeypatch):
    options = quick | {"limit": 140, "answers_only": True}
    alone = train(**options).answers
    monkeypatch.setattr(writer._Writer, "run", lambda *_: None)  # leaves all the work to the other process
    helped = train(**options | {"answers": tmp_path / "helped", "answer_workers": 2}).answers
    got, wanted = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in (helped, alone))
    assert (got, len(got)) == (wanted, 2)
