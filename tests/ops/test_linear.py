import pytest
import torch

from dflash.ops.linear import gated_project, logits, project
from tests.support.kernels import HALF, assert_near, kernel, noise, torch_form

pytestmark = pytest.mark.kernel

# Ragged edges, a split inner dimension, each tile of rows, and a product that is left to the vendor's library.
SIZES = pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 48, 6), (16, 1024, 128), (17, 200, 130), (64, 512, 64), (65, 64, 96)]
)


def operands(rows, inputs, outputs, bias):
    weight = (noise(outputs, inputs) / inputs**0.5).to(HALF)
    return noise(rows, inputs, dtype=HALF), weight, noise(outputs, dtype=HALF) if bias else None


def exact(op, *tensors):
    return torch_form(op)(*(None if tensor is None else tensor.double() for tensor in tensors))


@SIZES
@pytest.mark.parametrize("bias", [False, True])
def test_project(rows, inputs, outputs, bias):
    given = operands(rows, inputs, outputs, bias)
    assert_near(kernel(project)(*given).sum(0), exact(project, *given)[0], HALF)


@SIZES
@pytest.mark.parametrize("bias", [False, True])
def test_gated_project(rows, inputs, outputs, bias):
    given = operands(rows, inputs, 2 * outputs, bias)
    assert_near(kernel(gated_project)(*given), exact(gated_project, *given), HALF)


@SIZES
def test_logits(rows, inputs, outputs):
    x, weight, _ = operands(rows, inputs, outputs, False)
    out = kernel(logits)(x, weight)
    assert out.dtype == torch.float32
    assert_near(out, exact(logits, x, weight), HALF)


def test_a_narrow_product_is_split():
    assert len(kernel(project)(*operands(16, 1024, 128, False))) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 33, 128])
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 960), (9728, 2560), (2560, 12352), (4104, 5120), (1024, 17408)])
def test_the_widths_of_real_models(rows, inputs, outputs):
    """On Hopper these take splits of unequal length, stages that are used again, and up to three programs an SM."""
    x, weight, bias = operands(rows, inputs, 2 * outputs, True)
    plain = x, weight[:outputs], bias[:outputs]
    assert_near(kernel(project)(*plain).sum(0), exact(project, *plain)[0], HALF)
    assert_near(kernel(gated_project)(x, weight, bias), exact(gated_project, x, weight, bias), HALF)


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 960), (9216, 2560), (2560, 12352), (4104, 5120), (1536, 576)])
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch(inputs, outputs):
    """On Hopper, few rows and many take different kernels."""
    x, weight, bias = operands(300, inputs, 2 * outputs, True)
    for op, own in ((project, outputs), (gated_project, 2 * outputs)):
        many = kernel(op)(x, weight[:own], bias[:own], True)
        for rows in (1, 40, 128):
            assert torch.equal(kernel(op)(x[:rows], weight[:own], bias[:own], True), many[..., :rows, :])


@pytest.mark.parametrize(
    ("rows", "width", "sms", "whole"), [(250, 312, 5, 5), (250, 312, 3, 6), (2200, 136, 8, 32)], ids=str
)
def test_many_rows_get_their_gate_in_the_gemm(monkeypatch, rows, width, sms, whole):
    """With a last wave of half tiles, without one, and with a second, shorter band of rows."""
    from dflash.ops.kernels import gated_gemm

    x, weight, _ = operands(rows, 72, 2 * width, False)
    if not gated_gemm.has_large_tiles(x.device):
        pytest.skip("this card has too little shared memory")
    monkeypatch.setattr(gated_gemm, "sm_count", lambda device: sms)
    assert gated_gemm.count_tiles(x, weight)[0] == whole
    assert_near(gated_gemm.gated_gemm(x, weight), exact(gated_project, x, weight, None), HALF)
