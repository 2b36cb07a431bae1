"""Keeps a call with many choices from holding up other callers, and lets a prompt's choices share one prefill.

The call with the fewest slots is admitted first, and one that has at least two more gives up a slot for it. A request
with no `origin` is a call of its own, so among such requests the queue is first come, first served.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dflash.cache.plan import CachePlan
from dflash.scheduler.request import Request


class Turn(NamedTuple):
    request: Request | None  # the next to admit; None if all wait for the prefill of another choice
    gives_way: Request | None = None  # the running one to preempt, if there is no room for it


def next_turn(waiting: Iterable[Request], running: Sequence[Request], plan: CachePlan) -> Turn:
    choices = [(request, request.origin) for request in running if request.origin]
    if not choices:
        return Turn(next(iter(waiting), None))
    slots = Counter(origin.call for _, origin in choices)
    prefilling = {origin for request, origin in choices if _is_filling_shared_pages(request, plan)}

    def slots_of(request: Request) -> int:
        return slots[request.origin.call] if request.origin else 0

    first = min((request for request in waiting if request.origin not in prefilling), key=slots_of, default=None)
    youngest_of_largest = max(reversed(running), key=slots_of)
    if first is None or slots_of(youngest_of_largest) < slots_of(first) + 2:
        return Turn(first)
    return Turn(first, youngest_of_largest)


def _is_filling_shared_pages(request: Request, plan: CachePlan) -> bool:
    """Once it has published them, its prompt's other choices find them, and any snapshot, in the prefix cache."""
    return not request.scores_its_prompt and request.published_pages < (len(request.prompt) - 1) // plan.page_size
