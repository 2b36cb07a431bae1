"""Prompts with tools and response formats, measured in this process and through a server."""

import json
from dataclasses import replace

import pytest

from dflash import SamplingParams
from dflash.errors import PromptError
from dflash.eval import Server, evaluate, load_run, save_run, summarize
from dflash.eval.doctor import diagnose
from dflash.eval.prompt_tokens import encode_record
from dflash.eval.run_file import RunFileError
from dflash.eval.text import format_run
from dflash.prompts import PromptRecord, load_prompts
from tests.serve.servers import on_thread
from tests.support.agents import SPELT, TEMPLATES, THINKING, TOOLS, installed_script, tool, with_template

USER = ({"role": "user", "content": "Go."},)
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ROWS = [
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
    {"prompt": "b", "tools": [tool("go", fast={"type": "boolean"})], "tool_choice": {"type": "tool", "name": "go"}},
    {"prompt": "c", "response_format": "a short list", "tool_choice": "auto"},
]


def test_a_records_response_format_and_tool_choice_hold_here_and_on_a_server(byte_pair, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    records, params = load_prompts(tmp_path / "rows.jsonl"), SamplingParams(28, logit_bias={9: -50, 10: -50})
    engine = with_template(byte_pair, tmp_path, TEMPLATES["json"]).engine()
    local = evaluate(engine, records, params, thinking=False)
    assert json.loads(local.requests[0].text).keys() == {"ok"}
    assert local.requests[1].text.startswith('<tool_call>\n{"name": "go"')
    assert not records[2].constraints
    with on_thread(engine) as client, Server(client.url) as server:
        remote = evaluate(server, records, params, thinking=False)
    for here, there in zip(local.requests, remote.requests, strict=True):
        assert (here.token_ids, here.emitted, here.parts) == (there.token_ids, there.emitted, there.parts)

    free = evaluate(engine, [replace(records[0], response_format=None)], SamplingParams(1), thinking=False)
    assert free.requests[0].prompt_hash != local.requests[0].prompt_hash
    save_run(local, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == local
    with pytest.raises(PromptError, match="prompt '1': json_schema cannot be used: a grammar cannot enforce not"):
        evaluate(engine, [replace(records[0], response_format={"type": "json_object", "schema": {"not": {}}})])
    findings = diagnose(engine, records[:1], SamplingParams(4), thinking=False).findings
    assert not [finding for finding in findings if finding.cause == "engine"]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_acceptance_is_split_by_the_part_in_which_each_step_began(byte_pair, tmp_path, kind):
    thought, said = THINKING[kind].replace("Hm.", "Hm. " * 40), "" if kind == "bare" else "So. " * 40
    reply = thought + said + SPELT[kind][1]
    with installed_script() as script:
        script.say(reply)
        pair = with_template(byte_pair, tmp_path, TEMPLATES[kind])
        engine = pair.engine(script, draft=None, max_batch=1)
        run = evaluate(engine, [PromptRecord("1", USER, tools=tuple(TOOLS))], SamplingParams(700))
    (request,) = run.requests
    assert request.text == reply
    starts = [1 + sum(request.emitted[:step]) for step in range(len(request.emitted))]
    middles = {"r": range(9, len(thought) - 12), "a": range(len(thought), len(thought + said))}
    middles["t"] = range(len(thought + said) + 12, len(reply.encode()) - 1)
    for part, middle in middles.items():
        assert {own for own, start in zip(request.parts, starts, strict=True) if start in middle} == set(
            part * bool(middle)
        )
    splits = summarize(run).by_part
    assert sum(split.steps * split.acceptance_length for split in splits) == pytest.approx(sum(request.emitted))
    assert "tool call" in format_run(run)

    save_run(run, path := tmp_path / "run.json")
    path.write_text(path.read_text().replace('"parts":"', '"parts":"a'))
    with pytest.raises(RunFileError, match="parts must have one of the letters"):
        load_run(path)


def test_past_tool_turns_are_fitted_as_in_a_chat(byte_pair, tmp_path):
    calls = [{"id": name, "function": {"name": "read", "arguments": {"path": name}}} for name in "xy"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "yx"]
    messages = (*USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results)
    engine = with_template(byte_pair, tmp_path, TEMPLATES["bare"]).engine(draft=None)
    (chat,) = engine.chat([messages], SamplingParams(1), tools=TOOLS)
    assert (
        encode_record(engine.pair.tokenizer, PromptRecord("1", messages, tools=tuple(TOOLS))) == chat.prompt_token_ids
    )
