"""One step's orders, from the scheduler to the device."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dflash.cache.pages import SCRATCH_PAGE
from dflash.engine.state import Request


class Admission(NamedTuple):
    request: Request
    slot: int
    cached: int  # tokens that it finds in the pools
    state: int = SCRATCH_PAGE  # its recurrent state ...
    snapshot: int = SCRATCH_PAGE  # ... and what that starts as a copy of


class Chunk(NamedTuple):
    request: Request
    slot: int
    tokens: list[int]
    last: bool


@dataclass
class Work:
    """The device carries these out in the order of the fields."""

    admitted: list[Admission] = field(default_factory=list)
    new_pages: list[list[tuple[int, int, int]]] = field(default_factory=list)  # for each pool: slot, index, page
    marks: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)  # slot and entry: position and state
    decoding: list[Request] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
