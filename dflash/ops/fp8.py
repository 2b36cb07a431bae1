"""Rounding to FP8 (E4M3), with a scale for each row or for each group of a row's values."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 1e-30  # a row of zeros must not divide by zero


class Fp8Rows(NamedTuple):
    values: Tensor  # [rows, width], in FP8
    scales: Tensor  # [rows, groups], in float32: a group stands for its values times this


def in_groups(x: Tensor, group: int) -> Tensor:
    """Views `[rows, width]` as `[rows, groups, group]`, padded with zeros. A `group` of 0 is the whole row."""
    group = group or x.shape[1]
    return (F.pad(x, (0, -x.shape[1] % group)) if x.shape[1] % group else x).unflatten(1, (-1, group))


@op
def quantize_rows(x: Tensor, group: int = 0) -> Fp8Rows:
    """Scales each group to the range of FP8. One that is not finite makes NaN of all that it is multiplied with."""
    groups = in_groups(x, group).float()
    scales = (groups.abs().amax(2) * (1 / FP8_MAX)).clamp(min=SMALLEST_SCALE)
    return Fp8Rows((groups * scales.reciprocal()[..., None]).flatten(1)[:, : x.shape[1]].to(FP8), scales)


def rounded_to_fp8(x: Tensor, group: int = 0) -> Tensor:
    """Returns, in float32, what the quantised rows stand for."""
    values, scales = quantize_rows(x, group)
    return (in_groups(values.float(), group) * scales[..., None]).flatten(1)[:, : x.shape[1]]
