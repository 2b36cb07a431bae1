"""The other side of `peer.py`: `peer_process.py PEER_FOLDER RESULTS.pt`, with the jobs as JSON on stdin."""

import json
import sys
import time
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from dflash import model as peer


@cache
def load_target(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def load_drafter(name):
    (architecture,) = json.loads((Path(name) / "config.json").read_text())["architectures"]
    drafter, loading = getattr(peer, architecture).from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if any(loading.values()):
        sys.exit(f"{name} did not load whole: {loading}")
    return drafter.eval()


def run(job):
    drafter, draft_logits = load_drafter(job["draft"]), []
    compute_logits = drafter.compute_logits

    def recorded(*arguments):
        logits = compute_logits(*arguments)
        draft_logits.append(logits[0])
        return logits

    drafter.compute_logits = recorded
    block = job["block_size"] or drafter.block_size
    out = peer.dflash_generate(
        drafter,
        load_target(job["target"]),
        torch.tensor([job["prompt"]]),
        max_new_tokens=job["max_tokens"] + 2 * block,
        stop_token_ids=job["stop_ids"] or None,
        block_size=block,
        return_stats=True,
    )
    return out.output_ids[0, len(job["prompt"]) :].tolist(), out.acceptance_lengths, draft_logits


if __name__ == "__main__":
    folder, results = map(Path, sys.argv[1:])
    if not Path(peer.__file__).is_relative_to(folder):
        sys.exit(f"dflash was imported from {peer.__file__}, and not from {folder}")
    peer._cuda_time = time.perf_counter
    torch.save([run(job) for job in json.load(sys.stdin)], results)
