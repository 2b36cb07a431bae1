"""Finds what a source names, and makes records of its rows."""

import gzip
import json
import os
from pathlib import Path

from dflash.prompts.record import PromptRecord


def load_prompts(
    source: str | os.PathLike[str] | None = None, *, limit: int | None = None, all_turns: bool = False
) -> list[PromptRecord]:
    path = Path(__file__).with_name("builtin.jsonl") if source is None else Path(source)
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    records = []
    for number, row in enumerate(map(json.loads, data.splitlines()[:limit]), 1):
        first, *later = row.get("turns") or [row.get("prompt") or row["question"]]
        messages = ({"role": "user", "content": first},)
        follow_ups = tuple(later) if all_turns else ()
        records.append(PromptRecord(str(row.get("id", number)), messages, follow_ups, row.get("category")))
    return records
