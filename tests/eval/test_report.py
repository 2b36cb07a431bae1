from dataclasses import replace
from html.parser import HTMLParser

import pytest

from dflash.eval import save_run
from dflash.eval.report import page, plots, render_comparison, render_report
from dflash.eval.run import Difference, RequestResult, Run, Speedup

SETTINGS = {"model": {"name": "me/target"}, "draft": {"name": "me/drafter"}, "block_size": 4}
FAST = RequestResult("fast", [1] * 5, [4], "length", category="a", prompt="Count.", text="0 1 2 3 4", marks="c1d6c2")
SLOW = RequestResult("slow", [1] * 5, [1, 2, 1], "stop", category="b", prompt="Spell.", text="abcde", marks="c2d1c1u1")


class Page(HTMLParser):
    """The page as a browser would take it: each element, and each text with the elements around it."""

    def __init__(self, run, new=None):
        super().__init__()
        self.elements, self.texts, self._open = [], [], []
        self.feed((render_comparison(run, new) if new else render_report(run)).encode().decode())
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag != "meta":
            self._open.append(dict(attributes).get("class", tag))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, text):
        self.texts.append((tuple(self._open), text))

    def inside(self, name):
        return [text for around, text in self.texts if name in around and text.strip()]


def test_figures_and_plots():
    shown = Page(Run(SETTINGS, [FAST, SLOW], seconds=2.0, speedup=Speedup(10, 5.0, {})))
    assert shown.inside("value") == ["2.00", "2.67", "1.00", "5.0", "2.50×"]
    tips = [text for around, text in shown.texts if around[-2:] == ("rect", "title")]
    assert tips[:3] == ["draft 1: 50.0% of steps", "draft 2: 25.0% of steps", "draft 3: 25.0% of steps"]
    assert [tip for tip in tips[3:] if not tip.endswith(": 0")] == ["1.2 to under 1.4: 1", "4 to under 4.2: 1"]
    assert "Every answer is the same." in shown.inside("section")


def test_a_column_is_as_tall_as_the_axis_says():
    for chart, value in ((plots.reach_chart([0.5, 0.1]), "50%"), (plots.request_histogram([1] * 40 + [3] * 90), "40")):
        level = {text: y for y, text in chart.y_ticks}[value]
        assert plots.BOTTOM - chart.columns[0].height == pytest.approx(level)
        assert max(column.height for column in chart.columns) <= plots.BOTTOM - plots.TOP


def test_answers_are_coloured_and_the_worst_comes_first():
    pieces = [(around[-1], text) for around, text in Page(Run(SETTINGS, [FAST, SLOW])).texts if "answer" in around]
    assert pieces == [
        *(("mark", "ab"), ("drafted", "c"), ("mark", "d"), ("i", "e")),
        *(("mark", "0"), ("drafted", " 1 2 3"), ("mark", " 4")),
    ]


def test_users_text_stays_text():
    def run(text):
        request = replace(SLOW, id=text, category=text, prompt=text, text=text * 3)
        request = replace(request, marks="".join(f"{mark}{len(text)}" for mark in "cdu"))
        settings = {"model": {"name": text}, "draft": {"name": text}, text: [text]}
        return Page(Run(settings, [request], 1.0, Speedup(1, 1.0, {text: Difference(0, 1, 2, None)})))

    hostile = "</title></style></div><script>alert(1)</script><img src=x onerror=alert(1)>\"'&amp;{{ 7 * 7 }}<!--"
    shown = run(hostile)
    assert shown.elements == run("harmless").elements
    assert shown.inside("prompt") == [hostile]
    assert shown.inside("answer") == [hostile] * 3
    assert run("a\0\x1b\u202e\ud83d\n\t").inside("prompt") == ["a\\x00\\x1b\\u202e\\ud83d\n\t"]


def test_the_page_needs_nothing_else():
    shown = Page(Run(SETTINGS, [FAST, SLOW]))
    targets = {attributes[key] for _, attributes in shown.elements for key in ("href", "src") if key in attributes}
    assert targets == {f"#{attributes['id']}" for _, attributes in shown.elements if "id" in attributes}
    assert not {"script", "link", "img"} & {tag for tag, _ in shown.elements}
    assert not any(word in shown.inside("style")[0] for word in ("url(", "@import"))


def test_errors_come_first_and_a_run_without_steps_has_a_page():
    failed = RequestResult("failed", [], [], "error")
    shown = Page(Run(SETTINGS, [SLOW, replace(FAST, nonfinite_drafts=2), failed]))
    assert [text[-2:] for text in shown.inside("alarm")] == ["1.", "2."]
    assert [text for text in shown.inside("summary") if text in ("fast", "slow", "failed")] == [
        "fast",
        "failed",
        "slow",
    ]
    for requests in ([], [failed]):
        assert Page(Run({}, requests)).inside("value") == ["–"] * 4


def test_a_large_run_keeps_every_answer_and_unfolds_few():
    shown = Page(Run(SETTINGS, [replace(SLOW, id=str(number)) for number in range(250)]))
    assert len(shown.inside("prompt")) == 250
    assert sum("open" in attributes for _, attributes in shown.elements) == 1 + page.OPEN_ANSWERS


def two_runs(text="abcdefghi" * 10, name="fell"):
    """The second request loses its drafts from token 41 to token 72, and has another last token."""
    base = RequestResult(name, [*range(89)], [4] * 22, "length", prompt=name, text=text[:89], marks="c1" + "d3c1" * 22)
    marks = "c1" + "d3c1" * 10 + "c32" + "d3c1" * 4
    new = replace(
        base, token_ids=[*range(88), 0], emitted=[4] * 10 + [1] * 32 + [4] * 4, text=text[:88] + "!", marks=marks
    )
    return Run(SETTINGS, [FAST, base]), Run(SETTINGS | {"draft": {"name": name}}, [FAST, new])


def test_two_runs_show_which_requests_fell_and_where():
    shown = Page(*two_runs())
    assert shown.inside("falls")[6:] == [
        *("fell", "collapsed", "4.00", "1.91", "parts after 88 characters"),
        "tokens 41 to 72: 32 steps for 8",
    ]
    lost = [text for around, text in shown.texts if around[-2:] == ("answer", "lost")]
    assert lost == [("abcdefghi" * 10)[start : start + 3] for start in range(41, 73, 4)]
    assert shown.inside("settings")[3:] == ["draft.name", "me/drafter", "fell"]
    assert Page(*[two_runs()[0]] * 2).inside("result") == ["passed: within the tolerance of 2%"]


def test_without_marks_the_worst_stretch_is_placed_in_the_text():
    base, new = (replace(run, requests=[replace(r, marks="") for r in run.requests]) for run in two_runs())
    lost = [text for around, text in Page(base, new).texts if around[-2:] == ("answer", "lost")]
    assert lost == [("abcdefghi" * 10)[40:72]]


def test_users_text_stays_text_in_a_comparison():
    hostile = "</title></div><script>alert(1)</script><img src=x>\"'&amp;{{ 7 * 7 }}<!--"
    shown = Page(*two_runs(hostile * 2, hostile))
    assert (shown.elements, shown.inside("prompt")) == (Page(*two_runs()).elements, [hostile])


def test_compare_writes_its_page_and_never_over_a_run(cli, tmp_path):
    paths = tmp_path / "base.json", tmp_path / "new.json"
    for run, path in zip(two_runs(), paths, strict=True):
        save_run(run, path)
    assert cli("compare", *paths, "--report", tmp_path / "page.html")[0] == 1
    assert "collapsed: fell" in (tmp_path / "page.html").read_text()
    code, _, err = cli("compare", *paths, "--report", paths[1])
    assert (code, "would overwrite" in err) == (2, True)
