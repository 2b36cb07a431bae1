import codecs
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash import DFlashError, OptionError, PromptError
from dflash.prompts import PromptRecord, file_rows, keys, load, load_prompts, text
from tests.support.prompts import assistant, jsonl, texts, user

ROWS = [
    {"id": "007", "category": "maths", "prompt": "What is 1,5 + 2; and why?"},
    {"id": "1e3", "category": "chat", "prompt": 'Is "crème brûlée" worth €3?'},
    {"id": "null", "category": "code", "prompt": "def f():\n\treturn 1\n"},
    {"id": "x", "category": "chat", "prompt": "007"},
]


RECORDS = [PromptRecord(row["id"], (user(row["prompt"]),), category=row["category"]) for row in ROWS]


def table(entries, delimiter=",", **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(entries[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(entries)
    return out.getvalue()


LAYOUTS = {
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "lines.txt": jsonl(ROWS),
    "no-extension": json.dumps(ROWS, indent=2),
    "list.JSON": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "list.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "examples": ROWS}),
    "gaps.jsonl": "\n \n" + jsonl(ROWS[:2]) + "\n{}\n" + jsonl(ROWS[2:]) + "\n\n",
    "upper.jsonl": jsonl({key.upper(): value for key, value in row.items()} for row in ROWS),
    "fenced.json": f"```json\n{json.dumps(ROWS)}\n```\n",
    "commas.csv": table(ROWS),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(ROWS, ";"),
    "sep.csv": "sep=;\n" + table(ROWS, ";"),
    "tabs.tsv": table(ROWS, "\t"),
    "tabs.csv": table(ROWS, "\t"),
    "unicode-text.txt": table(ROWS, "\t"),
    "title.csv": 'Prompts for "March,,\n,,\n' + table(ROWS),
    "one-word-title.csv": "Questions\nExported on Monday\n\n" + table(ROWS, ";"),
    "upper.csv": table(ROWS).replace("id,category,prompt", "ID,Category,PROMPT"),
    "gaps.csv": table(ROWS).replace("\n1e3", "\n,,\n\n1e3") + ",,\n",
    "joined.csv": table(ROWS[:2]) + table(ROWS[2:]),
    "index.csv": table([{"": number, **row, "notes": "x"} for number, row in enumerate(ROWS)]),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda content: content.encode("utf-8-sig"),
    "utf-16": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda content: codecs.BOM_UTF16_BE + content.encode("utf-16-be"),
    "utf-16-unmarked": lambda content: content.encode("utf-16-le"),
    "utf-32": lambda content: content.encode("utf-32"),
    "windows": lambda content: content.replace("\n", "\r\n").encode("cp1252"),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "gzip": lambda content: gzip.compress(content.encode("utf-16")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_reads_the_same_however_it_was_saved(read, name):
    for saving, encode in SAVINGS.items():
        assert read(name + ".gz" * (saving == "gzip"), encode(LAYOUTS[name])) == RECORDS, saving


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.txt",
            "007\n\n  two, three \r\n[1] cite\nfeed\fand\u2028on",
            ["007", "  two, three", "[1] cite", "feed\fand\u2028on"],
        ),
        ("a.txt", '{"a": 1}\n[1, 2]\n', ['{"a": 1}', "[1, 2]"]),
        ("a.txt", "Rhyme: answer, question\nnext\n", ["Rhyme: answer, question", "next"]),
        ("a.txt", "Prompt\none\n", ["one"]),
        ("a.csv", 'prompt\nOne, two; three\n"a ""b"""\nNA\ntrue\n', ["One, two; three", 'a "b"', "NA", "true"]),
        ("a.csv", 'id, question\n1, "a, b" \n2, c\n', ["a, b", "c"]),
        ("a.csv", "id,prompt\n1,  indented \n2,[1]\n", ["  indented ", "[1]"]),
        ("a.csv", "prompt\n" + "x" * 200_000, ["x" * 200_000]),
        ("a.tsv", 'id\tprompt\n1\t"To be" is whose?\n2\tb\n', ['"To be" is whose?', "b"]),
        ("a.csv", table([{"turns": '["a", "b"]'}, {"turns": "['c', 'd']"}, {"turns": "e"}]), ["a", "c", "e"]),
        ("a.csv", table([{"id": 1, "messages": json.dumps([user("a")])}]), ["a"]),
        ("a.json", '["007", "b"]', ["007", "b"]),
        ("a.json", '{"prompts": ["a", "b"]}', ["a", "b"]),
        ("a.json", '{"prompt": "a", "data": [1]}', ["a"]),
        ("a.json", json.dumps([user("a"), assistant("b")]), ["a"]),
        ("a.json", json.dumps([[user("a")], [user("b")]]), ["a", "b"]),
        ("a.jsonl", jsonl([[user("a")], [user("b")]]), ["a", "b"]),
        ("a.jsonl", '"a"\n\ufeff{"question": "b", "prompt": null}\n', ["a", "b"]),
        ("a.txt", "Er sagte „Spaß“ und ging…\n".encode("cp1252"), ["Er sagte „Spaß“ und ging…"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_text_stays_text(read, name, content, expected):
    records = read(name, content)
    assert texts(records) == expected
    assert [record.id for record in records] == [str(number + 1) for number in range(len(expected))]


def test_conversations_keep_their_history_or_become_follow_ups(read):
    system = {"role": "system", "content": "s"}
    talk = [system, user("a"), assistant("b"), user("c"), assistant("d")]
    speakers = zip(("Human", "gpt", "human"), "abc", strict=True)
    content = jsonl(
        [
            {"question_id": 81, "turns": ["a", "c"]},
            {"id": 7.0, "messages": talk, "prompt": "a"},
            {"system": "s", "conversations": [{"from": who, "value": said} for who, said in speakers]},
            {"messages": [user([{"type": "text", "text": "a"}])], "tag": "e\u0301"},
        ]
    )
    assert read("a.jsonl", content) == [
        PromptRecord("81", (user("a"),)),
        PromptRecord("7", tuple(talk[:4])),
        PromptRecord("3", tuple(talk[:4])),
        PromptRecord("4", (user("a"),), category="é"),
    ]
    assert [(record.messages, record.follow_ups) for record in read("a.jsonl", content, all_turns=True)] == [
        ((user("a"),), ("c",)),
        ((system, user("a")), ("c",)),
        ((system, user("a")), ("c",)),
        ((user("a"),), ()),
    ]


GOOD = '{"prompt": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": "b"\n' + GOOD, "line 3: this is not valid JSON"),
        ("a.jsonl", GOOD + '{"note": "b"}', "line 2: there is no prompt, .* only 'note'.*--prompt-format"),
        ("a.jsonl", GOOD + '{"prompt": 7}', "line 2: prompt must be text, not 7"),
        ("a.jsonl", GOOD + '{"id": 5, "prompt": " "}', "line 2: the prompt is empty"),
        ("a.jsonl", GOOD + '{"prompt": "a", "question": "b"}', "line 2: prompt and question hold different"),
        ("a.jsonl", GOOD + '{"prompt": "a", "Prompt": "b"}', "line 2: prompt is given twice"),
        ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: prompt is given twice"),
        ("a.jsonl", GOOD + '{"id": 1, "prompt": "b"}', "line 2: the id '1' is also that of line 1"),
        ("a.jsonl", GOOD + '{"prompt": "\\ud83d"}', "line 2: prompt holds half a surrogate"),
        ("a.jsonl", GOOD + "[" * 100_000, "line 2: this is nested too deeply"),
        ("a.jsonl", jsonl([{"messages": [assistant("a")]}]), "line 1: messages has no message from the user"),
        ("a.jsonl", jsonl([{"messages": [{"role": "cat", "content": "a"}]}]), "line 1: .* the role 'cat'"),
        ("a.jsonl", jsonl([{"messages": [user([{"type": "image"}])]}]), "line 1: the content .* must be text"),
        ("a.jsonl", '["a", "b"]\n["c"]\n', "line 2: more follows the list"),
        ("a.json", '[\n"a",\n5\n]', "line 3, item 2: expected text or an object"),
        ("a.json", '[\n"a",\n"b"', "line 3: the file ends inside its list"),
        ("a.json", '{"prompt": ["a", "b"]}', "line 1: prompt holds a list"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "'train' and 'test' each hold prompts"),
        ("a.csv", "one,two\na,b\n", "line 1: no header names a column prompt"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', "line 4: there are more cells"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote opens here and never closes"),
        ("a.csv", 'id,prompt\n1,"a" b\n', "line 2: text follows a closing quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns are named prompt"),
        ("a.csv", "id,turns\n1,['a' 'b']\n", "line 2: turns starts with \\[ but is not a JSON list"),
        ("a.csv", "id,prompt\n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
        ("a.txt", " \n", "holds no prompts"),
        ("a.txt", "a\nb\0", "line 2: there is a NUL"),
        ("a.txt", "é\n".encode() + "é\n".encode("cp1252"), "line 2: this is not valid UTF-8"),
        ("a.txt", "天空为什么是蓝色的".encode()[:-1], "line 1: this is not valid UTF-8"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2: this is not valid UTF-16"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-6], "damaged gzip"),
        ("a.jsonl.xz", lzma.compress(jsonl(ROWS).encode()), "is not text, but application/x-xz"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("a.yaml", "- a\n", ".yaml files are not read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_broken_is_named(read, name, content, message):
    with pytest.raises(PromptError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("module", "limit", "content", "message"),
    [
        (text, "MAX_BYTES", "a" * 101, "more than 100 bytes"),
        (text, "MAX_BYTES", gzip.compress(b"a" * 101, mtime=0), "more than 100 bytes"),
        (file_rows, "MAX_LINES", "a\n" * 101, "more than 100 lines"),
        (keys, "MAX_CHARACTERS", "a" * 101, "line 1: prompt has 101 characters"),
        (load, "MAX_PROMPTS", "a\n" * 101, "more than 100 prompts"),
    ],
    ids=range(5),
)
def test_size_limits(read, monkeypatch, module, limit, content, message):
    monkeypatch.setattr(module, limit, 100)
    assert read("a.txt", "a" * 100)
    with pytest.raises(PromptError, match=message):
        read("a.txt", content)


def test_limit_counts_prompts_and_stops_reading(read):
    assert texts(read("a.jsonl", GOOD + "{}\n" + GOOD + "broken", limit=2)) == ["a", "a"]
    for limit in (0, -1, 1.5, True):
        with pytest.raises(OptionError, match="limit"):
            load_prompts(limit=limit)


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, jsonl(ROWS).encode())
    os.close(writing)
    assert load_prompts(f"/dev/fd/{reading}") == RECORDS
    os.close(reading)


def test_a_missing_file_is_not_taken_for_a_hub_id():
    with pytest.raises(PromptError, match=r"data/gone\.jsonl cannot be read"):
        load_prompts("data/gone.jsonl")
    with pytest.raises(PromptError, match=r"no file gsm9k.*gsm8k"):
        load_prompts("gsm9k")


_PROMPTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).filter(str.strip)


@given(st.lists(_PROMPTS, min_size=1, max_size=4), st.sampled_from([",", ";", "\t", "json"]))
def test_any_text_survives(tmp_path_factory, prompts, layout):
    entries = [{"id": number, "prompt": prompt} for number, prompt in enumerate(prompts)]
    path = tmp_path_factory.mktemp("any") / ("a.jsonl" if layout == "json" else "a.csv")
    path.write_bytes((jsonl(entries) if layout == "json" else table(entries, layout)).encode())
    assert texts(load_prompts(path)) == prompts


@given(st.sampled_from(sorted(LAYOUTS)), st.integers(0, 300), st.integers(0, 20), st.binary(max_size=3))
def test_damage_gives_prompts_or_a_message(tmp_path_factory, name, at, cut, inserted):
    path, content = tmp_path_factory.mktemp("damaged") / name, LAYOUTS[name].encode()
    path.write_bytes(content[:at] + inserted + content[at + cut :])
    try:
        outcome = all(texts(load_prompts(path)))
    except DFlashError as error:
        outcome = name in str(error)
    assert outcome


def test_the_built_in_set_covers_each_category_within_five_prompts():
    records = load_prompts()
    assert records == load_prompts("builtin")
    counts = Counter(record.category for record in records)
    assert counts == {"maths": 6, "code": 6, "chat": 6, "other-languages": 6, "long-context": 4}
    assert {record.category for record in load_prompts(limit=5)} == set(counts)


def test_the_agent_set_has_tools_and_calls_only_those(caplog):
    records = load_prompts("builtin-agent")
    assert [record.category for record in records] == ["tool-call", "tool-result", "code-edit", "code-agent"] * 6
    for record in records:
        names = {tool["function"]["name"] for tool in record.tools}
        called = {call["function"]["name"] for message in record.messages for call in message.get("tool_calls", ())}
        assert called <= names
        assert bool(names) == (record.category != "code-edit")
        assert (record.messages[-1]["role"] == "tool") == (record.category in ("tool-result", "code-agent"))
    assert not caplog.records


def test_reading_imports_neither_torch_nor_datasets():
    code = "import sys, dflash.prompts as p; p.load_prompts(); sys.exit(bool({'torch', 'datasets'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
