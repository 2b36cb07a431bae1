"""GEMMs.

A GEMM with few rows and a narrow output fills a GPU only with split-K. Its result then comes as *split-K partials*
`[splits, rows, outputs]`, which the next op adds up as it reads them, in a fixed order.

With `batch_invariant`, a kernel's result for a row depends on no other row, and not on how many there are.
"""

import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.packed import linear


def sum_partials(partials: Tensor) -> Tensor:
    return partials[0] if partials.shape[0] == 1 else partials.sum(0)


@op
def project(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    """Multiplies `[rows, inputs]` by `[outputs, inputs]`, and returns split-K partials."""
    return linear(x, weight, bias)[None]


@op
def gated_project(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    """Returns SwiGLU, `silu(gate) * up`, as `[rows, width]`. The weight holds the gate's rows, then those of `up`."""
    gate, up = linear(x, weight, bias).chunk(2, dim=-1)
    return F.silu(gate) * up


@op
def logits(x: Tensor, weight: Tensor, batch_invariant: bool = False) -> Tensor:
    """Returns `[rows, vocabulary]` in float32."""
    return linear(x, weight).float()
