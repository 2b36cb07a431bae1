"""Both forms of Gated DeltaNet against its definition, one row at a time in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from dflash.cache import recurrent
from dflash.cache.pages import MARKS
from dflash.ops import delta
from dflash.ops.address import PageLayout, Rows
from dflash.ops.delta import DeltaShape, DeltaWeights
from tests.support.kernels import DEVICE, ERROR, HALF, both_dtypes, both_forms, ints, noise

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


class Bed:
    """Three slots with states 3, 1 and 2 and a text each, and the dummy slot. Unused storage holds NaN."""

    def __init__(self, form, monkeypatch, dtype=torch.float32, shape=SMALL, rows=4):
        for name in ("verify_blocks", "commit_blocks", "scan_chunks", "copy_states"):
            monkeypatch.setattr(recurrent, name, form(getattr(delta, name)))
        self.dtype, self.weights = dtype, weights_of(shape, dtype)
        self.cache = recurrent.RecurrentCache(shape, LAYERS, 8, 4, 4, rows, dtype, DEVICE)
        for storage in (self.cache.states.matrices, self.cache.states.tails, *self.cache.journal):
            storage.fill_(torch.nan)
        self.cache.start(ints([0, 1, 2]), ints([3, 1, 2]), ints([0, 0, 0]))
        self.lengths = ints([0] * 4)
        self.texts = [[text(shape, 90, dtype, 2 * slot + layer) for layer in range(LAYERS)] for slot in range(4)]

    def run(self, slots, sizes, counts=None, spoil=None):
        """Blocks if `counts` is given, and else chunks. Checks the outputs of the rows that are kept."""
        starts, kept = ints([0, *sizes]).cumsum(0), counts or sizes
        rows = Rows(ints(slots), starts, self.lengths, None, PageLayout(1, 1), max(sizes), counts is not None)
        view, lengths = self.cache.view(rows), self.lengths[slots].tolist()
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

    def assert_state(self, state, slot, length):
        """The matrices, and the tail of the last value head's values."""
        shape, states = self.weights.shape, self.cache.states
        if states.of_slot[slot] == state and states.pending[slot]:
            self.run([slot], [1], [0])  # a block that keeps nothing applies the pending rows
        for layer, rows in enumerate(self.texts[slot]):
            assert_close(states.matrices[state, layer], defined(rows[:length], self.weights)[1], self.dtype)
            last = F.pad(rows[:length, shape.channels - shape.value_dim : shape.channels], (0, 0, 3, 0))[-3:]
            assert torch.equal(states.tails[state, layer, -1, :, -shape.value_dim :].float(), last)

    def unused(self):
        return self.cache.states.matrices[1:].isnan().flatten(1).all(1).nonzero().flatten().add(1).tolist()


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
    assert [bool(bed.cache.states.matrices[state, 0].isnan().any()) for state in (4, 3)] == [False, True]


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


def test_blocks_run_on_the_meta_device_and_sizes_are_as_planned():
    cache = recurrent.RecurrentCache(PUBLISHED, 24, 3, 3, 2, 16, torch.bfloat16, torch.device("meta"))
    state, journal = PUBLISHED.state_bytes(24, 2), PUBLISHED.journal_bytes(24, 16, 2)
    assert cache.states.matrices.nbytes + cache.states.tails.nbytes == 3 * state
    assert sum(part.nbytes for part in cache.journal) == 3 * journal
    assert state + journal <= 80 * 2**20

    slots, weights = cache.states.of_slot[:2], weights_of(PUBLISHED, torch.bfloat16)
    weights = replace(
        weights, **{name: value.to("meta") for name, value in vars(weights).items() if torch.is_tensor(value)}
    )
    rows = Rows(slots, None, cache.states.of_slot, None, PageLayout(1, 1), 16, True)
    assert cache.view(rows).recur(5, torch.empty(1, 32, 12352, device="meta"), weights).shape == (32, 4096)
    cache.view(rows).commit(None, slots)
    with pytest.raises(ValueError, match="overrun a journal"):
        cache.view(replace(rows, max_rows=17))
