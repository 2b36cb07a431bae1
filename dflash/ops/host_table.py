"""An embedding table that stays in the host's memory."""

from torch import Tensor

from dflash.ops.dispatch import op


@op
def gather_rows(ids: Tensor, table: Tensor) -> Tensor:
    """Returns the rows `ids` of `table`, on the device of `ids`. The kernel reads pinned memory across the bus."""
    return table[ids.to(table.device)].to(ids.device)
