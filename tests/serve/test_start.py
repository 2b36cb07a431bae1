"""The command's flags, the sampling defaults, and the benchmark."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dflash import CheckpointError, Engine
from dflash.models.loading.source import Source
from dflash.request import SamplingNeeds
from dflash.serve.defaults import sampling_defaults
from dflash.serve.server import Server

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        (["--api-key", ""], {"DFLASH_API_KEY": "fine"}, "is empty"),
        ([], {"DFLASH_API_KEY": ""}, "DFLASH_API_KEY) is empty"),
        (["--api-key", "key\n"], {}, "printable ASCII"),
        (["--host", ""], {}, "host is empty"),
        (["--port", 70000], {}, "port must be"),
        (["--temperature", -1], {}, "temperature must be"),
        (["--allow-origin", "https://chat.example/"], {}, "allow_origin must be"),
    ],
)
def test_bad_options(cli, monkeypatch, tmp_path, flags, environment, words):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    code, out, err = cli("serve", "--model", tmp_path / "absent", "--port", 0, *flags)
    assert (code, out, words in err) == (2, "", True)


def test_several_ranks_need_a_launch(cli, pair):
    code, _, err = cli("serve", *pair.flags, "--port", 0, "--tensor-parallel", 2)
    assert (code, "torchrun --nproc-per-node 2" in err) == (2, True)


def test_a_port_in_use_shows_before_the_model_loads(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, _, err = cli("serve", "--model", tmp_path / "absent", "--port", port)
    assert (code, err) == (2, f"error: cannot listen on 127.0.0.1, port {port}: Address already in use\n")


def test_the_server_warms_the_graphs_that_its_defaults_need(cli, pair, monkeypatch):
    warmed = []
    monkeypatch.setattr(Engine, "warm_up", lambda self, params: warmed.append(SamplingNeeds.of(params)))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(Server, "run", lambda self: True)
    assert cli("serve", *pair.flags, "--port", 0, "--presence-penalty", 1.5)[0] == 0
    assert warmed == [SamplingNeeds(sampled=True, penalties=True), SamplingNeeds(penalties=True)]


def test_without_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert cli("serve") == (2, "", "error: serve needs uvicorn: pip install 'dflash-engine[serve]'\n")


def test_the_command_line_imports_no_server():
    program = "import sys, dflash.cli.app; print({'torch', 'fastapi', 'uvicorn', 'prometheus_client'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "set()\n"


@pytest.fixture
def defaults(tmp_path):
    def read(config, **flags):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return sampling_defaults(Source(str(tmp_path), "target"), flags)

    return read


def test_sampling_defaults(defaults, tmp_path):
    assert sampling_defaults(Source(str(tmp_path), "target"), {}) == ({"temperature": 1}, {})
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    idle = {"do_sample": True, "eos_token_id": [1], "_from_model_config": True, "num_beams": 1, "min_p": None}
    assert defaults(own | idle | {"no_repeat_ngram_size": 0}) == (own, {})
    assert defaults(own | {"do_sample": False})[0]["temperature"] == 0
    assert defaults({"do_sample": False, "max_new_tokens": 9}, temperature=2)[0] == {"temperature": 2, "max_tokens": 9}


def test_what_cannot_be_applied_is_reported(defaults):
    unsupported = {"num_beams": 2, "typical_p": 0.5, "no_repeat_ngram_size": 1, "suppress_tokens": [3]}
    assert defaults(unsupported) == ({"temperature": 1}, unsupported)
    for config in ({"top_p": 2}, {"max_new_tokens": "9"}, {"do_sample": "no"}):
        with pytest.raises(CheckpointError, match=f"{next(iter(config))} in generation_config.json"):
            defaults(config)
    assert defaults({"top_p": 2}, top_p=0.5)[0]["top_p"] == 0.5


def test_the_benchmark_gives_both_sides_the_same_work(pair, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = "--clients", "2", "--prompt-tokens", "20", "--max-tokens", "10", "--min-ratio", "1000"
    command = [sys.executable, ROOT / "scripts/time_serve.py", "--model", pair.target, "--draft", pair.draft, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.findall(r"(\d+) tokens in", done.stdout) == ["80", "80"]
    assert int(re.search(r"chunks with text: (\d+); prefix hits: 0 ", done.stdout)[1]) >= 8
