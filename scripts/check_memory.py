"""Takes all but some of the GPU's memory, and runs the heaviest work that the engine has sized itself for.

    python scripts/check_memory.py qwen3-4b 11.5
    python scripts/check_memory.py qwen3.8-27b 23 --quantization int4

That is a full batch of sampled, penalised requests with logprobs, and a prompt that fills the context, with default
options and random weights. It exits with 1 if a request fails, or if `dflash plan` is over 5% from the engine's choice.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no installing

from dflash import OptionError, SamplingParams
from dflash.cli.script import run_script
from dflash.config import EngineOptions

TOLERANCE = 0.05
ANSWER = 64


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("gib", type=float, help="the memory to leave free")
    parser.add_argument("--quantization", help="the format of the shape's layers: fp8, int4 or nvfp4")
    arguments = parser.parse_args()

    import torch

    from dflash import Engine
    from dflash.bench.shapes import shape_spec
    from dflash.engine.footprint import footprint

    spec, free = shape_spec(arguments.shape, quantization=arguments.quantization), int(arguments.gib * 2**30)
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < free:
        raise OptionError(f"this needs a GPU with {arguments.gib} GiB free")
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - free, dtype=torch.uint8, device="cuda")
    planned = footprint(EngineOptions(), free, spec).plan()
    with Engine.from_options(EngineOptions(), spec) as engine:
        chosen, batch = engine.core.memory, engine.options.max_batch
        params = SamplingParams(ANSWER, temperature=0.7, top_p=0.9, presence_penalty=1.5, logprobs=5, ignore_eos=True)
        engine.warm_up(params=params)
        length = engine.max_seq_len - ANSWER
        prompts = [[number] * (length // batch // 2 + 100 * number) for number in range(1, batch + 1)]
        done = engine.generate(prompts, params) + engine.generate([[0] * length], params)
        left = torch.cuda.mem_get_info()[0]
    del ballast

    for name, memory in (("plan", planned), ("engine", chosen)):
        options = memory.config.options
        print(
            f"{name}: max_seq_len {memory.cache.max_seq_len:,}, pools {memory.cache.bytes / 2**20:,.0f} MiB, reserve "
            f"{memory.reserve_bytes / 2**20:,.0f} MiB, batch {options.max_batch}, chunk {options.max_prefill_tokens}"
        )
    whole = sum(out.finish_reason == "length" for out in done)
    print(f"{whole} of {len(done)} requests ended whole; {left / 2**20:,.0f} MiB were still free")
    ratios = planned.cache.max_seq_len / chosen.cache.max_seq_len, planned.cache.bytes / chosen.cache.bytes
    return int(whole < len(done) or any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    run_script(main)
