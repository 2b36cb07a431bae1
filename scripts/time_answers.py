"""Measures output tokens a second with real weights at batch 1, beside `transformers` and the authors' package.

    pip install --no-deps --target .peer dflash==0.1.0
    python scripts/time_answers.py --prompts gsm8k --limit 8 --peer .peer

Greedy, prefill included, after one untimed answer. The others run in turn, each in a process of its own. On a GPU they
first answer all prompts untimed, since their attention is planned anew for each length that it meets.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any


def speed(answer: Callable[[list[int], int], int], job: dict[str, Any]) -> float:
    """Returns tokens a second. `answer` takes a prompt and a limit, and returns how many tokens it made."""
    answer(job["prompts"][0][::-1], 32)
    start = time.perf_counter()
    return sum(answer(prompt, job["max_tokens"]) for prompt in job["prompts"]) / (time.perf_counter() - start)


def peer_speed(job: dict[str, Any]) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    device, dtype, stops = job["device"], getattr(torch, job["dtype"]), job["stops"]
    target = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype).to(device).eval()
    if job["peer"]:
        from dflash import model as peer

        drafter = peer.DFlashDraftModel.from_pretrained(job["draft"], dtype=dtype).to(device).eval()

    def answer(prompt: list[int], limit: int) -> int:
        ids = torch.tensor([prompt], device=device)
        if job["peer"]:
            out = peer.dflash_generate(drafter, target, ids, limit, stop_token_ids=stops)
        else:
            out = target.generate(
                ids, attention_mask=ids >= 0, max_new_tokens=limit, do_sample=False, eos_token_id=stops
            )
        return len(out[0].tolist()) - len(prompt)

    if device != "cpu":
        speed(answer, job)
    return speed(answer, job)


def main() -> None:
    from dflash import Engine, SamplingParams
    from dflash.cli.script import positive_integer
    from dflash.config import DEFAULT_TARGET, EngineOptions
    from dflash.eval.prompt_tokens import encode_record
    from dflash.models.pair import PairSpec
    from dflash.prompts import load_prompts

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--prompts", help="default: the built-in set")
    parser.add_argument("--limit", type=positive_integer, default=8)
    parser.add_argument("--max-tokens", type=positive_integer, default=256)
    parser.add_argument("--peer", help="the folder that holds the authors' dflash/")
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    spec = PairSpec.read(given.model, given.draft)
    with Engine.from_options(EngineOptions(max_batch=1), spec) as engine:
        pair, records = engine.pair, load_prompts(given.prompts, limit=given.limit)
        job = {
            "model": str(spec.target_source.folder),
            "draft": str(spec.draft_source.folder),
            "device": str(pair.device),
            "dtype": str(pair.dtype).removeprefix("torch."),
            "stops": sorted(pair.tokenizer.eos_ids),
            "prompts": [encode_record(pair.tokenizer, record) for record in records],
            "max_tokens": given.max_tokens,
        }
        engine.warm_up()
        ours = speed(lambda prompt, limit: len(engine.generate([prompt], SamplingParams(limit))[0].token_ids), job)
    print(f"{job['device']}, {job['dtype']}, {len(records)} prompts\ndflash-engine {ours:8.1f} tokens/s", flush=True)
    peers = [None] if given.transformers else []  # None stands for `transformers` alone
    if given.peer:
        peers.append(given.peer)
    for peer in peers:
        search = os.pathsep.join(filter(None, (peer, os.environ.get("PYTHONPATH"))))
        command = [sys.executable, "-P", __file__, "--worker"]
        text = json.dumps(job | {"peer": peer})
        theirs = float(subprocess.check_output(command, input=text, text=True, env=os.environ | {"PYTHONPATH": search}))
        name = "dflash 0.1.0" if peer else "transformers"
        print(f"{name:13} {theirs:8.1f} tokens/s; ours is {ours / theirs:.1f} times that")


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        print(peer_speed(json.load(sys.stdin)))
    else:
        from dflash.cli.script import run_script

        run_script(main)
