"""The one rule that chooses between an op's torch form and its kernel."""

import logging
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_AMPERE, _ADA = 80, 89


@cache
def has_kernels(device: torch.device) -> bool:
    """Tells whether the kernels run on a device. For a GPU that cannot run them, the first call logs the cause."""
    if device.type != "cuda":
        return False
    if not torch.cuda.is_available():  # the device is only planned for
        return True
    if cause := _card_obstacle(device) or _compiler_obstacle():
        name = torch.cuda.get_device_name(device)
        logging.getLogger("dflash").warning(f"{name} runs the slower torch forms in place of the kernels: {cause}")
    else:
        _warn_of_an_unknown_triton(device)
    return not cause


def _warn_of_an_unknown_triton(device: torch.device) -> None:
    import triton

    from dflash.ops.kernels.launch import GLUON_VERSIONS, has_gluon, is_hopper

    if is_hopper(device) and not has_gluon(device):
        logging.getLogger("dflash").warning(
            f"{torch.cuda.get_device_name(device)} runs the slower portable kernels in place of Hopper's own: those "
            f"need Triton {GLUON_VERSIONS[0]} to {GLUON_VERSIONS[-1]}, and this is {triton.__version__}"
        )


def _card_obstacle(device: torch.device) -> str | None:
    if torch.version.hip is not None:
        return "they are written for NVIDIA GPUs"
    if find_spec("triton") is None:
        return "Triton is not installed"

    from dflash.ops.kernels.launch import card_of

    if (capability := card_of(device).capability) < _AMPERE:
        return f"they need Ampere (sm_{_AMPERE}) or later, and it is sm_{capability}"
    return None


def _compiler_obstacle() -> str | None:
    """Triton builds a Python extension to launch kernels, with the compiler and the headers that are tried here."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        return "Triton needs a C compiler; install gcc, or name one in CC"
    command = [compiler, "-E", "-I", sysconfig.get_path("include", "posix_prefix"), "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"Triton needs Python's C headers, and {compiler} cannot read Python.h; install python3-dev"
    return None


def has_bfloat16(device: torch.device) -> bool:
    """Tells whether a GPU computes in bfloat16 natively. Before Ampere, torch only emulates it."""
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


@cache
def drafter_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Returns the drafter's type beside a target in `dtype`. Drafters train in bfloat16, and overflow in float16."""
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.is_available() and not has_bfloat16(device)
    return torch.bfloat16 if dtype == torch.float16 and not lacks_bfloat16 else dtype


def has_fp8(device: torch.device) -> bool:
    """Tells whether the kernels run on a device, and find FP8 tensor cores there."""
    if not has_kernels(device):
        return False

    from dflash.ops.kernels.launch import card_of

    return not torch.cuda.is_available() or card_of(device).capability >= _ADA


def use_kernel(tensor: Tensor) -> bool:
    """Kernels have no backward pass, and `torch.compile` does better with the torch form."""
    if not tensor.is_cuda or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return has_kernels(tensor.device)


def can_be_batch_invariant(dtype: torch.dtype, device: torch.device) -> bool:
    """Only our own GEMM kernel is batch-invariant. The vendor's sum in an order that follows the number of rows."""
    return has_kernels(device) and dtype != torch.float32


@cache
def kernel_of(torch_form: Callable[..., Any]) -> Callable[..., Any]:
    """The launcher with the same name and signature in `dflash.ops.kernels`."""
    module = torch_form.__module__.replace(".ops.", ".ops.kernels.")
    return getattr(import_module(module), torch_form.__name__)


def op(torch_form: Callable[P, R]) -> Callable[P, R]:
    """Makes an op of a torch form. Its first argument, a tensor, tells the device."""

    @wraps(torch_form)
    def choose(*args: Any, **kwargs: Any) -> R:
        return (kernel_of(torch_form) if use_kernel(args[0]) else torch_form)(*args, **kwargs)

    return choose
