"""A pass in flight, and how the host reads its result."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dflash.engine.shapes import Shape
from dflash.engine.state import Request
from dflash.engine.step import Result
from dflash.request import TokenLogprobs


class Stopwatch:
    """Times the device's work, from its making to `stop`, without making the host wait."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * (device.type == "cuda"))]
        self._start = self._end = time.perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> "Stopwatch":
        self._end = time.perf_counter()
        if self._events:
            self._events[1].record()
        return self

    def seconds(self) -> float:
        if not self._events:
            return self._end - self._start
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1e3


class Download:
    """A result on its way to the host."""

    def __init__(self, result: Result) -> None:
        self._host = [tensor.to("cpu", non_blocking=True) for tensor in result if tensor is not None]
        self._arrived = torch.cuda.current_stream(result.rows.device).record_event() if result.rows.is_cuda else None

    def wait(self) -> list[np.ndarray]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor.numpy() for tensor in self._host]


class Outcome(NamedTuple):
    request: Request
    tokens: list[int]
    nonfinite_draft: bool
    logprobs: list[TokenLogprobs]


@dataclass(frozen=True)
class Launch:
    """Its rows belong to requests and not to slots, which may have changed hands by its end."""

    requests: list[Request | None]  # None where a row's result is not wanted
    result: Download
    shape: Shape
    stopwatch: Stopwatch | None = None  # if the engine chooses shapes

    def outcomes(self) -> Iterator[Outcome]:
        rows, *reports = self.result.wait()
        for index, row in enumerate(rows[: len(self.requests), : 1 + rows.shape[1] // 2].tolist()):
            if (request := self.requests[index]) is not None:
                wanted = request.params.logprobs
                logprobs = (
                    [] if wanted is None else [_read(one, wanted) for one in reports[0][index, : row[0]].tolist()]
                )
                yield Outcome(request, row[2 : 2 + row[0]], bool(row[1]), logprobs)

    def accepted(self) -> tuple[int, np.ndarray, np.ndarray]:
        """The batch's size with its padding; each request's count of tokens, and its path."""
        rows = self.result.wait()[0]
        real = rows[: len(self.requests)]
        return len(rows), real[:, 0], real[:, 1 + rows.shape[1] // 2 :]


def _read(report: list[float], count: int) -> TokenLogprobs:
    held = len(report) // 2
    best = zip(report[1 + held :][:count], report[1:], strict=False)
    return TokenLogprobs(report[0], {int(token): logprob for token, logprob in best})
