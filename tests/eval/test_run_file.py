import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash import DFlashError
from dflash.eval import RunFileError, check, compare, load_run, run_file, save_run, summarize
from dflash.eval.run import Difference, Span, Speedup
from dflash.eval.text import format_comparison, format_run
from tests.eval.runs import request, run_of

SAMPLE = Path(__file__).with_name("run-v1.json")  # as the first release wrote it: never regenerate it


def test_version_one_still_opens():
    run, stored = load_run(SAMPLE), json.loads(SAMPLE.read_text())["summary"]
    summary = summarize(run)
    assert (summary.acceptance_length, summary.reach) == (stored["acceptance_length"], stored["reach"])
    assert summary.speedup == pytest.approx(stored["speedup"])
    assert [entry.id for entry in run.requests] == ["sum", "007", "007#2"]
    assert all("".join(span.text for span in entry.spans) == entry.text for entry in run.requests)
    assert check(run, baseline=run).passed


def test_a_run_comes_back_as_it_was_saved(tmp_path):
    entry = request("007", [2, 1], prompt="é\ud800\n", text="日本語!", marks="c1d2u1", category="x", nonfinite_drafts=1)
    speedup = Speedup(9, 1.5, {"007": Difference(1, 2, 3, 0.01), "1": Difference(0, 0, 1, None)})
    run = replace(run_of(entry, [3]), seconds=0.25, speedup=speedup)
    save_run(run, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == run
    assert entry.spans == [Span("日", False), Span("本語", True), Span("!", None)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_as_an_editor_saves_it(tmp_path, encoding):
    (tmp_path / "run.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert load_run(tmp_path / "run.json") == load_run(SAMPLE)


def edited(edit):
    content = json.loads(SAMPLE.read_text())
    edit(content)
    return json.dumps(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        (SAMPLE.read_text()[:-200], "cut short"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not a run file"),
        ('{"results": []}', "not a run file"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ('{"format_version": 2}', "format_version 2.*upgrade"),
        ('{"format_version": true}', "format_version must be a whole number"),
        (edited(lambda run: run.pop("settings")), "settings is missing"),
        (edited(lambda run: run["settings"].update(model="x")), "settings: model must be an object"),
        (edited(lambda run: run["requests"].append(3)), "request 4: expected an object"),
        (edited(lambda run: run["requests"].append(run["requests"][0])), "'sum' occurs twice"),
        (edited(lambda run: run["requests"][1].pop("emitted")), "request 2: emitted is missing"),
        (edited(lambda run: run["requests"][1].update(emitted=[])), "16 tokens, but emitted is empty"),
        (edited(lambda run: run["requests"][1].update(emitted=[2, 0])), "request 2: emitted must be"),
        (edited(lambda run: run["requests"][1].update(emitted=[float("nan")])), "request 2: emitted must be"),
        (edited(lambda run: run["requests"][1].update(finish_reason="done")), "finish_reason must be one of"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_its_cause(cli, tmp_path, content, message):
    (path := tmp_path / "bad.json").write_text(content)
    with pytest.raises(RunFileError, match=message):
        load_run(path)
    code, out, err = cli("compare", SAMPLE, path)
    assert (code, out, "bad.json" in err) == (2, "", True)


def test_a_missing_file_a_folder_and_a_huge_file(tmp_path, monkeypatch):
    monkeypatch.setattr(run_file, "MAX_BYTES", 100)
    for path, message in ((tmp_path / "none", "cannot be read"), (tmp_path, "cannot be read"), (SAMPLE, "larger than")):
        with pytest.raises(RunFileError, match=message):
            load_run(path)


def places(value):
    for key in range(min(2, len(value))) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@given(st.sampled_from([None, True, -1, 0, 10**400, 1.5, float("inf"), "", "x", [], [[]], {}, {"a": []}]))
def test_any_value_in_any_place_is_read_or_refused(tmp_path_factory, value):
    path, content, sample = (
        tmp_path_factory.mktemp("run") / "run.json",
        json.loads(SAMPLE.read_text()),
        load_run(SAMPLE),
    )
    del content["summary"]
    for holder, key in places(content):
        kept, holder[key] = holder[key], value
        path.write_text(json.dumps(content))
        holder[key] = kept
        try:
            run = load_run(path)
            assert "acceptance length" in format_run(run)
            assert "result" in format_comparison(compare(sample, run))
        except DFlashError:
            continue
