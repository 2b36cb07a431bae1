"""Checks and times the kernels of Gated DeltaNet on a GPU, at Qwen3.5-4B's shape in bfloat16.

    python scripts/time_delta.py                            # blocks, with the tiles of `delta_tuning.py`
    python scripts/time_delta.py --cases 32x16 --sweep      # and other tiles, one option at a time
    pip install fla-core && python scripts/time_delta.py --prefill

A case is a batch and each request's rows; a `t` after it makes them a tree, and a `d` batch-invariant. Its kernels are
checked against the torch form, and then timed in a CUDA graph of all layers, with a half-full backlog. A commit writes
the matrices only when the backlog overflows, so its time is the mean over many steps that each accept so many rows.

`--prefill` compares one layer with `flash-linear-attention`'s, after a state that is not empty. Those times are by the
wall clock over many calls in a row, as in a prefill, so they are the longer of the launches and the GPU's work.

Without a GPU, `TRITON_INTERPRET=1` rehearses the blocks at a tiny shape. Exit codes: 0 fine, 1 wrong, 2 cannot run.
"""

import argparse
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import triton
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no installing

from dflash.cache.recurrent import RecurrentCache
from dflash.cli.script import run_script
from dflash.errors import OptionError
from dflash.ops import delta
from dflash.ops.address import PageLayout, Rows
from dflash.ops.delta import BACKLOG_ROWS, DeltaShape, DeltaWeights
from dflash.ops.kernels import delta as kernels
from dflash.ops.kernels import delta_tuning as tuning
from dflash.ops.kernels.launch import next_power_of_2, sm_count

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float16)
SHAPE, LAYERS = (DeltaShape(16, 32, 128, 128, 4), 24) if ON_GPU else (DeltaShape(1, 2, 16, 16, 4), 1)
WIDTH = SHAPE.channels + SHAPE.value_heads * (SHAPE.value_dim + 2)
CASES = ("32x16", "1x16", "1x32t", "1x64t", "1x16d")
CHUNKS = (32, 512, 2048)
ACCEPTED = (1, 6)
TOLERANCE = 0.02  # of a result's norm
BLOCK_OPTIONS = {"mix_warps": (4, 8), "solve_warps": (1, 2, 4), "conv_warps": (2, 4, 8), "part": (64, 128)}
COMMIT_OPTIONS = {"part": (32, 64, 128), "warps": (4, 8)}

Tiles = TypeVar("Tiles", tuning.BlockTiles, tuning.CommitTiles)
noise = partial(torch.randn, device=DEVICE)


class Case(NamedTuple):
    batch: int
    rows: int
    tree: bool
    invariant: bool

    @classmethod
    def of(cls, name: str) -> "Case":
        if not (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(t?)(d?)", name)) or int(found[2]) > 64:
            raise OptionError(f"{name!r} is no case; write one such as 32x16 or 1x32t, with at most 64 rows")
        return cls(int(found[1]), int(found[2]), bool(found[3]), bool(found[4]))


class Blocks:
    """A batch in the middle of its answers."""

    def __init__(self, case: Case, weights: DeltaWeights, layers: int) -> None:
        (batch, rows, *_), self.weights, self.layers = case, weights, layers
        cache = RecurrentCache(SHAPE, layers, batch + 1, batch + 1, batch, batch * rows, DTYPE, DEVICE)
        self.states, self.journal, slots = cache.states, cache.journal, torch.arange(batch, device=DEVICE)
        self.states.of_slot[:batch] = slots + 1
        self.states.store(noise(SHAPE.value_heads, SHAPE.value_dim, SHAPE.key_dim), slice(None))
        self.states.tails.normal_()
        self.states.backlog.entries.normal_(std=SHAPE.key_dim**-0.5)
        self.states.backlog.decays.fill_(-0.02)
        self.states.pending[:batch] = 0 if case.invariant else BACKLOG_ROWS // 2
        starts = torch.arange(batch + 1, device=DEVICE) * rows
        self.rows = Rows(slots, starts, slots * 0, slots, PageLayout(1, 1), rows, True, case.invariant)
        self.projected = noise(1, batch * rows, WIDTH).to(DTYPE if batch * rows > 64 else torch.float32)

        rng, paths = random.Random(0), [[0]]
        for row in range(1, rows):
            paths.append([*rng.choice(paths[-4:]), row])
        deepest = max(paths, key=len)
        self.depth, self.ancestors, self.path = rows, None, None
        if case.tree:
            bits = [sum(1 << row for row in path) for path in paths]
            self.ancestors = torch.tensor(bits * batch, dtype=torch.uint64).view(torch.int64).to(DEVICE)
            self.depth, self.path = len(deepest), slots.new_tensor([deepest] * batch)

    def verify(self, form: Callable[..., Tensor] = kernels.verify_blocks) -> list[Tensor]:
        given = self.states, self.rows, self.journal, self.ancestors
        return [form(self.projected, self.weights, layer, *given) for layer in range(self.layers)]

    def commit(self, accepted: int, steps: int, form: Callable[..., None] = kernels.commit_blocks) -> None:
        counts = torch.full_like(self.rows.slots, min(accepted, self.depth))
        for _ in range(steps):
            form(counts, self.states, self.rows, self.journal, self.path)


def error_of(case: Case, weights: DeltaWeights) -> float:
    """Returns the largest difference from the torch form, in steps before and after the matrices are written."""
    ours = Blocks(case, weights, 1)
    plain, errors = deepcopy(ours), []
    for _ in range(4):
        (got,), (wanted,) = ours.verify(), plain.verify(delta.verify_blocks.__wrapped__)
        errors.append(((got.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)).max())
        ours.commit(7, 1)
        plain.commit(7, 1, delta.commit_blocks.__wrapped__)
    return float(torch.stack(errors).max())


def seconds_of(work: Callable[[], object], calls: int) -> float:
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def graph_microseconds(work: Callable[[], object]) -> float:
    first = seconds_of(work, 1)
    if not ON_GPU:
        return 1e6 * first
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return 1e6 * statistics.median(seconds_of(graph.replay, 10) for _ in range(5))


def commit_microseconds(blocks: Blocks, accepted: int) -> float:
    steps = BACKLOG_ROWS // min(accepted, blocks.depth) + 1  # in which the backlog overflows once
    return graph_microseconds(partial(blocks.commit, accepted, steps)) / steps


def kernel_microseconds(blocks: Blocks) -> str:
    """Under dependent launch a kernel's time includes its wait for the one before, so these add up to too much."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph_microseconds(blocks.verify)
    return ", ".join(f"{own.key} {own.device_time:.1f}" for own in profile.key_averages() if own.key.startswith("_"))


def _is_safe(tiles: tuning.BlockTiles | tuning.CommitTiles) -> bool:
    """Triton 3.6 lays two warpgroups out over 128 rows where a GEMM has only 64, which can fault the GPU."""
    warps = tiles.mix_warps if isinstance(tiles, tuning.BlockTiles) else tiles.warps
    return (tiles.part, warps) != (64, 8)


def descend(best: Tiles, options: dict[str, tuple[int, ...]], time_with: Callable[[Tiles], float], end: float) -> Tiles:
    """Tries each option's values in turn, beside the best of the others. It leaves the best tiles in place."""
    least = time_with(best)
    for name, values in options.items():
        for tiles in [best._replace(**{name: value}) for value in values if value != getattr(best, name)]:
            if time.monotonic() < end and _is_safe(tiles):
                print(f"    {tiles}: {(own := time_with(tiles)):.1f} us", flush=True)
                best, least = (tiles, own) if own < least else (best, least)
    print(f"  best {best}: {time_with(best):.1f} us", flush=True)
    return best


def sweep(case: Case, blocks: Blocks, with_commit: bool, end: float) -> None:
    tile = max(16, next_power_of_2(case.rows))
    crowded = case.batch * SHAPE.value_heads > sm_count(DEVICE) and not case.invariant

    def verify_with(tiles: tuning.BlockTiles) -> float:
        few, many = tuning.BLOCKS[tile]
        tuning.BLOCKS[tile] = (few, tiles) if crowded else (tiles, many)
        return graph_microseconds(blocks.verify) / LAYERS

    def commit_with(tiles: tuning.CommitTiles) -> float:
        tuning.COMMIT = tiles
        return commit_microseconds(blocks, ACCEPTED[-1])

    if case.tree or not case.invariant:
        print(f"  BLOCKS[{tile}][{int(crowded)}], a layer:")
        blocks.states.pending[: case.batch] = 0 if case.invariant else BACKLOG_ROWS // 2
        descend(tuning.BLOCKS[tile][crowded], BLOCK_OPTIONS, verify_with, end)
    if with_commit:
        print(f"  COMMIT, at {ACCEPTED[-1]} rows a step:")
        descend(tuning.COMMIT, COMMIT_OPTIONS, commit_with, end)


def time_blocks(names: list[str], weights: DeltaWeights, sweep_seconds: float | None) -> Iterator[float]:
    """Yields each case's error. All cases are timed as they stand before any is swept."""
    cases = {name: Case.of(name) for name in names}
    for name, case in cases.items():
        yield (error := error_of(case, weights))
        blocks = Blocks(case, weights, LAYERS)
        layer = graph_microseconds(blocks.verify) / LAYERS
        commits = [f"{commit_microseconds(blocks, rows):.0f} us at {rows} accepted" for rows in ACCEPTED]
        print(f"{name}: error {error:.4f}; a layer {layer:.1f} us; the commit {', '.join(commits)}", flush=True)
    if sweep_seconds is not None:
        end = time.monotonic() + sweep_seconds
        for name, case in cases.items():
            print(f"{name}:")
            sweep(case, Blocks(case, weights, LAYERS), name == names[0], end)
            yield (error := error_of(case, weights))
            print(f"  error {error:.4f}", flush=True)
    for name, case in cases.items() if ON_GPU else ():  # last, since a profiler leaves later launches slower
        print(f"{name}: {kernel_microseconds(Blocks(case, weights, LAYERS))}", flush=True)


class Ours:
    def __init__(self, weights: DeltaWeights) -> None:
        self.weights, self.cache = weights, RecurrentCache(SHAPE, 1, 2, 1, 1, 1, DTYPE, DEVICE)
        slot = torch.zeros(1, dtype=torch.int64, device=DEVICE)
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


def time_prefill(weights: DeltaWeights) -> Iterator[float]:
    """Yields the difference between the two at each length."""
    if not (ON_GPU and find_spec("fla")):
        raise OptionError("--prefill needs a GPU and the package fla-core")
    mixers = Ours(weights), Theirs(weights)
    print("one layer; a first call compiles, unless Triton has it cached")
    print("tokens  ours us  fla us  ours first s  fla first s  difference")
    for count in CHUNKS:
        projected = noise(count, WIDTH).to(DTYPE)
        runs = [partial(mixer, projected) for mixer in mixers]
        first = [seconds_of(run, 1) for run in runs]
        ours, theirs = (run().float() for run in runs)
        yield (difference := float((ours - theirs).norm() / theirs.norm()))
        us = [1e6 * statistics.median(seconds_of(run, LAYERS) for _ in range(5)) for run in runs]
        print(
            f"{count:6}  {us[0]:7.0f}  {us[1]:6.0f}  {first[0]:12.1f}  {first[1]:11.1f}  {difference:10.4f}", flush=True
        )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(CASES), help=f"default: {' '.join(CASES)}")
    parser.add_argument("--sweep", nargs="?", type=float, const=40, metavar="SECONDS", help="for at most so long")
    parser.add_argument("--prefill", action="store_true")
    given = parser.parse_args()
    if not ON_GPU and not triton.knobs.runtime.interpret:
        raise OptionError("this needs a GPU; TRITON_INTERPRET=1 rehearses it without one")
    torch.manual_seed(0)
    conv, heads = noise(SHAPE.conv_size, 1, SHAPE.channels).to(DTYPE).permute(2, 1, 0), SHAPE.value_heads
    weights = DeltaWeights(SHAPE, conv, noise(heads) - 3, noise(heads), 1 + 0.1 * noise(SHAPE.value_dim), 1e-6)
    print(torch.cuda.get_device_name() if ON_GPU else "a rehearsal in Triton's interpreter; its times mean nothing")
    errors = list(time_prefill(weights) if given.prefill else time_blocks(given.cases, weights, given.sweep))
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    run_script(main)
