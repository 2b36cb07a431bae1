"""What the target writes, and when it is written again."""

import json
import shutil

import pytest

from dflash import CheckpointError
from dflash.train import answers, train, writer
from dflash.train.dataset import Dataset
from tests.support import tiny
from tests.support.oracles import plain
from tests.support.prompts import TOOL_TEMPLATE, calling, jsonl, result, tool, user


@pytest.fixture
def write(quick, monkeypatch):
    """Writes answers only. Returns their examples, and the files with their identities."""
    monkeypatch.setattr(answers, "PIECE", 8)
    seen, real = [], Dataset.of
    monkeypatch.setattr(Dataset, "of", lambda examples, *rest: seen.append(examples) or real(examples, *rest))

    def run(**options):
        folder = train(**quick | {"answers_only": True} | options).answers
        return seen[-1], {path: path.stat().st_ino for path in folder.glob("*.safetensors")}

    return run


def assert_greedy(target, example):
    tokens = example.tokens.tolist()
    assert all(plain(target, tokens[:at], 1) == [tokens[at]] for at in example.learned.nonzero()[0])


def test_only_the_targets_greedy_tokens_are_learned(write, pair):
    examples, _ = write(limit=4, answers_per_prompt=3, max_tokens=20)
    assert [example.sampled for example in examples] == [False] * 4 + [True] * 8
    assert [int(example.learned.sum()) for example in examples] == [20] * 4 + [15] * 8
    assert len({example.tokens.tobytes() for example in examples}) > 9
    for example in examples:
        assert_greedy(pair.target, example)


def test_follow_ups_make_one_sequence_and_a_repeated_prompt_opens_sampled(write, pair, tmp_path):
    path = tmp_path / "turns.jsonl"
    path.write_text("".join(json.dumps({"turns": ["ae", "ff", "e"]}) + "\n" for _ in range(2)))
    model = tiny.write_target(tmp_path / "target")
    tiny.write_letter_tokenizer(model, 6)
    template = "{% for m in messages %}{{ m.content }}{% if m.role == 'user' %}d{% endif %}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    greedy, sampled = sorted(write(model=model, prompts=path, max_tokens=4)[0], key=lambda example: example.sampled)
    assert "".join("-x"[flag] for flag in greedy.learned.tolist()) == "---xxxx---xxxx--xxxx"
    assert "".join("-x"[flag] for flag in sampled.learned.tolist()) == "----xxx---xxxx--xxxx"
    assert_greedy(model, greedy)

    rewritten, _ = write(prompts=path, max_tokens=4, limit=1)  # this template marks an earlier answer differently
    assert [int(example.learned.sum()) for example in rewritten] == [4, 4, 4]
    assert_greedy(pair.target, rewritten[-1])


def test_answers_are_reused_only_for_the_same_target_prompts_and_settings(write, tmp_path):
    shared = {"answers": tmp_path / "shared", "limit": 20}
    _, files = write(**shared)
    assert len(files) == 3
    assert write(**shared, out=tmp_path / "second", seed=4, steps=9)[1] == files
    assert write(**shared, answers_per_prompt=2)[1].items() > files.items()

    other = tiny.write_target(tmp_path / "target", seed=8)
    tiny.write_letter_tokenizer(other, 6)
    for change in ({"model": other}, {"limit": 19}, {"max_tokens": 15}, {"raw": True}, {"thinking": False}):
        assert not write(**shared | change)[1].keys() & files.keys()


def test_only_missing_pieces_are_written_and_a_damaged_one_is_named(write):
    examples, files = write()
    path = sorted(files)[2]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=path.name):
        write()
    path.unlink()
    assert len(write(answer_seconds=0)[0]) == len(examples) - 8
    again, now = write()
    assert [example.tokens.tolist() for example in again] == [example.tokens.tolist() for example in examples]
    assert now | {path: 0} == files | {path: 0}


def test_a_spent_time_budget_still_gives_one_piece(write):
    assert len(write(answer_seconds=0)[1]) == 1


def test_a_prompt_that_is_too_long_is_left_out_aloud(write, tmp_path):
    path, lines = tmp_path / "long.jsonl", []
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in ("abc", "a" * 300)))
    assert len(write(prompts=path, log=lines.append)[0]) == 1
    assert any("1 prompts are too long" in line for line in lines)


@pytest.mark.parametrize("workers", [1, 2])
def test_tools_and_their_history_reach_the_template_in_every_worker(write, pair, tmp_path, monkeypatch, workers):
    model = shutil.copytree(pair.target, tmp_path / "target")
    (model / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    history = [user("a"), calling("fade", '{"e": "ff"}'), result("ee")]
    path = tmp_path / "tools.jsonl"
    path.write_text(jsonl({"messages": history, "tools": [tool({"name": name})]} for name in ("fade", "face")))
    if workers > 1:
        monkeypatch.setattr(writer._Writer, "run", lambda *_: None)  # leaves all the work to the other process
    examples, _ = write(model=model, prompts=path, max_tokens=4, answer_workers=workers)
    prompts = ["".join("abcdef"[token] for token in example.tokens[~example.learned]) for example in examples]
    assert sorted(prompts) == ["facebacbeffcbeecd", "fadebacbeffcbeecd"]
    # Other tools make another prompt, and not a repeated one.
    assert len({example.prompt for example in examples if not example.sampled}) == 2


def test_prompt_format_and_encoding_shape_the_prompts(write, cli, pair, tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("x,y\nab,fe\n".encode("cp037"))
    (example,), files = write(prompts=path, prompt_format="{y}c{x}", encoding="cp037", raw=True, max_tokens=4)
    assert example.tokens[~example.learned].tolist() == [5, 4, 2, 0, 1]

    flags = "--prompts", path, "--prompt-format", "{y}c{x}", "--encoding", "cp037", "--raw", "--max-tokens", 4
    cli("train", "--model", pair.target, "--device", "cpu", "--out", tmp_path / "cli", "--answers-only", *flags)
    (written,) = (tmp_path / "cli").rglob("*.safetensors")
    assert [written.read_bytes()] == [file.read_bytes() for file in files]
