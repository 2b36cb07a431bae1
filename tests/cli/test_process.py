"""`python -m dflash` as a real process. One that loads a model takes seconds, so there are few."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny

ROOT = Path(__file__).parents[2]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def start(*arguments, python=(), **streams):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    command = [sys.executable, *python, "-m", "dflash", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment | {"PYTHONIOENCODING": "ascii"}, **PIPES | streams)


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    return process.returncode, out, err.decode()


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "--help"], ["generate", "a", "--top-k", "-1"]])
def test_help_and_bad_flags_import_no_torch(arguments):
    code, out, err = finish(start(*arguments, python=["-X", "importtime"]))
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert (code, b"Usage: dflash" in out) == ((0, True) if "--help" in arguments else (2, False))
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


def test_a_bad_checkpoint_gives_one_line(pair, tmp_path):
    """`transformers` would warn about this config by itself."""
    tiny.write_drafter(tmp_path, pair.target, taps=(0, 3), bos_token_id=9)
    code, out, err = finish(start("generate", "a", *pair.flags, "--draft", tmp_path))
    assert (code, out, len(err.splitlines())) == (2, b"", 1)
    assert err.startswith(f"error: the drafter {tmp_path}: an entry of target_layer_ids")


def test_ctrl_c_in_an_answer_that_the_terminal_cannot_encode(byte_pair):
    """The logprobs are more than a pipe holds, so the process cannot end before the signal, however late that is."""
    process = start("generate", "a", *byte_pair.flags, "--max-tokens", 1000, "--ignore-eos", "--logprobs", 20)
    while process.stdout.read(1) not in (b"\\", b""):
        pass
    process.send_signal(signal.SIGINT)
    code, _, err = finish(process)
    assert (code, err.strip()) == (130, "")


@pytest.mark.parametrize("command", ["--version", "generate"])
def test_a_closed_pipe_is_no_failed_check(pair, command):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(command, *["a", *pair.flags] * (command == "generate"), stdout=writer)
    os.close(writer)
    assert finish(process) == (141, None, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk():
    with open("/dev/full", "w") as full:
        assert finish(start("--version", stdout=full)) == (2, None, "error: No space left on device\n")


def test_without_torch_a_command_that_needs_a_model_says_so():
    program = "import sys; sys.modules['torch'] = None; from dflash.cli.app import main; main(['check'])"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.partition(": install")[0]) == (2, "error: running a model needs torch")
