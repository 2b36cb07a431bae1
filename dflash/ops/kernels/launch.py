"""What all kernels share: programmatic dependent launch (PDL), and the size of the GPU."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """Waits for the kernel before, then lets the next one start up.

    Under PDL a kernel may begin while the one before it runs. Every program must call this before it
    touches anything but weights, and before any early return.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@cache
def pdl_options(device: torch.device) -> dict[str, bool]:
    """Returns the launch keywords of a kernel that calls `pdl_wait`. PDL needs Hopper or later."""
    able = device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 9
    return {"PDL": able, "launch_pdl": able}


@cache
def sm_count(device: torch.device) -> int:
    """The interpreter counts as having few SMs, so that small tests take both the split and the unsplit paths."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
