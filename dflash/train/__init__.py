"""Trains a drafter for a target, from prompts alone. `docs/train.md` describes it."""

from dflash.train.budget import DivergedError
from dflash.train.run import TrainResult, train

__all__ = ["DivergedError", "TrainResult", "train"]
