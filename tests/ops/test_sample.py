import pytest
import torch

from dflash.ops.sample import NOT_FINITE, Draw, gumbel_noise, sample
from tests.support.kernels import DEVICE, both_forms, ints, kernel, noise, torch_form


def draw_of(knobs, seeds=None):
    rows = range(len(knobs))
    seeds = seeds or [(row - 3) * 0x1234_5678_9ABC for row in rows]
    return Draw(ints(knobs, torch.float32), ints(seeds), ints([row * 7 for row in rows]))


@both_forms
@pytest.mark.parametrize("vocabulary", [5, 4500])
def test_greedy_takes_the_lowest_of_the_best(form, vocabulary):
    logits = noise(3, vocabulary).clamp(max=5)
    logits[0, -1] = logits[1, [3, vocabulary - 1]] = 9
    logits[2] = 0
    assert form(sample)(logits, None).tolist() == [vocabulary - 1, 3, 0]


@both_forms
@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_are_not_finite_are_marked(form, temperature):
    logits = noise(4, 300)
    logits[0, 200], logits[1, 7], logits[2], logits[3, :299] = torch.nan, torch.inf, -torch.inf, -torch.inf
    assert form(sample)(logits, draw_of([[temperature, 5, 0.9, 0]] * 4)).tolist() == [NOT_FINITE] * 3 + [299]


KNOBS = [
    [0, 0, 1, 0],
    [1, 0, 1, 0],
    [0.7, 20, 0.8, 0],
    [2, 3, 1, 0],
    [1.5, 0, 0.5, 0],
    [3, 0, 1, 0.2],
    [5, 200, 0.95, 0.01],
    [1e-12, 0, 1e-30, 1],
]


@pytest.mark.kernel
@pytest.mark.parametrize("vocabulary", [6, 4500, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_the_kernel_draws_the_same_tokens(vocabulary):
    knobs = KNOBS * (16 if DEVICE.type == "cuda" else 2)
    logits, draw = 3 * noise(len(knobs), vocabulary), draw_of(knobs)
    wanted = torch_form(sample)(logits, draw)
    assert kernel(sample)(logits, draw).tolist() == wanted.tolist()
    assert (wanted != logits.argmax(-1)).any()


@both_forms
@pytest.mark.parametrize(
    ("knobs", "kept"),
    [([1, 2, 1, 0], {1, 3}), ([1, 0, 0.65, 0], {0, 1, 3}), ([1, 0, 1, 0.6], {1, 3}), ([1, 3, 0.7, 0], {1, 3})],
)
def test_filters_keep_these_tokens(form, knobs, kept):
    logits = torch.tensor([0.2, 0.35, 0.1, 0.25, 0.1], device=DEVICE).log().expand(20, -1)
    assert set(form(sample)(logits, draw_of([knobs] * 20)).tolist()) == kept


def test_the_noise_is_gumbel_and_unrelated_between_neighbours():
    seeds, positions = torch.tensor([0, 1, 0, 2**32]), torch.tensor([0, 0, 1, 0])
    ids = torch.arange(100_000, device=seeds.device)
    uniform = (-(-gumbel_noise(seeds[:, None], positions[:, None], ids)).exp()).exp()
    assert (uniform.sort().values - torch.linspace(0, 1, 100_000)).abs().max() < 0.0065  # Kolmogorov at p = 0.0005
    pairs = torch.cat((uniform, uniform[:1].roll(1))).corrcoef() - torch.eye(5)
    assert pairs.abs().max() < 0.013  # four standard errors
