"""A row is read whole, and text that reaches no prompt is named."""

import json
import re

import pytest

from dflash import OptionError, PromptError
from dflash.prompts import PromptRecord
from tests.support.prompts import LAMP, PROBE, assistant, calling, jsonl, result, system, texts, tool, user

PARTS = [{"type": "text", "text": "Read this."}, {"type": "text", "text": "Why?"}]
HISTORY = [user("How warm?"), calling("read_probe", {"room": "attic"}), result("11")]
SENT = [user("How warm?"), calling("read_probe", '{"room": "attic"}', content=None), result("11")]

LAYOUTS = {
    "system": ({"system": "s", "prompt": "q"}, "1", [system("s"), user("q")]),
    "system_prompt": ({"system_prompt": "s", "question": "q", "response": "r"}, "1", [system("s"), user("q")]),
    "context": ({"context": "c", "question": "q", "answers": ["r"]}, "1", [user("c\n\nq")]),
    "passages": ({"context": ["c", "d"], "question": "q"}, "1", [user("c\n\nd\n\nq")]),
    "quoted context": ({"context": "A shed.", "prompt": "A shed. Where?"}, "1", [user("A shed. Where?")]),
    "text parts": ({"messages": [user(PARTS)]}, "1", [user("Read this.\nWhy?")]),
    "alpaca": ({"instruction": "Sort.", "input": "b, a", "output": "a, b"}, "1", [user("Sort.\n\nb, a")]),
    "alpaca, no input": ({"instruction": "Sing.", "input": "", "output": "La."}, "1", [user("Sing.")]),
    "dolly": ({"instruction": "q", "context": "c", "response": "r"}, "1", [user("c\n\nq")]),
    "mbpp": ({"task_id": 7, "text": "Halve it.", "code": "", "test_list": []}, "7", [user("Halve it.")]),
    "longbench": ({"input": "q", "context": "c", "answers": ["r"], "_id": "k1"}, "k1", [user("c\n\nq")]),
    "longbench, no question": ({"input": "", "context": "c", "_id": "k1"}, "k1", [user("c")]),
    "_id beside a prompt": ({"prompt": "q", "_id": "k1"}, "1", [user("q")]),
    "batch": (
        {"custom_id": "r1", "method": "POST", "url": "/v1", "body": {"model": "m", "messages": [user("q")]}},
        "r1",
        [user("q")],
    ),
    "responses": ({"custom_id": "r1", "body": {"instructions": "s", "input": "q"}}, "r1", [system("s"), user("q")]),
    "preferences": ({"input": {"messages": [user("q")]}, "preferred_output": [assistant("r")]}, "1", [user("q")]),
    "a tool's result is answered": ({"messages": [*SENT, assistant("It is 11.")]}, "1", HISTORY),
    "tool history": ({"messages": [*SENT, assistant("r"), user("q")]}, "1", [*HISTORY, assistant("r"), user("q")]),
    "a call with no result": ({"messages": [*SENT[:2], user("q")]}, "1", [*HISTORY[:2], user("q")]),
    "broken arguments": (
        {"messages": [user("q"), calling("f", "{oops"), result({"é": 1})]},
        "1",
        [user("q"), calling("f", "{oops"), result('{"é": 1}')],
    ),
}


@pytest.mark.parametrize("all_turns", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_public_layouts_are_read_whole(read, caplog, name, all_turns):
    row, id, messages = LAYOUTS[name]
    assert read("a.jsonl", jsonl([row]), all_turns=all_turns) == [PromptRecord(id, tuple(messages))]
    assert not caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("q"), calling("set_lamp", "{}")], "tools": [tool(LAMP)], "parallel_tool_calls": False},
        {"messages": [user("q")], "functions": [LAMP]},
        {"prompt": "q", "tools": json.dumps([tool(LAMP)])},
        {"body": {"input": "q", "tools": [{"type": "function", **LAMP}]}},
        {"params": {"messages": [user("q")], "tools": [{"name": "set_lamp", "input_schema": LAMP["parameters"]}]}},
        {"question": [[user("q")]], "function": [LAMP]},
        {"question": "q", "function": LAMP},
    ],
)
def test_tools_take_one_shape(read, caplog, row):
    (record,) = read("a.jsonl", jsonl([row]))
    assert (record.messages, json.dumps(record.tools)) == ((user("q"),), json.dumps([tool(LAMP)]))
    assert not caplog.text


def test_older_spellings_of_a_call(read):
    call = {"name": "read_probe", "arguments": {"room": "attic"}}
    said = [("human", "q"), ("function_call", json.dumps(call)), ("observation", "11")]
    older = [user("q"), {"role": "assistant", "function_call": call}, {"role": "function", "content": "11"}]
    rows = [{"conversations": [{"from": who, "value": text} for who, text in said]}, {"messages": older}]
    expected = (user("q"), assistant("") | {"tool_calls": [tool(call)]}, {"role": "tool", "content": "11"})
    assert [record.messages for record in read("a.jsonl", jsonl(rows))] == [expected] * 2


def test_bfcl_turns_become_follow_ups(read):
    row = {"id": "m0", "question": [[system("s"), user("a")], [], [user("b")]], "function": [LAMP, PROBE]}
    expected = PromptRecord("m0", (system("s"), user("a")), ("b",), tools=(tool(LAMP), tool(PROBE)))
    assert read("a.json", jsonl([row]), all_turns=True) == [expected]


@pytest.mark.parametrize(
    ("row", "unused"),
    [
        (
            {"question": "q", "Hint Text": "h", "choices": ["x"], "answer": "r", "year": "1999"},
            "'Hint Text', 'choices'",
        ),
        ({"prompt": "q", "instruction": "i", "input": "j"}, "'instruction', 'input'"),
        ({"text": "q", "test_list": ["assert f(2) == 1"]}, "'test_list'"),
        ({"prompt": "q", "function": "def f(): ...", "tools": ["hammer"]}, "'function', 'tools'"),
        ({"prompt": "q", "context": {"title": ["t"]}}, "'context'"),
        ({"messages": [system("s"), user("q")], "system": "another"}, "'system'"),
    ],
)
def test_unused_text_is_named_once(read, caplog, row, unused):
    assert texts(read("a.jsonl", jsonl([row, row]))) == ["q", "q"]
    (warning,) = caplog.messages
    assert f"a.jsonl: the text in {unused} is not used" in warning


@pytest.mark.parametrize(
    ("row", "unused"),
    [
        ({"messages": [system("Hi") | {"name": "rules"}, user("Why?") | {"name": "ada"}]}, "'name'"),
        ({"question": [[user("Why?") | {"Name": "ada", "mood": "calm"}]]}, "'Name', 'mood'"),
        ({"input": [user("a"), assistant("b") | {"reasoning_content": "Hm."}, user("Why?")]}, "'reasoning_content'"),
        ({"messages": [user("Why?") | {"name": None, "weight": 1, "id": "m1"}, assistant("b") | {"name": "bot"}]}, ""),
        ({"messages": [user("a"), calling("f", "{}"), result("1") | {"name": "f"}, user("Why?")]}, ""),
    ],
)
def test_unused_text_in_a_message_is_named_once(read, caplog, row, unused):
    """It stays out of the record, whose hash stored runs hold."""
    records = read("a.jsonl", jsonl([row, row]))
    assert records[0].messages[-1] == user("Why?")
    named = [re.search(r"a message's (.*) is not used", record.message)[1] for record in caplog.records]
    assert named == ([unused] if unused else [])


def test_an_unused_column_is_named_as_its_header_spells_it(read, caplog):
    assert texts(read("a.csv", ",Prompt,Back Story,score,\n0,q,Once,1.5,stray\n")) == ["q"]
    assert "the text in 'Back Story', 'column 5' is not used" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl([{"id": "x", "Long Text": "{ask}", "ask": "Why?", "prompt": 7}])),
        ("a.json", json.dumps({"rows": [{"id": "x", "long_text": "{ask}", "ask": "Why?"}]})),
        ("a.csv", "Title\nid;Long Text;ask\nx;{ask};Why?\n"),
        ("a.txt", "id\tLong Text\task\nx\t{ask}\tWhy?\n"),
        ("a.md", "|id|Long Text|ask|\n|-|-|-|\n|x|{ask}|Why?|\n"),
    ],
)
def test_prompt_format_reads_any_columns(read, caplog, name, content):
    for template in (r"{long text}\n\n{ask} \\n\boxed{{}}", "{Long_Text}\n\n{ask} \\\\n\\boxed{{}}"):
        assert read(name, content, prompt_format=template) == [PromptRecord("x", (user("{ask}\n\nWhy? \\n\\boxed{}"),))]
    assert not caplog.text


def test_prompt_format_keeps_the_system_message_and_tools_unless_it_names_them(read, caplog):
    row = {"system": "s", "context": "c", "text": "q", "tests": ["t", "u"], "n": 2, "none": None, "tools": [LAMP]}
    (record,) = read("a.jsonl", jsonl([row]), prompt_format="{text} {n}{none} {tests}")
    assert (record.messages, record.tools) == ((system("s"), user("q 2 t\nu")), (tool(LAMP),))
    assert "the text in 'context' is not used" in caplog.text
    assert read("a.jsonl", jsonl([row]), prompt_format="{system}: {text}")[0].messages == (user("s: q"),)
    assert texts(read("a.txt", "a, b\nc\n", prompt_format="Say {prompt}")) == ["Say a, b", "Say c"]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("no field", OptionError, "names no column"),
        ("{a", OptionError, "unmatched brace"),
        (r"{a} \boxed{}", OptionError, "write a literal brace twice"),
        ("{a!r}", OptionError, "no plain column name"),
        (5, OptionError, "must be text"),
        ("{a} {b}", PromptError, "line 1: prompt_format names 'b', but the row has only 'a', 'empty', 'chat'"),
        ("{a.upper}", PromptError, "names 'a.upper'"),
        ("Say {empty}", PromptError, "columns that prompt_format names are empty"),
        ("{chat}", PromptError, "chat is a conversation"),
    ],
)
def test_a_format_that_cannot_work_is_refused(read, template, error, message):
    with pytest.raises(error, match=message):
        read("a.jsonl", jsonl([{"a": "x", "empty": "", "chat": [user("q")]}]), prompt_format=template)


def test_what_stands_beside_a_list_of_prompts_belongs_to_each(read, caplog):
    rows = ["a", {"question": "b", "System": "Own."}, {}, {"text": "c", "system": None}]
    beside = {"id": "set", "system": "Shared.", "context": "Doc.", "tools": [LAMP], "instruction": "Translate."}
    records = read("a.json", json.dumps(beside | {"prompts": rows}))
    assert records == [
        PromptRecord(str(number), (system(opening), user(f"Doc.\n\n{question}")), tools=(tool(LAMP),))
        for number, (opening, question) in enumerate([("Shared.", "a"), ("Own.", "b"), ("Shared.", "c")], 1)
    ]
    assert "the text in 'instruction' is not used" in caplog.text


@pytest.mark.parametrize("part", [{"input": "1, 2, 3"}, {"context": [1, 2, 3]}, {"choices": ["3", "4"]}], ids=str)
def test_an_unused_part_of_the_question_is_named_even_if_it_is_only_numbers(read, caplog, part):
    assert texts(read("a.jsonl", jsonl([{"prompt": "Add them.", "score": "0.5"} | part]))) == ["Add them."]
    assert f"the text in {next(iter(part))!r} is not used" in caplog.text
