"""Times training steps with random weights, which take as long as real ones.

    python scripts/bench_train.py [--case small] [--case qwen3-4b] [--profile]

A step is the whole of it: making the batch, the target's pass, the drafter's forward and backward, and the optimizer.
"""

import argparse
import gc
import time
from typing import NamedTuple

import numpy as np
import torch

from dflash.bench.shapes import SMOLLM2, shape_spec
from dflash.cli.script import positive_integer, run_script
from dflash.config import EngineOptions
from dflash.models.drafters.export import drafter_config
from dflash.models.drafters.spec import draft_spec
from dflash.models.pair import PairSpec, placement
from dflash.models.spec import target_spec
from dflash.train.batches import Batches, Example
from dflash.train.learner import Learner, Speedups
from dflash.train.start import first_weights
from dflash.train.team import Team


class Case(NamedTuple):
    pair: PairSpec
    sequences: int
    length: int
    anchors: int
    long_share: float = 0.0


def small_pair(layers: int, width: int) -> PairSpec:
    target = target_spec(SMOLLM2, "SmolLM2")
    shape = {"heads": 9, "kv_heads": 3, "head_dim": 64, "rope_theta": 1e5, "block_size": 16, "mask_token_id": 16}
    config = drafter_config(target, layers=layers, intermediate_size=width, taps=(1, 8, 14, 21, 27), **shape)
    return PairSpec(target, draft_spec(config, target, "the drafter"))


CASES = {
    "small": lambda: Case(small_pair(4, 1024), 32, 416, 32 * 64),  # SmolLM2-135M and a drafter of 12.3M
    "default": lambda: Case(small_pair(5, 736), 40, 256, 2560, 0.08),  # the shape of configs/train-default.yaml
    "qwen3-4b": lambda: Case(shape_spec("qwen3-4b"), 1, 3072, 512),
}


def run(name: str, arguments: argparse.Namespace) -> None:
    case, (dtype, device) = CASES[name](), placement(EngineOptions(dtype=arguments.dtype))
    draft, gpu = case.pair.draft, device.type == "cuda"
    target = PairSpec(case.pair.target, None).build(dtype, device).target
    speedups = Speedups.on(device, arguments.compile, arguments.graph, arguments.kernels)
    learner = Learner(target, first_weights(draft, None, 0, device), Team(device).accelerator, speedups, None, 0.1)

    sequences, anchors = -(-case.sequences // arguments.shrink), case.anchors // arguments.shrink
    texts = np.random.default_rng(0).integers(target.spec.vocab_size, size=(256, case.length))
    examples = [Example(0, text, np.arange(case.length) >= case.length // 4) for text in texts]
    stream = Batches(examples, sequences * case.length, anchors, draft.block_size, case.long_share, seed=0).stream()

    def timed(steps: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(steps):
            result = learner.step([next(stream)], 1e-4, 1)
        loss = result[0].item()
        return (time.perf_counter() - start) / steps, loss

    if gpu:
        torch.cuda.reset_peak_memory_stats()
    first, _ = timed(1)
    timed(2)
    seconds, loss = timed(arguments.steps)
    memory = f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, " if gpu else ""
    print(
        f"{name} on {torch.cuda.get_device_name() if gpu else 'the CPU'}, {sequences * case.length:,} tokens, "
        f"{anchors:,} anchors: {anchors * draft.block_size / seconds:,.0f} block rows/s, "
        f"{seconds * 1e3:.1f} ms a step, {memory}first step {first:.1f} s, loss {loss:.3f}, {speedups}",
        flush=True,
    )
    if arguments.profile:
        with torch.profiler.profile() as profile:
            timed(3)
        kind = torch.autograd.DeviceType.CUDA if gpu else torch.autograd.DeviceType.CPU
        events = [event for event in profile.key_averages() if event.device_type == kind]
        costs = [
            ((e.self_device_time_total if gpu else e.self_cpu_time_total) / 3e3, e.count // 3, e.key) for e in events
        ]
        print(f"{sum(cost[0] for cost in costs):8.2f} ms a step in all")
        for milliseconds, count, key in sorted(costs, reverse=True)[:15]:
            print(f"{milliseconds:8.2f} ms {count:4} x {key[:90]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", action="append", choices=CASES, help="default: small and qwen3-4b")
    parser.add_argument("--steps", type=positive_integer, default=20)
    parser.add_argument("--dtype", default="auto", choices=("auto", "float32", "bfloat16"))
    parser.add_argument(
        "--shrink", type=positive_integer, default=1, help="divide the batch by this, to try it on a CPU"
    )
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--graph", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--kernels", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    for name in arguments.case or ("small", "qwen3-4b"):
        run(name, arguments)
        torch.compiler.reset()
        gc.collect()  # a learner holds cycles, and its memory would count towards the next case


if __name__ == "__main__":
    run_script(main)
