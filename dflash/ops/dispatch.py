"""The one rule that chooses between an op's torch form and its kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

HAS_TRITON = find_spec("triton") is not None
SAME_BITS = ContextVar("same_bits", default=False)


def use_kernel(tensor: Tensor) -> bool:
    """Kernels have no backward pass, and `torch.compile` does better with the torch form."""
    return tensor.is_cuda and HAS_TRITON and not torch.is_grad_enabled() and not torch.compiler.is_compiling()


@contextmanager
def same_bits(wanted: bool) -> Iterator[None]:
    """Inside, a kernel's result for a row depends on no other row, and not on how many there are."""
    token = SAME_BITS.set(wanted)
    try:
        yield
    finally:
        SAME_BITS.reset(token)


def has_same_bits(dtype: torch.dtype, device: torch.device) -> bool:
    """Elsewhere the products are the vendor's, whose order of summing follows the number of rows."""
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
