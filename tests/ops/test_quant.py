"""The quantised GEMMs, against a product in float64 with weights that are worked out here from their codes."""

from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F

from dflash.ops.experts import ExpertWeights, route, run_experts
from dflash.ops.fp8 import FP8, rounded_to_fp8
from dflash.ops.quant import dequantize, quant_gated_project, quant_head_argmax, quant_logits, quant_project
from dflash.ops.quant_weight import Codes, Layout, QuantWeight
from dflash.ops.sample import NOT_FINITE
from tests.support.kernels import DEVICE, ERROR, HALF, assert_near, both_forms, kernel, noise, torch_form

pytestmark = pytest.mark.usefixtures("exact_fp8")

FORMATS = {
    "fp8-rows": Layout("fp8", 0, 0, fp8_inputs=True),
    "fp8-blocks": Layout("fp8", 0, 0, 128, 8, fp8_inputs=True),
    "fp8-small-blocks": Layout("fp8", 0, 0, 32, 4, fp8_inputs=True),
    "cast-rows": Layout("fp8", 0, 0),
    "cast-blocks": Layout("fp8", 0, 0, 16, 8),
    "int4": Layout("int4", 0, 0, 128, has_zeros=True),
    "int4-32": Layout("int4", 0, 0, 32),
    "int4-64-zeros": Layout("int4", 0, 0, 64, has_zeros=True),
    "fp4": Layout("fp4", 0, 0, 16),
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
every_format = pytest.mark.parametrize("name", FORMATS)
gpu = pytest.mark.gpu


def matrix(name, *shape, dtype=HALF, **keys):
    """Returns random weights in that format, or in `dtype` if it is None, and their values in float64."""
    generator, outputs, inputs = torch.Generator().manual_seed(sum(shape)), torch.Size(shape[:-1]).numel(), shape[-1]
    if name is None:
        plain = (noise(*shape) / inputs**0.5).to(dtype)
        return plain, plain.double()
    layout = FORMATS[name]._replace(outputs=outputs, inputs=inputs, **keys)
    group, table = layout.group or inputs, (outputs, -(-inputs // (layout.group or inputs)))

    def whole(low, high, *size):
        return torch.randint(low, high, size, generator=generator)

    def each(entries):
        return entries.repeat_interleave(group, 1)[:, :inputs]

    values, zeros, row_scales = whole(0, 16, outputs, inputs).byte(), None, None
    scales = whole(4, 16, *table)[:: layout.block_rows].repeat_interleave(layout.block_rows, 0) / 1024
    if layout.encoding == "fp8":
        values, scales = (50 * torch.randn(outputs, inputs, generator=generator)).to(FP8), scales / 16
        values[0, :4] = torch.tensor([448, -448, 2**-9, -(2**-7)]).to(FP8)
        wanted, values = values.double() * each(scales), values.view(torch.uint8)
        scales, row_scales = (scales, None) if layout.group else (None, scales[:, 0])
    elif layout.encoding == "fp4":
        scales, row_scales = (scales * 2**14).to(FP8).float(), whole(4, 16, outputs) / 2**16
        scales[0, 0], scales[1, 0] = 448, 2**-9
        wanted = E2M1[values.long()].double() * each(scales) * row_scales[:, None]
    else:
        zeros = whole(0, 16, *table) if layout.has_zeros else None
        wanted = (values.double() - (8 if zeros is None else each(zeros))) * each(scales)
    weight = QuantWeight(layout, shape)
    weight.write(0, Codes(layout.encoding, values, layout.group, scales, zeros, row_scales))
    return weight.to(DEVICE, dtype if layout.encoding == "int4" else None), wanted.view(shape).to(DEVICE)


def product(x, weight, wanted):
    is_rounded = isinstance(weight, QuantWeight) and weight.layout.fp8_inputs
    return (rounded_to_fp8(x, weight.layout.group) if is_rounded else x).double() @ wanted.T


def gated(both):
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


@both_forms
@every_format
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])
def test_dequantize(form, name, dtype):
    weight, wanted = matrix(name, 24, 208, dtype=dtype)
    assert torch.equal(form(dequantize)(noise(19, 208, dtype=dtype), weight, 1), wanted[1:20].to(dtype))


def check_gemms(form, name, rows, inputs, outputs, dtype=HALF, **keys):
    (weight, wanted), x = matrix(name, outputs, inputs, dtype=dtype, **keys), noise(rows, inputs, dtype=dtype)
    (rest, more), bias = matrix(None, 24, inputs, dtype=dtype), noise(outputs + 24, dtype=dtype)
    logits, near = product(x, weight, wanted), HALF if weight.layout.fp8_inputs else dtype
    both = torch.cat((logits, x.double() @ more.T), dim=1) + bias
    assert_near(form(quant_project)(x, weight, bias, False, rest).double().sum(0), both, near)
    assert_near(form(quant_project)(x, weight, bias[:outputs]).double().sum(0), both[:, :outputs], near)
    assert_near(form(quant_gated_project)(x, weight, bias[:outputs]), gated(both[:, :outputs]), near)
    return x, weight, logits


# Ragged edges in all three directions, and split-K with a shorter last part.
@both_forms
@every_format
def test_few_rows(form, name):
    check_gemms(form, name, 3, 1104 if name in ("fp8-blocks", "fp8-rows", "int4", "fp4") else 144, 48)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [
        *[(name, 70, HALF) for name in ("fp8-blocks", "int4", "fp4")],
        *[(name, 7, HALF) for name in ("cast-rows", "int4-32")],
        *[(name, 17, torch.float32) for name in ("fp8-rows", "cast-blocks", "int4", "fp4")],
    ],
    ids=str,
)
def test_larger_tiles_the_prefill_path_and_float32(name, rows, dtype, monkeypatch):
    """Here 7 rows count as many, and their matrix is dequantised in two parts."""
    monkeypatch.setattr("dflash.ops.kernels.quant.SCRATCH_BYTES", 2**16)
    monkeypatch.setattr("dflash.ops.kernels.quant_tuning.OWN_ROWS", defaultdict(lambda: 6 if rows == 7 else 128))
    check_gemms(kernel, name, rows, 128, 272 if rows == 7 else 48, dtype)


@pytest.mark.kernel
def test_a_gemm_that_rounds_its_own_activations(monkeypatch):
    from dflash.ops.kernels import quant_tuning as tuning

    fused = tuning.Tiles(16, 64, 4, fused=True)
    monkeypatch.setitem(tuning.DENSE, "fp8 blocks", [(16, fused, fused)])
    check_gemms(kernel, "fp8-blocks", 3, 208, 48)


@gpu
@pytest.mark.kernel
@every_format
@pytest.mark.parametrize("rows", [16, 64, 250, 1027])
def test_real_widths(name, rows):
    check_gemms(kernel, name, rows, 2560, 1024, **{"block_rows": 128} if name == "fp8-blocks" else {})


@gpu
@pytest.mark.kernel
@pytest.mark.parametrize("name", ["fp8-rows", "fp8-blocks"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(5, 9744, 2560), (19, 1280, 17408), (125, 4096, 6144)])
def test_fp8_with_long_sums_and_many_programs(name, rows, inputs, outputs):
    """On Hopper these take splits of unequal length, a ragged last block, and stages that are used again."""
    check_gemms(kernel, name, rows, inputs, outputs, **{"block_rows": 128} if name == "fp8-blocks" else {})


@gpu
@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(33, 72, 48), (64, 9744, 2560), (125, 4096, 6160), (129, 1280, 17408), (700, 1104, 528)],
)
def test_int4_with_long_sums_and_ragged_edges(rows, inputs, outputs, dtype):
    """On Hopper these take fewer steps than there are stages, stages that are used again, and several tiles of rows."""
    check_gemms(kernel, "int4", rows, inputs, outputs, dtype)


@both_forms
@pytest.mark.parametrize("name", ["fp8-rows", "fp8-blocks", "fp4"])
def test_the_head_gives_no_token_for_a_row_that_is_not_finite(form, name):
    (weight, wanted), x = matrix(name, 72, 128), noise(4, 128, dtype=HALF)
    logits = product(x, weight, wanted)
    assert_near(form(quant_logits)(x, weight), logits, HALF)
    x[0, 5], x[1, 9] = torch.nan, torch.inf
    assert form(quant_head_argmax)(x, weight).tolist() == [NOT_FINITE] * 2 + logits[2:].argmax(1).tolist()


@gpu
@pytest.mark.kernel
@every_format
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch(name):
    weight, x = matrix(name, 1024, 2560)[0], noise(900, 2560, dtype=HALF)
    for op, bias in ((quant_project, [None]), (quant_gated_project, [None]), (quant_logits, [])):
        one, *others = (kernel(op)(x[:rows], weight, *bias, True)[..., :1, :] for rows in (1, 40, len(x)))
        assert all(torch.equal(other, one) for other in others)


@gpu
@pytest.mark.kernel
@every_format
def test_a_batch_invariant_row_has_the_same_bits_from_experts(name):
    weights = ExpertWeights(*(matrix(name, *sizes)[0] for sizes in ((8, 1024, 2048), (8, 2048, 512))))
    x, scores = noise(900, 2048, dtype=HALF), noise(1, 900, 8)
    one, *others = (
        kernel(run_experts)(x[:rows], kernel(route)(scores[:, :rows], 8, 2, True), weights, True)[:, :1]
        for rows in (1, 40, len(x))
    )
    assert all(torch.equal(other, one) for other in others)


# The formats of the routed and the shared experts; rows, experts, hidden, and the widths of both kinds.
@both_forms
@pytest.mark.parametrize(
    ("routed", "shared", "sizes"),
    [
        ("fp8-blocks", "fp8-blocks", (3, 3, 128, 40, 40)),
        ("fp8-rows", "fp8-rows", (2, 2, 64, 32, 48)),
        ("fp4", "fp4", (3, 3, 144, 32, 32)),
        ("int4", None, (20, 2, 128, 32, 24)),
        (None, "int4-32", (2, 2, 64, 32, 64)),
        ("cast-blocks", None, (2, 3, 32, 16, 0)),
        *[
            pytest.param(name, shared, (rows, 32, 2048, 512, 512), marks=gpu)
            for name, shared in (("fp8-blocks", "fp8-blocks"), ("int4", None), ("fp4", "fp4"))
            for rows in (8, 300, 2048)
        ],
    ],
    ids=str,
)
def test_experts(form, routed, shared, sizes):
    rows, count, hidden, width, shared_width = sizes
    made = [matrix(routed, count, 2 * width, hidden), matrix(routed, count, hidden, width)]
    if shared_width:
        made += [matrix(shared, 2 * shared_width, hidden), matrix(shared, hidden, shared_width)]
    x = noise(rows, hidden, dtype=HALF)
    routing = torch_form(route)(noise(1, rows, count + bool(shared_width)), count, 2, True)
    wanted = torch.zeros_like(x, dtype=torch.float64)
    for number in routing.experts.unique().tolist():
        gate_up, down = [(weight, own[number]) for weight, own in made[:2]] if number < count else made[2:]
        share = (routing.shares * (routing.experts == number)).sum(0)[:, None]
        wanted += share * product(gated(product(x, *gate_up)).to(HALF), *down)
    got = form(run_experts)(x, routing, ExpertWeights(*(weight for weight, _ in made))).double().sum(0)
    # A last bit in the first GEMM can move a value to its neighbour in FP8.
    is_rounded = routed and FORMATS[routed].fp8_inputs and DEVICE.type == "cuda"
    assert ((got - wanted).norm(dim=1) <= (2 if is_rounded else 1) * ERROR[HALF] * wanted.norm(dim=1)).all()
