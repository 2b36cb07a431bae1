"""`--log-traffic`: what the model saw is what `--prompts` reads back."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from dflash.eval.prompt_tokens import encode_record
from dflash.prompts import load_prompts
from tests.serve.servers import CHAT, TEXT, on_thread, user
from tests.support.agents import TEMPLATES, TOOLS, with_template

CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path":"é.py"}'}}
CHATS = [
    {"messages": user('one\r\n"two"\u2028three\0 <|im_end|> 😀')},
    {"messages": [{"role": "developer", "content": "Brief."}, *user([{"type": "text", "text": t} for t in "ab"])]},
    {"messages": [*user("a"), {"role": "assistant", "content": "b"}, *user("c")], "n": 2},
    {"messages": user("a"), "tools": TOOLS, "tool_choice": "none"},
    {
        "messages": [
            *user("Fix it"),
            {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "pass"},
        ],
        "tools": TOOLS,
    },
]


@pytest.fixture(scope="module")
def running(byte_pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    engine = with_template(byte_pair, folder, TEMPLATES["xml"]).engine(draft=None)
    with on_thread(engine, {"max_tokens": 1}, log_traffic=folder / "log.jsonl", api_key="secret") as client:
        yield client, folder / "log.jsonl", engine.pair.tokenizer


@pytest.fixture
def served(running):
    running[1].unlink(missing_ok=True)  # as a user rotates it
    return running


def test_chats_are_read_back_as_the_same_tokens(served, caplog):
    client, log, tokenizer = served
    seen = []
    for chat in CHATS:
        assert client.ask(CHAT, chat)[0] == 200
        seen.append(client.ask("/tokenize", {key: chat[key] for key in chat if key != "n"})[1]["tokens"])
    assert [encode_record(tokenizer, record) for record in load_prompts(log)] == seen
    assert (caplog.text, log.stat().st_mode & 0o777, "secret" in log.read_text()) == ("", 0o600, False)


def test_what_constrains_the_answer_is_read_back(served):
    client, log, _ = served
    asked = [{"response_format": {"type": "json_object"}}, {"tools": TOOLS, "tool_choice": "required"}]
    assert [client.ask(CHAT, {"messages": user("a")} | fields)[0] for fields in asked] == [200, 200]
    assert [record.constraints for record in load_prompts(log)] == [asked[0], {"tool_choice": "required"}]


def test_each_prompt_of_a_completion_is_a_row(served):
    client, log, tokenizer = served
    assert client.ask(TEXT, {"prompt": ["first", tokenizer.encode("second<|im_end|>")]})[0] == 200
    rows = [(record.category, record.messages[0]["content"]) for record in load_prompts(log)]
    assert rows == [("completion", "first"), ("completion", "second<|im_end|>")]


def test_no_request_spoils_the_file(served, caplog):
    client, log, _ = served
    log.write_text(json.dumps({"prompt": "from before, with no line end"}))
    log.chmod(0o644)
    assert client.ask(CHAT, {"messages": user("refused"), "top_p": 7})[0] == 400
    for messages in ([{"role": "system", "content": "no user"}], user(" ")):
        assert client.ask(CHAT, {"messages": messages})[0] == 200
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: client.ask(CHAT, {"messages": user(str(n) * 300)}), range(8)))
    texts = sorted(record.messages[0]["content"] for record in load_prompts(log))
    assert texts == [*(str(n) * 300 for n in range(8)), "from before, with no line end"]
    assert (caplog.text.count("is left out"), log.stat().st_mode & 0o777) == (1, 0o600)


def test_a_full_disk_costs_no_request_and_leaves_no_half_row(served, monkeypatch, caplog):
    client, log, _ = served
    write = os.write
    assert client.ask(CHAT, {"messages": user("a")})[0] == 200
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda file, data: write(file, data[:9] if b'"created"' in data else data))
        assert client.ask(CHAT, {"messages": user("b")})[0] == 200
    assert client.ask(CHAT, {"messages": user("c")})[0] == 200
    assert [record.messages[0]["content"] for record in load_prompts(log)] == ["a", "c"]
    assert "no room for a whole row" in caplog.text


@pytest.mark.parametrize("name", ["", "missing/log.jsonl", "pipe"])
def test_a_bad_place_is_refused_before_the_model_is_read(cli, tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    code, _, err = cli("serve", "--model", tmp_path / "no model", "--port=0", "--log-traffic", tmp_path / name)
    assert (code, err.startswith("error: the traffic log")) == (2, True), err
