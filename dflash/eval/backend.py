"""The seam between `evaluate` and what it measures: an engine in this process, or a server."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from dflash.eval.run import RequestResult
from dflash.eval.workload import Turn, Workload
from dflash.prompts.record import PromptRecord
from dflash.request import SamplingParams

T = TypeVar("T")
Ended = list[tuple[Turn, RequestResult]]


class Sharing(Protocol):
    """How `count` replicas share out a job, as seen from number `index`. `parallel/replicas.py` does it for ranks."""

    count: int
    index: int

    def progress(self, own: int) -> int: ...

    def collect(self, own: list[T]) -> list[T]: ...


class _Unshared:
    count, index = 1, 0

    def progress(self, own: int) -> int:
        return own

    def collect(self, own: list[T]) -> list[T]:
        return own


class Backend(ABC):
    """Describes itself, and answers prompts. The methods with a body suit one that is a single process."""

    replica: int | None = 0
    """The replica whose answers this process saves, or None if another of that replica's ranks does."""

    @abstractmethod
    def default_thinking(self) -> bool | None:
        """Returns the thinking mode that the drafter was trained for. None leaves the choice to the template."""

    @abstractmethod
    def workload(
        self, records: Sequence[PromptRecord], params: SamplingParams, thinking: bool | None, raw: bool
    ) -> Workload:
        """Checks the prompts as far as that is possible before any runs."""

    @abstractmethod
    def describe(self, workload: Workload) -> dict[str, Any]:
        """Returns the run's settings."""

    @abstractmethod
    def answer(self, workload: Workload, waiting: deque[Turn]) -> Generator[Ended, None, None]:
        """Takes turns from the left of `waiting`, and yields those that have ended. The caller may then add more."""

    def warmed_up(self, workload: Workload) -> AbstractContextManager[None]:
        """Prepares for `answer`, before the clock starts."""
        return nullcontext()

    def finish(self, turn: Turn, result: RequestResult) -> RequestResult:
        """Adds what takes too long to be done while the clock runs."""
        return result

    def sharing(self, total: int) -> Sharing:
        return _Unshared()

    def gather(self, read: Callable[[], list[T]]) -> list[T]:
        """Calls `read` in every process of the run, and joins what they return."""
        return read()
