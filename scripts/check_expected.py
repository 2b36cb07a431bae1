"""Decodes recorded prompts, and compares each one's tokens and acceptance with the record.

    python scripts/check_expected.py expected.jsonl --draft DIR --max-batch 1,3,8

Each line of the file is a JSON object with `prompt_ids`, `max_tokens`, and the greedy float32 result of a chain:
`token_ids` and `emitted`. In float32 every row must match exactly. Other types round differently, so there the pooled
acceptance length must be within 5% of the file's. Exit codes: 0 fine, 1 a check failed, 2 bad input.
"""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no installing

from dflash import DFlashError, PromptError, SamplingParams
from dflash.config import DEFAULT_TARGET, EngineOptions

TOLERANCE = 0.05
KEYS = {"prompt_ids": list, "max_tokens": int, "token_ids": list, "emitted": list}


def batch_sizes(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def read_rows(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_bytes().decode("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise PromptError(f"{path} cannot be read as UTF-8 text: {error}") from None
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise PromptError(f"{path}, line {number} is not valid JSON: {error}") from None
        for key, kind in KEYS.items():
            value = row.get(key) if isinstance(row, dict) else None
            if type(value) is not kind or (kind is list and not all(type(item) is int for item in value)):
                wanted = "a list of whole numbers" if kind is list else "a whole number"
                raise PromptError(f"{path}, line {number}: {key} must be {wanted}")
        rows.append(row)
    if not pooled(row["emitted"] for row in rows):
        raise PromptError(f"{path} records no verify step")
    return rows


def pooled(emitted: Iterable[list[int]]) -> float:
    steps = [count for counts in emitted for count in counts]
    return sum(steps) / max(1, len(steps))


def check(arguments: argparse.Namespace) -> bool:
    rows = read_rows(arguments.expected)
    params = [SamplingParams(max_tokens=row["max_tokens"]) for row in rows]
    shared = {key: getattr(arguments, key) for key in ("model", "draft", "device", "dtype")}
    shared["max_seq_len"] = max(len(row["prompt_ids"]) + row["max_tokens"] for row in rows)
    runs = [EngineOptions(max_batch=size, speculation="chain", **shared) for size in arguments.max_batch]
    expected = pooled(row["emitted"] for row in rows)

    from dflash import Engine

    pair, verdicts = None, []
    for options in runs:
        with Engine.from_options(options, pair) as engine:
            pair, done = engine.pair, engine.generate([row["prompt_ids"] for row in rows], params)
        dtype = str(pair.dtype).removeprefix("torch.")
        tokens, emitted = (
            sum(getattr(out, key) == row[key] for out, row in zip(done, rows, strict=True))
            for key in ("token_ids", "emitted")
        )
        acceptance = pooled(out.emitted for out in done)
        change = acceptance / expected - 1
        broken = sum(out.finish_reason == "error" or out.nonfinite_drafts > 0 for out in done)
        close = tokens == emitted == len(rows) if dtype == "float32" else abs(change) <= TOLERANCE
        verdicts.append(close and not broken)
        print(
            f"{pair.device} {dtype} max_batch {options.max_batch}: token_ids {tokens}/{len(rows)}, "
            f"emitted {emitted}/{len(rows)}, acceptance {acceptance:.3f} (file {expected:.3f}, {change:+.1%})"
            + (f", logits not finite in {broken} rows" if broken else "")
            + (": ok" if verdicts[-1] else ": FAILED"),
            flush=True,
        )
    return all(verdicts)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("expected", type=Path, help="the record, as JSON Lines")
    parser.add_argument("--draft", required=True, help="the drafter: a folder or a hub id")
    parser.add_argument("--model", default=DEFAULT_TARGET, help="the target (default: %(default)s)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", help="default: bfloat16 on a GPU, else float32")
    parser.add_argument("--max-batch", type=batch_sizes, default="1,3,8", help="default: %(default)s")
    try:
        return 0 if check(parser.parse_args(argv)) else 1
    except DFlashError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
