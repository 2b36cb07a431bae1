"""All of a row reaches the model, in every command that measures."""

import shutil
from dataclasses import replace

import pytest

from dflash import Engine, PromptError, SamplingParams
from dflash.eval import evaluate, load_run
from dflash.eval.doctor import diagnose
from dflash.eval.prompt_tokens import encode_record
from dflash.prompts import PromptRecord, load_prompts
from tests.support.oracles import solo, traces
from tests.support.prompts import TOOL_TEMPLATE, calling, jsonl, result, tool, user

SHORT = SamplingParams(max_tokens=12)
TOOLS = (tool({"name": "fade"}),)


def ids(text):
    return ["abcdef".index(letter) for letter in text]


@pytest.fixture
def engine(pair, tmp_path):
    """Has a chat template that prints tools and calls."""
    target = shutil.copytree(pair.target, tmp_path / "target")
    (target / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    with Engine(target, draft=pair.draft, device="cpu", speculation="chain") as engine:
        yield engine


@pytest.fixture
def records(tmp_path):
    history = [user("a"), calling("fade", '{"e": "ff"}', content=None), result("ee")]
    rows = [{"turns": ["ae", "f"], "tools": TOOLS}, {"messages": history, "tools": TOOLS}]
    (tmp_path / "tools.jsonl").write_text(jsonl(rows))
    return load_prompts(tmp_path / "tools.jsonl", all_turns=True)


def test_tools_and_their_history_reach_the_template_at_every_turn(pair, engine, records, caplog):
    requests = evaluate(engine, records, SHORT).requests
    prompts = [ids("fadebaecd"), ids(f"fadebaecb{requests[0].text}cbfcd"), ids("fadebacbeffcbeecd")]
    assert [request.prompt_tokens for request in requests] == list(map(len, prompts))
    assert traces(requests) == solo(pair, prompts, SHORT)
    assert '"arguments": {"e": "ff"}' in requests[2].prompt
    assert not caplog.text


def test_the_doctor_replays_the_prompts_with_their_tools(engine, records):
    diagnosis = diagnose(engine, records, SHORT, reference=["abc"])
    steps = sum(len(request.emitted) for request in diagnosis.run.requests)
    assert diagnosis.run.requests[0].prompt_tokens == len("fadebaecd")
    assert f" 0 of {steps} steps differ" in next(f.evidence for f in diagnosis.findings if f.name == "rescoring")


def test_tools_count_in_the_hash_and_a_prompt_without_them_keeps_its_own(engine):
    bare = PromptRecord("bare", (user("abc"),))
    others = [replace(bare, id=name, tools=(tool({"name": name}),)) for name in ("fade", "face")]
    hashes = [request.prompt_hash for request in evaluate(engine, [bare, *others], SHORT).requests]
    assert (hashes[0], len(set(hashes))) == ("1724698c7712fe09", 3)


def test_tools_that_cannot_reach_the_model_are_reported(pair, records, caplog):
    engine = pair.engine()
    for _ in range(2):
        evaluate(engine, records, SHORT)
    tools, calls = caplog.messages
    assert "chat template ignores tools, so the model does not see those of prompt '1'" in tools
    assert "chat template ignores tool_calls" in calls
    with pytest.raises(PromptError, match="prompt '1': it has tools"):
        evaluate(engine, records, SHORT, raw=True)


@pytest.mark.parametrize("command", ["eval", "check", "doctor"])
def test_prompt_format_and_encoding_are_flags_and_config_keys(cli, pair, tmp_path, command):
    (tmp_path / "a.csv").write_bytes("x,y\nabé,fed\n".encode("cp850"))
    (tmp_path / "config.yaml").write_text("prompt_format: '{y}\\n{x}'\nencoding: cp850\nmin_acceptance: 1\n")
    flags = ["--model", pair.target, "--draft", pair.draft, "--device", "cpu", "--max-tokens", 4]
    flags += ["--prompts", tmp_path / "a.csv", "--config", tmp_path / "config.yaml", "--out", tmp_path / "run.json"]
    cli(command, *flags)
    assert load_run(tmp_path / "run.json").requests[0].prompt == "fed\nabé"
    cli(command, *flags, "--prompt-format", r"{x}\n\n{y}", "--encoding", "mac-roman")
    assert load_run(tmp_path / "run.json").requests[0].prompt == "abÇ\n\nfed"


def test_a_record_is_encoded_with_its_tools(engine, records):
    assert encode_record(engine.pair.tokenizer, records[0]) == ids("fadebaecd")
    with pytest.raises(PromptError, match="prompt '1': it has tools"):
        encode_record(engine.pair.tokenizer, records[0], raw=True)
