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
