"""Counts the gate's alarms on a sound engine, with shuffled prompts and varied batch sizes.

    python scripts/false_alarms.py --model MODEL --draft DRAFT --prompts gsm8k --out FOLDER
    python scripts/false_alarms.py --small-pair hybrid --out FOLDER

The runs are saved as lines of `runs-N.jsonl`, the baseline first. Each line is a run file by itself.
"""

import argparse
import json
import random
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))  # `small_pairs` adds the checkout, which needs no installing

from small_pairs import KINDS, small_pair

from dflash import Engine, SamplingParams
from dflash.cli.script import positive_integer, run_script
from dflash.config import DEFAULT_TARGET, EngineOptions
from dflash.eval import Run, check, evaluate
from dflash.eval.pairing import pair_requests
from dflash.eval.run import shared_length
from dflash.eval.run_file import FORMAT_VERSION
from dflash.eval.settings import deterministic_if_possible
from dflash.files import write_atomically
from dflash.models.pair import PairSpec, placement
from dflash.prompts import load_prompts

FILES = 8
KEPT = ("id", "token_ids", "emitted", "finish_reason")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--deterministic", action=argparse.BooleanOptionalAction, help="default: as in dflash check")
    parser.add_argument("--prompts", help="default: the built-in set")
    parser.add_argument("--small-pair", choices=KINDS, help="in place of the models and prompts, a pair trained now")
    parser.add_argument("--speculation", choices=["chain", "tree"], default="chain")
    parser.add_argument("--limit", type=positive_integer, default=64)
    parser.add_argument("--max-tokens", type=positive_integer, default=256)
    parser.add_argument("--runs", type=positive_integer, default=20)
    parser.add_argument("--batches", type=positive_integer, nargs="+", default=[8, 3, 32, 5, 16, 64, 12, 7, 24, 48, 4])
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    return parser.parse_args()


def as_line(run: Run) -> str:
    requests = [{key: getattr(request, key) for key in KEPT} for request in run.requests]
    content = {"format_version": FORMAT_VERSION, "settings": run.settings, "requests": requests}
    return json.dumps(content, separators=(",", ":")) + "\n"


def margins(baseline: Run, run: Run) -> str:
    """Says how near the run came to the rules that take rounding for granted."""
    pairs = pair_requests(baseline, run)
    shared = sum(shared_length(old.token_ids, new.token_ids) for old, new in pairs)
    extra = [len(new.emitted) - len(old.emitted) for old, new in pairs if old.token_ids == new.token_ids]
    parted = len(pairs) - len(extra)
    return (
        f"texts part at {parted / (shared + parted):.2%} of tokens; {max(extra, default=0):+} steps at most on one text"
    )


def main() -> int:
    given = arguments()
    if given.small_pair:
        given.model, given.draft, given.prompts = small_pair(given.small_pair)
    prompts, params = load_prompts(given.prompts, limit=given.limit), SamplingParams(max_tokens=given.max_tokens)
    options = EngineOptions(given.model, given.draft, given.device, given.dtype, speculation=given.speculation)
    spec = PairSpec.read(options.model, options.draft)
    if given.deterministic is None:
        options = deterministic_if_possible(options, spec)
    else:
        options = replace(options, deterministic=given.deterministic)
    pair = spec.build(*placement(options))
    files: dict[int, str] = {}

    def measure(number: int) -> Run:
        max_batch = given.batches[number % len(given.batches)]
        with Engine.from_options(replace(options, max_batch=max_batch), pair) as engine:
            run = evaluate(engine, random.Random(number).sample(prompts, len(prompts)), params)
        part = number * FILES // max(FILES * FILES, given.runs + 1)
        files[part] = files.get(part, "") + as_line(run)
        write_atomically(given.out / f"runs-{part}.jsonl", files[part])
        print(f"run {number:2}, max_batch {max_batch:2}, {run.seconds:5.1f} s: ", end="")
        return run

    baseline, alarms = measure(0), 0
    print(f"the baseline, on {baseline.settings['hardware']}, deterministic={options.deterministic}", flush=True)
    for number in range(1, given.runs + 1):
        run = measure(number)
        verdict = check(run, baseline=baseline)
        alarms += not verdict.passed
        shown = [outcome.message for outcome in verdict.outcomes if outcome.name == "baseline" or not outcome.passed]
        if (compared := verdict.comparison) and compared.shared_change is not None:
            shown.append(f"{compared.shared_change:+.2%} on the common text")
        shown.append(margins(baseline, run))
        print("pass" if verdict.passed else "ALARM", *shown, sep="; ", flush=True)
    print(f"{alarms} alarms in {given.runs} runs")
    return int(alarms > 0)


if __name__ == "__main__":
    run_script(main)
