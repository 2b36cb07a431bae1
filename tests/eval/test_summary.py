import random
from dataclasses import replace

import pytest

from dflash.eval import summarize
from dflash.eval.intervals import change_interval, pooled_interval, t_quantile
from dflash.eval.summary import Split
from dflash.eval.text import format_run
from tests.eval.runs import even, request, run_of


def test_the_three_conventions_and_the_reach():
    """Block 4, with accepted drafts [3] and [0, 1, 0]."""
    summary = summarize(run_of([4], [1, 2, 1], block_size=4))
    assert (summary.acceptance_length, summary.accepted_drafts) == (2.0, 1.0)
    assert summary.mean_of_requests == pytest.approx(2.667, abs=1e-3)
    assert summary.reach == [1 / 2, 1 / 4, 1 / 4]
    assert (summary.requests, summary.steps, summary.tokens) == (2, 4, 10)


def test_splits_and_the_worst():
    summary = summarize(
        run_of(
            request("a", [6, 4, 2], prompt_tokens=120, category="code"),
            request("b", [1, 2], prompt_tokens=600, category="code"),
            request("c", [3], prompt_tokens=5),
            request("d", []),
        )
    )
    assert summary.by_category == [Split("(none)", 2, 1, 3.0), Split("code", 2, 5, 3.0)]
    assert summary.by_context == [Split("0-127", 2, 3, 13 / 3), Split("128-255", 1, 1, 2), Split("512-1023", 1, 2, 1.5)]
    assert [split.name for split in summary.worst] == ["b", "c", "a"]
    assert summary.mean_of_requests == pytest.approx((4 + 1.5 + 3) / 3)


def test_a_run_with_no_step_has_no_figures():
    run = replace(run_of([]), seconds=0.5)
    summary = summarize(run)
    assert (summary.acceptance_length, summary.interval, summary.mean_of_requests) == (None, None, None)
    assert (summary.reach, summary.tokens_per_second) == ([], 2)
    assert "acceptance length  -" in format_run(run)


def test_ids_cannot_drive_the_terminal():
    shown = format_run(run_of(request("a\x1b[2J\nb", [2], category="\u202ex")))
    assert "a\\x1b[2J\\nb" in shown
    assert "\\u202ex" in shown


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (3, 3.182), (10, 2.228), (1000, 1.962)])
def test_t_quantiles(freedom, tabled):
    assert t_quantile(freedom) == pytest.approx(tabled, rel=2e-3)


def test_the_intervals_cover_the_truth_95_times_in_100():
    rng, covered = random.Random(0), [0, 0]
    for _ in range(600):
        counts = [rng.randint(10, 50) for _ in range(12)]
        base, new = ([request(0, even(n + rng.randint(-5, 5), 120)) for n in counts] for _ in range(2))
        low, high = pooled_interval(base)
        covered[0] += low < 4 < high
        low, high = change_interval(base, new)
        covered[1] += low < 0 < high
    assert [count / 600 for count in covered] == pytest.approx([0.95, 0.95], abs=0.025)
