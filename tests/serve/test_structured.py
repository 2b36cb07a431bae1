"""Grammars, biases and prompt logprobs over HTTP, on a target with random weights."""

from contextlib import closing
from typing import Literal

import openai
import pydantic
import pytest

from dflash import SamplingParams
from tests.serve.servers import CHAT, TEXT, events, on_thread, user
from tests.support.agents import TEMPLATES, with_template


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def engine(byte_pair, tmp_path_factory):
    return with_template(byte_pair, tmp_path_factory.mktemp("structured"), TEMPLATES["json"]).engine(max_batch=4)


@pytest.fixture(scope="module")
def server(engine):
    with on_thread(engine) as client:
        yield client


def test_the_openai_client_parses_a_response_format_and_a_forced_call(server):
    ask = {"model": "tiny", "messages": user("Well?"), "seed": 1, "extra_body": NO_THINKING}
    completions = server.openai().chat.completions
    reply = completions.parse(response_format=Verdict, n=2, **ask)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 2
    named = {"type": "function", "function": {"name": "Verdict"}}
    (choice,) = completions.parse(tools=[openai.pydantic_function_tool(Verdict)], tool_choice=named, **ask).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Verdict)


@pytest.mark.parametrize(
    "fields",
    [
        {"choice": ["true"]},
        {"guided_regex": "true"},
        {"ebnf": 'root ::= "true"'},
        {"guided_json": '{"const": true}'},
        {"structured_outputs": {"json": {"const": True}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": True}}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_way_to_give_a_grammar_works_on_both_routes(server, fields):
    assert server.ask(TEXT, {"prompt": "a"} | fields)[1]["choices"][0]["text"] == "true"
    _, reply = server.ask(CHAT, {"messages": user("a")} | NO_THINKING | fields)
    assert reply["choices"][0]["message"]["content"] == "true"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format", "must have the type"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
        ({"response_format": {"type": "json_object", "schema": {"not": {}}}}, "response_format", "cannot enforce not"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "response_format", "one grammar"),
        ({"guided_choice": 3}, "guided_choice", "must be a list"),
        ({"regex": "("}, "regex", "regex cannot be used"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"logit_bias": {"1": "high"}}, "logit_bias", "finite number"),
        ({"echo": True}, "echo", "not supported"),
    ],
)
def test_a_bad_one_is_a_400_that_names_its_field(server, fields, param, words):
    status, reply = server.ask(CHAT, {"messages": user("a")} | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]


def test_logit_bias_and_min_tokens(server):
    body = {"prompt": "a", "temperature": 0, "logit_bias": {"257": 100, "120": 60}, "min_tokens": 3}
    (choice,) = server.ask(TEXT, body)[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("xxx", "stop")


def test_echo_scores_the_prompt_whole_or_streamed(server, engine):
    ask = {
        "prompt": ["hé!", [104, 105]],
        "echo": True,
        "logprobs": 1,
        "max_tokens": 2,
        "temperature": 0,
        "choice": ["ok"],
    }
    (done,) = engine.generate(["hé!"], SamplingParams(2, logprobs=1, prompt_logprobs=1, choice=["ok"]))
    first, second = server.ask(TEXT, ask)[1]["choices"]
    scores = first["logprobs"]
    assert (first["text"], second["text"], scores["text_offset"]) == ("hé!ok", "hiok", [0, 1, 1, 2, 3, 4])
    assert (scores["tokens"][0], scores["token_logprobs"][0], scores["top_logprobs"][0]) == ("h", None, None)
    wanted = [report.logprob for report in done.prompt_logprobs[1:] + done.logprobs]
    assert scores["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-4)

    with closing(server.send(TEXT, ask | {"prompt": "hé!", "stream": True})) as connection:
        chunks = [chunk["choices"][0] for chunk in events(connection.getresponse())[:-1]]
    assert "".join(chunk["text"] for chunk in chunks) == "hé!ok"
    assert [token for chunk in chunks for token in chunk["logprobs"]["tokens"]] == scores["tokens"]

    _, reply = server.ask(TEXT, ask | {"prompt": "hé!", "max_tokens": 0})
    (only,) = reply["choices"]
    assert (only["text"], len(only["logprobs"]["tokens"]), reply["usage"]["completion_tokens"]) == ("hé!", 4, 0)


def test_prompt_logprobs_have_the_shape_of_vllm(server, engine):
    (done,) = engine.generate(["hi"], SamplingParams(1, prompt_logprobs=2))
    none, entry = server.ask(TEXT, {"prompt": "hi", "prompt_logprobs": 2})[1]["choices"][0]["prompt_logprobs"]
    report = done.prompt_logprobs[1]
    assert (none, entry["105"]["decoded_token"]) == (None, "i")
    assert {int(key): one["logprob"] for key, one in entry.items()} == pytest.approx({105: report.logprob} | report.top)
    assert [entry[str(token)]["rank"] for token in report.top] == [1, 2]
    _, reply = server.ask(CHAT, {"messages": user("a"), "prompt_logprobs": 0, "max_tokens": 1})
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
