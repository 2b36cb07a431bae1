"""Tools and reasoning over HTTP, with a target that says what it is told."""

import json
from contextlib import closing
from functools import partial

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.serve.servers import CHAT, TEXT, Forked, on_thread, user
from tests.support.agents import (
    CALLS,
    SPELT,
    TEMPLATES,
    THINKING,
    TOOLS,
    installed_script,
    loop_replies,
    serve_replies,
    with_template,
)

ASK = {"messages": user("Fix a.py"), "temperature": 0}


def choice_of(client, stream, **fields):
    reply = client.chat.completions.create(model="tiny", stream=stream, **ASK | fields)
    if not stream:
        return reply.choices[0]
    state = ChatCompletionStreamState()
    for chunk in reply:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_openai_client_completes_a_loop_of_two_calls(byte_pair, tmp_path, kind):
    target, prepare = (
        with_template(byte_pair, tmp_path, TEMPLATES[kind]).target,
        partial(serve_replies, loop_replies(kind)),
    )
    flags = "--model", target, "--no-draft", "--device", "cpu", "--speculation", "chain", "--max-batch", 1
    with closing(Forked(tmp_path, *flags, prepare=prepare)) as server:
        server.wait_for_start()
        for stream in (False, True):
            messages, calls = user("Fix a.py"), []
            with server.openai() as client:
                while (
                    choice := choice_of(client, stream, messages=messages, tools=TOOLS)
                ).finish_reason == "tool_calls":
                    (call,) = choice.message.tool_calls
                    calls += calls_of(choice)
                    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
            assert (calls, choice.message.content, choice.finish_reason) == (CALLS, "Done.", "stop")
            thoughts = [getattr(choice.message, name, None) for name in ("reasoning", "reasoning_content")]
            assert thoughts == ["Hm." if THINKING[kind] else None] * 2
        sent_back = [one if isinstance(one, dict) else one.model_dump() for one in messages]
        tokens = server.ask("/tokenize", {"messages": sent_back, "tools": TOOLS})[1]["tokens"]
        prompt = server.ask("/detokenize", {"tokens": tokens})[1]["prompt"]
        assert all(f"{reply}<|im_end|>" in prompt for reply in loop_replies(kind)[:2])
        assert "warning" not in server.logs[0].read_text()


@pytest.fixture(scope="module")
def script():
    with installed_script() as script:
        yield script


@pytest.fixture(scope="module")
def engine(byte_pair, script, tmp_path_factory):
    return with_template(byte_pair, tmp_path_factory.mktemp("json"), TEMPLATES["json"]).engine(script, draft=None)


@pytest.fixture
def server(engine):
    with on_thread(engine) as client:
        yield client


def test_parallel_calls_and_calls_that_are_not_good(server, script):
    both, second = "\n".join(SPELT["json"]), SPELT["json"][1]
    with server.openai() as client:
        script.say(both)
        whole, streamed = (choice_of(client, stream, tools=TOOLS) for stream in (False, True))
        assert (calls_of(whole), calls_of(streamed), whole.message.content) == (CALLS, CALLS, None)
        assert calls_of(choice_of(client, True, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
        bad = second.replace("7", "seven")
        for text, most, reason, content in (
            (both, len(both) - 20, "length", second[:-21]),
            (both.replace(second, bad), 999, "stop", bad),
        ):
            script.say(text)
            whole, streamed = (choice_of(client, stream, tools=TOOLS, max_tokens=most) for stream in (False, True))
            assert [(one.finish_reason, one.message.content) for one in (whole, streamed)] == [(reason, content)] * 2
            assert calls_of(whole) == CALLS[:1]
            with pytest.raises(json.JSONDecodeError):
                calls_of(streamed)


def test_reasoning_is_split_out_only_on_request(engine, script):
    def message(server, **fields):
        return server.ask(CHAT, ASK | fields)[1]["choices"][0]["message"]

    script.say(THINKING["json"] + "Yes.")
    unsplit = {"role": "assistant", "content": THINKING["json"] + "Yes.", "refusal": None}
    split = unsplit | {"content": "Yes.", "reasoning_content": "Hm.", "reasoning": "Hm."}
    with on_thread(engine, thinking=False) as server:
        assert message(server) == message(server, tools=[], response_format={"type": "text"}) == unsplit
        assert message(server, reasoning_effort="low") == message(server, tools=TOOLS, tool_choice="none") == split
    assert [prompt.endswith("</think>\n\n") for prompt in script.prompts] == [True, True, False, True]
    with on_thread(engine, parse_reasoning=True) as server:
        assert message(server) == split


def test_an_effort_is_refused_where_nothing_reasons(byte_pair, script, tmp_path):
    script.say("Yes.")
    with on_thread(with_template(byte_pair, tmp_path, TEMPLATES["bare"]).engine(script, draft=None)) as server:
        error = server.ask(CHAT, ASK | {"reasoning_effort": "low"})[1]["error"]
        assert (error["param"], error["code"]) == ("reasoning_effort", "unsupported_parameter")
        for fields in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"reasoning_effort": "low"}}):
            assert server.ask(CHAT, ASK | fields)[0] == 200


def test_skip_special_tokens(server, script):
    script.say("a<|mask|>b<|im_start|>c")
    cases = {}, {"skip_special_tokens": False}, {"skip_special_tokens": False, "stop": "<|im_start|>"}
    texts = [server.ask(TEXT, {"prompt": "a", "temperature": 0} | own)[1]["choices"][0]["text"] for own in cases]
    assert texts == ["abc", "a<|mask|>b<|im_start|>c", "a<|mask|>b"]
    assert server.ask(CHAT, ASK | cases[1])[1]["choices"][0]["message"]["content"] == texts[1]
