"""Times a decode step of the DFlash authors' package, on the work that `dflash bench --shape` times.

    pip install --no-deps --target .peer dflash==0.1.0
    python scripts/time_peer.py .peer --shape qwen3-4b

Their package imports as `dflash` too. So this process gives the configs, and a worker process runs their code.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

SETTLING_STEPS = 4
WORKER = "--worker"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path, help="the folder that holds the authors' dflash/")
    parser.add_argument("--shape", default="qwen3-4b", help="qwen3-4b (default) or qwen3-8b")
    parser.add_argument("--model", help="take the target's shape from this folder or hub id; needs --draft")
    parser.add_argument("--draft", help="take the drafter's shape from this folder or hub id")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--context", type=int, default=512, help="tokens in the prompt (default: 512)")
    parser.add_argument("--steps", type=int, default=30, help="steps to time (default: 30)")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if not (arguments.package / "dflash" / "model.py").is_file():
        parser.error(f"{arguments.package} does not hold the authors' package, dflash/model.py")
    if (arguments.model is None) != (arguments.draft is None):
        parser.error("--model and --draft go together")
    if min(arguments.context, arguments.steps) < 1:
        parser.error("--context and --steps must be at least 1")
    return arguments


def read_configs(arguments: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    from dflash.bench.shapes import shape_configs
    from dflash.models.loading.source import Source

    if arguments.model is None:
        return shape_configs(arguments.shape)
    return Source(arguments.model, "target").json("config.json"), Source(arguments.draft, "drafter").json("config.json")


def main() -> int:
    arguments = parse_arguments()
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no installing
    from dflash.errors import DFlashError
    from dflash.files import write_atomically

    package = str(arguments.package.resolve())
    # The worker starts first, so that the two processes import torch side by side.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, WORKER, package],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, (package, os.environ.get("PYTHONPATH"))))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:
        try:
            job = {key: getattr(arguments, key) for key in ("device", "dtype", "context", "steps")}
            output, _ = worker.communicate(json.dumps(job | {"configs": read_configs(arguments)}))
            if worker.returncode:
                return 2
            subject = f"{arguments.model or arguments.shape} shape, random weights"
            result = {"subject": subject} | json.loads(output.splitlines()[-1])
            print(
                "dflash {version}; {subject}; {device}; {dtype}; block {rows}; batch 1; context {context}\n"
                "step {step_ms:.2f} ms (median of {steps}; p90 {step_ms_p90:.2f}), "
                "first token {first_token_ms:.2f} ms".format_map(result)
            )
            if arguments.json:
                write_atomically(arguments.json, json.dumps(result, indent=2) + "\n")
        except DFlashError as error:
            worker.kill()
            print(f"error: {error}", file=sys.stderr)
            return 2
    return 0


def work(package: Path) -> dict[str, Any]:
    """Runs in the worker, where `dflash` is the authors' package."""
    from importlib.metadata import version

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from dflash import model as peer

    if not Path(peer.__file__).is_relative_to(package):
        sys.exit(f"error: dflash was imported from {peer.__file__}, and not from {package}")
    job = json.load(sys.stdin)
    device, steps = torch.device(job["device"]), job["steps"]
    if device.type != "cuda":
        peer._cuda_time = time.perf_counter
    elif torch.cuda.is_available():
        torch.cuda.set_device(device.index or 0)
    else:
        sys.exit("error: torch sees no GPU; pass --device cpu")
    target_config, draft_config = (AutoConfig.for_model(**config) for config in job["configs"])
    settings = {"dtype": getattr(torch, job["dtype"]), "attn_implementation": "sdpa"}
    torch.manual_seed(0)
    with device:
        target = AutoModelForCausalLM.from_config(target_config, **settings).eval()
        drafter = peer.DFlashDraftModel._from_config(draft_config, **settings).eval()
    prompt = torch.tensor([random.Random(0).choices(range(target_config.vocab_size), k=job["context"])], device=device)

    def generate(tokens: int) -> Any:
        return peer.dflash_generate(drafter, target, prompt, tokens, stop_token_ids=None, return_stats=True)

    # Both are run before they are timed, on the same lengths: some attention kernels are planned for each new one.
    first_token = statistics.median([generate(1).time_to_first_token for _ in range(7)][2:])
    _, seconds = (step_seconds(drafter, generate, steps) for _ in range(2))
    return {
        "version": version("dflash"),
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads",
        "dtype": str(drafter.dtype).removeprefix("torch."),
        "rows": drafter.block_size,
        "context": job["context"],
        "steps": len(seconds),
        "step_ms": 1e3 * statistics.median(seconds),
        "step_ms_p90": 1e3 * sorted(seconds)[len(seconds) * 9 // 10],
        "first_token_ms": 1e3 * first_token,
    }


class EnoughStepsError(Exception):
    pass


def step_seconds(drafter: Any, generate: Any, steps: int) -> list[float]:
    """Times each step from one draft to the next. The package syncs after every step, so none overlaps another."""
    wanted = SETTLING_STEPS + steps + 1
    marks: list[float] = []

    def mark(*_: object) -> None:
        marks.append(time.perf_counter())
        if len(marks) == wanted:
            raise EnoughStepsError

    with drafter.register_forward_pre_hook(mark), contextlib.suppress(EnoughStepsError):
        generate((wanted + 2) * drafter.block_size)  # far from the limit, near which it shortens its blocks
    return [end - start for start, end in pairwise(marks[SETTLING_STEPS:])]


if __name__ == "__main__":
    if sys.argv[1:2] == [WORKER]:
        print(json.dumps(work(Path(sys.argv[2]))))
    else:
        sys.exit(main())
