"""Both forms of Gated DeltaNet against its definition, one row at a time in float64."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from dflash.cache import recurrent
from dflash.cache.pages import MARKS
from dflash.ops import delta
from dflash.ops.address import PageLayout, Rows
from dflash.ops.delta import BACKLOG_ROWS, DeltaShape, DeltaWeights
from tests.support.kernels import DEVICE, ERROR, HALF, both_dtypes, both_forms, ints, kernel, noise

SMALL = DeltaShape(key_heads=1, value_heads=2, key_dim=24, value_dim=8, conv_size=4)
PUBLISHED = DeltaShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_size=4)
LAYERS, DUMMY = 2, 3


def weights_of(shape, dtype):
    heads = shape.value_heads
    conv, a_log = noise(shape.channels, 1, shape.conv_size, dtype=dtype), torch.linspace(-4, 0, heads, device=DEVICE)
    return DeltaWeights(shape, conv, a_log, noise(heads), 1 + 0.2 * noise(shape.value_dim), 1e-3)


def text(shape, length, dtype, seed=0):
    """A request's input products. Both halves are exact, so that their sum is too."""
    return noise(length, shape.channels + shape.value_heads * (shape.value_dim + 2), dtype=dtype, seed=seed).float()


def defined(projected, weights):
    """The outputs of all rows, and the matrices after the last."""
    shape, heads = weights.shape, weights.shape.value_heads
    x, z, b, a = projected.double().split([shape.channels, heads * shape.value_dim, heads, heads], dim=1)
    x = F.silu(F.conv1d(F.pad(x.T, (shape.conv_size - 1, 0)), weights.conv.double(), groups=shape.channels)).T
    *shared, v = x.split([shape.key_heads * shape.key_dim] * 2 + [heads * shape.value_dim], dim=1)
    q, k = (y.view(len(x), -1, shape.key_dim).repeat_interleave(heads // shape.key_heads, 1) for y in shared)
    q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    fading = (-weights.a_log.exp() * F.softplus(a + weights.dt_bias)).exp()
    matrix, outs = x.new_zeros(heads, shape.value_dim, shape.key_dim), []
    for t in range(len(x)):
        matrix = matrix * fading[t, :, None, None]
        u = b[t, :, None, None].sigmoid() * (v[t].view(heads, -1, 1) - matrix @ k[t, :, :, None])
        matrix = matrix + u * k[t, :, None]
        outs.append((matrix @ q[t, :, :, None])[..., 0] / shape.key_dim**0.5)
    return F.rms_norm(torch.stack(outs), [shape.value_dim], weights.norm.double(), weights.eps).flatten(1) * F.silu(
        z
    ), matrix


def assert_close(got, wanted, dtype):
    """Row by row. The error allowed is that of a few roundings in a row."""
    assert got.shape == wanted.shape
    errors = (got.double() - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)
    assert errors.max() < 3 * ERROR[dtype]


def tree_of(size, seed):
    """Each row's path from the anchor. Half of the rows lengthen the path before them, so some paths are deep."""
    rng, paths = random.Random(seed), [[0]]
    for row in range(1, size):
        paths.append([*(paths[-1] if rng.random() < 0.5 else rng.choice(paths)), row])
    return paths


def ancestors_of(*trees):
    return ints([sum(-(2**63) if row == 63 else 1 << row for row in path) for paths in trees for path in paths])


class Bed:
    """Three slots with states 3, 1 and 2 and a text each, and the dummy slot. Unused storage holds NaN."""

    def __init__(self, form, monkeypatch, dtype=torch.float32, shape=SMALL, rows=4, invariant=False):
        for name in ("verify_blocks", "commit_blocks", "scan_chunks", "copy_states"):
            monkeypatch.setattr(recurrent, name, form(getattr(delta, name)))
        self.dtype, self.weights, self.invariant = dtype, weights_of(shape, dtype), invariant
        self.cache = recurrent.RecurrentCache(shape, LAYERS, 8, 4, 4, 3 * rows, dtype, DEVICE)
        self.states = states = self.cache.states
        states.store(states.load(slice(None)) * torch.nan, slice(None))
        for storage in (states.tails, *states.backlog, *self.cache.journal):
            storage.fill_(torch.nan)
        self.cache.start(ints([0, 1, 2]), ints([3, 1, 2]), ints([0, 0, 0]))
        self.lengths = ints([0] * 4)
        self.texts = [[text(shape, 160, dtype, 2 * slot + layer) for layer in range(LAYERS)] for slot in range(4)]

    def view(self, slots, sizes, uniform, ancestors=None):
        starts, layout = ints([0, *sizes]).cumsum(0), PageLayout(1, 1)
        rows = Rows(ints(slots), starts, self.lengths, None, layout, max(sizes), uniform, self.invariant)
        return self.cache.view(rows, ancestors)

    def run(self, slots, sizes, counts=None, spoil=None):
        """Blocks if `counts` is given, and else chunks. Checks the outputs of the rows that are kept."""
        view, kept, lengths = self.view(slots, sizes, counts is not None), counts or sizes, self.lengths[slots].tolist()
        for layer in range(LAYERS):
            pieces = [
                self.texts[slot][layer][n : n + size].clone()
                for slot, n, size in zip(slots, lengths, sizes, strict=True)
            ]
            for piece, count in zip(pieces, kept, strict=True):
                if spoil:
                    piece[count:, spoil[0]] = spoil[1]
            outs = view.recur(layer, torch.cat(pieces).expand(2, -1, -1) / 2, self.weights).split(sizes)
            for slot, out, length, count in zip(slots, outs, lengths, kept, strict=True):
                if count:
                    wanted = defined(self.texts[slot][layer][: length + count], self.weights)[0][length:]
                    assert_close(out[:count], wanted, self.dtype)
        view.commit(None, ints(kept))
        self.lengths.index_add_(0, ints(slots), ints(kept))
        return outs

    def run_trees(self, slots, trees, ends, spoiled=()):
        """Keeps the path to each of `ends`, which continues its slot's text. In the last layer it checks every path."""
        size, kept = len(trees[0]), [paths[end] for paths, end in zip(trees, ends, strict=True)]
        view, lengths = self.view(slots, [size] * len(slots), True, ancestors_of(*trees)), self.lengths[slots].tolist()
        for layer in range(LAYERS):
            blocks = text(self.weights.shape, len(slots) * size, self.dtype, 9).view(len(slots), size, -1)
            for slot, block, length, path in zip(slots, blocks, lengths, kept, strict=True):
                block[path] = self.texts[slot][layer][length : length + len(path)]
            blocks[:, spoiled, 0] = torch.nan
            outs = view.recur(layer, blocks.flatten(0, 1)[None], self.weights).split(size)
        for slot, block, out, length, paths in zip(slots, blocks, outs, lengths, trees, strict=True):
            assert out.isnan().any(1).tolist() == [any(row in spoiled for row in path) for path in paths]
            sound = [path for path in paths if not any(row in spoiled for row in path)]
            for path in sound:
                if not any(path == other[:-1] for other in sound):
                    whole = torch.cat((self.texts[slot][-1][:length], block[path]))
                    assert_close(out[path], defined(whole, self.weights)[0][length:], self.dtype)
        counts = ints([len(path) for path in kept])
        view.commit(ints([[*path, *range(len(path), size)] for path in kept]), counts)
        self.lengths.index_add_(0, ints(slots), counts)
        return outs

    def assert_state(self, state, slot, length):
        """The matrices, with the slot's backlog if the state is its own, and the tails."""
        states = self.states
        pending = states.pending[slot] * (states.of_slot[slot] == state)
        matrices = delta._matrices_after(states.load(state), *(part[slot] for part in states.backlog), pending)
        for layer, rows in enumerate(self.texts[slot]):
            assert_close(matrices[layer], defined(rows[:length], self.weights)[1], self.dtype)
            last = F.pad(rows[:length, : states.shape.channels], (0, 0, 3, 0))[-3:]
            assert torch.equal(states.tails[state, layer].float(), last)

    def unused(self):
        return self.states.load(slice(1, None)).isnan().flatten(1).all(1).nonzero().flatten().add(1).tolist()


@both_forms
@both_dtypes
def test_chunks_and_then_blocks(form, dtype, monkeypatch):
    bed = Bed(form, monkeypatch, dtype)
    bed.run([1, 0], [1, 70])
    bed.run([1], [1])
    for counts in ([4, 1, 0], [0, 2, 0], [3, 4, 0]):
        bed.run([0, 1, DUMMY], [4] * 3, counts)
    bed.run([1], [1], [1])
    bed.assert_state(3, 0, 77)
    bed.assert_state(1, 1, 10)
    assert bed.unused() == [4, 5, 6, 7]


@both_forms
def test_a_matrix_is_written_only_when_its_backlog_overflows(form, monkeypatch):
    bed = Bed(form, monkeypatch, HALF, rows=16)
    bed.cache.mark(*ints([(0, 0, 20, 4), (0, 1, 33, 5)]).T)
    bed.run([0, 1], [16, 16], [16, 15])
    bed.run([0, 1], [16, 16], [16, 15])
    assert bed.states.pending[:2].tolist() == [BACKLOG_ROWS, 30]
    assert not bed.states.matrices[3].any()
    bed.run([0, 1], [3, 3], [2, 1])
    assert bed.states.pending[:2].tolist() == [0, 31]
    bed.run([0], [1], [1])
    for state, slot, length in ((4, 0, 20), (5, 0, 33), (3, 0, 35), (1, 1, 31)):
        bed.assert_state(state, slot, length)


@both_forms
@pytest.mark.parametrize(("rows", "dtype"), [(7, torch.float32), (20, HALF), (64, torch.float32)], ids=str)
def test_every_path_of_a_tree_is_a_chain(form, monkeypatch, rows, dtype):
    bed = Bed(form, monkeypatch, dtype, rows=rows)
    bed.run([0], [2])
    bed.cache.mark(*ints([(0, 0, 4, 4), (1, 0, 1, 5)]).T)
    bed.run_trees([0, 1], [tree_of(rows, 0), tree_of(rows, 1)], [rows - 1, 1])
    bed.run_trees([1, 0], [tree_of(rows, 2), tree_of(rows, 3)], [rows - 1, rows // 2])
    for state, slot, length in ((4, 0, 4), (5, 1, 1), (3, 0, bed.lengths[0]), (1, 1, bed.lengths[1])):
        bed.assert_state(state, slot, length)


@both_forms
def test_a_path_may_be_as_deep_as_its_tree_has_rows(form, monkeypatch):
    """Its one other branch is row 1, and a mark falls in its second tile."""
    bed, paths = Bed(form, monkeypatch, rows=64), [[0], [0, 1], *([0, *range(2, end + 1)] for end in range(2, 64))]
    bed.cache.mark(*ints([(0, 0, 40, 4)]).T)
    bed.run([0], [3], [3])
    bed.run_trees([0], [paths], [63])
    bed.assert_state(4, 0, 40)
    bed.assert_state(3, 0, 66)


@both_forms
def test_a_trees_row_that_is_not_finite_harms_only_its_descendants(form, monkeypatch):
    bed = Bed(form, monkeypatch, rows=6)
    bed.run_trees([0], [[[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 4, 5]]], [5], spoiled=[1])
    bed.assert_state(3, 0, 4)


@both_forms
def test_a_head_may_be_split_over_programs(form, monkeypatch):
    """Wide heads in float32 are."""
    bed = Bed(form, monkeypatch, shape=DeltaShape(1, 1, 80, 24, 4), rows=5)
    bed.cache.mark(*ints([(0, 0, 4, 4)]).T)
    bed.run([0], [2], [2])
    bed.run_trees([0], [tree_of(5, 0)], [4])
    bed.assert_state(4, 0, 4)


def test_a_matrix_in_halves_is_exact_and_its_upper_half_is_the_nearest_bfloat16():
    states = recurrent.RecurrentCache(SMALL, 1, 1, 1, 1, 1, torch.bfloat16, DEVICE).states
    matrices = noise(1, 2, 8, 24) * torch.logspace(-40, 37, 24, device=DEVICE)
    matrices[0, 0, 0, :4] = ints([2**31 - 1, -1, 0x7F800000, -(2**31)], torch.int32).view(torch.float32)
    states.store(matrices, 0)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(states.load(0), matrices, **exactly)
    torch.testing.assert_close(states.matrices[0, :, :, 0].view(torch.bfloat16), matrices.bfloat16(), **exactly)


@pytest.mark.kernel
@pytest.mark.usefixtures("bfloat16_anywhere")
def test_a_block_in_bfloat16_reads_the_upper_half(monkeypatch):
    bed = Bed(kernel, monkeypatch, torch.bfloat16)
    bed.run([0], [9])
    bed.states.matrices[:, :, :, 1] = 0x7FC0  # NaN, if it were read as bfloat16
    bed.run([0], [4], [4])


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [replace(SMALL, key_dim=16), pytest.param(PUBLISHED, marks=pytest.mark.gpu)])
def test_a_batch_invariant_text_has_the_same_bits_however_it_is_cut(monkeypatch, shape):
    whole, cut = (Bed(kernel, monkeypatch, HALF, shape, invariant=True) for _ in range(2))
    for bed in (whole, cut):
        bed.cache.mark(*ints([(0, 0, 9, 4), (0, 1, 14, 5)]).T)
    (wanted,) = whole.run([0], [18])
    pieces = [cut.run([1, 0], [1, 3])[1], cut.run([0], [9])[0], cut.run([DUMMY, 0], [4, 4], [0, 3])[1][:3]]
    pieces += [cut.run([0], [1], [1])[0], cut.run([0], [2])[0]]
    assert torch.equal(torch.cat(pieces), wanted)
    assert torch.equal(cut.states.matrices[3:6], whole.states.matrices[3:6])
    for state, length in ((4, 9), (5, 14), (3, 18)):
        cut.assert_state(state, 0, length)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [SMALL, pytest.param(PUBLISHED, marks=pytest.mark.gpu)])
def test_a_batch_invariant_tree_has_the_same_bits_beside_others(monkeypatch, shape):
    alone, beside = (Bed(kernel, monkeypatch, HALF, shape, rows=8, invariant=True) for _ in range(2))
    beside.texts[1] = beside.texts[0]
    for seed in range(2):
        tree = tree_of(8, seed)
        (wanted,) = alone.run_trees([0], [tree], [7])
        assert torch.equal(beside.run_trees([2, 1], [tree_of(8, 5), tree], [3, 7])[1][tree[7]], wanted[tree[7]])
    beside.assert_state(1, 1, beside.lengths[1])
    assert torch.equal(beside.states.matrices[1], alone.states.matrices[3])


@both_forms
@pytest.mark.parametrize("counts", [None, [20, 19]], ids=["chunks", "blocks"])
def test_marks(form, monkeypatch, counts):
    """Out of order, two on one row, one on the last row; and one stale, one cleared and one just out of reach."""
    bed = Bed(form, monkeypatch, rows=20)
    bed.run([2], [3])
    marks = [(2, MARKS - 1, 4, 4), (2, 0, 22, 5), (2, 1, 4, 6), (2, 2, 3, 7), (0, 0, 21, 7), (0, 1, 5, 7)]
    bed.cache.mark(*ints(marks).T)
    bed.cache.mark(*ints([(0, 1, 0, 7)]).T)
    bed.run([0, 2], [20, 20 if counts else 19], counts)
    for state, slot, length in ((4, 2, 4), (6, 2, 4), (5, 2, 22), (2, 2, 22), (3, 0, 20)):
        bed.assert_state(state, slot, length)
    assert bed.unused() == [7]


@both_forms
@both_dtypes
def test_marks_on_and_between_the_tiles_of_a_long_chunk(form, dtype, monkeypatch):
    bed = Bed(form, monkeypatch, dtype)
    bed.cache.mark(*ints([(0, 0, 32, 4), (0, 1, 33, 5), (0, 2, 2, 6), (0, 3, 81, 7)]).T)
    bed.run([1, 0], [33, 90])
    for state, length in ((4, 32), (5, 33), (6, 2), (7, 81), (3, 90)):
        bed.assert_state(state, 0, length)


@both_forms
def test_a_chunks_row_that_is_not_finite_reaches_only_what_follows_it(form, monkeypatch):
    bed = Bed(form, monkeypatch)
    bed.cache.mark(*ints([(0, 0, 37, 4)]).T)
    rows = bed.texts[0][0][:70].clone()
    rows[37, 0] = torch.nan
    view = bed.cache.view(Rows(ints([0]), ints([0, 70]), bed.lengths, None, PageLayout(1, 1), 70, False))
    assert view.recur(0, rows[None], bed.weights).isnan().any(1).tolist() == [False] * 37 + [True] * 33
    assert [bool(bed.states.load(state, 0).isnan().any()) for state in (4, 3)] == [False, True]


@both_forms
def test_a_slot_starts_from_a_snapshot_and_forgets_its_marks(form, monkeypatch):
    bed = Bed(form, monkeypatch)
    bed.cache.mark(*ints([(0, 0, 5, 4), (0, 1, 6, 5), (1, 0, 7, 7)]).T)
    bed.run([0], [6])
    bed.run([1], [3])
    bed.run([1], [2], [2])  # its pending rows must not reach the next user of the slot
    bed.cache.start(*ints([(1, 6, 4), (2, 5, 5), (0, 3, 0)]).T)
    bed.texts[1] = bed.texts[2] = bed.texts[0]
    bed.lengths[:3] = ints([0, 5, 6])
    bed.run([0, 1, 2], [2, 3, 2])
    bed.run([1], [1], [1])
    bed.assert_state(4, 0, 5)
    assert bed.unused() == [7]


@both_forms
@pytest.mark.parametrize(
    "spoil",
    [(0, torch.nan), (30, torch.inf), (50, torch.nan), (-3, torch.nan), (-1, torch.inf)],
    ids=["query", "key", "value", "rate", "decay"],
)
def test_a_row_that_is_not_finite_harms_no_row_before_it(form, monkeypatch, spoil):
    bed = Bed(form, monkeypatch)
    (out,) = bed.run([0], [4], [2], spoil)
    assert out[2:].isnan().any(1).all()
    bed.assert_state(3, 0, 2)


@both_forms
def test_a_row_that_is_not_finite_reaches_all_rows_after_it(form):
    rows = text(SMALL, 70, torch.float32)
    rows[5, 0] = torch.nan
    out = form(delta.scan_sequences)(rows[None], weights_of(SMALL, torch.float32), 1)
    assert out.isnan().any(1).tolist() == [False] * 5 + [True] * 65


@both_forms
@both_dtypes
def test_whole_sequences(form, dtype):
    """The second repeats one row at a rate near 1, which makes the triangular system as hard as it gets."""
    shape = replace(SMALL, key_heads=2, value_heads=4, conv_size=2)
    weights, first = weights_of(shape, dtype), text(shape, 19, dtype)
    second = first[:1].repeat(19, 1)
    second[:, -8:-4], second[:, -4:] = 6, -6
    out = form(delta.scan_sequences)(torch.cat((first, second))[None], weights, 2)
    assert_close(out, torch.cat([defined(rows, weights)[0] for rows in (first, second)]), dtype)


@pytest.mark.gpu
@both_forms
@pytest.mark.parametrize("rows", [16, 40])
def test_the_published_shape(form, monkeypatch, rows):
    bed = Bed(form, monkeypatch, HALF, PUBLISHED, rows)
    bed.cache.mark(*ints([(0, 0, 32, 4), (0, 1, 48, 5)]).T)
    bed.run([0, 1], [45, 2])
    bed.run([1, 0, DUMMY], [rows] * 3, [rows, 7, 0])
    for state, slot, length in ((4, 0, 32), (5, 0, 48), (3, 0, 52), (1, 1, 2 + rows)):
        bed.assert_state(state, slot, length)
    bed.run_trees([0, 1], [tree_of(rows, 0), tree_of(rows, 1)], [rows - 1] * 2)
    bed.assert_state(3, 0, bed.lengths[0])


def test_blocks_run_on_the_meta_device_and_sizes_are_as_planned():
    cache = recurrent.RecurrentCache(PUBLISHED, 24, 3, 3, 2, 32, torch.bfloat16, torch.device("meta"))
    state, backlog = PUBLISHED.state_bytes(24, 2), PUBLISHED.backlog_bytes(24, 2)
    journal = PUBLISHED.journal_bytes(24, 16, 2)
    assert cache.states.matrices.nbytes + cache.states.tails.nbytes == 3 * state
    assert sum(part.nbytes for part in cache.journal) == 2 * journal
    assert sum(part.nbytes for part in cache.states.backlog) == 3 * backlog
    assert state + backlog + journal <= 80 * 2**20

    slots, weights = cache.states.of_slot[:2], weights_of(PUBLISHED, torch.bfloat16)
    weights = replace(
        weights, **{name: value.to("meta") for name, value in vars(weights).items() if torch.is_tensor(value)}
    )
    rows = Rows(slots, None, cache.states.of_slot, None, PageLayout(1, 1), 16, True)
    for ancestors, path in ((None, None), (slots.new_empty(32), slots.new_empty(2, 9))):
        view = cache.view(rows, ancestors)
        assert view.recur(5, torch.empty(1, 32, 12352, device="meta"), weights).shape == (32, 4096)
        view.commit(path, slots)
    with pytest.raises(ValueError, match="overrun a journal"):
        cache.view(replace(rows, max_rows=17))
