"""A sampled answer follows the target, whatever the drafter guesses."""

from collections import Counter
from itertools import product

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dflash import SamplingParams
from tests.support import tiny
from tests.support.oracles import plain, plain_model, solo, traces

PROMPT, DRAWS = [1, 3, 0, 2], 2000
WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    target = tiny.write_target(folder / "target", vocab_size=4)
    return tiny.TinyPair(target, tiny.write_drafter(folder / "draft", target))


def exact(target, knobs):
    """The probability of each answer of three tokens."""
    answers = list(product(range(4), repeat=3))
    ids = torch.tensor([PROMPT + list(answer) for answer in answers])
    scores = plain_model(target)(ids).logits[:, -4:-1].flatten(0, 1)
    for name, value in knobs.items():
        scores = WARPERS[name](value)(None, scores)
    chances = scores.softmax(-1).gather(1, ids[:, -3:].reshape(-1, 1)).view(-1, 3).prod(1)
    return dict(zip(answers, chances.tolist(), strict=True))


def p_value(counts, chances):
    """Of the chi-square test. Rare answers share one cell."""
    cells = [(counts[answer], DRAWS * chance) for answer, chance in chances.items() if DRAWS * chance >= 5]
    rest = DRAWS - sum(seen for seen, _ in cells), DRAWS - sum(expected for _, expected in cells)
    cells += [rest] if rest[1] > 0.01 else []
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    return torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(statistic / 2))


@pytest.mark.parametrize(
    "knobs",
    [
        {"temperature": 1.7},
        {"temperature": 2.0, "top_k": 2},
        {"temperature": 2.0, "top_p": 0.8},
        {"temperature": 2.0, "min_p": 0.3},
        {"temperature": 3.0, "top_k": 3, "top_p": 0.8},
    ],
    ids=str,
)
@pytest.mark.parametrize("tree_size", [None, 3])
def test_joint_counts_follow_the_target(four, knobs, tree_size):
    shape = {"speculation": "tree", "tree_size": tree_size} if tree_size else {}
    params = [SamplingParams(max_tokens=3, seed=seed, **knobs) for seed in range(DRAWS)]
    done = four.engine(max_batch=256, max_seq_len=8, **shape).generate([PROMPT] * DRAWS, params)
    counts, chances = Counter(tuple(out.token_ids) for out in done), exact(four.target, knobs)
    assert {tuple(out.emitted) for out in done} == {(1, 1), (2,)}  # drafts were both accepted and refused
    assert all(chances[answer] > 0 for answer in counts)
    assert p_value(counts, chances) > 0.001
    assert p_value(counts, exact(four.target, knobs | {"temperature": knobs["temperature"] / 1.5})) < 0.001


MIXED = [
    SamplingParams(max_tokens=30),
    SamplingParams(max_tokens=30, temperature=1.0, seed=1),
    SamplingParams(max_tokens=20, temperature=2.0, top_k=3, seed=-5),
    SamplingParams(max_tokens=30, temperature=0.7, top_p=0.8, seed=2**64 - 1),
    SamplingParams(max_tokens=25, temperature=1.5, min_p=0.1, seed=0),
]
PROMPTS = tiny.random_prompts([7, 12, 3, 20, 9])


def test_a_seeded_answer_depends_on_neither_batch_nor_drafter(pair):
    done = pair.engine(max_prefill_tokens=8).generate(PROMPTS, MIXED)
    assert traces(done) == solo(pair, PROMPTS, MIXED)
    plainly = pair.engine(draft=None).generate(PROMPTS, MIXED)
    assert [out.token_ids for out in done] == [out.token_ids for out in plainly]
    assert {count for out in plainly for count in out.emitted} == {1}
    greedy = [plain(pair.target, prompt, len(out.token_ids)) for prompt, out in zip(PROMPTS, done, strict=True)]
    assert [out.token_ids == own for out, own in zip(done, greedy, strict=True)] == [True] + [False] * 4


def test_requests_without_a_seed_differ(pair):
    first, second = pair.engine().generate([PROMPT] * 2, SamplingParams(max_tokens=60, temperature=5.0))
    assert first.token_ids != second.token_ids


def test_logits_come_in_parts_with_the_same_tokens(pair, monkeypatch):
    whole = traces(pair.engine().generate(PROMPTS, MIXED))
    monkeypatch.setattr("dflash.sampling.sampler.HEAD_ROWS", 3)
    assert traces(pair.engine().generate(PROMPTS, MIXED)) == whole
