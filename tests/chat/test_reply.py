"""The reply parser, on text alone."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash.chat.json_calls import BARE_JSON, TAGGED_JSON
from dflash.chat.reply import ReplyFormat, ReplyParser
from dflash.chat.xml_calls import XML

FORMATS = {"json": TAGGED_JSON, "xml": XML, "bare": BARE_JSON}
PROPERTIES = {
    "text": {"type": "string"},
    "more": {"$ref": "#/$defs/Text"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["integer", "string"]},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "level": {"enum": ["1", "2"]},
    "tree": {"oneOf": [{"type": "object"}, {"type": "array"}]},
    "loop": {"$ref": "#/$defs/Loop"},
}
SCHEMAS = {
    "f": {"properties": PROPERTIES, "$defs": {"Text": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}},
    "g": None,
}


def spelt(kind, name, arguments):
    if kind == "xml":
        raw = {key: json.dumps(v) if isinstance(v, dict | list) else v for key, v in arguments.items()}
        inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in raw.items())
        return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"
    if kind == "bare":
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def parse_in(pieces, kind, cut_off, **form):
    parser = ReplyParser(ReplyFormat(calls=FORMATS.get(kind), schemas=SCHEMAS, **form), str)
    deltas = [parser.push(piece) for piece in pieces[:-1]] + [parser.push(pieces[-1], True, cut_off)]
    assert "".join(delta.reasoning for delta in deltas) == (parser.reasoning or "")
    assert "".join(delta.content for delta in deltas) == parser.content
    streamed = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        assert (call.name is None) == (call.id is None) == (call.index in streamed)
        name, arguments = streamed.get(call.index, (call.name, ""))
        streamed[call.index] = name, arguments + call.arguments
    good = {int(call.id): (call.name, call.arguments_json) for call in parser.tool_calls}
    assert good.items() <= streamed.items()
    for index in streamed.keys() - good.keys():  # a client that reads only the stream cannot take it for a good one
        with pytest.raises((json.JSONDecodeError, RecursionError)):
            json.loads(streamed[index][1] or "{}")
    calls = [(call.name, call.arguments) for call in parser.tool_calls]
    assert calls == [(name, json.loads(text)) for name, text in good.values()]
    return (parser.reasoning, parser.content, calls, parser.malformed_calls), streamed


def parse(text, kind, cut_off=False, **form):
    """Returns reasoning, content, calls and the malformed count, which must be the same however the text is cut."""
    generator = random.Random(len(text))
    whole = parse_in([text], kind, cut_off, **form)
    for count in (len(text), len(text) // 4, len(text) // 20):
        cuts = [0, *sorted(generator.sample(range(len(text)), count)), len(text)]
        pieces = [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]
        assert parse_in(pieces, kind, cut_off, **form) == whole
    return whole[0]


CLOSERS = ["</parameter>", "</function>", "</tool_call>", "</think>", "<tool_call>", "<think>"]
LETTERS = ["\n", "    ", "\t", "a", "12", "null", "é", "😀", '"', "\\", "{", "}", "]", "<", ";"]
# A value that ends in all three closing tags cannot be told from the call's end while the text is cut off there.
texts = st.lists(st.sampled_from(CLOSERS + LETTERS), max_size=6).map("".join)
texts = texts.filter(lambda text: "</parameter></function></tool_call>" not in "".join(text.split()))
trees = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
values = {
    "text": texts,
    "more": texts,
    "count": st.integers(),
    "flag": st.booleans(),
    "tree": st.lists(trees, max_size=2),
}
some_calls = st.lists(st.fixed_dictionaries({}, optional=values).map(lambda a: ("f", a)), min_size=1, max_size=2)


@pytest.mark.parametrize("kind", FORMATS)
@given(calls=some_calls, share=st.floats(0, 1))
def test_any_calls_survive_any_cutting_and_no_beginning_gives_a_wrong_one(kind, calls, share):
    content = "" if kind == "bare" else "  I will look."
    opening = f"<think>\nOne.\n\nTwo <b>.\n</think>\n\n{content}\n"
    parts = [spelt(kind, *call) for call in calls]
    text = opening + ("; " if kind == "bare" else "\n").join(parts)
    assert parse(text, kind) == ("One.\n\nTwo <b>.", content, calls, 0)
    end = int(share * len(text))
    whole = (end >= len(opening + parts[0])) + (len(parts) == 2 and end == len(text))
    assert parse(text[:end], kind, cut_off=True)[2] == calls[:whole]


TAGS = ["<function=f>", "<function=h>", "<parameter=text>", "<parameter=count>", "<parameter=maybe>", "<parameter="]
JSON_PARTS = ['{"name": "f", "arguments": {', '{"name": "g"', '"text": "', '"count": 1', ",", "}}", "<|python_tag|>"]
CALL_STARTS = ["<tool_call>\n<function=f>\n<parameter=text>\n", '<tool_call>{"name": "f", "arguments": {']


@settings(max_examples=150)
@given(st.lists(st.sampled_from(CLOSERS + LETTERS + TAGS + JSON_PARTS + CALL_STARTS), max_size=14), st.booleans())
def test_any_text_gives_one_result(parts, cut_off):
    text = "".join(parts)
    for kind in (*FORMATS, None):
        reasoning, content, calls, _ = parse(text, kind, cut_off)
        assert calls or reasoning is not None or content == text


EXAMPLE = spelt("xml", "f", {"text": "x", "count": 1})


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "value",
    [
        *("", "\n", "\n\n a \n\n", "12", "null", '"quoted"', "a\n</parameter>\nb", "a</parameter>", "a <parameter=x>"),
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "a</parameter><parameter=x>b",
        *(EXAMPLE, f"{EXAMPLE}\n{EXAMPLE}\n", EXAMPLE.replace("\n", "\n    "), spelt("json", "f", {})),
    ],
)
def test_a_string_survives_as_the_first_value_and_as_the_last(kind, value):
    calls = [("f", {"text": value, "more": value}), ("g", {})]
    assert parse("\n".join(spelt(kind, *call) for call in calls), kind) == (None, "", calls, 0)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("maybe", "None", None), ("maybe", "null", None), ("maybe", "nu", "nu"), ("maybe", "12", "12")),
        *(("maybe", "", ""), ("either", "12", 12), ("either", "1.5", "1.5"), ("either", '"a"', '"a"')),
        *(("flag", "True", True), ("flag", "false", False), ("count", " -3 ", -3), ("level", "1", "1")),
        *(("more", "[1]", "[1]"), ("loop", "[1]", [1]), ("undeclared", "NaN", "NaN"), ("undeclared", "2", 2)),
    ],
)
def test_the_schema_tells_an_xml_values_type(key, text, value):
    ((_, arguments),) = parse(spelt("xml", "f", {key: text}), "xml")[2]
    assert (arguments, type(arguments[key])) == ({key: value}, type(value))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("json", '<tool_call>{"arguments": {"count": 1}, "name": "f"}</tool_call>'),
        ("json", '<tool_call>\n{"name": "f", "arguments": "{\\"count\\": 1}"}\n</tool_call>\n'),
        ("json", '<tool_call>\n{"name": "f", "arguments": {"count": 1}}\n'),
        ("xml", "<tool_call><function=f><parameter=count>1</parameter></function></tool_call>"),
        ("xml", "<tool_call>\n<function=f>\n<parameter=count>\n1\n</parameter>\n</function>"),
        ("bare", '\n<|python_tag|>{"type": "function", "name": "f", "parameters": {"count": 1}}'),
    ],
)
def test_other_spellings_of_a_good_call(kind, text):
    assert parse(text, kind) == (None, "", [("f", {"count": 1})], 0)


@pytest.mark.parametrize(
    ("kind", "inner"),
    [
        ("json", '{"name": "h", "arguments": {}}'),
        ("json", '{"name": "f", "arguments": {"count": 1,}}'),
        ("json", '{"name": "f", "arguments": {"count": 1}'),
        ("json", '{"name": "f", "arguments": {"count": NaN}}'),
        ("json", '{"name": "f", "arguments": {"count": 1}}}'),
        ("json", '{"name": "f", "arguments": {}, "name": "g"}'),
        ("json", '{"name": "f", "arguments": [1]}'),
        ("json", '{"name": "f", "count": 1}'),
        ("json", '{"name": ["f"]}'),
        pytest.param("json", '{"name": "f", "arguments": {"tree": ' + "[" * 2000 + "]" * 2000 + "}}", id="deep"),
        ("xml", "<function=h>\n</function>"),
        ("xml", "<function=f\n</function>"),
        ("xml", "<function=f>\ncount=1\n</function>"),
        ("xml", "<function=f>\n<parameter=count>\nseven\n</parameter>\n</function>"),
        ("xml", "<function=f>\n<parameter=count>\n1e999\n</parameter>\n</function>"),
        ("xml", "<function=f>\n" + "<parameter=text>\na\n</parameter>\n" * 2 + "</function>"),
    ],
)
def test_a_malformed_call_is_content_and_its_neighbours_are_good(kind, inner):
    bad, good = f"<tool_call>\n{inner}\n</tool_call>", spelt(kind, "g", {})
    assert parse(f"{good}\n{bad}\n{good}", kind) == (None, bad, [("g", {})] * 2, 1)


@pytest.mark.parametrize("missing", ["</parameter>\n", "</function>\n", "</tool_call>"])
def test_an_xml_call_with_a_tag_missing_does_not_swallow_the_next_into_a_value(missing):
    call = spelt("xml", "f", {"text": "a", "more": "b"})
    text = f"{call.replace(missing, '', 1)}\n{call}"
    assert parse(text, "xml") == (None, text, [], 1)


@pytest.mark.parametrize("kind", ["json", "xml"])
def test_text_around_calls_and_a_mention_of_the_tag_are_content(kind):
    call = spelt(kind, "f", {"text": "a"})
    expected = None, "A <tool_call> follows.\nAnd:\nThat is all. ", [("f", {"text": "a"})] * 2, 0
    assert parse(f"A <tool_call> follows.\n\n{call}\nAnd: {call}\n\nThat is all. ", kind) == expected
    assert parse(f"{call}\n{call}", kind, parallel=False) == (None, "", [("f", {"text": "a"})], 0)


def test_an_answer_in_json_is_no_bare_call():
    for text in ('{"name": "Ann", "age": 3}', '{"age": 3}', f"See {spelt('bare', 'g', {})}"):
        assert parse(text, "bare") == (None, text, [], 0)
    assert parse('{"name": "f", "parameters": {"text": "a', "bare")[2:] == ([], 1)


def test_reasoning():
    assert parse("a\n</think>\n\n  b</think>", None, start="reasoning") == ("a", "  b</think>", [], 0)
    assert parse("\n<think>\n\n</think>\n\nb", None) == ("", "b", [], 0)
    assert parse("<think>\na </thi", None, cut_off=True) == ("a </thi", "", [], 0)
    assert parse("b <think>a</think>", None)[:2] == (None, "b <think>a</think>")
    assert parse("<think>a</think>", None, start="content")[:2] == (None, "<think>a</think>")


@pytest.mark.parametrize("kind", ["json", "xml"])
def test_a_call_in_the_reasoning_counts_only_if_the_model_ends_with_it(kind):
    call = spelt(kind, "g", {})
    assert parse(f"<think>a\n{call}", kind) == ("a", "", [("g", {})], 0)
    assert parse(f"<think>a\n{call}", kind, cut_off=True) == (f"a\n{call}", "", [], 0)
    assert parse(f"<think>a\n{call}\n</think>{call}", kind) == (f"a\n{call}", "", [("g", {})], 0)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("key", ["text", "maybe"])
def test_a_long_string_is_streamed_while_it_is_written(kind, key):
    text = spelt(kind, "f", {key: "first half, second half"}).partition("second")[0]
    (delta,) = ReplyParser(ReplyFormat(calls=FORMATS[kind], schemas=SCHEMAS), str).push(text).tool_calls
    assert (delta.name, delta.arguments) == ("f", f'{{"{key}": "first half, ')
