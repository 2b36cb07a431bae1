"""Matrix products.

A product with few rows and a narrow output fills a GPU only when its inner dimension is split. It then comes as
*partials* `[splits, rows, outputs]`, which the next op adds up as it reads them, in a fixed order.
"""

import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.packed import linear


def total(partials: Tensor) -> Tensor:
    return partials[0] if len(partials) == 1 else partials.sum(0)


@op
def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`[rows, inputs]` times `[outputs, inputs]`, as partials."""
    return linear(x, weight, bias)[None]


@op
def gated_project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`silu(gate) * up`, `[rows, width]`. The weight holds the gate's rows, then those of `up`."""
    gate, up = linear(x, weight, bias).chunk(2, dim=-1)
    return F.silu(gate) * up


@op
def logits(x: Tensor, weight: Tensor) -> Tensor:
    """`[rows, vocabulary]` in float32."""
    return linear(x, weight).float()
