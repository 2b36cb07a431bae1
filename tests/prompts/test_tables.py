"""Tables in every form: pandas' JSON, Markdown, TSV without quoting, Parquet and workbooks."""

import io
import json
import sys
import zipfile
from datetime import date

import pytest

from dflash import OptionError, PromptError
from dflash.prompts import PromptRecord
from tests.support.prompts import LAMP, PROBE, calling, result, system, texts, tool, user

RECORDS = [PromptRecord("a", (user("Why?"),)), PromptRecord("b", (user("How?"),))]
ROWS = [{"id": "a", "prompt": "Why?"}, {"id": "b", "prompt": "How?"}]


@pytest.mark.parametrize(
    "value",
    [
        {"columns": ["id", "prompt"], "index": [0, 1], "data": [["a", "Why?"], ["b", "How?"]]},
        {"id": {"0": "a", "1": "b"}, "prompt": {"0": "Why?", "1": "How?"}},
        {"0": ROWS[0], "1": ROWS[1]},
        {"schema": {"fields": [{"name": "id"}]}, "data": ROWS},
    ],
    ids=["split", "columns", "index", "table"],
)
def test_each_orient_of_pandas(read, value):
    assert read("a.json", json.dumps(value)) == RECORDS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", "| id | prompt |\n|---|---|\n| a | Why? |\n| b | How? |\n"),
        ("a.txt", "| id | prompt |\n|---|---|\n| a | Why? |\n| b | How? |\n"),
        ("a.csv", "id | prompt\n:-- | --:\na | Why?\nb | How?\n"),
        ("a.md", "# One\n\n|**ID**|**Prompt**|\n|-|-|\n|a|Why?|\n\n# Two\n\n|prompt|id|\n|-|-|\n|How?|b|\n"),
    ],
)
def test_markdown_tables(read, caplog, name, content):
    assert read(name, content) == RECORDS
    assert not caplog.text


def test_markdown_cells_and_the_text_around_them(read, caplog):
    content = 'Some notes.\n\n| prompt |\n|---|\n| "a" \\| b<br>`<br>` |\n| c |\n'
    assert texts(read("a.md", content)) == ['"a" | b\n`<br>`', "c"]
    assert "text outside the prompt table is not used, first on line 1" in caplog.text
    assert texts(read("a.md", "one | two\nthree\n")) == ["one | two", "three"]


@pytest.mark.parametrize(
    ("body", "expected", "warning"),
    [
        ('1\t"Finish\n2\tHi\n3\tIs it 5"\n', ['"Finish', "Hi", 'Is it 5"'], "lines 2 to 4 were read as separate rows"),
        ('q9\t"Finish\n\nq10\t5"\n', ['"Finish', '5"'], "separate rows"),
        ('1\t"Finish\n2\tHi\n', ['"Finish', "Hi"], None),
        ('1\t"Add:\nx\t3"\n2\tHi\n', ["Add:\nx\t3", "Hi"], "lines 2 to 3 were read as one row"),
        ('1\t"def f():\n\tpass"\n2\t"Hi"\n', ["def f():\n\tpass", "Hi"], None),
    ],
)
def test_stray_quotes_merge_no_rows_of_a_tsv(read, caplog, body, expected, warning):
    assert texts(read("a.tsv", "id\tprompt\n" + body)) == expected
    assert warning in caplog.text if warning else not caplog.text


def test_other_prompt_columns_and_tools_in_a_csv(read):
    alpaca = "instruction,input,tag\nSort.,b a,task\nWhy?,,question\n"
    assert texts(read("a.csv", alpaca)) == ["Sort.\n\nb a", "Why?"]
    (record,) = read("a.csv", f'system,question,tools\ns,q,"{[tool(LAMP)]}"\n')
    assert (record.messages, record.tools) == ((system("s"), user("q")), (tool(LAMP),))
    assert texts(read("a.txt", "text\ninput\n")) == ["text", "input"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"columns": ["id", "prompt"], "data": [["a"]]}', "row 1 of data has 1 cells, for 2 columns"),
        ("a.json", '{"columns": ["x", "y"], "data": [["a", "b"]]}', "row 1: there is no prompt.* only 'x', 'y'"),
        ("a.md", "Hi\n\n|x|y|\n|-|-|\n|a|b|\n", "line 3: no header names a column prompt"),
        ("a.md", "|prompt|\n|-|\n|a|b|\n", "line 3: there are more cells"),
        ("a.tsv", 'id\tprompt\n1\ta\n2\t"cut sho', "line 3: a quote opens here and never closes"),
    ],
)
def test_a_broken_table_is_refused(read, name, content, message):
    with pytest.raises(PromptError, match=message):
        read(name, content)


def parquet(rows):
    arrow, out = pytest.importorskip("pyarrow"), io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(arrow.Table.from_pylist(rows), out)
    return out.getvalue()


def test_parquet_gives_each_tool_only_its_own_parameters(read):
    history = [user("q"), calling("read_probe", "{}"), result("11")]
    rows = [
        {"id": date(2024, 1, 2), "messages": [user("q")], "tools": [tool(LAMP)], "image": b"\xff"},
        {"id": None, "messages": history, "tools": [tool(PROBE)], "image": None},
    ]
    assert read("a.parquet", parquet(rows)) == [
        PromptRecord("2024-01-02", (user("q"),), tools=(tool(LAMP),)),
        PromptRecord("2", (user("q"), calling("read_probe", {}), result("11")), tools=(tool(PROBE),)),
    ]
    with pytest.raises(PromptError, match="is damaged, or is not Parquet"):
        read("a.parquet", parquet(ROWS)[:-9])
    with pytest.raises(OptionError, match="encoding is for text files"):
        read("a.parquet", parquet(ROWS), encoding="cp1252")


def workbook(edit=lambda book: None, **sheets):
    book, out = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(out)
    return out.getvalue()


def test_a_workbook_is_read_as_it_looks(read, caplog):
    rows = [["Questions"], [], [None, "ID", "System", "Prompt"], [None, "007", "s", "a_x000D_\nb"], []]
    rows += [[None, 7.0, None, 0.1 + 0.2], [None, date(2024, 1, 2), None, True]]

    def edit(book):
        book["Main"].merge_cells("C4:C6")
        book["Main"]["XFD1048576"].number_format = "0.0"
        book["Old"].sheet_state = "hidden"

    assert read("a.xlsx", workbook(edit, Notes=[["Read me"]], Main=rows, Old=[["prompt"], ["x"]])) == [
        PromptRecord("007", (system("s"), user("a\nb"))),
        PromptRecord("7", (system("s"), user("0.3"))),
        PromptRecord("2024-01-02", (user("TRUE"),)),
    ]
    assert "only the sheet 'Main' is used, and not 'Notes'" in caplog.text
    assert texts(read("a.xlsx", workbook(A=[["x", "y"], ["a", "=1/0"]]), prompt_format="{x}!")) == ["a!"]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"A": [["prompt"], ["a"]], "B": [["question"], ["b"]]}, "the sheets 'A' and 'B' each hold prompts"),
        ({"A": [["x"], ["a"]]}, "no header names a column prompt"),
        ({"A": [["prompt"], ["a"], ["=A2"]]}, "row 3: cell A3 is a formula with no stored value"),
        ({"A": [["prompt"], ["#REF!"]]}, "row 2: cell A2 holds the error #REF!"),
    ],
)
def test_a_workbook_that_would_lose_prompts_is_refused(read, sheets, message):
    with pytest.raises(PromptError, match=message):
        read("a.xlsx", workbook(**sheets))


def test_other_archives_and_missing_packages_are_named(read, monkeypatch):
    content, out = workbook(A=[["prompt"], ["a"]]), io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.txt", "a")
    with pytest.raises(PromptError, match=r"does not load as an \.xlsx workbook"):
        read("a.zip", out.getvalue())
    with pytest.raises(PromptError, match="is not text, but application/"):
        read("a.xlsx", content[:-100])
    for name, package in (("a.xlsx", "openpyxl"), ("a.parquet", "pyarrow")):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(PromptError, match=rf"needs the `{package}` package.*dflash-engine\[eval\]"):
            read(name, content)
