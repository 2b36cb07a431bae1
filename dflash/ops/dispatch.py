"""The one rule that chooses between an op's torch form and its kernel."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

HAS_TRITON = find_spec("triton") is not None


def use_kernel(tensor: Tensor) -> bool:
    """Kernels have no backward pass, and `torch.compile` does better with the torch form."""
    return tensor.is_cuda and HAS_TRITON and not torch.is_grad_enabled() and not torch.compiler.is_compiling()


def can_be_batch_invariant(dtype: torch.dtype, device: torch.device) -> bool:
    """Only our own GEMM kernel is batch-invariant. The vendor's sum in an order that follows the number of rows."""
    return device.type == "cuda" and HAS_TRITON and dtype != torch.float32


@cache
def kernel_of(torch_form: Callable[..., Any]) -> Callable[..., Any]:
    """The launcher with the same name and signature in `dflash.ops.kernels`. Triton is imported only here."""
    module = torch_form.__module__.replace(".ops.", ".ops.kernels.")
    return getattr(import_module(module), torch_form.__name__)


def op(torch_form: Callable[P, R]) -> Callable[P, R]:
    """Makes an op of a torch form. Its first argument, a tensor, tells the device."""

    @wraps(torch_form)
    def choose(*args: Any, **kwargs: Any) -> R:
        return (kernel_of(torch_form) if use_kernel(args[0]) else torch_form)(*args, **kwargs)

    return choose
