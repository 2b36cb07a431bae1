"""The training loop, with its progress reports and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor

from dflash.train.batches import Batches
from dflash.train.budget import Budget, DivergedError
from dflash.train.learner import Learner
from dflash.train.options import TrainOptions
from dflash.train.team import Team

_REPORT_SECONDS = 10


class _Download:
    """A step's result on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> list[float]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()


@dataclass
class Loop:
    options: TrainOptions
    team: Team
    learner: Learner
    batches: Batches
    budget: Budget
    measure: Callable[[], float | None]
    save: Callable[[], None]
    log: Callable[[str], None]

    def run(self) -> None:
        """Trains until the budget is spent. The host reads each loss one step late, so the device never idles."""
        options, team, now = self.options, self.team, self.budget.progress
        assert options.learning_rate is not None
        stream = self.batches.stream(now.step * options.accumulate * team.size + team.rank, team.size)
        start, saved = time.monotonic() - now.seconds, now.seconds
        self._losses: list[float] = []
        self._reported, self._unread = (now.step, now.seconds), list[tuple[int, _Download]]()
        first = now.step + 1
        while now.share < 1:
            stage = int(now.share * options.evaluations)
            batches = list(islice(stream, options.accumulate))
            result = self.learner.step(batches, options.learning_rate * self.budget.rate, now.step + 1)
            self._read()
            self._unread.append((now.step + 1, _Download(result)))
            self.budget.advance(team.first(lambda: time.monotonic() - start))

            measuring = stage < int(now.share * options.evaluations) and now.share < 1
            if measuring or now.share == 1 or now.step == first or now.seconds > self._reported[1] + _REPORT_SECONDS:
                self._report(team.first(self.measure) if measuring else None)
            if now.share == 1 or now.seconds >= saved + options.checkpoint_seconds:
                self._read()
                if not torch.stack([tensor.isfinite().all() for tensor in self.learner.state().values()]).all():
                    raise self._diverged("the weights are", now.step)
                team.first(self.save)
                saved = team.first(lambda: time.monotonic() - start)

    def _read(self) -> None:
        """Reads the pending losses, and raises on divergence. The gradient is all-reduced, so all ranks do."""
        while self._unread:
            step, download = self._unread.pop()
            loss, norm = download.wait()
            if not math.isfinite(norm):
                raise self._diverged("the loss or its gradient is", step)
            self._losses.append(loss)

    def _diverged(self, what: str, step: int) -> DivergedError:
        return DivergedError(
            f"{what} not finite at step {step}. The answers and the last checkpoint, if any, are kept in "
            f"{self.options.work}; a lower learning_rate, or dtype float32, may help"
        )

    def _report(self, acceptance: float | None) -> None:
        self._read()
        now, (step, seconds) = self.budget.progress, self._reported
        rows = (now.step - step) * self.options.accumulate * self.team.size * self.batches.blocks
        self.log(
            f"step {now.step:,} ({now.share:.0%}), {now.seconds:.0f} s: loss {fmean(self._losses):.3f}, "
            f"{rows * self.batches.block_size / max(now.seconds - seconds, 1e-9):,.0f} block rows/s"
            + ("" if acceptance is None else f", held-out acceptance length {acceptance:.3f}")
        )
        self._losses, self._reported = [], (now.step, now.seconds)
