"""`--config FILE.yaml`."""

import os

import pytest

from dflash import Engine, OptionError
from dflash.cli.config_file import read_config
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS

TEXT = """\
# A comment.
model: org/name
draft: null
max_seq_len: ~
temperature: 1e-1
ignore_eos: yes
stop: [007, no, "é\\n"]
stop_token_ids: 2,7
dtype: float16
kv_cache:
  dtype: fp8
  max_bytes: 8_000
  pool_ratio:
    - 0.8
    - .2
"""
VALUES = {
    "model": "org/name",
    "draft": None,
    "temperature": 0.1,
    "ignore_eos": True,
    "stop": ["007", "no", "é\n"],
    "stop_token_ids": [2, 7],
    "dtype": "float16",
    "kv_cache_dtype": "fp8",
    "max_bytes": 8000,
    "pool_ratio": [0.8, 0.2],
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", newline=None):
        (tmp_path / "c.yaml").write_text(text, encoding, newline=newline)
        return read_config(tmp_path / "c.yaml", ENGINE_FLAGS + SAMPLING_FLAGS)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_values(read, encoding, newline):
    assert read(TEXT, encoding, newline) == VALUES


@pytest.mark.parametrize("text", ["# nothing\n", "---\n", "kv_cache:\n"])
def test_a_file_without_keys_sets_nothing(read, text):
    assert read(text) == {}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nmax-batch: 2", "line 2: unknown key 'max-batch'; did you mean 'max_batch'"),
        ("\n", "is empty"),
        ("seed: 1\ndraft:", "line 2: draft has no value"),
        ("seed:\u00a01\ntop_k: 2", "no-break space"),
        ("config: other.yaml", "unknown key 'config'"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("page_size: 8\nkv_cache: {page_size: 4}", "page_size is given twice"),
        ("top_k: 1.5", "line 1: top_k must be a whole number, not '1.5'"),
        ("top_p: 0,9", "top_p must be a number"),
        ("top_k: [1]", "top_k must be a whole number"),
        ("stop: [[a]]", "stop must be text, or a list"),
        ("stop: [a, null]", "stop must be text"),
        ("ignore_eos: maybe", "true or false"),
        ("- seed: 1", "line 1: expected lines of the form"),
        ("kv_cache: 5", "expected lines of the form"),
        ("seed: 1\n\ttop_k: 2", "line 2: this is not valid YAML"),
        ("seed: 1\n---\nseed: 2", "single document"),
        ("stop: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**20 + "\n", "larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_file_and_the_cause(read, text, words):
    with pytest.raises(OptionError, match=rf"c\.yaml.*{words}"):
        read(text)


def test_another_encoding_is_refused(read):
    with pytest.raises(OptionError, match="must be UTF-8"):
        read("stop: é\n", "cp1252")


def test_paths_are_relative_to_the_file_and_never_to_the_working_folder(read, tmp_path, monkeypatch):
    for folder in ("models/beside", "elsewhere/models/here"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    for text in ("models/beside", "./absent", "models/here", "~/models"):
        assert read(f"model: {text}") == {"model": str(tmp_path / text.removeprefix("~/"))}


def test_flags_win_over_the_file(cli, pair, tmp_path, monkeypatch):
    opened, from_options = [], Engine.from_options
    monkeypatch.setattr(Engine, "from_options", lambda options: opened.append(options) or from_options(options))
    model, draft = (os.path.relpath(folder, tmp_path) for folder in (pair.target, pair.draft))
    file = tmp_path / "c.yaml"
    file.write_text(f"model: {model}\ndraft: {draft}\nraw: true\nmax_tokens: 7\nblock_size: 3\nstop: [a,b,c,d,e,f]\n")
    assert "1 token (stop)" in cli("generate", "abc", "--config", file)[1]
    assert "7 tokens (length)" in cli("generate", "abc", "--config", file, "--stop", "z", "--block-size", 5)[1]
    flags = ["--stop", "z", "--max-tokens", 3, "--no-draft", "--no-raw", "--system", "a"]
    assert "3 tokens (length)" in cli("generate", "abc", *flags, "--config", file)[1]
    assert [(o.block_size, o.draft) for o in opened] == [(3, str(pair.draft)), (5, str(pair.draft)), (3, None)]
