"""Tools and reasoning through `Engine` and `AsyncEngine`, with a target that says what it is told."""

import asyncio
import json

import pytest

from dflash import AsyncEngine, OptionError, PromptError, SamplingParams, ToolCall
from dflash.chat.reply import ReplyParser
from tests.support import tiny
from tests.support.agents import CALLS, SPELT, TEMPLATES, THINKING, TOOLS, installed_script, loop_replies, with_template

ASK = [{"role": "user", "content": "Fix a.py <think>"}]
EXPECTED = [ToolCall(*call) for call in CALLS]


@pytest.fixture(scope="module")
def script():
    with installed_script() as script:
        yield script


@pytest.fixture(scope="module")
def engines(byte_pair, script, tmp_path_factory):
    pairs = {kind: with_template(byte_pair, tmp_path_factory.mktemp(kind), text) for kind, text in TEMPLATES.items()}
    return {kind: pair.engine(script, draft=None, max_batch=1) for kind, pair in pairs.items()}


def prompt_of(engine, script, conversation, **keywords):
    script.say("")
    engine.chat([conversation], **keywords)
    return script.prompts[0]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_loop_of_two_calls_in_which_each_turn_finds_the_last_in_the_prefix_cache(engines, script, kind):
    engine, conversation, answers = engines[kind], list(ASK), []
    script.say(*loop_replies(kind))
    for _ in range(3):
        hits = engine.stats().prefix_hit_tokens
        (answer,) = engine.chat([conversation], SamplingParams(seed=1), tools=TOOLS)
        if answers:
            earlier = answers[-1].prompt_token_ids + answers[-1].token_ids
            assert answer.prompt_token_ids[: len(earlier)] == earlier
            assert engine.stats().prefix_hit_tokens - hits >= len(earlier) - 16
        answers.append(answer)
        conversation.append(answer.as_message())
        conversation += [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in answer.tool_calls]
    assert [answer.text for answer in answers] == loop_replies(kind)
    assert [(one.content, one.tool_calls) for one in answers] == [("", EXPECTED[:1]), ("", EXPECTED[1:]), ("Done.", [])]
    assert {answer.reasoning for answer in answers} == {"Hm." if THINKING[kind] else None}
    assert answers[0].tool_calls[0].id != answers[1].tool_calls[0].id
    assert max(answers[1].emitted) > 30


def added_up(pieces):
    deltas = [delta for piece in pieces for delta in piece.tool_calls]
    calls = [
        ToolCall(first.name, json.loads("".join(delta.arguments for delta in deltas if delta.index == first.index)))
        for first in deltas
        if first.name
    ]
    assert [delta.id for delta in deltas if delta.id] == [call.id for call in pieces[-1].completion.tool_calls]
    return "".join(piece.reasoning for piece in pieces), "".join(piece.content for piece in pieces), calls


def test_streams_give_parallel_calls_as_deltas(engines, script):
    async def asynchronously():
        async with AsyncEngine.from_engine(engines["xml"]) as engine:
            return [piece async for piece in engine.stream(ASK, tools=TOOLS)], await engine.chat([ASK], tools=TOOLS)

    script.say(THINKING["xml"] + "Both.\n\n" + "\n".join(SPELT["xml"]))
    pieces, (whole,) = asyncio.run(asynchronously())
    assert added_up(pieces) == added_up(list(engines["xml"].stream(ASK, tools=TOOLS))) == ("Hm.", "Both.", EXPECTED)
    assert (whole.reasoning, whole.content, whole.tool_calls) == ("Hm.", "Both.", EXPECTED)
    assert engines["xml"].chat([ASK], tools=TOOLS, parallel_tool_calls=False)[0].tool_calls == EXPECTED[:1]


def test_an_interrupt_loses_and_repeats_no_delta(engines, script, monkeypatch):
    push, pushes, engine, pieces = ReplyParser.push, [], engines["json"], []

    def interrupted(parser, *arguments, **keywords):
        delta = push(parser, *arguments, **keywords)
        pushes.append(delta)
        if len(pushes) % 4 == 0:
            raise KeyboardInterrupt
        return delta

    script.say(THINKING["json"] + "\n".join(SPELT["json"]))
    engine.add(ASK, tools=TOOLS)
    monkeypatch.setattr(ReplyParser, "push", interrupted)
    while engine.busy:
        try:
            pieces += engine.step()
        except KeyboardInterrupt:
            continue
    assert len(pushes) > 8
    assert added_up(pieces) == ("Hm.", "", EXPECTED)


def test_a_call_that_max_tokens_cuts_is_no_call(engines, script):
    script.say(SPELT["json"][0])
    (answer,) = engines["json"].chat([ASK], SamplingParams(max_tokens=len(SPELT["json"][0]) - 13), tools=TOOLS)
    assert (answer.tool_calls, answer.malformed_calls, answer.content) == ([], 1, answer.text)
    (answer,) = engines["json"].chat([ASK], SamplingParams(stop="</tool_call>"), tools=TOOLS)
    assert answer.tool_calls == EXPECTED[:1]


def test_without_tools_a_call_is_text_and_a_raw_prompt_is_not_parsed(engines, script):
    script.say(THINKING["json"] + SPELT["json"][0])
    for keywords in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        (answer,) = engines["json"].chat([ASK], **keywords)
        assert (answer.reasoning, answer.content, answer.tool_calls) == ("Hm.", SPELT["json"][0], [])
    assert script.prompts[0] == script.prompts[1]
    (answer,) = engines["json"].generate(["a"])
    assert (answer.reasoning, answer.content) == (None, answer.text)


def test_a_continued_message_goes_on_in_the_part_that_it_has_open(engines, script):
    script.say(" so.</think><think>")
    for begun, parts in (("<think>It is", (" so.", "<think>")), ("It is", (None, " so.</think><think>"))):
        (answer,) = engines["json"].chat([[*ASK, {"role": "assistant", "content": begun}]], continue_final_message=True)
        assert (answer.reasoning, answer.content) == parts


def test_tags_that_are_special_tokens(script, tmp_path):
    target = tiny.write_target(tmp_path / "base", vocab_size=263, max_position_embeddings=1024)
    tiny.write_byte_tokenizer(target)
    tags = "<think>", "</think>", "<tool_call>", "</tool_call>"
    engine = with_template(tiny.TinyPair(target, None), tmp_path, TEMPLATES["json"], tags).engine(script)
    script.say(loop_replies("json")[0] + "<|mask|>")
    (answer,) = engine.chat([ASK], tools=TOOLS)
    assert {259, 260, 261, 262} <= set(answer.token_ids)
    assert (answer.reasoning, answer.content, answer.tool_calls) == ("Hm.", "", EXPECTED[:1])


def history(*arguments):
    calls = [{"id": f"c{n}", "function": {"name": "read", "arguments": own}} for n, own in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": f"c{n}", "content": f"result {n}"} for n in range(len(calls))]
    return [*ASK, {"role": "assistant", "content": None, "reasoning": "Why.", "tool_calls": calls}, *results[::-1]]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_history_as_clients_send_it(engines, script, kind):
    prompt = prompt_of(engines[kind], script, history('{"path": "one"}', ""), tools=TOOLS)
    assert prompt == prompt_of(engines[kind], script, history({"path": "one"}, {}), tools=TOOLS)
    assert prompt.index("one") < prompt.index("result 0") < prompt.index("result 1")
    assert ("Why." in prompt, "None" in prompt) == (kind != "bare", False)
    assert "cut off" in prompt_of(engines[kind], script, history('{"path": "cut off'), tools=TOOLS)
    plain = [*ASK, {"role": "assistant", "content": "Yes.", "tool_calls": []}, *ASK]
    assert "Yes.<|im_end|>" in prompt_of(engines[kind], script, plain)


def test_two_system_messages_are_joined_only_for_a_template_that_needs_it(engines, script):
    conversation = [{"role": "system", "content": text} for text in "ab"] + ASK
    assert "system\na\n\nb<|im_end|>" in prompt_of(engines["xml"], script, conversation)
    assert "system\na<|im_end|>" in prompt_of(engines["json"], script, conversation)


def test_reasoning_effort_becomes_the_nearest_level_or_the_switch(engines, script):
    def prompt(kind, **keywords):
        return prompt_of(engines[kind], script, ASK, **keywords)

    levels = [prompt("xml", reasoning_effort=effort).partition(";")[0] for effort in ("minimal", "medium", "high")]
    assert levels == ["effort=low", "effort=medium", "effort=xhigh"]
    for kind in ("json", "xml"):
        off = prompt(kind, enable_thinking=False)
        assert prompt(kind, reasoning_effort="none") == prompt(kind, enable_thinking="false") == off != prompt(kind)
    assert prompt("json", reasoning_effort="high") == prompt("json")
    with pytest.raises(PromptError, match="no such effort"):
        prompt("xml", reasoning_effort="extreme")


def test_a_function_can_be_a_tool(engines, script):
    def edit(text: str, line: int):
        """Edits.

        Args:
            text: What.
            line: Where.
        """

    script.say(SPELT["xml"][1])
    assert engines["xml"].chat([ASK], tools=[edit], enable_thinking=False)[0].tool_calls == EXPECTED[1:]


def test_a_template_that_cannot_honour_tools_is_named_once(engines, script, caplog):
    other = TEMPLATES["bare"].replace('{"name"', '[CALLS]{"name"')
    script.say(SPELT["bare"][0])
    for template in (tiny.TEMPLATE, other) * 2:
        (answer,) = engines["bare"].chat([ASK], tools=TOOLS, chat_template=template)
        assert (answer.content, answer.tool_calls) == (answer.text, [])
    ignores, unknown = (record.getMessage() for record in caplog.records)
    assert ("ignores tools" in ignores, "cannot be parsed" in unknown) == (True, True)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, "none of the tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [{"function": {"name": "f", "strict": True, "parameters": 1}}]}, "must be a schema"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": ["read"]}, "names a function"),
        ({"tools": [lambda: None]}, "cannot be a tool"),
    ],
)
def test_refusals(engines, keywords, words):
    with pytest.raises(OptionError, match=words):
        engines["json"].chat([ASK], **keywords)
