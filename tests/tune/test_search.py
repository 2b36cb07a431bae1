"""The search and the ranking, on made-up timings."""

import math
import random

import pytest

from dflash.eval.run import RequestResult
from dflash.tune.candidate import PLAIN, Candidate, Timing, as_flags
from dflash.tune.ranking import Ranking
from dflash.tune.search import Space, search
from dflash.tune.text import format_ranking


def timing(rates):
    answers = [RequestResult(str(number), [1] * 11, [2] * 5, "length") for number in range(len(rates))]
    return Timing(answers, [11 / rate for rate in rates])


def candidate(settings, *rates):
    """It was timed once for each rate, on 8 prompts that all got that rate."""
    return Candidate(settings, timings=[timing([rate] * 8) for rate in rates])


class MadeUp:
    """A timer whose rate is the product of each setting's factor. A factor of 0 is a refusal."""

    def __init__(self, factors):
        self.ranked, self.again, self._factors = [], [], factors

    def time(self, settings):
        rate = math.prod(self._factors.get(entry, 1) for entry in settings.items())
        if rate and settings not in [other.settings for other in self.ranked]:
            self.ranked.append(Candidate(settings, "", 16, [timing([rate] * 8)]))

    def time_again(self, candidate):
        self.again.append(candidate.settings)
        candidate.timings *= 2


FACTORS = {
    **{("draft", "a"): 2, ("draft", "b"): 3, ("draft", "lookup"): 1.5, ("draft", "mtp"): 0},
    **{("speculation", "tree"): 1.1, ("tree_size", 32): 1.2, ("block_size", 8): 1.05, ("lookup", True): 1.1},
    **{("draft_quantization", "int8"): 1.1, ("quantization", "fp8"): 1.5, ("kv_cache_dtype", "fp8"): 1.2},
}
BEST = "--draft b --speculation tree --tree-size 32 --lookup --draft-quantization int8"


@pytest.mark.parametrize(("allowed", "more"), [(False, ""), (True, " --quantization fp8 --kv-cache-dtype fp8")])
def test_it_finds_the_fastest_and_changes_the_text_only_if_asked(allowed, more):
    timer = MadeUp(FACTORS)
    search(Space(["a", "b"], allow_text_changes=allowed), timer)
    ranking = Ranking(timer.ranked, allowed)
    assert as_flags(ranking.choice.settings) == BEST + more
    assert (timer.again[-1], ranking.choice.settings in timer.again) == (PLAIN, True)
    lines = format_ranking(ranking, [], 1).splitlines()
    assert [("!" in line[:2]) for line in lines[1:5]] == [True, True, True, False]
    assert ("only with --allow-text-changes" in lines[-1]) != allowed


def test_a_drafter_that_loses_to_lookup_still_gets_its_smaller_blocks():
    timer = MadeUp({("draft", "lookup"): 1.2, ("draft", "mtp"): 0, ("block_size", 4): 1.1})
    search(Space(["a"]), timer)
    assert {"draft": "a", "speculation": "chain", "block_size": 4} in [one.settings for one in timer.ranked]


def test_what_is_given_is_never_varied():
    timer, fixed = MadeUp(FACTORS), {"speculation": "chain", "lookup": False, "quantization": "fp8"}
    search(Space(["a"], block_sizes=[6, 3], fixed=fixed), timer)
    tried = [one.settings for one in timer.ranked[1:]]
    assert {(one["speculation"], one["lookup"], one["block_size"]) for one in tried} == {
        ("chain", False, 6),
        ("chain", False, 3),
    }
    assert not any("quantization" in one or "tree_size" in one for one in tried)


@pytest.mark.parametrize(("tuned", "chosen"), [((205, 215), "defaults"), ((300, 310), "tuned")])
def test_the_defaults_win_unless_they_lose_beyond_the_machines_noise(tuned, chosen):
    named = {"defaults": candidate({"draft": "a"}, 195, 205), "tuned": candidate({"draft": "a", "lookup": 1}, *tuned)}
    ranking = Ranking([candidate(PLAIN, 98, 102), *named.values()], False)
    assert ranking.choice is named[chosen]
    assert ("chance can explain" in format_ranking(ranking, [], 1)) == (chosen == "defaults")


@pytest.mark.parametrize(("rates", "is_unsure"), [((70, 190), True), ((198, 202), False)])
def test_a_choice_that_may_be_no_faster_than_plain_decoding_says_so(rates, is_unsure):
    ranking = Ranking([candidate(PLAIN, 98, 102), candidate({"draft": "a"}, *rates)], False)
    assert ("not surely faster" in format_ranking(ranking, [], 1)) == is_unsure


def test_a_change_of_text_must_win_beyond_chance_too():
    exact = candidate({"draft": "a", "block_size": 4}, 295, 305)
    lossy = candidate(exact.settings | {"quantization": "fp8"}, 300, 310)
    assert Ranking([candidate(PLAIN, 98, 102), candidate({"draft": "a"}, 150), exact, lossy], True).choice is exact


@pytest.mark.parametrize(("of_prompts", "of_machine"), [(0.3, 0), (0, 0.1), (0.2, 0.05)])
def test_the_interval_covers_the_true_ratio(of_prompts, of_machine):
    rng, covered, widths = random.Random(0), 0, []

    def timed(rate):
        rates = [rate * rng.lognormvariate(0, of_prompts) for _ in range(16)]
        drifts = [rng.lognormvariate(0, of_machine) for _ in range(2)]
        return Candidate(PLAIN, timings=[timing([own * drift for own in rates]) for drift in drifts])

    for _ in range(200):
        candidates = [timed(rate) for rate in (1, 2, 3, 3)]
        low, high = Ranking(candidates, False).ratio(candidates[1], candidates[0]).interval
        covered += low <= 2 <= high
        widths.append(high / low)
    assert 180 <= covered < 200
    assert sum(widths) / 200 < 1.8
