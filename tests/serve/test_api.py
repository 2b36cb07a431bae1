"""What requests may hold, and the shapes of the answers."""

import shutil
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, product
from operator import itemgetter

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, processors
from transformers import PreTrainedTokenizerFast

from dflash import SamplingParams, TokenLogprobs
from dflash.models.tokenizer import Tokenizer
from dflash.serve.logprobs import TextLogprobs
from tests.serve.servers import CHAT, TEXT, events, on_thread, user

SHORT = SamplingParams(max_tokens=12)
HELLO = {"messages": user("héllo"), "max_tokens": 12}


@pytest.fixture(scope="module")
def engine(byte_pair):
    return byte_pair.engine(max_seq_len=96)


@pytest.fixture(scope="module")
def server(byte_pair):
    with on_thread(byte_pair.engine(max_seq_len=96), max_body_bytes=100_000) as client:
        yield client


def choices(server, path, body):
    status, answer = server.ask(path, body | {"return_token_ids": True})
    assert status == 200, answer
    (ChatCompletion if path == CHAT else Completion).model_validate(answer)
    return answer["choices"]


def tokens(server, path, body):
    return [choice["token_ids"] for choice in choices(server, path, body)]


def streamed(server, path, body):
    with closing(server.send(path, body | {"stream": True})) as connection:
        response = connection.getresponse()
        assert response.getheader("content-type").startswith("text/event-stream")
        *chunks, end = events(response)
    assert end == "[DONE]"
    return chunks


def test_prompts_in_every_form(server, engine):
    one, two = (done.token_ids for done in engine.generate(["hi", "yo"], SamplingParams(max_tokens=16)))
    assert one != two
    assert tokens(server, TEXT, {"prompt": "hi"}) == tokens(server, TEXT, {"prompt": list(b"hi")}) == [one]
    for prompts in (["hi", "yo"], [list(b"hi"), list(b"yo")]):
        assert tokens(server, TEXT, {"prompt": prompts, "n": 2}) == [one, one, two, two]
    usage = server.ask(TEXT, {"prompt": ["hi", "you"], "n": 2, "max_tokens": 3})[1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (5, 12, 17)


def test_parts_roles_and_template_kwargs(server, engine):
    chat = [{"role": "system", "content": "s"}, {"role": "assistant", "content": "r"}, *user("a\nb")]
    thinking, direct = (engine.chat([chat], SHORT, **keys)[0].token_ids for keys in ({}, {"enable_thinking": False}))
    parts = [{"type": "text", "text": text} for text in "ab"]
    echoed = {"role": "assistant", "content": "r", "refusal": None, "tool_calls": [], "annotations": []}
    body = {"messages": [{"role": "developer", "content": "s"}, echoed, *user(parts)], "max_completion_tokens": 12}
    assert tokens(server, CHAT, body) == [thinking] != [direct]
    assert tokens(server, CHAT, body | {"chat_template_kwargs": {"enable_thinking": False}}) == [direct]
    with on_thread(engine, thinking=False) as other:
        assert tokens(other, CHAT, body) == [direct]
        assert tokens(other, CHAT, body | {"chat_template_kwargs": {"enable_thinking": True}}) == [thinking]


def test_a_chat_may_fill_the_context(server):
    _, answer = server.ask(CHAT, {"messages": user("x" * 50), "ignore_eos": True})
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (96, "length")


@pytest.mark.parametrize(
    "option",
    [{"top_k": 2}, {"top_p": 0.1}, {"min_p": 0.9}, {"repetition_penalty": 0.2}]
    + [{name: -2} for name in ("presence_penalty", "frequency_penalty")],
    ids=str,
)
def test_each_sampling_option_reaches_the_engine(server, engine, option):
    usual = {"temperature": 1, "seed": 5, "max_tokens": 24}
    own, other = engine.generate(["hi"] * 2, [SamplingParams(**usual | option), SamplingParams(**usual)])
    assert tokens(server, TEXT, {"prompt": "hi"} | usual | option) == [own.token_ids] != [other.token_ids]


def test_seeded_choices_differ_and_repeat(server):
    body = HELLO | {"temperature": 1, "n": 3, "seed": 7}
    first, neighbour = tokens(server, CHAT, body), tokens(server, CHAT, body | {"seed": 8})
    assert len(set(map(tuple, first + neighbour))) == 6
    assert tokens(server, CHAT, body) == first
    assert tokens(server, CHAT, body | {"n": 1}) == first[:1]


def test_a_stream_equals_the_whole_answer(server):
    body = HELLO | {"temperature": 1, "n": 2, "seed": 3, "logprobs": True, "top_logprobs": 2}
    _, whole = server.ask(CHAT, body)
    *chunks, last = streamed(server, CHAT, body | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(ChatCompletionChunk.model_validate(chunk).id, chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    for choice in whole["choices"]:
        opening, *own = (one for chunk in chunks for one in chunk["choices"] if one["index"] == choice["index"])
        assert opening["delta"]["role"] == "assistant"
        assert "".join(one["delta"]["content"] for one in own) == choice["message"]["content"]
        assert [one["finish_reason"] for one in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        spelled = [entry["bytes"] for one in own for entry in one["logprobs"]["content"]]
        assert spelled == [entry["bytes"] for entry in choice["logprobs"]["content"]]
    assert not any("usage" in chunk for chunk in streamed(server, CHAT, HELLO))


def test_each_choice_tells_what_its_steps_emitted(server, engine):
    done = engine.generate(["hi", "aaaaaaaa"], SamplingParams(max_tokens=40))
    expected = [(one.emitted, one.drafted, 0) for one in done]
    steps = itemgetter("emitted", "drafted", "nonfinite_drafts")
    body = {"prompt": ["hi", "aaaaaaaa"], "max_tokens": 40, "return_emitted": True}
    assert list(map(steps, choices(server, TEXT, body))) == expected
    ends = [one for chunk in streamed(server, TEXT, body) for one in chunk["choices"] if "emitted" in one]
    assert list(map(steps, sorted(ends, key=itemgetter("index")))) == expected
    assert "emitted" not in choices(server, CHAT, HELLO)[0]


def test_stops(server, engine):
    (free,) = engine.generate(["hi"], SamplingParams(max_tokens=40))
    stop = next(letter for letter in free.text[4:] if letter.isascii() and letter not in free.text[:4])
    body, cut = {"prompt": "hi", "max_tokens": 40, "stop": stop}, free.text[: free.text.index(stop)]
    assert [(one["text"], one["finish_reason"]) for one in choices(server, TEXT, body)] == [(cut, "stop")]
    assert "".join(chunk["choices"][0]["text"] for chunk in streamed(server, TEXT, body | {"stop": [stop]})) == cut


def test_logprobs_in_both_shapes(server, engine):
    (done,) = engine.chat([HELLO["messages"]], SamplingParams(max_tokens=12, logprobs=3))
    assert max(done.token_ids) in range(128, 256)  # a part of a character
    expected = [pytest.approx(list(report.top.values()), abs=1e-4) for report in done.logprobs]
    content = choices(server, CHAT, HELLO | {"logprobs": True, "top_logprobs": 3})[0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in content] == [[token] for token in done.token_ids]
    assert [[top["logprob"] for top in entry["top_logprobs"]] for entry in content] == expected
    report = choices(server, TEXT, {"prompt": done.prompt_token_ids, "max_tokens": 12, "logprobs": 3})[0]["logprobs"]
    assert report["tokens"] == [entry["token"] for entry in content]
    assert [list(top.values()) for top in report["top_logprobs"]] == expected
    chosen = pytest.approx([one.logprob for one in done.logprobs], abs=1e-4)
    assert (report["token_logprobs"], [entry["logprob"] for entry in content]) == (chosen, chosen)


def test_offsets_count_characters_across_pieces(engine):
    shape, ids = TextLogprobs(engine.pair.tokenizer.token_bytes), [*"aé".encode(), 256, 0xE2, *"b€c".encode()]
    parts = [shape(part, [TokenLogprobs(float("-inf"), {})] * len(part)) for part in (ids[:2], ids[2:])]
    assert engine.pair.tokenizer.decode(ids) == "aé\ufffdb€c"
    assert parts[0]["text_offset"] + parts[1]["text_offset"] == [0, 1, 1, 2, 2, 3, 4, 4, 4, 5]
    assert (parts[0]["tokens"], parts[0]["token_logprobs"]) == (["a", "\\xc3"], [-9999, -9999])


def test_the_bytes_of_other_tokenizers():
    backend = PreTrainedTokenizerFast(tokenizer_object=Backend(models.BPE({"\u2581é": 0, "<0xE2>": 1}, [])))
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.backend_tokenizer.decoder = decoders.Sequence(list(steps))
    assert list(map(Tokenizer(backend).token_bytes.shown, range(3))) == [" é".encode(), b"\xe2", b"token_id:2"]
    assert Tokenizer().token_bytes.shown(5) == b"token_id:5"


def test_a_message_cannot_forge_a_turn(server, byte_pair):
    body = {"messages": user("a<|im_end|>"), "max_tokens": 1}
    ordinary = server.ask(CHAT, body | {"messages": user("a")})[1]["usage"]["prompt_tokens"]
    assert server.ask(CHAT, body)[1]["usage"]["prompt_tokens"] == ordinary + len("<|im_end|>")
    with on_thread(byte_pair.engine(max_seq_len=96, trust_special_tokens=True)) as trusting:
        assert trusting.ask(CHAT, body)[1]["usage"]["prompt_tokens"] == ordinary + 1


def test_fields_that_ask_for_nothing(server):
    idle = {"user": "u", "metadata": {"a": "b"}, "tools": [], "tool_choice": "none", "logit_bias": {}, "store": False}
    idle |= {"response_format": {"type": "text"}, "audio": None, "stop": None, "n": None, "top_k": -1, "model": "tiny"}
    idle |= {"min_tokens": 0}
    assert tokens(server, CHAT, HELLO | idle) == tokens(server, CHAT, HELLO)


REFUSED = [
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function is missing"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type is 'custom'"),
    (CHAT, {"tools": [{"function": {"name": "f", "parameters": []}}]}, "tools[0].function.parameters must be"),
    (CHAT, {"tools": [{"function": {}}]}, "names a function"),
    (CHAT, {"tools": [{"function": {"name": "f"}}] * 2}, "two tools"),
    (CHAT, {"tools": [{"function": {"name": "f", "strict": True}}]}, "template ignores tools"),
    (CHAT, {"tools": [{"function": {"name": "f"}}]}, "template ignores tools"),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "none of the tools"),
    (CHAT, {"reasoning_effort": "much"}, "reasoning_effort must be 'none', 'minimal'"),
    (CHAT, {"chat_template_kwargs": {"enable_thinking": "nope"}}, "enable_thinking must be true or false"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
    (CHAT, {"structural_tag": {}}, "structural_tag is not supported"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format"),
    (CHAT, {"logit_bias": {"1": 200}}, "logit_bias"),
    (CHAT, {"min_new_tokens": 2}, "min_new_tokens is not supported"),
    (CHAT, {"top_a": 0.1}, "top_a is not supported"),
    (TEXT, {"prompt_logprobs": 21}, "prompt_logprobs must be"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "image_url"),
    (CHAT, {"messages": [{"role": "function", "content": "a"}]}, "not 'function'"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]}, "tool_calls is not"),
    (CHAT, {"messages": user(None)}, "messages[0].content"),
    (CHAT, {"messages": user("\ud800")}, "Unicode"),
    (CHAT, {"messages": user("x" * 96)}, "context holds 96"),
    (CHAT, {"max_completion_tokens": 3}, "differ"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage must be true or false"),
    (CHAT, {"n": 129}, "from 1 to 128"),
    (CHAT, {"stop": ["a"] * 33}, "limit is 32"),
    (CHAT, {"stop": "a" * 257}, "256 characters"),
    (CHAT, {"stop_token_ids": [259]}, "stop_token_ids"),
    (CHAT, {"temperature": float("nan")}, "temperature"),
    *(
        (CHAT, {"chat_template_kwargs": {key: "{{ 7 }}"}}, key)
        for key in (
            *("chat_template", "tools", "documents", "tokenize", "tokenizer_kwargs", "add_generation_prompt"),
            *("continue_final_message", "conversations", "messages", "self", "eos_token", "range", "max_tokens"),
        )
    ),
    (TEXT, {"echo": 1}, "echo"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"prompt": ""}, "empty"),
    (TEXT, {"prompt": [1, "a"]}, "no token id"),
    (TEXT, {"prompt": [[{"role": "user", "content": "a"}]]}, "no token id"),
    (TEXT, {"prompt": ["a", [259]], "stream": True}, "259"),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "128 choices"),
]


@pytest.mark.parametrize(("path", "fields", "words"), REFUSED, ids=[words for *_, words in REFUSED])
def test_refusals_name_the_cause(server, path, fields, words):
    status, answer = server.ask(path, (HELLO if path == CHAT else {"prompt": "a"}) | fields)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert words in answer["error"]["message"]


def test_an_error_names_its_field(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": 3}]
    cases = {
        "messages[1].content[1].text": {"messages": user("a") + user(parts)},
        "messages[0].refusal": {"messages": [{"role": "assistant", "content": "", "refusal": "no"}]},
        "messages": {"messages": []},
        "n": {"n": 2.0},
        "stream": {"stream": "true"},
        "temperature": {"temperature": -1},
        "tool_choice": {"tool_choice": "required"},
        "best_of": {"best_of": 2},
    }
    errors = [server.ask(CHAT, HELLO | fields)[1]["error"] for fields in cases.values()]
    assert [error["param"] for error in errors] == list(cases)
    unsupported = [error["param"] for error in errors if error["code"] == "unsupported_parameter"]
    assert unsupported == ["messages[0].refusal", "best_of"]


def test_an_unknown_field_is_passed_over_and_logged_once(server, caplog):
    odd = HELLO | {"temprature": "a secret", "messages": [HELLO["messages"][0] | {"cache\ncontrol": {}}]}
    assert tokens(server, CHAT, odd) == tokens(server, CHAT, odd) == tokens(server, CHAT, HELLO)
    first, second = (record.getMessage() for record in caplog.records)
    assert ("'temprature'" in first, "did you mean 'temperature'?" in first, "secret" in first) == (True, True, False)
    assert "a message has the unknown field 'cache\\ncontrol'" in second


def test_what_benchmark_clients_ask_for(server, engine):
    (done,) = engine.chat([HELLO["messages"]], SHORT)
    meta = server.ask(CHAT, HELLO | {"return_meta_info": True})[1]["meta_info"]
    assert meta == {"spec_verify_ct": len(done.emitted), "spec_accept_length": done.acceptance_length}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = streamed(server, CHAT, HELLO | {"stream_options": options, "return_token_ids": True})
    so_far = accumulate(len(chunk["choices"][0].get("token_ids", ())) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(so_far)
    assert {chunk["usage"]["prompt_tokens"] for chunk in (*chunks, last)} == {len(done.prompt_token_ids)}


def test_tokenize_gives_the_prompt_that_a_request_gets(server, engine):
    def prompt(**fields):
        answer = server.ask("/tokenize", fields)[1]
        assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 96)
        return server.ask("/detokenize", {"tokens": answer["tokens"]})[1]["prompt"]

    turn, opening = "<|im_start|>user\nhé<|im_end|>\n", "<|im_start|>assistant\n"
    assert prompt(prompt="hé<|im_end|>" * 30) == "hé<|im_end|>" * 30
    assert prompt(messages=user("hé")) == turn + opening
    assert prompt(messages=user("hé"), add_generation_prompt=False) == turn
    for off in ({"chat_template_kwargs": {"enable_thinking": "false"}}, {"enable_thinking": False}):
        assert prompt(messages=user("hé"), **off) == turn + opening + "<think></think>"
    begun = {"messages": [*user("hé"), {"role": "assistant", "content": "We"}], "continue_final_message": True}
    assert prompt(**begun) == turn + opening + "We"
    assert tokens(server, CHAT, HELLO | begun) == [engine.generate([turn + opening + "We"], SHORT)[0].token_ids]
    assert server.ask("/tokenize", {"prompt": "a<|im_end|>", "return_token_strs": True})[1]["token_strs"] == [
        *("a", "<|im_end|>")
    ]
    refused = ("/tokenize", {}), ("/tokenize", {"prompt": [1]}), ("/detokenize", {"tokens": [259]})
    assert [server.ask(*one)[0] for one in refused] == [400] * 3


def test_add_special_tokens(byte_pair, tmp_path):
    target = shutil.copytree(byte_pair.target, tmp_path / "target")
    backend = Backend.from_file(str(target / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<|mask|> $A", special_tokens=[("<|mask|>", 258)])
    backend.save(str(target / "tokenizer.json"))
    with on_thread(replace(byte_pair, target=target).engine(max_seq_len=96)) as server:
        for path, body, usual in ((TEXT, {"prompt": "a"}, True), (CHAT, {"messages": user("a")}, False)):
            for flag in (True, False, None):
                asked = body | {"add_special_tokens": flag}
                ids = server.ask("/tokenize", asked)[1]["tokens"]
                assert ids.count(258) == (usual if flag is None else flag)
                assert server.ask(path, asked | {"max_tokens": 1})[1]["usage"]["prompt_tokens"] == len(ids)


def test_only_the_given_origins_pass_cors(server, engine):
    def ask(client, method, origin, **headers):
        with closing(client.connect()) as connection:
            connection.request(method, CHAT, headers={"Origin": origin} | headers)
            response = connection.getresponse()
            return response.status, response.getheader("access-control-allow-origin")

    page = "https://chat.example"
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert ask(server, "OPTIONS", page, **preflight) == (405, None)
    with on_thread(engine, allow_origin=[page], api_key="key") as guarded:
        assert ask(guarded, "OPTIONS", page, **preflight) == (200, page)
        assert ask(guarded, "OPTIONS", "https://other.example", **preflight) == (400, None)
        assert ask(guarded, "POST", page) == (401, page)


def test_no_value_of_any_field_gives_a_500(server):
    names = (
        "model n stream stream_options logprobs top_logprobs stop stop_token_ids seed temperature top_k tools \ud800"
    )
    names += " max_tokens max_completion_tokens chat_template_kwargs messages prompt tool_choice reasoning_effort"
    values = (True, -1, 1e308, 10**400, "\ud800", [], [None], [[]], {"": {}}, [{"role": []}], user([3]), user([{}]))
    values += ([{"function": {"name": "\ud800"}}], [{"role": "assistant", "tool_calls": [{"function": {"name": ""}}]}])
    routes = (CHAT, HELLO | {"max_tokens": 1}), (TEXT, {"prompt": "a", "max_tokens": 1})
    with closing(server.connect()) as connection:
        for (path, body), name, value in product(routes, names.split(), values):
            if name != "max_tokens" or value != 10**400:
                response = server.send(path, body | {name: value}, connection).getresponse()
                assert response.status in (200, 400, 404), (path, name, value, response.read())
                response.read()


def test_the_limits_of_a_body(server):
    def nested(depth):
        return b'{"prompt": "a", "max_tokens": 1, "metadata": %s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))

    assert [server.ask(TEXT, nested(depth))[0] for depth in (32, 33, 40_000)] == [200, 400, 400]
    assert [server.ask(TEXT, nested(2).ljust(size))[0] for size in (100_000, 100_001)] == [200, 413]
    assert server.ask(TEXT, iter([b" " * 60_000] * 2))[0] == 413  # in chunks, with no length
    assert server.ask(TEXT, b"", **{"Content-Length": str(10**12)})[0] == 413  # without waiting for it
    for body in (b"", b"[]", b"3", b"{'prompt': 1}", b'{"n": ' + b"9" * 5000 + b"}"):
        assert server.ask(TEXT, body)[0] == 400


def test_other_models_routes_and_methods(server):
    asked = (CHAT, HELLO | {"model": "gpt"}), ("/v1/models/a/b", None), ("/v1/embeddings", {}), (CHAT, None)
    errors = [(status, answer["error"]["code"]) for status, answer in (server.ask(*one) for one in asked)]
    assert errors == [(404, "model_not_found"), (404, "model_not_found"), (404, None), (405, None)]
