"""A pass in flight, and how the host reads its result."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dflash.request import TokenLogprobs
from dflash.runner.step import StepResult
from dflash.runner.transfer import Download
from dflash.sampling.sampler import Logprobs
from dflash.scheduler.output import Chunk
from dflash.scheduler.request import NewTokens, Request
from dflash.speculation.policy import Load
from dflash.speculation.shapes import StepShape

Contained = tuple[type[Exception], ...]
"""The exceptions that fail only the requests of the pass that raised them. Any other leaves the loop."""


class DeviceTimer:
    """Times the device's work, from its making to `stop`, without making the host wait."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._start = self._end = time.perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> None:
        self._end = time.perf_counter()
        if self._events:
            self._events[1].record()

    def seconds(self) -> float:
        if not self._events:
            return self._end - self._start
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1e3


@dataclass(frozen=True)
class PendingStep:
    """A launched pass. Its rows belong to requests and not to slots, which may have changed hands by its end."""

    requests: list[Request | None]  # None where a row's result is not wanted
    download: Download
    shape: StepShape
    timer: DeviceTimer | None = None  # if the policy has shapes to choose among
    load: Load | None = None  # of a decode step
    scored: Sequence[Chunk] = ()  # the chunks whose rows give prompt logprobs

    def new_tokens(self, result: StepResult[np.ndarray]) -> Iterator[tuple[Request, NewTokens]]:
        counts, tokens, nonfinite = result.counts.tolist(), result.tokens.tolist(), result.nonfinite_drafts.tolist()
        drafted, report = self.shape.rows - 1, result.logprobs
        for row, request in enumerate(self.requests):
            if request is not None:
                logprobs = _logprobs(report, (row, slice(counts[row])), request.params.logprobs) if report else []
                yield request, NewTokens(tokens[row][: counts[row]], drafted, bool(nonfinite[row]), logprobs)

    def prompt_logprobs(self) -> Iterator[tuple[Chunk, list[TokenLogprobs]]]:
        report, end = self.download.wait().prompt_logprobs, 0
        for chunk in self.scored:
            assert report is not None
            start, end = end, end + len(chunk.scored_tokens)
            yield chunk, _logprobs(report, (slice(start, end),), chunk.request.params.prompt_logprobs)


def tokens_in_flight(passes: Sequence[PendingStep]) -> dict[Request, list[int]]:
    """Waits for these passes, and returns what they gave the requests that have a grammar."""
    unseen: dict[Request, list[int]] = {}
    for pending in passes:
        rows = [(row, request) for row, request in enumerate(pending.requests) if request and request.grammar]
        if rows:
            result = pending.download.wait()
            unseen |= {request: result.tokens[row, : result.counts[row]].tolist() for row, request in rows}
    return unseen


class FailedStep(NamedTuple):
    """A pass that raised. It has touched the slots and pages of its own requests only."""

    requests: list[Request]
    error: Exception


class Launched(NamedTuple):
    pending: list[PendingStep]
    failed: list[FailedStep]


def _logprobs(report: Logprobs[np.ndarray], part: tuple[int | slice, ...], top: int | None) -> list[TokenLogprobs]:
    if top is None:
        return []
    chosen = report.chosen[part].tolist()
    values, tokens = report.top[part][:, :top].tolist(), report.top_tokens[part][:, :top].tolist()
    return [TokenLogprobs(chosen[at], dict(zip(tokens[at], values[at], strict=True))) for at in range(len(chosen))]
