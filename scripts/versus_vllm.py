"""Times this engine and vLLM on the same work and one GPU, and prints a Markdown table.

    pip install vllm==0.26.0 && python scripts/versus_vllm.py
    python scripts/versus_vllm.py qwen3-4b --vllm-python ~/vllm/bin/python --json versus.json

Nothing is downloaded: both sides run published shapes with random weights, in bfloat16 of one distribution or in the
format that a job names. They get the same prompts, batch limit, cache size and prefill chunks, and no prefix cache. A
step drafts and verifies a chain of 16, except in a plain job. vLLM may use FlashInfer and DeepGEMM where they are
installed, and the output says which it had.

Each engine and job has a process. As many as fit the card start together and run every measure once; then they are
timed one at a time. An 80 GB card takes all jobs in three such rounds. If a process fails, the others go on, and the
exit code is 1.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no installing

import torch
from versus.jobs import JOBS, Job
from versus.order import OURS, VLLM, Order
from versus.our_side import pair_spec
from versus.process import Process
from versus.results import Results, written

import dflash
from dflash import checks
from dflash.bench.shapes import FORMATS, shape_configs
from dflash.cli.script import run_script
from dflash.errors import OptionError
from dflash.files import check_writable, write_atomically
from dflash.models.loading.checkpoint import in_dtype

OVERHEAD_BYTES = 4 * 2**30  # of a process, beside its weights and caches: the CUDA context, activations and graphs
CARD_SHARE = 0.95
POLL_SECONDS = 0.25
EXIT_SECONDS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--vllm-python", default=sys.executable, help="the Python that has vLLM (default: this one)")
    parser.add_argument("--json", type=Path, help="also keep the figures in this file, as they come")
    parser.add_argument("--logs", type=Path, help="keep each process's output in this folder")
    parser.add_argument("--start-limit", type=float, default=600, help="seconds for a round to start (default: 600)")
    parser.add_argument("--turn-limit", type=float, default=120, help="seconds for a process's turn (default: 120)")
    given = parser.parse_args()
    given.jobs = {name: JOBS[checks.choice("a job", name, JOBS)] for name in given.jobs or JOBS}
    if not shutil.which(given.vllm_python):
        raise OptionError(f"--vllm-python must be a program, and {given.vllm_python} is none")
    for file in filter(None, (given.json, given.logs and given.logs / "log")):
        check_writable(file)
    return given


def rounds(jobs: dict[str, Job], folder: Path, memory: float) -> Iterator[list[tuple[str, Order]]]:
    """Divides the processes into rounds that each fit `memory` bytes. vLLM is slow to start, so its own go together."""
    together: list[tuple[str, Order]] = []
    used = 0
    for engine in (VLLM, OURS):
        for name, job in jobs.items():
            target, draft = shape_configs(job.shape)
            if job.quantization:
                target["quantization_config"] = FORMATS[job.quantization]
            order = Order(engine, job, target, draft if job.speculative else None, folder / f"{engine.lower()}-{name}")
            models = filter(None, pair_spec(order).on_meta())
            weights = sum(w.nbytes for model in models for w in in_dtype(model, torch.bfloat16).parameters())
            needed = weights + order.cache_bytes + OVERHEAD_BYTES
            if together and used + needed > memory:
                yield together
                together, used = [], 0
            together.append((name, order))
            used += needed
    yield together


class Comparison:
    def __init__(self, given: argparse.Namespace, results: Results) -> None:
        self.given, self.results = given, results
        self.has_failed = False
        self._start = time.monotonic()

    def run_round(self, orders: list[tuple[str, Order]]) -> None:
        with ExitStack() as stack:
            processes = []
            for name, order in orders:
                processes.append(self._launch(name, order))
                stack.callback(processes[-1].end)
            self._say(f"starting {', '.join(map(str, processes))}")
            self._wait(processes, lambda process: process.is_ready, self.given.start_limit)
            for process in processes:
                if not process.is_ready:  # it must not run on beside those that are timed
                    self._give_up(process, f"was not ready after {self.given.start_limit:g} s")
            for process in processes:
                if process.is_ready:
                    self._time(process)

    def _launch(self, name: str, order: Order) -> Process:
        logs = self.given.logs or order.folder
        for folder in (order.folder, logs):
            folder.mkdir(parents=True, exist_ok=True)
        python = self.given.vllm_python if order.engine == VLLM else sys.executable
        return Process(name, order, python, logs / f"{order.folder.name}.log")

    def _time(self, process: Process) -> None:
        process.give_turn()
        self._wait([process], lambda process: process.is_done, self.given.turn_limit)
        if not process.is_done:
            self._give_up(process, f"had not finished its turn after {self.given.turn_limit:g} s")
        self._wait([process], lambda _: False, EXIT_SECONDS)
        process.end()

    def _wait(self, processes: list[Process], has_arrived: Callable[[Process], bool], seconds: float) -> None:
        """Takes in reports until each process has arrived or exited, or the time is up."""
        deadline = time.monotonic() + seconds
        while processes and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            running = [process for process in processes if process.exit_code is None]
            for process in processes:
                self._take_in(process)
            processes = [process for process in running if not has_arrived(process)]

    def _take_in(self, process: Process) -> None:
        for report in process.news():
            if "value" in report:
                self.results.figures.append({"job": process.job_name} | report)
                self._say(f"{report['column']} on {process.job_name}, {report['measure']}: {written(report['value'])}")
            elif "note" in report:
                self._note(f"{process}: {report['note']}")
            elif "ready" in report:
                self._say(f"{process} is ready")
            elif "version" in report and report["version"] not in self.results.versions:
                self.results.versions.append(report["version"])
            self._save()

    def _give_up(self, process: Process, lateness: str) -> None:
        code, self.has_failed = process.exit_code, True
        process.end()
        self._note(f"{process} {lateness if code is None else f'exited with code {code}'}.")
        print(process.log_tail(), file=sys.stderr, flush=True)
        self._save()

    def _note(self, text: str) -> None:
        self.results.notes.append(text)
        self._say(text)

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:3.0f} s] {text}", file=sys.stderr, flush=True)

    def _save(self) -> None:
        if self.given.json:
            write_atomically(self.given.json, self.results.as_json())


def compare(given: argparse.Namespace, device: str, memory: float) -> int:
    versions = [f"dflash-engine {dflash.__version__} on torch {torch.__version__} and Triton {version('triton')}"]
    comparison = Comparison(given, Results(device, versions))
    try:
        with tempfile.TemporaryDirectory() as folder:
            for orders in rounds(given.jobs, Path(folder), memory):
                comparison.run_round(orders)
    finally:
        print(comparison.results.as_markdown(given.jobs), flush=True)
    return int(comparison.has_failed)


def main() -> int:
    given = parse_arguments()
    if not torch.cuda.is_available():
        raise OptionError("this comparison needs a GPU, and torch sees none")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers end too, and the table is printed
    card = torch.cuda.get_device_properties(0)
    return compare(given, card.name, CARD_SHARE * card.total_memory)


if __name__ == "__main__":
    run_script(main)
