"""What each grammar allows, by random walks through its masks. `jsonschema` and our own parser judge the results."""

import json
import random
import re
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from dflash import SamplingParams
from dflash.chat.reply import ReplyParser
from dflash.engine.inputs import InputProcessor, may_compile
from dflash.errors import OptionError
from dflash.sampling.masks import DraftLinks, mask_words
from tests.support.agents import SPELT, TEMPLATES, THINKING, TOOLS
from tests.support.tiny import BYTE_VOCABULARY, END_OF_TURN

ANCHOR = DraftLinks(np.array([0]), np.array([-1]), np.array([-1]))
CHAT = [{"role": "user", "content": "Go."}]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1, max_length=6, description="A name.")
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = {
    "any object": {"type": "object"},
    "pydantic": Owner.model_json_schema(),
    "lengths": record(a={"type": ["string", "null"], "maxLength": 40, "format": "uri"}),
    "allOf": {"allOf": [record(a={"type": "integer"}), record(a={"minimum": 5}, b={"type": "boolean"})]},
    "beside anyOf": {"properties": {"a": {"type": "null"}, "b": {"const": 1}}, "anyOf": [{"required": ["b"]}]},
    "beside $ref": {"definitions": {"n/m": {"type": "integer"}}, "$ref": "#/definitions/n~1m", "maximum": -3},
    "undeclared": {"type": "object", "required": ["a"], "additionalProperties": {"type": "boolean"}},
    "enum of a type": {"type": "string", "enum": ["é", 1, None]},
    "any items": record(a={"type": "array", "minItems": 1}, b={"type": "object", "minProperties": 1}),
    "many places": record(**{f"p{n}": {"type": "null"} for n in range(30)}),
    "patterns beyond ASCII": record(a={"pattern": r"^[A-Za-zÀ-ÿ\s]{3}$"}, b={"pattern": "^😀.{9}$"}),
    "patterns with a quote": record(a={"pattern": r'^[^"]{9}$'}, b={"pattern": r'^[a"\\\n]{4}\.$'}),
    "no type": {"minimum": 1000},
    "tuple": {"type": "array", "prefixItems": [{"type": "null"}, {"enum": [[1], {"a": 2}]}], "minItems": 2},
    "keywords as names": record(type={"type": "null"}, **{"not": {"const": "a (=b"}}),
}


@pytest.fixture(scope="module")
def inputs(byte_pair):
    return InputProcessor(byte_pair.engine().pair.tokenizer, BYTE_VOCABULARY, 4096)


def allowed(matcher):
    mask = np.empty((1, mask_words(BYTE_VOCABULARY)), np.int32)
    matcher.fill(mask, ANCHOR)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:BYTE_VOCABULARY]).tolist()


def walks(request, count=12):
    """Returns random answers. Whatever closes something is favoured, so that they end."""
    for seed in range(count):
        draw, matcher, text = random.Random(seed), request.grammar.matcher(), []
        while END_OF_TURN not in text:
            assert len(text) < 3000
            options = [token for token in allowed(matcher) if token < 128 or token == END_OF_TURN] or allowed(matcher)
            weights = [1 + 12 * (token == END_OF_TURN or chr(token) in '"]}\t') for token in options]
            new = draw.choices(options, weights)
            if b"<parameter=text>" in bytes(text[-40:]) and len(options) > 120 and draw.random() < 0.5:
                new = list(b"\n</parameter>")
            matcher.advance(new)
            text += new
        yield bytes(text[:-1]).decode()


def reaches(request, tokens):
    matcher = request.grammar.matcher()
    try:
        matcher.advance(tokens)
    except RuntimeError:
        return None
    return matcher


def takes(request, text):
    matcher = reaches(request, list(text.encode()))
    return matcher is not None and END_OF_TURN in allowed(matcher)


def chat(inputs, kind, params=None, **options):
    return inputs.from_either(CHAT, params, {"chat_template": TEMPLATES[kind], **options})


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_schemas_grammar_allows_is_valid(inputs, name):
    for text in walks(inputs.request([1], SamplingParams(json_schema=SCHEMAS[name]))):
        jsonschema.validate(json.loads(text), SCHEMAS[name])


def test_json_may_be_laid_out_as_models_do_but_not_padded_without_end(inputs):
    value = {"name": "Ann", "pet": {"kind": "dog", "friend": {"kind": "dog", "friend": None}}}
    for schema in (Owner, json.dumps(Owner.model_json_schema()), {"type": "object"}):
        request = inputs.request([1], SamplingParams(json_schema=schema))
        for layout in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}):
            assert takes(request, json.dumps(value, **layout))
        for start in ("{", '{"name"', '{"name":', '{"name": "Ann",'):
            assert not any(reaches(request, list((start + space * 60).encode())) for space in " \n\t")


def test_a_choice_is_taken_to_the_letter(inputs):
    choices = ['a"b', "back\\slash", "two\nlines", "é😀", "a|b", "[x]*", "\x01"]
    request = inputs.request([1], SamplingParams(choice=choices))
    assert all(takes(request, choice) for choice in choices)
    assert set(walks(request)) <= set(choices)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": [1]}, "must be a JSON schema"),
        ({"json_schema": {"type": "text"}}, 'json_schema cannot be used: Unsupported type "text"'),
        ({"json_schema": record(a={"type": "array", "uniqueItems": True})}, "enforce uniqueItems (at #/properties/a)"),
        ({"json_schema": {"not": {}}}, "cannot enforce not"),
        ({"json_schema": {"type": "number", "multipleOf": 0.5}}, "cannot enforce this multipleOf"),
        ({"json_schema": {"pattern": "a+", "maxLength": 2}}, "a length beside a pattern"),
        ({"json_schema": {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}}, "two values of pattern"),
        ({"json_schema": {"$ref": "other.json"}}, "must point into the schema itself"),
        ({"json_schema": {"$ref": "#/$defs/a"}}, "points to nothing"),
        ({"json_schema": {"$ref": "#"}}, "allows no value"),
        ({"json_schema": {"$ref": "#", "type": "object"}}, "more than 32 levels"),
        ({"json_schema": {"properties": []}}, "properties at # must be an object"),
        ({"json_schema": {"maxLength": "3"}}, "must be a whole number"),
        ({"json_schema": record(**{f"p{n}": {} for n in range(2001)})}, "more than 2,000 subschemas"),
        ({"regex": "a" * 100_001}, "the limit is 100,000"),
        ({"regex": "." * 500}, "too long to compile"),
        ({"regex": "a?" * 200}, "too long to compile"),
        ({"regex": ".{0,100}a.{0,101}b.{0,102}"}, "too long to compile"),
        ({"grammar": "root ::= " + "[^a] " * 500}, "too long to compile"),
        ({"grammar": "root ::= " + "x " * 40 + '\nx ::= [^a] | ""'}, "too long to compile"),
        ({"json_schema": {"pattern": "((.{20}){20}){20}"}}, "too long to compile"),
        ({"json_schema": {"patternProperties": {"." * 500: {}}}}, "too long to compile"),
        ({"json_schema": {"pattern": r"\d{1,2001}"}}, "a count in a pattern is above the limit of 2,000"),
        ({"json_schema": record(**{f"p{n}": {} for n in range(51)}) | {"maxProperties": 60}}, "more than 50 prop"),
        ({"json_schema": record(a={"pattern": "(?!a)[ab]"})}, "Lookahead is not supported yet (at #/properties/a)"),
        ({"json_schema": {"pattern": r"C:\\\w+"}}, "the quote, backslash or control character in the pattern"),
        ({"json_schema": {"pattern": r'(.|["\n])+'}}, "the quote, backslash or control character in the pattern"),
        ({"json_schema": {"const": 1, "enum": [2]}}, "allows no value"),
        ({"grammar": "root ::= é"}, "line 1, column 10: Unexpected character"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "\ud800"}, "regex"),
        ({"grammar": 'start ::= "a"'}, "grammar cannot be used"),
        ({"choice": "yes"}, "choice must be a list"),
        ({"choice": []}, "not empty"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice cannot be given together"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(inputs, params, cause):
    with pytest.raises(OptionError, match=re.escape(cause)) as refusal:
        inputs.request([1], SamplingParams(**params))
    assert ".cc:" not in str(refusal.value)


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"json_schema": record(Größe={"enum": ["année"]})}, '{"Größe": "année"}'),
        ({"json_schema": {"const": r"\xe9e"}}, r'"\\xe9e"'),
        ({"json_schema": {"pattern": r"é\x41b"}}, '"éAb"'),
        ({"regex": r"\x41b\\x41"}, r"Ab\x41"),
        ({"grammar": '\ufeffroot ::= "\\x41b"\r\n'}, "Ab"),
        ({"regex": ".{0,1000}"}, "abc"),
        ({"json_schema": {"pattern": r"^(?P<name>[\w-]{1,255})$"}}, '"a-b"'),
    ],
)
def test_a_grammar_takes_the_text_that_it_spells(inputs, params, text):
    assert takes(inputs.request([1], SamplingParams(**params)), text)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_many_strings_with_a_length_are_within_the_cost(inputs, kind):
    parameters = record(**{f"p{n}": {"type": "string", "maxLength": 100 + n} for n in range(20)})
    assert chat(inputs, kind, tools=[{"function": {"name": "f", "parameters": parameters, "strict": True}}]).grammar


def test_the_grammar_begins_after_the_reasoning(inputs):
    params = SamplingParams(choice=["yes"])
    may, must, closed = (
        chat(inputs, "json", params),
        chat(inputs, "xml", params),
        chat(inputs, "json", params, enable_thinking=False),
    )
    answers = ["yes", "<think>\nno</think>\n\nyes", "no\n</think>\n\nyes", "<think>yes", "<think></think>no"]
    assert [takes(may, answer) for answer in answers] == [True, True, False, False, False]
    for request in (must, inputs.request(must.prompt, params)):
        assert [takes(request, answer) for answer in answers] == [False, True, True, False, False]
    for request in (closed, chat(inputs, "bare", params), inputs.request([1], params)):
        assert [takes(request, answer) for answer in answers] == [True, False, False, False, False]


ARGUMENTS = record(
    mode={"enum": ["a b", "c"]},
    text={"type": "string"},
    short={"type": "string", "maxLength": 3},
    id={"type": "string", "pattern": "^[a-c]{2}$"},
    flag={"type": ["boolean", "null"]},
    owner={"$ref": "#/$defs/cat"},
) | {"$defs": {"cat": Cat.model_json_schema()}, "required": ["mode", "owner"]}
STRICT = [
    {"type": "function", "function": {"name": "act", "parameters": ARGUMENTS, "strict": True}},
    {"type": "function", "function": {"name": "wait"}},
]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_required_call_parses_and_fits_its_schema(inputs, kind):
    request, names = chat(inputs, kind, tools=STRICT, tool_choice="required", enable_thinking=False), set()
    for text in walks(request):
        parser = ReplyParser(request.reply, str)
        parser.push(text, final=True)
        assert (bool(parser.tool_calls), parser.malformed_calls, parser.content) == (True, 0, ""), text
        for call in parser.tool_calls:
            names.add(call.name)
            jsonschema.validate(call.arguments, ARGUMENTS if call.name == "act" else {"maxProperties": 0})
    assert names == {"act", "wait"}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_tool_choice_and_strict_allow_what_they_should(inputs, kind):
    read, edit = SPELT[kind]
    answers = [read, edit, f"{read}\n{edit}", "Done.", edit.replace("7", "x"), '{"n": 1}']
    several, strict = kind != "bare", [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    json_object = {"type": "json_schema", "json_schema": {"schema": record(n={"type": "integer"})}}
    for options, wanted in [
        ({"tool_choice": "required"}, [True, True, several, False, False, False]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [True, True, False, False, False, False]),
        ({"tool_choice": {"type": "function", "function": {"name": "edit"}}}, [False, True, *[False] * 4]),
        ({"tools": strict}, [True, True, several, True, False, several]),
        ({"response_format": json_object}, [True, True, several, False, False, True]),
    ]:
        request = chat(inputs, kind, **{"tools": TOOLS} | options)
        assert [takes(request, THINKING[kind] + answer) for answer in answers] == wanted, options
    assert chat(inputs, kind, tools=TOOLS).grammar is None


def test_only_a_chat_with_a_grammar_waits_for_the_threads_that_compile(inputs):
    for options in (
        {"tools": TOOLS, "tool_choice": "auto", "response_format": None},
        {"tools": None},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": STRICT},
        {"response_format": {"type": "json_object"}},
    ):
        assert may_compile(None, options) == (chat(inputs, "json", **options).grammar is not None), options


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(inputs):
    loose = {"name": "f", "parameters": record(a={"type": "array", "uniqueItems": True}, b={"pattern": r"\p{L}"})}
    request = chat(inputs, "bare", tools=[{"function": loose}], tool_choice="required")
    assert takes(request, '{"name": "f", "parameters": {"a": [1, 1], "b": "é"}}')
    with pytest.raises(OptionError, match="the parameters of 'f': a grammar cannot enforce uniqueItems"):
        chat(inputs, "bare", tools=[{"function": loose | {"strict": True}}])
    with pytest.raises(OptionError, match="the chat has a response_format too"):
        chat(inputs, "bare", SamplingParams(regex="a"), response_format={"type": "json_object"})
