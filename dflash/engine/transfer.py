"""Copies to the device that do not make the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def stage(values: Sequence[Any], device: torch.device, dtype: type = np.int64) -> Tensor:
    """A host tensor that `device` can fetch by itself. Torch keeps pinned memory alive until it has."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Sequence[Any], device: torch.device, dtype: type = np.int64) -> Tensor:
    return stage(values, device, dtype).to(device, non_blocking=True)
