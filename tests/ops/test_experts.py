import pytest
import torch
import torch.nn.functional as F

from dflash.ops.experts import ExpertWeights, Routing, route, run_experts
from tests.support.kernels import HALF, assert_near, both_forms, kernel, noise, torch_form


@both_forms
@pytest.mark.parametrize(
    ("experts", "top", "shared", "normalise"), [(5, 2, 0, False), (128, 8, 0, True), (256, 8, 1, True), (3, 3, 1, True)]
)
def test_route(form, experts, top, shared, normalise):
    scores = noise(2, 3, experts + shared)
    chosen, shares = form(route)(scores, experts, top, normalise)
    wanted = scores.sum(0)[:, :experts].softmax(-1).topk(top)
    assert chosen.T.tolist() == [row + [experts] * shared for row in wanted.indices.tolist()]
    routed = wanted.values / wanted.values.sum(-1, keepdim=True) if normalise else wanted.values
    torch.testing.assert_close(shares.T, torch.cat((routed, scores.sum(0)[:, experts:].sigmoid()), dim=1))


@both_forms
def test_ties_and_rows_that_are_not_finite_choose_different_experts(form):
    scores = noise(1, 4, 5)
    scores[0, 0], scores[0, 1], scores[0, 2, 3], scores[0, 3] = 1, torch.nan, torch.inf, -torch.inf
    chosen, shares = form(route)(scores, 5, 3, True)
    assert chosen[:, 0].tolist() == [0, 1, 2]
    assert [len(set(row) & set(range(5))) for row in chosen.T.tolist()] == [3] * 4
    assert shares.isnan().any(0).tolist() == [False, True, True, True]


def case(rows, experts, top, hidden, width, shared, dtype):
    def weight(*shape):
        return (noise(*shape) / shape[-1] ** 0.5).to(dtype)

    own = (weight(2 * shared, hidden), weight(hidden, shared)) if shared else ()
    scores = noise(1, rows, experts + bool(shared))
    scores[..., 1] = -50  # an expert that no row takes
    weights = ExpertWeights(weight(experts, 2 * width, hidden), weight(experts, hidden, width), *own)
    return noise(rows, hidden, dtype=dtype), torch_form(route)(scores, experts, top, True), weights


def defined(x, routing, weights):
    out = torch.zeros_like(x, dtype=torch.float64)
    stacked = [*zip(weights.gate_up, weights.down, strict=True), weights[2:]]
    for number in routing.experts.unique().tolist():
        gate, up = (x.double() @ stacked[number][0].double().T).chunk(2, dim=1)
        share = (routing.shares * (routing.experts == number)).sum(0)[:, None]
        out += share * (F.silu(gate) * up) @ stacked[number][1].double().T
    return out


# Each tiling, ragged edges, lists of several tiles, and shared experts narrower and wider than the others.
@both_forms
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 5, 2, 32, 16, 0, torch.float32),
        (37, 4, 2, 40, 24, 48, torch.float32),
        (16, 8, 2, 128, 128, 0, HALF),
        (70, 4, 2, 72, 80, 24, HALF),
        (150, 3, 2, 64, 64, 64, HALF),
        pytest.param((16, 128, 8, 2048, 768, 0, HALF), marks=pytest.mark.gpu),
        pytest.param((64, 256, 8, 2048, 512, 512, HALF), marks=pytest.mark.gpu),
        pytest.param((2048, 64, 8, 2048, 768, 0, HALF), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_run_experts(form, sizes):
    given = case(*sizes)
    assert_near(form(run_experts)(*given).double().sum(0), defined(*given), sizes[-1])


@pytest.mark.kernel
@pytest.mark.parametrize(
    "sizes", [(70, 4, 2, 32, 16, 24, HALF), pytest.param((2048, 32, 8, 2048, 512, 512, HALF), marks=pytest.mark.gpu)]
)
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch(sizes):
    x, routing, weights = given = case(*sizes)
    whole = kernel(run_experts)(*given, True)
    assert_near(whole.double().sum(0), defined(*given), HALF)
    for rows in (1, 16, 100) if x.is_cuda else ():  # the interpreter multiplies with NumPy, whose bits are its own
        last = Routing(*(part[:, -rows:].contiguous() for part in routing))
        assert torch.equal(kernel(run_experts)(x[-rows:], last, weights, True), whole[:, -rows:])


@both_forms
def test_a_row_that_is_not_finite_harms_no_other(form):
    x, routing, weights = case(5, 4, 2, 32, 16, 16, torch.float32)
    x[0] = torch.nan
    assert form(run_experts)(x, routing, weights).sum(0).isnan().any(1).tolist() == [True] + [False] * 4


def test_the_torch_forms_run_on_the_meta_device():
    x, _, weights = case(5, 4, 2, 32, 16, 16, torch.float32)
    routing = route(torch.empty(1, 5, 5, device="meta"), 4, 2, True)
    out = run_experts(x.to("meta"), routing, ExpertWeights(*(weight.to("meta") for weight in weights)))
    assert out.shape == (1, 5, 32)
