"""A command under `torchrun`: every rank runs it, only the first prints and writes, and all exit with one code."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from dflash.cli.script import exit_code
from dflash.errors import DFlashError
from dflash.parallel.environment import launched_rank, launched_ranks
from dflash.parallel.watchdog import LostRankError, detect_lost_rank, exit_now

if TYPE_CHECKING:
    from dflash.parallel.world import World

T = TypeVar("T")

OUTPUTS = ("out", "report", "junit", "markdown", "json")
_GRACE_SECONDS = 15  # how long a rank that has failed waits for the others to do the same


def together(work: Callable[[], T]) -> T:
    """Runs work that may fail on one rank only, such as reading its files. If it does, all ranks raise here."""
    if launched_ranks() == 1:
        return work()
    from dflash.parallel.world import join

    return join().hosts.together("the command", work)


def run_on_ranks(run: Callable[[bool], int]) -> int:
    """Calls `run`, with whether this is rank 0, and returns the exit code that all ranks agree on."""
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
                code, message = exit_code(error), str(error)
        sys.stdout.flush()
        return _agree_on_exit_code(world, code, message)
    except LostRankError as error:
        exit_now(f"rank {launched_rank()}: {message}" if message else error)


def _agree_on_exit_code(world: "World", code: int, message: str) -> int:
    """All-reduces the exit code, and has the lowest rank with an error print it.

    No rank leaves before that, since `torchrun` would then end the others.
    """
    import torch
    import torch.distributed as dist

    priority = world.size - world.rank if message else 0  # the highest belongs to the lowest rank with an error
    highest, handle = torch.tensor([code, priority]), world.exit_group.handle
    with detect_lost_rank():
        work = dist.all_reduce(highest, dist.ReduceOp.MAX, group=handle, async_op=True)
        work.wait(timedelta(seconds=min(_GRACE_SECONDS, world.seconds) if message else world.seconds))
        shared_code, highest_priority = highest.tolist()
        if message and priority == highest_priority:
            where = f"rank {world.rank}: " if world.rank else ""
            print(f"error: {where}{message}", file=sys.stderr, flush=True)
        dist.barrier(handle)
    return shared_code
