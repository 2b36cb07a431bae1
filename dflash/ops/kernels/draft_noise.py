import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import draft_noise
from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.sample import gumbel


@triton.jit
def _add_noise(
    logprobs, candidates, slots, knobs, seeds, lengths, out,
    request_stride, depth_stride, parent_stride, id_request_stride, id_depth_stride, id_parent_stride,
    WEIGHT: tl.constexpr, FIRST: tl.constexpr, PARENTS: tl.constexpr, K: tl.constexpr,
    BP: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each request and depth. Rows past `PARENTS` repeat the last, and are not stored."""
    pdl_wait(PDL)
    request, depth = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, k = tl.arange(0, BP)[:, None], tl.arange(0, BK)[None, :]
    parent, real = tl.minimum(row, PARENTS - 1), k < K
    logprobs += request * request_stride + depth * depth_stride
    x = tl.load(logprobs + parent * parent_stride + k, real, other=float("-inf"))
    slot = tl.load(slots + request)
    knobs += slot * 4
    temperature, top_k, top_p, min_p = tl.load(knobs), tl.load(knobs + 1), tl.load(knobs + 2), tl.load(knobs + 3)
    if temperature > 0:
        candidates += request * id_request_stride + depth * id_depth_stride
        ids = tl.load(candidates + parent * id_parent_stride + k, real, other=0)
        noise = gumbel(ids, tl.load(seeds + slot), tl.load(lengths + slot) + depth + FIRST)
        best = tl.max(x, 1)[:, None]
        at = tl.min(tl.where(x == best, k, BK), 1)[:, None]
        weights = tl.exp((x - best) / temperature)
        ahead = (x[:, None, :] > x[:, :, None]).to(tl.float32)
        passes = (tl.sum(ahead, 2) < tl.where(top_k > 0, top_k, K)) & (weights >= min_p)
        passes &= tl.sum(ahead * weights[:, None, :], 2) < tl.sum(weights, 1)[:, None] * tl.where(top_p < 1, top_p, 2.0)
        noise = tl.where(passes, noise, tl.minimum(noise, tl.sum(tl.where(k == at, noise, 0.0), 1)[:, None]))
        scores = x + temperature * WEIGHT * noise
        scores -= tl.max(scores, 1)[:, None]
        x = scores + best + tl.log(tl.sum(tl.exp(x - best), 1) / tl.sum(tl.exp(scores), 1))[:, None]
    tl.store(out + ((request * tl.num_programs(1) + depth) * PARENTS + row) * K + k, x, real & (row < PARENTS))


def add_draft_noise(logprobs: Tensor, candidates: Tensor, noise: draft_noise.DraftNoise, first_depth: int) -> Tensor:
    requests, depth, parents, k = logprobs.shape
    out = logprobs.new_empty(logprobs.shape, dtype=torch.float32)
    _add_noise[requests, depth](
        logprobs, candidates, *noise, out, *logprobs.stride()[:3], *candidates.stride()[:3],
        WEIGHT=draft_noise.WEIGHT, FIRST=first_depth, PARENTS=parents, K=k,
        BP=next_power_of_2(parents), BK=max(2, next_power_of_2(k)), **pdl_options(logprobs.device),
    )  # fmt: skip
    return out
