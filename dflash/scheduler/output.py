"""What the scheduler asks of the runner for one step."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from dflash.cache.pages import SCRATCH_PAGE
from dflash.scheduler.request import Request


class Admission(NamedTuple):
    request: Request
    slot: int
    cached: int  # the tokens that it finds in the prefix cache
    state: int = SCRATCH_PAGE  # its recurrent state ...
    snapshot: int = SCRATCH_PAGE  # ... and what that starts as a copy of


class NewPages:
    """New entries of one cache group's page table. They are kept as columns, which upload much faster than rows."""

    def __init__(self) -> None:
        self.slots: list[int] = []
        self.numbers: list[int] = []  # each page's place in its slot's page table
        self.pages: list[int] = []

    def add(self, slot: int, first_number: int, pages: list[int]) -> None:
        self.slots += [slot] * len(pages)
        self.numbers += range(first_number, first_number + len(pages))
        self.pages += pages


class Mark(NamedTuple):
    """Orders a snapshot: when the request's length reaches `position`, its state is also written to `state`."""

    position: int
    state: int


class Chunk(NamedTuple):
    request: Request
    slot: int
    tokens: list[int]
    gives_token: bool  # it ends a new request's prompt; a resumed request has its next token already
    start: int = 0  # the position of its first token

    @property
    def scored_tokens(self) -> list[int]:
        """The prompt's token after each of its rows, as far as there is one."""
        return self.request.prompt[self.start + 1 : self.start + 1 + len(self.tokens)]


@dataclass
class SchedulerOutput:
    """The runner carries these out in the order of the fields."""

    admitted: list[Admission] = field(default_factory=list)
    new_pages: dict[str, NewPages] = field(default_factory=lambda: defaultdict(NewPages))  # by cache group
    marks: dict[tuple[int, int], Mark] = field(default_factory=dict)  # by slot and entry
    decodes: list[Request] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
