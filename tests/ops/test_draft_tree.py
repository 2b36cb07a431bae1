from itertools import product

import pytest
import torch

from dflash.ops.draft_tree import grow_tree
from tests.support.kernels import both_forms, ints, noise


def best_paths(logprobs, candidates, count):
    """By listing all of them."""
    depth, k = candidates.shape
    scores, paths = logprobs.tolist(), []
    for ranks in (ranks for length in range(depth + 1) for ranks in product(range(k), repeat=length)):
        score = sum(scores[d][(0, *ranks)[d]][rank] for d, rank in enumerate(ranks))
        paths.append((-score, [int(candidates[d, rank]) for d, rank in enumerate(ranks)]))
    costs, best = zip(*sorted(paths)[:count], strict=True)
    return list(best), pytest.approx([-cost for cost in costs], abs=1e-5)


def paths_of(tree, request):
    tokens, parents, depths, ancestors = (part[request].tolist() for part in tree[:4])
    rows = [[0]]
    for row in range(1, len(tokens)):
        rows.append([*rows[parents[row]], row])
    assert depths == [len(path) - 1 for path in rows]
    assert [bits % 2**64 for bits in ancestors] == [sum(1 << row for row in path) for path in rows]
    return [[tokens[row] for row in path[1:]] for path in rows]


@both_forms
@pytest.mark.parametrize("by_parent", [False, True])
@pytest.mark.parametrize(("depth", "k", "rows"), [(1, 5, 6), (3, 1, 4), (3, 3, 11), (4, 4, 64)])
def test_the_tree_holds_the_best_paths_in_order(form, by_parent, depth, k, rows):
    logprobs = (2 * noise(2, depth + 1, k if by_parent else 1, k + 1)).log_softmax(-1)[..., :k].contiguous()
    logprobs, candidates = logprobs.expand(-1, -1, k, -1)[:, 1:], noise(2, depth + 1, 50).argsort()[..., :k]
    candidates = candidates.contiguous()[:, 1:]
    tree = form(grow_tree)(logprobs, candidates, ints([70, 80]), rows)
    assert tree.tokens[:, 0].tolist() == [70, 80]
    for request in range(2):
        found = paths_of(tree, request), tree.scores[request].tolist()
        assert found == best_paths(logprobs[request], candidates[request], rows)


@both_forms
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_scores_that_are_not_finite_still_give_a_tree(form, bad):
    tree = form(grow_tree)(noise(1, 3, 2, 2).fill_(bad), ints([[[1, 2]] * 3]), ints([0]), 15)
    assert len({tuple(path) for path in paths_of(tree, 0)}) == 15
