"""Both forms of an op. Kernels run on the GPU if there is one, and else in Triton's interpreter."""

import pytest
import torch

from dflash.ops.dispatch import kernel_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter has no bfloat16
ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def torch_form(op):
    return op.__wrapped__


def kernel(op):
    return kernel_of(op.__wrapped__)


both_forms = pytest.mark.parametrize(
    "form", [pytest.param(torch_form, id="torch"), pytest.param(kernel, id="kernel", marks=pytest.mark.kernel)]
)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])


def ints(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def noise(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def assert_near(got, wanted, dtype):
    """By the relative error of each row, so that one wrong row cannot hide among many. NaN never passes."""
    assert got.shape == wanted.shape
    got, wanted = got.double(), wanted.double()
    assert ((got - wanted).norm(dim=-1) <= ERROR[dtype] * wanted.norm(dim=-1)).all()
