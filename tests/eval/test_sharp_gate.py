"""What a gate on acceptance alone lets through: garbage that drafts well, and one request among very many."""

import random
from dataclasses import replace

import pytest

from dflash.eval import check, compare, comparison, save_run
from dflash.eval.text import format_comparison
from dflash.runner.step import ModelStep
from tests.eval.runs import changed, diverged, even, request, run_of, steps

BASE = run_of(*(steps(3, seed) for seed in range(16)))
THOUSAND = run_of(*(steps(6, seed, 63) for seed in range(1000)))


def with_texts(run, tokens, count=None):
    """Gives the first requests another text, which drafts well."""
    edited = [replace(r, token_ids=tokens(r), emitted=even(16)) for r in run.requests[:count]]
    return run_of(*edited, *run.requests[len(edited) :])


def test_answers_of_one_token_fail_with_and_without_a_baseline():
    garbage = with_texts(BASE, lambda _: [0] * 256)
    verdict = check(garbage, baseline=BASE)
    assert verdict.comparison.change > 4
    assert (verdict.passed, len(verdict.comparison.degenerated)) == (False, 16)
    assert "16 of 16 texts differ" in str(verdict)
    assert [outcome.name for outcome in check(garbage, min_acceptance=2).outcomes if not outcome.passed] == ["answers"]
    assert check(with_texts(BASE, lambda _: [0] * 256, 8))
    assert check(garbage, baseline=garbage)
    assert "0 of 16 texts differ" in str(check(BASE, baseline=BASE))


@pytest.mark.parametrize(
    ("tokens", "named"),
    [
        ([0] + [999] * 255, ["0"]),
        ([*range(100)] + [999] * 156, ["0"]),  # as after a NaN in the cache
        ([*range(100)] + [7] * 156, []),  # as a repeating decimal
        ([*range(100)] + [998, 999] * 78, []),
    ],
)
def test_one_answer_that_sticks_is_named_and_one_loop_is_not(tokens, named):
    result = compare(BASE, with_texts(BASE, lambda _: tokens, 1))
    assert (result.degenerated, result.regression) == (named, bool(named))


def test_answers_that_end_early_fail_only_if_far_more_shrank_than_grew():
    def cut(run, count):
        short = [replace(r, token_ids=r.token_ids[:1], emitted=[], finish_reason="stop") for r in run.requests[:count]]
        return run_of(*short, *run.requests[count:])

    verdict = check(cut(BASE, 10), baseline=BASE)
    assert (verdict.passed, verdict.comparison.cut_short) == (False, [r.id for r in BASE.requests[:10]])
    assert "ended far sooner than in the baseline" in str(verdict)
    assert compare(BASE, cut(BASE, 9)).cut_short == []
    assert compare(cut(run_of(*BASE.requests[::-1]), 6), cut(BASE, 10)).cut_short == []


def test_loops_fail_only_if_far_more_began_than_ended():
    def looping(run, count):
        return with_texts(run, lambda r: r.token_ids[:64] + [900, 901, 902] * 64, count)

    assert len(compare(BASE, looping(BASE, 10)).degenerated) == 10
    assert compare(BASE, looping(BASE, 9)).degenerated == []
    assert compare(looping(run_of(*BASE.requests[::-1]), 6), looping(BASE, 10)).degenerated == []


@pytest.mark.parametrize(
    ("at", "count", "fails"), [(0, 16, True), (3, 16, True), (1, 13, True), (20, 16, False), (0, 3, False)]
)
def test_texts_that_part_far_sooner_than_rounding_explains(at, count, fails):
    result = compare(BASE, run_of(*(diverged(r, at) for r in BASE.requests[:count]), *BASE.requests[count:]))
    assert (result.regression, result.change, "beyond rounding" in format_comparison(result)) == (fails, 0, fails)


def test_copies_of_one_prompt_meet_one_near_tie():
    base = run_of(*(replace(entry, prompt_hash="same") for entry in BASE.requests))
    assert not compare(base, run_of(*(diverged(entry, 0) for entry in base.requests))).regression


def test_texts_that_part_as_under_rounding_raise_no_alarm():
    rng = random.Random(0)
    for size in (3, 16) * 100:
        base = run_of(*BASE.requests[:size])
        new = run_of(*(diverged(entry, int(rng.expovariate(0.02))) for entry in base.requests))
        assert not compare(base, new).regression


@pytest.mark.parametrize("index", range(0, 1000, 125))
def test_one_request_in_a_thousand_that_falls_by_half_on_the_same_text(index):
    halved = changed(THOUSAND, index, emitted=even(2 * len(THOUSAND.requests[index].emitted), 63))
    assert [fall.id for fall in compare(THOUSAND, halved).collapsed] == [str(index)]


@pytest.mark.parametrize(
    ("before", "after", "settings", "new_settings", "collapsed"),
    [
        (4, 8, {}, {}, True),
        (4, 7, {}, {}, False),
        (4, 7, {"hardware": {"dtype": "float32"}}, {}, True),
        (4, 7, {"deterministic": True}, {}, True),
        (4, 7, {"deterministic": True}, {"hardware": {"dtype": "float16"}}, False),
        (1, 2, {"deterministic": True}, {}, False),
        (4, 8, {}, {"draft": {"hash": "another"}}, False),
        (4, 8, {"speculation": "auto"}, {}, False),
    ],
)
def test_only_the_same_drafter_has_no_sampling_noise(before, after, settings, new_settings, collapsed):
    base = run_of(request("x", [1] * (before - 1) + [17 - before]), *BASE.requests, **settings)
    new = run_of(request("x", even(after, 16)), *BASE.requests, **settings | new_settings)
    assert bool(compare(base, new).collapsed) == collapsed


@pytest.mark.parametrize("error", [MemoryError, ZeroDivisionError, EOFError])
def test_an_internal_error_has_its_own_exit_code(cli, tmp_path, monkeypatch, error):
    def fail(*arguments, **keywords):
        raise error

    save_run(BASE, tmp_path / "run.json")
    monkeypatch.setattr(comparison, "compare", fail)
    code, out, err = cli("compare", tmp_path / "run.json", tmp_path / "run.json")
    assert (code, out, "error: " in err) == (3, "", True)


def test_a_step_that_raises_is_an_internal_error(cli, pair, monkeypatch):
    monkeypatch.setattr(ModelStep, "decode", lambda *arguments: 1 / 0)
    assert cli("check", *pair.flags, "--limit", 1, "--max-tokens", 4)[:2] == (3, "")
