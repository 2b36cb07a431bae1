"""Times the prefill of one Gated DeltaNet layer on a GPU, with our kernel and with `flash-linear-attention`'s.

    pip install fla-core && python scripts/time_delta.py

Both go from the layer's input projection to the input of its output projection, after a state that is not empty, and
keep the new state. The shape is Qwen3.5-4B's, in bfloat16. Times are by the wall clock over many calls in a row,
as in a prefill, so they are the longer of the launches and the GPU's work.

Exit codes: 0 fine, 1 they disagree, 2 cannot run.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no installing

from dflash.cache.recurrent import RecurrentCache
from dflash.ops.address import PageLayout, Rows
from dflash.ops.delta import DeltaShape, DeltaWeights

SHAPE = DeltaShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_size=4)
CHUNKS = (32, 512, 2048)
LAYERS = 24
TOLERANCE = 0.02  # of the outputs' norm


class Ours:
    def __init__(self, weights: DeltaWeights) -> None:
        device = weights.conv.device
        self.weights, self.cache = weights, RecurrentCache(SHAPE, 1, 2, 1, 1, 1, weights.conv.dtype, device)
        slot = torch.zeros(1, dtype=torch.int64, device=device)
        self.cache.start(slot, slot + 1, slot)
        self.rows = {
            count: Rows(slot, slot.new_tensor([0, count]), slot, slot, PageLayout(1, 1), count, False)
            for count in CHUNKS
        }

    def __call__(self, projected: Tensor) -> Tensor:
        return self.cache.view(self.rows[len(projected)]).recur(0, projected[None], self.weights)


class Theirs:
    """Runs `fla` with every fusion that it offers, and without the gathers that a pool of states would need."""

    def __init__(self, weights: DeltaWeights) -> None:
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.modules.norm.fused_norm_gate import rms_norm_gated
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        self.convolve = partial(
            causal_conv1d, weight=weights.conv[:, 0].contiguous(), activation="silu", output_final_state=True
        )
        fused = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "use_gate_in_kernel": True}
        self.scan = partial(
            chunk_gated_delta_rule, A_log=weights.a_log, dt_bias=weights.dt_bias, output_final_state=True, **fused
        )
        self.norm = partial(rms_norm_gated, weight=weights.norm, bias=None, eps=weights.eps)
        self.tail = weights.conv.new_zeros(1, SHAPE.channels, SHAPE.conv_size)
        self.matrix = weights.a_log.new_zeros(1, SHAPE.value_heads, SHAPE.key_dim, SHAPE.value_dim)

    def __call__(self, projected: Tensor) -> Tensor:
        heads = SHAPE.value_heads
        x, gate, rate, decay = projected[None].split([SHAPE.channels, heads * SHAPE.value_dim, heads, heads], dim=-1)
        x, self.tail = self.convolve(x, initial_state=self.tail)
        q, k, v = x.unflatten(-1, (-1, SHAPE.key_dim)).split([SHAPE.key_heads] * 2 + [heads], dim=2)
        read, self.matrix = self.scan(q, k, v, decay, rate, initial_state=self.matrix)
        return self.norm(read, gate.view_as(read)).flatten(2)[0]


def seconds_of(work: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def main() -> int:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if not torch.cuda.is_available() or not find_spec("fla"):
        print("this needs a GPU and the package fla-core", file=sys.stderr)
        return 2
    torch.manual_seed(0)
    noise, heads = partial(torch.randn, device="cuda"), SHAPE.value_heads
    conv = noise(SHAPE.conv_size, 1, SHAPE.channels).bfloat16().permute(2, 1, 0)
    weights = DeltaWeights(SHAPE, conv, noise(heads) - 3, noise(heads), 1 + 0.1 * noise(SHAPE.value_dim), 1e-6)
    mixers, agree = (Ours(weights), Theirs(weights)), True
    print(f"{torch.cuda.get_device_name()}; one layer; a first call compiles, unless Triton has it cached")
    print("tokens  ours us  fla us  ours first s  fla first s  difference")
    for count in CHUNKS:
        projected = noise(count, SHAPE.channels + heads * (SHAPE.value_dim + 2)).bfloat16()
        runs = [partial(mixer, projected) for mixer in mixers]
        first = [seconds_of(run, 1) for run in runs]
        ours, theirs = (run().float() for run in runs)
        difference = float((ours - theirs).norm() / theirs.norm())
        agree &= difference <= TOLERANCE
        us = [1e6 * statistics.median(seconds_of(run, LAYERS) for _ in range(5)) for run in runs]
        print(
            f"{count:6}  {us[0]:7.0f}  {us[1]:6.0f}  {first[0]:12.1f}  {first[1]:11.1f}  {difference:10.4f}", flush=True
        )
    return 0 if agree else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
