"""The lines of `dflash chat` on several ranks: the first rank reads each, and broadcasts it to the others."""

from datetime import timedelta

import torch.distributed as dist

from dflash.parallel.watchdog import detect_lost_rank

_PATIENCE = timedelta(days=365)  # a user may think for longer than `DFLASH_TIMEOUT`; a dead rank still shows at once


class SharedLines:
    """Every rank must make one. A line of None ends the chat."""

    def __init__(self) -> None:
        with detect_lost_rank():
            self._group = dist.new_group(timeout=_PATIENCE, backend="gloo")

    def broadcast(self, line: str | None = None) -> str | None:
        """Returns the first rank's line."""
        lines = [line]
        with detect_lost_rank():
            dist.broadcast_object_list(lines, src=0, group=self._group)
        return lines[0]
