"""Runs the DFlash authors' package. It imports as `dflash` too, so it gets a process of its own.

Starting that process takes seconds: put all of a module's jobs in one call, and mark its tests `peer`.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
import torch

PEER = Path(__file__).resolve().parents[2] / ".peer"


@dataclass(frozen=True)
class PeerJob:
    """Greedy, on the CPU in float32. No token stops it but `stop_ids`: the end-of-sequence ids do not."""

    target: Path | str
    draft: Path | str
    prompt: list[int]
    max_tokens: int
    block_size: int | None = None
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class PeerResult:
    token_ids: list[int]
    emitted: list[int]
    draft_logits: torch.Tensor  # [steps, block - 1, vocabulary]

    @property
    def trace(self):
        return self.token_ids, self.emitted


def run_peer(jobs):
    if not (PEER / "dflash" / "model.py").is_file():
        pytest.fail(f"the authors' package is not in {PEER}; run `make .peer/installed`", pytrace=False)
    search = os.pathsep.join(filter(None, (str(PEER), os.environ.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.pt"
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("peer_process.py"), PEER, results],
            input=json.dumps([asdict(job) for job in jobs], default=os.path.abspath),
            env=os.environ | {"PYTHONPATH": search},
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            pytest.fail(f"the authors' package failed:\n{done.stderr[-4000:]}", pytrace=False)
        return [_cut(*result, job.max_tokens) for job, result in zip(jobs, torch.load(results), strict=True)]


def _cut(token_ids, emitted, draft_logits, count):
    """The peer ran past `count` tokens, because it shortens its blocks near its limit."""
    kept = []
    for gained in emitted:
        if (left := count - 1 - sum(kept)) > 0:
            kept.append(min(gained, left))
    logits = torch.stack(draft_logits[: len(kept)]) if kept else torch.empty(0, 0, 0)
    return PeerResult(token_ids[:count], kept, logits)
