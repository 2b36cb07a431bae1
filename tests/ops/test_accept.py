import random

import pytest

from dflash.ops.accept import accept
from dflash.sampling.tree import Tree
from tests.support.kernels import both_forms, ints


def walk(tokens, parents, choices):
    path = [0]
    for row in range(1, len(tokens)):
        if parents[row] == path[-1] and tokens[row] == choices[path[-1]]:
            path.append(row)
    return path


def random_tree(rows, generator):
    tokens, parents = [0], [0]
    while len(tokens) < rows:
        token, parent = generator.randrange(3), generator.randrange(max(0, len(tokens) - 4), len(tokens))
        if (token, parent) not in zip(tokens[1:], parents[1:], strict=True):
            tokens.append(token)
            parents.append(parent)
    return tokens, parents, generator.choices(range(3), k=rows)


@both_forms
def test_a_chain_stops_at_its_first_wrong_draft(form):
    tree = Tree.chain(ints([[5, 1, 2, 3]] * 5))
    choices = [[9, 2, 3, 4], [1, 9, 3, 4], [1, 2, 9, 4], [1, 2, 3, 4], [1, -1, 3, 4]]
    out = form(accept)(tree.tokens, tree.parents, ints(choices))
    assert out.counts.tolist() == [1, 2, 3, 4, 2]
    assert out.tokens.tolist() == choices
    assert out.anchors.tolist() == [9, 9, 9, 4, 0]


@both_forms
@pytest.mark.parametrize("rows", [1, 2, 11, 64])
def test_trees(form, rows):
    generator = random.Random(rows)
    trees = [random_tree(rows, generator) for _ in range(24)]
    out = form(accept)(*(ints(list(part)) for part in zip(*trees, strict=True)))
    for request, tree in enumerate(trees):
        path, choices = walk(*tree), tree[2]
        assert out.counts[request] == len(path)
        assert out.path[request].tolist() == path + list(range(len(path), rows))
        assert out.tokens[request, : len(path)].tolist() == [choices[row] for row in path]
        assert out.anchors[request] == choices[path[-1]]
    assert out.counts.max() >= min(rows, 3)
