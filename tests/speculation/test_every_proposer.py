"""Sampled drafts and lookup work with each kind of drafter."""

import pytest

from dflash import OptionError, SamplingParams
from dflash.eval import evaluate
from dflash.ops import graft
from tests.support import tiny
from tests.support.dspark import write_dspark
from tests.support.mtp import write_mtp_pair
from tests.support.oracles import traces

PROMPTS, GREEDY = tiny.random_prompts([9, 17, 5]), SamplingParams(13)
SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 4, "selector_top_k": 6}
TREE = {"speculation": "tree", "tree_size": 8}


@pytest.fixture(scope="module", params=["dflash", "dflash2", "dspark", "mtp"])
def drafting(request, pair, tmp_path_factory):
    """Each has all 6 tokens as candidates."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "mtp":
        return write_mtp_pair(folder, "qwen3_5_text", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    if request.param == "dflash2":
        return tiny.TinyPair(
            pair.target, tiny.write_drafter(folder, pair.target, own=SECOND, architectures=["DFlash2DraftModel"])
        )
    return pair if request.param == "dflash" else write_dspark(folder, pair.target)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, TREE | {"lookup": True}], ids=["chain", "tree"])
def test_where_the_noise_decides_every_draft_is_right(drafting, options, device):
    params = [SamplingParams(13, temperature=1e4, seed=1), GREEDY, SamplingParams(13, temperature=1e4, seed=2)]
    blind, knowing = (
        traces(drafting.engine(block_size=4, sampled_drafts=on, device=device, **options).generate(PROMPTS, params))
        for on in (False, True)
    )
    assert [tokens for tokens, _ in knowing] == [tokens for tokens, _ in blind]
    assert knowing[1] == blind[1]
    for request in (0, 2):
        assert len(knowing[request][1]) == 3 < len(blind[request][1])


def test_a_copy_with_no_chance_leaves_the_tree_as_it_was(drafting, monkeypatch):
    monkeypatch.setattr(graft, "MOST_CHANCE", 0.0)
    params = SamplingParams(24)
    without, beside = (traces(drafting.engine(**TREE, lookup=on).generate(PROMPTS, params)) for on in (False, True))
    assert beside == without


def test_sampled_drafts_are_on_under_auto_and_a_run_says_so(pair):
    modes = {"speculation": "auto"}, {"sampled_drafts": True}, {}, {"speculation": "auto", "sampled_drafts": False}
    runs = [evaluate(pair.engine(**options), ["abc"], SamplingParams(2, temperature=1)) for options in modes]
    assert [run.settings["sampled_drafts"] for run in runs] == [True, True, None, None]


@pytest.mark.parametrize("draft", [None, "lookup", "auto"])
def test_sampled_drafts_need_a_drafter(pair, draft):
    with pytest.raises(OptionError, match="no drafter"):
        pair.engine(draft=draft, sampled_drafts=True)
