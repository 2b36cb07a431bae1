"""Times start-up to the first token, and a chat's TTFT with and without a prefix cache hit, on random weights.

    TRITON_CACHE_DIR=$(mktemp -d) python scripts/time_first_token.py qwen3-4b       # with a cold kernel cache

Start-up counts imports, compiling and capturing as `dflash generate` does them, and leaves out making the weights.
"""

import argparse
import random
import statistics
import time

from dflash.cli.script import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument(
        "--chat", type=int, default=4000, help="tokens in the first turn and its answer; 0 leaves it out"
    )
    given, start = parser.parse_args(), time.perf_counter()

    import torch

    from dflash import Engine, SamplingParams
    from dflash.bench.latency import first_token_seconds
    from dflash.bench.shapes import shape_spec
    from dflash.config import EngineOptions
    from dflash.models.pair import placement

    options, spec = EngineOptions(max_batch=1), shape_spec(given.shape)
    dtype, device = placement(options)
    torch.zeros(1, device=device).item()
    imported = time.perf_counter()
    pair = spec.build(dtype, device)
    pair.target.norm.weight[0].item()
    start += time.perf_counter() - imported
    generator, params = random.Random(0), SamplingParams(max_tokens=64, ignore_eos=True)

    def text(count: int) -> list[int]:
        return generator.choices(range(spec.target.vocab_size), k=count)

    with Engine.from_options(options, pair) as engine:
        engine.warm_up()
        first_token_seconds(engine, text(512), params)
        print(f"{given.shape}: {time.perf_counter() - start:.1f} s from start-up to the first token", flush=True)
        turns = []
        for _ in range(6 if given.chat else 0):
            (out,) = engine.generate([text(given.chat - params.max_tokens)], params)
            chat = out.prompt_token_ids + out.token_ids + text(32)
            turns.append([first_token_seconds(engine, prompt, params) for prompt in (chat, text(len(chat)))])
        if turns:
            second, cold = (1e3 * statistics.median(column) for column in zip(*turns[1:], strict=True))
            print(f"a second turn of 32 tokens: {second:.1f} ms; cold: {cold:.1f} ms; {cold / second:.1f} times sooner")


if __name__ == "__main__":
    run_script(main)
