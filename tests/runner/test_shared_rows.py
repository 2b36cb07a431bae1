"""With shared rows, each request has the target's text, and the rows and `emitted` of a reference on lists."""

import math
import random
from dataclasses import replace

import pytest
import torch

from dflash import KvCacheConfig, OptionError, SamplingParams
from dflash.eval import evaluate
from dflash.runner.shared_rows import SharedRows
from dflash.speculation.shapes import StepShape
from tests.support import tiny
from tests.support.copying import copy_of, grafted_tree, on_tree
from tests.support.kernels import DEVICE
from tests.support.mtp import write_mtp_pair
from tests.support.oracles import assert_idle, drain, preempt, traces
from tests.support.scripted import ScriptedPolicy

PROMPTS, ROWS, BUCKET, STEPS = tiny.random_prompts([9, 17, 5]), 3, 4, 5
SHARED = {"speculation": "tree", "tree_size": ROWS, "shared_rows": True, "max_batch": BUCKET}
MIXED = [
    SamplingParams(40, logprobs=0),
    SamplingParams(40, temperature=1.0, seed=1, presence_penalty=0.5, logprobs=0),
    SamplingParams(40, temperature=0.5, top_k=3, seed=2, logit_bias={1: 1.0}, logprobs=0),
]
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def lookup_alone(pair, text, rows):
    return grafted_tree({(): 0.0}, *copy_of(text, rows))


def reference(pair, drafts, texts):
    """Returns each request's first `drafted` and `emitted`. The batch's padding takes one row."""
    drafted, emitted = ([[] for _ in texts] for _ in range(2))
    for _ in range(STEPS):
        done = [1 + sum(own) for own in emitted]
        trees = [
            drafts(pair, prompt + text[:count], 4 * ROWS)
            for prompt, text, count in zip(PROMPTS, texts, done, strict=True)
        ]
        ranked = sorted(
            (-score, row, number, path)
            for number, tree in enumerate(trees)
            for row, (path, score) in enumerate(tree.items())
        )
        for number, text in enumerate(texts):
            paths = [path for *_, owner, path in ranked[: BUCKET * ROWS - 1] if owner == number]
            truth = tuple(text[done[number] :])
            drafted[number].append(len(paths) - 1)
            emitted[number].append(1 + max(len(path) for path in paths if path == truth[: len(path)]))
    return drafted, emitted


def assert_same_answers(done, wanted):
    assert [out.token_ids for out in done] == [out.token_ids for out in wanted]
    logprobs = [[token.logprob for out in outs for token in out.logprobs] for outs in (done, wanted)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_the_best_rows_are_verified_and_each_request_keeps_its_first(seed):
    generator = random.Random(seed)
    requests, drafted = generator.randint(2, 6), generator.randint(3, 9)
    rows, values = generator.randrange(2, drafted), [0.0, -1.0, -1.0, -2.5, -1e30, -math.inf, math.nan]
    scores = torch.tensor([generator.choices(values, k=drafted) for _ in range(requests)])
    is_live = torch.tensor([generator.random() < 0.8 for _ in range(requests)])
    shared = SharedRows.of(scores, is_live, rows)

    counts = shared.starts.diff().tolist()
    assert (sum(counts), min(counts) > 0) == (requests * rows, True)
    kept = [(number, row) for number, count in enumerate(counts) for row in range(count)]
    assert [divmod(source, drafted) for source in shared.sources.tolist()] == kept
    assert [shared.places[at].item() for at in kept] == list(range(len(kept)))

    def worth(number, row):
        path = scores[number, : row + 1]
        return path.min().item() if is_live[number] and not path.isnan().any() else -math.inf

    left = [worth(number, count) for number, count in enumerate(counts) if count < drafted]
    assert min(worth(number, row) for number, row in kept if row) >= max(left)
    for fewer in range(1, rows + 1):  # the policy learns from `needs` what a smaller step would have emitted
        assert (shared.needs < fewer).sum(1).tolist() == SharedRows.of(scores, is_live, fewer).starts.diff().tolist()


@DEVICES
@pytest.mark.parametrize(("name", "drafts"), [("pair", on_tree), ("hybrid_pair", on_tree), ("pair", lookup_alone)])
def test_a_padded_batch_equals_the_reference(request, name, drafts, device):
    pair = request.getfixturevalue(name)
    wanted = pair.engine(draft=None).generate(PROMPTS, MIXED)
    options = {"lookup": True} if drafts is on_tree else {"draft": "lookup"}
    engine = pair.engine(device=device, kv_cache=KvCacheConfig(page_size=4), **SHARED, **options)
    for cache in engine.core.runner.caches.values():
        cache.pool.fill_(torch.nan)
    done = engine.generate(PROMPTS, MIXED)
    assert_same_answers(done, wanted)
    drafted, emitted = reference(pair, drafts, [out.token_ids for out in wanted])
    assert [out.drafted[:STEPS] for out in done] == drafted
    assert [out.emitted[:STEPS] for out in done] == emitted
    assert max(map(max, drafted)) > ROWS
    assert_idle(engine)


@pytest.mark.kernel
def test_kernels_give_the_tokens_and_acceptance_of_the_torch_forms(hybrid_pair, monkeypatch):
    prompts, options = [PROMPTS[2], [1, 2] * 4], SHARED | {"draft": "lookup"}
    wanted = hybrid_pair.engine(**options).generate(prompts, SamplingParams(3))
    monkeypatch.setattr("dflash.ops.dispatch.use_kernel", lambda tensor: True)
    done = hybrid_pair.engine(device=DEVICE.type, **options).generate(prompts, SamplingParams(3))
    assert traces(done) == traces(wanted)
    assert done[0].drafted[0] == wanted[0].drafted[0] != done[1].drafted[0]


@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_every_shape_and_preemption_change_no_token(hybrid_pair, tmp_path, kind):
    pair = hybrid_pair if kind == "dflash" else write_mtp_pair(tmp_path, "qwen3_5_text")
    params = [replace(own, max_tokens=24) for own in MIXED]
    options = SHARED | {"speculation": "auto", "tree_size": 16, "block_size": 4}
    engine = pair.engine(policy=ScriptedPolicy(), kv_cache=KvCacheConfig(page_size=4), **options)
    numbers = [engine.add(prompt, own) for prompt, own in zip(PROMPTS, params, strict=True)]
    for step in range(5):
        preempt(engine) if step == 4 else engine.step()
    done = drain(engine)
    assert_same_answers([done[number] for number in numbers], pair.engine(draft=None).generate(PROMPTS, params))
    assert max(max(out.drafted) for out in done.values()) >= 16
    assert engine.stats().preemptions == 1
    assert_idle(engine)


def test_a_share_is_bounded_by_the_rows_of_a_batch_and_one_request_shares_nothing():
    shape = StepShape(8, batch_rows=512, widest=32)
    assert [shape.drafted_at(batch).rows for batch in (1, 2, 16, 24, 64, 128)] == [8, 32, 32, 21, 8, 8]
    assert shape.drafted_at(1) == shape.drafted_at(64) == shape


@pytest.mark.parametrize(
    ("options", "words"), [({"speculation": "chain", "tree_size": None}, "not 'chain'"), ({"draft": None}, "nothing")]
)
def test_it_is_refused_where_there_is_no_tree(pair, options, words):
    with pytest.raises(OptionError, match=words):
        pair.engine(**SHARED | options)


def test_a_run_says_that_it_shared_rows(pair):
    run = evaluate(pair.engine(**SHARED), ["abc", "fed"], SamplingParams(8), speedup=True)
    assert (run.settings["shared_rows"], run.settings["tree_size"]) == (True, ROWS)
