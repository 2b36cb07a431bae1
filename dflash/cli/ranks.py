"""A command under `torchrun`: every rank runs it, only the first prints and writes, and all exit with one code."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from dflash.errors import DFlashError
from dflash.parallel.environment import launched_rank, launched_ranks
from dflash.parallel.watchdog import LostRankError, contact, exit_now

if TYPE_CHECKING:
    from dflash.parallel.world import World

T = TypeVar("T")

OUTPUTS = ("out", "report", "junit", "markdown", "json")
_GRACE_SECONDS = 15  # how long a rank that has failed waits for the others to do the same


def together(work: Callable[[], T]) -> T:
    """For what may fail on one rank only, such as its files. Then all ranks stop here."""
    if launched_ranks() == 1:
        return work()
    from dflash.parallel.world import join

    return join().hosts.together("the command", work)


def run_on_ranks(run: Callable[[bool], int]) -> int:
    """`run` is told whether this is the first rank."""
    from dflash.parallel.world import join

    code, message = 2, ""
    try:
        world = join()
        with ExitStack() as stack:
            if world.rank:
                nowhere = stack.enter_context(open(os.devnull, "w", errors="ignore"))
                stack.enter_context(redirect_stdout(nowhere))
                stack.enter_context(redirect_stderr(nowhere))
            try:
                code = run(world.rank == 0)
            except (LostRankError, BrokenPipeError):
                raise
            except (DFlashError, OSError) as error:
                message = str(error)
        sys.stdout.flush()
        return _agree(world, code, message)
    except LostRankError as error:
        exit_now(f"rank {launched_rank()}: {message}" if message else error)


def _agree(world: "World", code: int, message: str) -> int:
    """The first rank with an error prints it. None leaves before that, since `torchrun` then ends the others."""
    import torch
    import torch.distributed as dist

    outcome, handle = torch.tensor([code, (world.size - world.rank) * bool(message)]), world.farewell.handle
    with contact():
        work = dist.all_reduce(outcome, dist.ReduceOp.MAX, group=handle, async_op=True)
        work.wait(timedelta(seconds=min(_GRACE_SECONDS, world.seconds) if message else world.seconds))
        if outcome[1] == world.size - world.rank:
            print(f"error: {f'rank {world.rank}: ' * bool(world.rank)}{message}", file=sys.stderr, flush=True)
        dist.barrier(handle)
    return int(outcome[0])
