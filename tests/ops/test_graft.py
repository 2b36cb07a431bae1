import pytest
import torch

from dflash.ops.draft_tree import grow_tree
from dflash.ops.graft import graft_on_chain, graft_on_tree
from dflash.ops.lookup import Copy
from tests.ops.test_draft_tree import paths_of
from tests.support.copying import grafted_chain, grafted_tree
from tests.support.kernels import both_forms, ints, noise, torch_form

ANCHOR = 70


@both_forms
@pytest.mark.parametrize("rows", [5, 9])
def test_a_chain_follows_the_copy_where_the_match_is_strong(form, rows):
    chain = [ANCHOR, 1, 2, 3, 4]
    cases = [(agreed, matched) for agreed in (0, 2, 4) for matched in (0, 1, 5, 6, 11, 12)]
    copies = [[*chain[: agreed + 1], 9, *chain[agreed + 2 :], 5, 6, 7, 8][:rows] for agreed, _ in cases]
    matches = [matched for _, matched in cases]
    got = form(graft_on_chain)(ints([chain] * len(cases)), Copy(ints(copies), ints(matches))).tolist()
    assert got == [grafted_chain(chain, *case) for case in zip(copies, matches, strict=True)]
    assert got[0][:5] == chain != got[5][:5]


def drafted_tree(requests, rows, fill=None):
    logprobs = (2 * noise(requests, 4, 4, 5)).log_softmax(-1)[..., :4].contiguous()
    candidates = noise(requests, 4, 50).argsort()[..., :4].contiguous()
    logprobs = logprobs if fill is None else logprobs.fill_(fill)
    return torch_form(grow_tree)(logprobs, candidates, ints([ANCHOR] * requests), rows)


def copies_along(tree, own_rows, rows):
    """Each copy follows the path to one row of its tree, and then leaves the tree."""
    paths = [paths_of(tree, request)[row] for request, row in enumerate(own_rows)]
    return [[ANCHOR, *path, *range(100, 164)][:rows] for path in paths]


@both_forms
@pytest.mark.parametrize(("own", "rows"), [(2, 2), (5, 12), (16, 16), (64, 64)])
def test_a_tree_keeps_the_likeliest_paths_of_both(form, own, rows):
    matches = [1, 3, 32, 8, 32, 2]
    tree = drafted_tree(len(matches), own)
    copies = copies_along(tree, [0, 1, 0, own // 2, own - 1, own - 1], rows)
    grafted = form(graft_on_tree)(*tree, Copy(ints(copies), ints(matches)))
    assert grafted.tokens[:, 0].tolist() == [ANCHOR] * len(matches)
    for request, case in enumerate(zip(copies, matches, strict=True)):
        scores = dict(zip(map(tuple, paths_of(tree, request)), tree.scores[request].tolist(), strict=True))
        wanted = grafted_tree(scores, *case)
        assert list(map(tuple, paths_of(grafted, request))) == list(wanted)
        assert grafted.scores[request].tolist() == pytest.approx(list(wanted.values()), abs=1e-4)
    assert grafted.depths[2].max() >= rows // 2


@both_forms
def test_without_a_match_the_tree_stays(form):
    tree = drafted_tree(2, 16)
    grafted = form(graft_on_tree)(*tree, Copy(ints(copies_along(tree, [0, 9], 16)), ints([0, 0])))
    torch.testing.assert_close(grafted, tree)


@both_forms
@pytest.mark.parametrize("fill", [torch.nan, -torch.inf, 0.0, 1e-6])
def test_scores_that_tie_or_are_not_finite_still_give_a_tree(form, fill):
    tree = drafted_tree(3, 9, fill)
    grafted = form(graft_on_tree)(*tree, Copy(ints(copies_along(tree, [0, 8, 3], 16)), ints([0, 5, 0])))
    assert [len(set(map(tuple, paths_of(grafted, request)))) for request in range(3)] == [16] * 3
