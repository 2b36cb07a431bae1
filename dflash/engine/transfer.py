"""Copies between host and device that make neither wait for the other."""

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


class Download:
    """A result on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()
