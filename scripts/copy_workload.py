"""Writes the copy workload: raw prompts that show a HumanEval solution, and then begin it again.

    python scripts/copy_workload.py HumanEval.jsonl.gz copy.jsonl
    dflash eval --prompts copy.jsonl --raw --max-tokens 160 --speculation tree --lookup

The input is the file of openai/human-eval (MIT), or any JSONL file with its `prompt` and `canonical_solution`.
"""

import argparse
import json
import logging
from pathlib import Path

from dflash.cli.script import positive_integer, run_script
from dflash.files import write_atomically
from dflash.prompts import load_prompts

_BEGUN = 60  # characters of the second copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", help="a HumanEval file")
    parser.add_argument("out", type=Path)
    parser.add_argument("--limit", type=positive_integer, default=64, help="problems to take, from the start")
    given = parser.parse_args()
    logging.getLogger("dflash").setLevel(logging.ERROR)  # the reader would warn that the file's tests go unused
    lines = []
    for record in load_prompts(given.problems, limit=given.limit, prompt_format="{prompt}{canonical_solution}"):
        code = record.messages[0]["content"]
        prompt = f"Before:\n```python\n{code}```\n\nAfter, with no change:\n```python\n{code[:_BEGUN]}"
        lines.append(json.dumps({"id": record.id, "prompt": prompt}) + "\n")
    write_atomically(given.out, "".join(lines))


if __name__ == "__main__":
    run_script(main)
