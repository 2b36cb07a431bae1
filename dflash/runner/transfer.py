"""Copies between host and device that do not make the host wait."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash.runner.step import StepResult
from dflash.sampling.sampler import Logprobs


def stage(values: Sequence[Any] | np.ndarray, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Returns a host tensor that `device` can fetch by itself. Torch keeps pinned memory alive until it has."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Sequence[Any] | np.ndarray, device: torch.device, dtype: type = np.int64) -> Tensor:
    return stage(values, device, dtype).to(device, non_blocking=True)


class OutgoingResult:
    """A result whose integers lie side by side, so that one copy takes them all. It is made inside the graph."""

    def __init__(self, result: StepResult[Tensor]) -> None:
        self.logprobs, self.prompt_logprobs = result.logprobs, result.prompt_logprobs
        integers = result.counts, result.nonfinite_drafts, result.tokens, result.path
        columns = [tensor.long().view(len(tensor), -1) for tensor in integers]
        self.integers = torch.cat(columns, dim=1)
        self.shapes = [tensor.shape for tensor in integers]
        self.ends = list(accumulate(column.shape[1] for column in columns))


class Download:
    """A result on its way to the host."""

    def __init__(self, result: OutgoingResult) -> None:
        self._shapes, self._ends = result.shapes, result.ends
        self._integers = result.integers.to("cpu", non_blocking=True)
        self._logprobs = [tensor.to("cpu", non_blocking=True) for tensor in result.logprobs or ()]
        self._prompt_logprobs = [tensor.to("cpu", non_blocking=True) for tensor in result.prompt_logprobs or ()]
        self._arrived = torch.cuda.current_stream().record_event() if result.integers.is_cuda else None

    def wait(self) -> StepResult[np.ndarray]:
        if self._arrived is not None:
            self._arrived.synchronize()
        joined = self._integers.numpy()
        spans = zip((0, *self._ends), self._ends, self._shapes, strict=False)
        counts, nonfinite_drafts, tokens, path = (joined[:, start:end].reshape(shape) for start, end, shape in spans)
        logprobs, prompt_logprobs = _arrays(self._logprobs), _arrays(self._prompt_logprobs)
        return StepResult(counts, nonfinite_drafts, tokens, path, logprobs, prompt_logprobs)


def _arrays(logprobs: list[Tensor]) -> Logprobs[np.ndarray] | None:
    return Logprobs(*(tensor.numpy() for tensor in logprobs)) if logprobs else None
