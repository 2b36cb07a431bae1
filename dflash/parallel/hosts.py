"""Collectives between the ranks' hosts, on Gloo, with no device sync."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dflash.errors import DFlashError, RankError
from dflash.parallel.group import ALONE, Group
from dflash.parallel.watchdog import LostRankError, detect_lost_rank

T = TypeVar("T")


def number_of(text: str) -> int:
    """Returns a hash of the text that is the same in every process, and fits an int64."""
    return int.from_bytes(blake2b(text.encode(errors="backslashreplace"), digest_size=7).digest())


@dataclass(frozen=True)
class Hosts:
    """Exchanges values between hosts, and checks each time that all ranks are at the same place in the program.

    Every exchange opens with an all-gather of two integers, of which one is a hash of its topic. So ranks that have
    diverged still match in size, and all get an error. `state` holds what must be equal, and `what` names it.
    """

    group: Group = ALONE

    def numbers(self, what: str, state: object = None, own: int = 0) -> list[int]:
        """All-gathers one integer: returns each rank's `own`."""
        topics, numbers = self.group.all_gather(
            torch.tensor([number_of(f"{what} {state}"), own], device="cpu")
        ).T.tolist()
        if others := [str(rank) for rank, topic in enumerate(topics) if topic != topics[0]]:
            raise RankError(
                f"the ranks disagree on {what}: among {len(topics)} that work together, the first differs from number "
                f"{', '.join(others)}. All must run the same program, and make the same calls in the same order"
            )
        return numbers

    def objects(self, what: str, state: object, own: T) -> list[T]:
        """All-gathers one picklable object: returns each rank's `own`."""
        self.numbers(what, state)
        everyone: list[Any] = [own] * self.group.size
        if self.group.handle is not None:
            with detect_lost_rank():
                dist.all_gather_object(everyone, own, group=self.group.handle)
        return everyone

    def together(self, what: str, work: Callable[[], T]) -> T:
        """Does work that may fail on some ranks only, and that holds no collective. If it fails, it does so on all."""
        if self.group.alone:
            return work()
        try:
            result = work()
        except LostRankError:
            raise
        except Exception as error:
            known = isinstance(error, DFlashError)
            self.objects(what, None, (type(error), str(error)) if known else (RankError, f"{error!r:.400}"))
            raise
        for rank, failure in enumerate(self.objects(what, None, None)):
            if failure is not None:
                kind, message = failure
                raise kind(f"on rank {rank} of {self.group.size}: {message}")
        return result
