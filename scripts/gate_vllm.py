"""Measures and gates real vLLM servers on this machine's GPU. vLLM must be importable; 0.26 is the one tried.

    python scripts/gate_vllm.py --prompts gsm8k --out FOLDER [-- MORE FLAGS FOR VLLM]

One server has the drafter as it is stored, and must come within 3% of this engine's acceptance length. The other has
its taps moved by one layer, and must fail the gate against the first. FOLDER gets the run files and the servers' logs.
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from versus.vllm_side import vllm_environment

from dflash import Engine, SamplingParams
from dflash.cli.script import positive_integer, run_script
from dflash.config import DEFAULT_TARGET
from dflash.errors import DFlashError, OptionError
from dflash.eval import Run, Server, check, compare, evaluate, save_run
from dflash.eval.text import describe_change, format_run
from dflash.known import DEFAULT_DRAFTER
from dflash.prompts import load_prompts

WITHIN = 0.03
MAX_SEQ_LEN = 1024
START_SECONDS = 600


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET, help="a folder, or a hub id that is in the cache")
    parser.add_argument("--draft", default=DEFAULT_DRAFTER, help="a folder in z-lab's layout")
    parser.add_argument("--prompts", help="default: the built-in set")
    parser.add_argument("--limit", type=positive_integer, default=128)
    parser.add_argument("--max-tokens", type=positive_integer, default=256)
    parser.add_argument("--concurrency", type=positive_integer, default=8)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("for_vllm", nargs="*", help="more flags for both servers, after --")
    return parser.parse_args()


def with_moved_taps(draft: str, folder: Path) -> Path:
    """Returns a copy of the drafter that reads the layer before each of its own."""
    copy = Path(shutil.copytree(draft, folder / "moved"))
    config = json.loads((copy / "config.json").read_text())
    config["dflash_config"]["target_layer_ids"] = [tap - 1 for tap in config["dflash_config"]["target_layer_ids"]]
    (copy / "config.json").write_text(json.dumps(config))
    return copy


class VllmServer:
    def __init__(self, given: argparse.Namespace, draft: Path, name: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        config = json.loads((draft / "config.json").read_text())
        drafts = config["dflash_config"].get("block_size", config.get("block_size")) - 1
        speculation = {"method": "dflash", "model": str(draft), "num_speculative_tokens": drafts}
        flags = {
            **{"model": given.model, "host": "127.0.0.1", "port": self._port, "dtype": "bfloat16"},
            **{"max-model-len": MAX_SEQ_LEN, "max-num-seqs": given.concurrency, "max-num-batched-tokens": 4096},
            **{"kv-cache-memory-bytes": 2**30, "gpu-memory-utilization": 0.05},
            "speculative-config": json.dumps(speculation),
        }
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
        command += [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
        self._log = given.out / f"{name}.log"
        with self._log.open("w") as log:
            streams = {"stdout": log, "stderr": subprocess.STDOUT}
            self._process = psutil.Popen([*command, *given.for_vllm], env=vllm_environment(), **streams)

    @contextmanager
    def client(self, concurrency: int) -> Iterator[Server]:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in (log := self._log.read_text(errors="replace")):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise DFlashError(f"vLLM did not start; {self._log} ends:\n{log[-3000:]}")
            time.sleep(0.2)
        with Server(f"http://127.0.0.1:{self._port}/v1", concurrency=concurrency) as server:
            yield server

    def stop(self) -> None:
        if self._process.poll() is None:
            for process in (*self._process.children(recursive=True), self._process):
                process.kill()
            self._process.wait()


def main() -> int:
    given = arguments()
    if not torch.cuda.is_available():
        raise OptionError("vLLM's servers need a GPU, and torch sees none")
    if not find_spec("vllm"):
        raise OptionError("this needs vLLM in the same environment: pip install vllm==0.26.0")
    prompts, params = load_prompts(given.prompts, limit=given.limit), SamplingParams(max_tokens=given.max_tokens)
    given.out.mkdir(parents=True, exist_ok=True)

    def keep(name: str, run: Run) -> Run:
        save_run(run, given.out / f"{name}.json")
        figures = format_run(run).partition("\n\n")[0]
        print(f"{name}\n{figures}\n", flush=True)
        return run

    def measure(name: str) -> Run:
        with servers[name].client(given.concurrency) as server:
            return keep(name, evaluate(server, prompts, params))

    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        moved = with_moved_taps(given.draft, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        servers: dict[str, VllmServer] = {}
        for name, draft in (("vllm", Path(given.draft)), ("vllm-moved-taps", moved)):
            servers[name] = VllmServer(given, draft, name)
            stack.callback(servers[name].stop)
        options = {"speculation": "chain", "max_batch": given.concurrency, "max_seq_len": MAX_SEQ_LEN}
        with Engine(given.model, draft=given.draft, **options) as engine:
            ours = keep("ours", evaluate(engine, prompts, params))
        sound, faulty = threads.map(measure, servers)

    beside_ours, verdict = compare(ours, sound), check(faulty, baseline=sound)
    is_near = abs(beside_ours.change) <= WITHIN
    print(f"this engine to vLLM: {describe_change(beside_ours)}; {'within' if is_near else 'NOT within'} {WITHIN:.0%}")
    print(f"\nvLLM with moved taps, against vLLM; the gate should fail:\n{verdict}")
    return int(verdict.passed or not is_near)


if __name__ == "__main__":
    run_script(main)
