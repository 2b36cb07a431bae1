"""Tracks a run's progress by steps or by time, and derives the learning-rate schedule from it."""

from dataclasses import dataclass

from dflash.errors import DFlashError


class DivergedError(DFlashError):
    """The loss or the weights are not finite. The last checkpoint is kept."""


@dataclass
class TrainProgress:
    step: int = 0
    seconds: float = 0.0
    share: float = 0.0  # of the budget


class Budget:
    """A run ends with whichever of `steps` and `seconds` is spent first.

    A process's first step, which compiles, uses up seconds but moves the schedule no further: the warm-up would be
    over before the second step otherwise.
    """

    def __init__(self, steps: int | None, seconds: float | None, warmup: float, progress: TrainProgress) -> None:
        self._steps, self._seconds, self._warmup, self.progress = steps, seconds, warmup, progress
        self._origin: tuple[float, float] | None = None  # the seconds and the share after that first step

    def advance(self, seconds: float) -> None:
        """Counts a step that ended when `seconds` were spent in all."""
        now = self.progress
        now.step, now.seconds = now.step + 1, seconds
        since, share = self._origin = self._origin or (seconds, now.share)
        if self._seconds is not None:
            spent = 1 if seconds >= self._seconds else share + (1 - share) * (seconds - since) / (self._seconds - since)
            now.share = max(now.share, spent)
        if self._steps is not None:
            now.share = max(now.share, now.step / self._steps)

    @property
    def rate(self) -> float:
        """The next step's share of the peak learning rate: linear warm-up, then linear decay to zero."""
        share = self.progress.share
        ahead = share + (1 / self._steps if self._steps else 1e-4)
        return min(1.0, ahead / self._warmup if self._warmup else 1.0, (1 - share) / (1 - self._warmup))
