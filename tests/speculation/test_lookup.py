"""Lookup, alone and beside a drafter: each request has the target's text, and the `emitted` of a reference on lists."""

import logging
from functools import cache, partial
from itertools import pairwise, product

import pytest
import torch

from dflash import KvCacheConfig, OptionError, SamplingParams
from dflash.eval import evaluate
from dflash.eval.doctor import diagnose
from dflash.ops.bigram_bonus import BONUS, DEPTH_PENALTY
from dflash.speculation.shapes import StepShape, shapes_at
from tests.support import tiny
from tests.support.copying import copy_of, grafted_chain, grafted_tree
from tests.support.oracles import assert_idle, drain, plain, preempt, traces
from tests.support.reference_drafter import reference_draft_logits
from tests.support.scripted import ScriptedPolicy, ScriptedProposer, script_target

COUNT = 30
PROMPTS, PARAMS = tiny.random_prompts([9, 17, 5]), SamplingParams(max_tokens=COUNT)
SAMPLED = [SamplingParams(COUNT, temperature=0.5, seed=1), PARAMS, SamplingParams(COUNT, repetition_penalty=0.7)]
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SMALL_PAGES = KvCacheConfig(page_size=4, kernel_page_size=2)


@cache
def draft_logits(pair, *text):
    return reference_draft_logits(pair, list(text))


def alone(pair, text):
    return [copy_of(text, 12)[0][1:]]


def on_chain(pair, text):
    return [grafted_chain([text[-1], *draft_logits(pair, *text).argmax(-1).tolist()], *copy_of(text, 4))[1:]]


def on_tree(pair, text, rows=12):
    seen = torch.tensor([[(parent, child) in pairwise(text) for child in range(6)] for parent in range(6)])
    scores = ((draft_logits(pair, *text)[:, None] + BONUS * seen).log_softmax(-1) - DEPTH_PENALTY).tolist()
    paths = [path for depth in range(4) for path in product(range(6), repeat=depth)]
    sums = {path: sum(scores[d][a][b] for d, (a, b) in enumerate(pairwise((text[-1], *path)))) for path in paths}
    return grafted_tree(dict(sorted(sums.items(), key=lambda item: -item[1])[:rows]), *copy_of(text, rows))


MODES = {
    alone: {"draft": "lookup", "block_size": 12},
    on_chain: {"lookup": True},
    on_tree: {"lookup": True, "speculation": "tree", "tree_size": 12},
}
every_mode = pytest.mark.parametrize("drafts", MODES)


def trace_of(drafts, prompt, tokens):
    """`drafts` gives the paths that a step verifies after a text."""
    emitted = []
    while (done := 1 + sum(emitted)) < len(tokens):
        paths, truth = drafts(prompt + tokens[:done]), tokens[done:-1]
        emitted.append(1 + max(n for path in paths for n in range(len(path) + 1) if list(path[:n]) == truth[:n]))
    return tokens, emitted


def wanted(pair, drafts, prompts=PROMPTS):
    return [trace_of(partial(drafts, pair), prompt, plain(pair.target, prompt, COUNT)) for prompt in prompts]


@DEVICES
@every_mode
def test_a_padded_batch_equals_the_reference(pair, drafts, device):
    done = pair.engine(device=device, **MODES[drafts]).generate(PROMPTS, PARAMS)
    assert traces(done) == wanted(pair, drafts)


@pytest.mark.parametrize("drafts", [alone, on_tree])
def test_on_a_hybrid_target(hybrid_pair, drafts):
    done = hybrid_pair.engine(**MODES[drafts]).generate(PROMPTS, PARAMS)
    assert traces(done[:1]) == wanted(hybrid_pair, drafts, PROMPTS[:1])


@pytest.mark.parametrize("drafts", [alone, on_tree])
def test_sampled_and_penalised_requests_keep_their_text(pair, drafts):
    texts = [out.token_ids for out in pair.engine(draft=None).generate(PROMPTS, SAMPLED)]
    done = pair.engine(**MODES[drafts]).generate(PROMPTS, SAMPLED)
    assert traces(done) == [trace_of(partial(drafts, pair), *case) for case in zip(PROMPTS, texts, strict=True)]


@pytest.mark.parametrize(("drafts", "rows"), [(on_chain, 4), (on_tree, 12)])
def test_long_copies_fill_every_row_and_leave_the_caches_whole(windowed_pair, monkeypatch, drafts, rows):
    """The target recites the prompt in parts, so a step of the drafter follows each long copy."""
    (prompt,) = tiny.random_prompts([64], seed=4)
    tokens = [*prompt[2:], 0, 0, 5, 5, *prompt[10:20]]
    script_target(monkeypatch, prompt + tokens)
    engine = windowed_pair.engine(**MODES[drafts], kv_cache=SMALL_PAGES)
    done = engine.generate([prompt], SamplingParams(len(tokens)))
    assert traces(done) == [trace_of(partial(drafts, windowed_pair), prompt, tokens)]
    assert (engine.block_size, engine.step_tokens) == (4, rows)
    assert done[0].emitted.count(rows) > 1
    assert_idle(engine)


def test_a_deep_branch_leaves_a_recurrent_state_whole(hybrid_pair):
    """A bias keeps the text at one token, and the log-probabilities show the state."""
    params = SamplingParams(130, logit_bias={3: 100}, logprobs=0)
    (plainly,) = hybrid_pair.engine(speculation="tree", tree_size=4).generate(PROMPTS[:1], params)
    (out,) = hybrid_pair.engine(speculation="tree", lookup=True).generate(PROMPTS[:1], params)
    assert max(out.emitted) > 40
    assert [own.logprob for own in out.logprobs] == pytest.approx([own.logprob for own in plainly.logprobs], abs=1e-3)


@every_mode
def test_a_cached_prefix_a_reused_slot_and_preemption_lose_nothing(pair, drafts):
    engine = pair.engine(**MODES[drafts], max_batch=1, max_prefill_tokens=7, kv_cache=SMALL_PAGES)
    first, _ = engine.generate(PROMPTS[:2], SamplingParams(max_tokens=12))
    prompt = PROMPTS[0] + first.token_ids
    request = engine.add(prompt, PARAMS)
    for step in range(8):
        preempt(engine) if step % 4 == 3 else engine.step()
    assert traces([drain(engine)[request]]) == wanted(pair, drafts, [prompt])
    assert engine.stats().prefix_hit_tokens > len(PROMPTS[0])
    assert engine.stats().preemptions == 2


@pytest.mark.parametrize("options", [{"draft": "lookup"}, {}])
def test_a_stop_or_a_limit_inside_a_copy(pair, monkeypatch, options):
    prompt = [0, 1, 2] * 11
    script_target(monkeypatch, prompt * 2)
    engine = pair.engine(policy=ScriptedPolicy([-1]), speculation="auto", max_seq_len=60, **options)
    done = engine.generate([prompt] * 3, [SamplingParams(stop="cabc"), SamplingParams(11), PARAMS])
    assert traces(done) == [(prompt[:count], [count - 1]) for count in (6, 11, 27)]
    assert_idle(engine)


def test_it_wraps_a_proposer_that_drafts_chains_without_scores(pair, monkeypatch):
    prompt, tokens = [0, 1, 2, 3, 4, 5], [5, 3, 1, 4, 2, 0, 0, 2, 4, 1, 3, 5, 5, *[0, 1] * 20]
    script_target(monkeypatch, prompt + tokens)
    engine = pair.engine(ScriptedProposer(prompt + tokens, [3]), **MODES[on_tree] | {"draft": None})
    (out,) = engine.generate([prompt], SamplingParams(len(tokens)))
    assert out.token_ids == tokens
    assert out.emitted[:3] == [4] * 3
    assert max(out.emitted) > 8


def test_auto_has_it_unless_it_is_turned_off(pair):
    def has_lookup(**options):
        return pair.engine(**options).core.config.lookup

    assert has_lookup(speculation="auto")
    others = {"speculation": "chain"}, {"speculation": "tree"}, {"lookup": False}, {"draft": None}
    assert not any(has_lookup(**{"speculation": "auto"} | options) for options in others)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [32]),
        ({"speculation": "tree"}, [64]),
        ({"speculation": "tree", "tree_size": 20, "block_size": 9}, [9]),
        ({"speculation": "auto"}, [1, 2, 4, 8, 14, 28, 32]),
        ({"speculation": "auto", "tree_size": 6}, [1, 2, 4, 6]),
    ],
)
def test_the_rows_of_lookup_alone(pair, options, rows):
    engine = pair.engine(draft="lookup", **options)
    assert engine.core.config.shapes == tuple(map(StepShape, rows))
    assert engine.block_size == engine.step_tokens == rows[-1]
    assert [pool.name for pool in engine.stats().pools] == ["target"]


def test_a_large_batch_is_not_sized_for_long_chains():
    assert shapes_at(256, tuple(map(StepShape, (1, 16, 32)))) == (StepShape(1), StepShape(16))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"draft": None, "lookup": True}, "pass draft='lookup'"),
        ({"draft": "lookup", "lookup": False}, "leave one of them out"),
        ({"draft": "lookup", "draft_quantization": "fp8"}, "no weights to quantise"),
        ({"draft": "lookup", "draft_revision": "v1"}, "there is no drafter"),
        ({"draft": "auto", "lookup": False}, "no drafter is known"),
        ({"draft": "auto", "draft_revision": "v1"}, "no drafter is known"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(pair, options, words):
    with pytest.raises(OptionError, match=words):
        pair.engine(**options)


def test_a_drafters_folder_named_lookup_still_loads(pair, tmp_path, monkeypatch):
    (tmp_path / "lookup").symlink_to(pair.draft)
    monkeypatch.chdir(tmp_path)
    assert pair.engine(draft="lookup").pair.drafter is not None


def test_a_target_without_a_known_drafter_gets_lookup_and_one_line(pair, caplog):
    with caplog.at_level(logging.WARNING, "dflash"):
        engine = pair.engine(draft="auto", block_size=12)
    (line,) = caplog.messages
    assert "draft='lookup'" in line
    assert engine.options.draft == "lookup"
    assert traces(engine.generate(PROMPTS, PARAMS)) == wanted(pair, alone)


@pytest.mark.parametrize(
    ("command", "code"),
    [(["generate", "abc", "--max-tokens", 4], 0), (["plan"], 0), (["eval"], 2), (["check"], 2), (["doctor"], 2)],
)
def test_only_the_commands_that_measure_a_drafter_ask_for_one(pair, cli, command, code):
    floor = ["--min-acceptance", 1] if command == ["check"] else []
    ended, _, err = cli(*command, *floor, "--model", pair.target, "--device", "cpu")
    assert (ended, "pass one with draft=" in err) == (code, code == 2)


@pytest.mark.parametrize(("drafts", "words"), [(alone, "a step; lookup alone"), (on_tree, "a step; with lookup")])
def test_a_run_says_that_it_used_lookup(pair, cli, tmp_path, drafts, words):
    (tmp_path / "prompts.txt").write_text("abcabc\nfedfed\n")
    flags = [f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in MODES[drafts].items()]
    own = "--prompts", tmp_path / "prompts.txt", "--max-tokens", 16, "--model", pair.target, "--device", "cpu", *flags
    own += () if drafts is alone else ("--draft", pair.draft)
    code, out, _ = cli("eval", *own, "--speedup", "--out", tmp_path / "run.json")
    assert (code, words in out) == (0, True)
    assert cli("check", *own, "--baseline", tmp_path / "run.json")[0] == 0


def test_a_run_without_lookup_does_not_name_it(pair):
    assert evaluate(pair.engine(), ["abc"], SamplingParams(4)).settings["lookup"] is None


@pytest.mark.parametrize(("drafts", "words"), [(alone, "there is none"), (on_chain, "leave out lookup")])
def test_the_doctor_examines_a_drafter_alone(pair, drafts, words):
    with pytest.raises(OptionError, match=words):
        diagnose(pair.engine(**MODES[drafts]), ["abc"])
