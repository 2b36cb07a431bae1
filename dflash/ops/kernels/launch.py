"""What all kernels share: dependent launch, and the size of the chip."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(PDL: tl.constexpr):
    """Waits for the kernel before, then lets the next one start up.

    Under dependent launch a kernel may begin while the one before it runs. Every program must call this before it
    touches anything but weights, and before any early return.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@cache
def chained(device: torch.device) -> dict[str, bool]:
    """The launch keywords of a kernel that calls `follow`. Dependent launch needs Hopper or later."""
    able = device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 9
    return {"PDL": able, "launch_pdl": able}


@cache
def processors(device: torch.device) -> int:
    """Under the interpreter it is a small number, so that small tests take both the split and the unsplit paths."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    """The next power of two."""
    return 1 << max(size - 1, 0).bit_length()
