"""What all kernels share: programmatic dependent launch (PDL), and what the GPU offers."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

GLUON_VERSIONS = ("3.6", "3.7", "3.8")
_GLUON_PREFIXES = tuple(f"{version}." for version in GLUON_VERSIONS)


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """Waits for the kernel before, then lets the next one start up.

    Under PDL a kernel may begin while the one before it runs, but only when all earlier ones have ended. So a program
    calls this before it touches what that one reads or writes, before it writes new storage, and before it returns.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_release_and_wait(PDL: tl.constexpr):
    """Lets the next kernel start up before the one before this has ended. That next one may read only weights early."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    sms: int
    shared_bytes: int  # the most shared memory that one program may have


# It counts as having few SMs, so that small tests take both the split and the unsplit paths.
_INTERPRETER = Card(capability=0, sms=8, shared_bytes=227 * 1024)


@cache
def card_of(device: torch.device) -> Card:
    """Launchers learn about the GPU only through the functions below, so `scripts/compile_kernels.py` can stand in."""
    if device.type != "cuda":
        return _INTERPRETER
    own: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack a field
    return Card(10 * own.major + own.minor, own.multi_processor_count, own.shared_memory_per_block_optin)


def pdl_options(device: torch.device) -> dict[str, bool]:
    """Returns the launch keywords of a kernel that calls `pdl_wait`. PDL needs Hopper or later."""
    able = card_of(device).capability >= 90
    return {"PDL": able, "launch_pdl": able}


def sm_count(device: torch.device) -> int:
    return card_of(device).sms


def shared_bytes(device: torch.device) -> int:
    return card_of(device).shared_bytes


def has_large_tiles(device: torch.device) -> bool:
    """Tells whether a program can have 192 KiB of shared memory, as on the data-centre cards that have TMA."""
    return card_of(device).shared_bytes > 192 * 1024


def has_fp8_casts(device: torch.device) -> bool:
    return card_of(device).capability >= 89


def is_hopper(device: torch.device) -> bool:
    return card_of(device).capability == 90


def has_gluon(device: torch.device) -> bool:
    """Tells whether the kernels in `hopper` run. Gluon changes with each Triton, so they need one that is known."""
    return is_hopper(device) and triton.__version__.startswith(_GLUON_PREFIXES)


def fits_tma(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Tells whether a GEMM's operands have one 16-bit type, and rows that TMA can read."""
    aligned = all(one.is_contiguous() and one.data_ptr() % 16 == 0 for one in (x, weight)) and x.shape[1] % 8 == 0
    return aligned and x.dtype == weight.dtype and x.element_size() == 2


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
