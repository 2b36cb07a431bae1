"""Finds what a source names, and makes records of its rows."""

import os
import re
from dataclasses import replace
from pathlib import Path

from dflash import checks
from dflash.errors import OptionError, PromptError
from dflash.prompts.dataset_rows import NAMED, DataSet, dataset_rows
from dflash.prompts.file_rows import SUFFIXES, file_rows
from dflash.prompts.record import PromptRecord
from dflash.prompts.rows import Rows, is_empty, to_record

MAX_PROMPTS = 2_000_000
BUILTIN = "builtin"


def load_prompts(
    source: str | os.PathLike[str] | None = None, *, limit: int | None = None, all_turns: bool = False
) -> list[PromptRecord]:
    """The first `limit` prompts of a file, a data set (`NAME[:CONFIG[:SPLIT[:COLUMN]]]`) or the built-in set.

    With `all_turns`, a record's later user turns are its `follow_ups`. The list is never empty.
    """
    limit = checks.optional_integer("limit", limit, 1)
    checks.flag("all_turns", all_turns)
    found = _locate(source)
    if isinstance(found, Path):
        return _records(file_rows(found), str(found), limit, all_turns, own_file=True)
    label = f"the data set {source}"
    return _records(dataset_rows(found, label), label, limit, all_turns, own_file=False)


def _locate(source: str | os.PathLike[str] | None) -> Path | DataSet:
    if source is None or source == BUILTIN:
        return Path(__file__).with_name("builtin.jsonl")
    if not isinstance(source, str | os.PathLike) or not str(source).strip() or "\0" in str(source):
        raise OptionError(f"prompts must be a file or the name of a data set, not {source!r:.80}")
    path = os.path.expanduser(source)
    name, *parts = path.split(":")
    if isinstance(source, str) and len(parts) <= 3:  # a path object is never a name
        for known, dataset in NAMED.items():
            if _spelling(name) == _spelling(known):
                return dataset.with_parts(parts)
        is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.lower().endswith(SUFFIXES)
        if not os.path.exists(path) and (os.path.isdir(name) or is_hub_id):
            return DataSet(name).with_parts(parts)
    if os.path.isdir(path):
        return DataSet(os.path.abspath(path))
    if not os.path.lexists(path) and not os.path.splitext(path)[1]:
        names = ", ".join((BUILTIN, *NAMED))
        raise PromptError(f"there is no file {path}, and it is neither a hub id (owner/name) nor one of {names}")
    return Path(path)


def _spelling(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _records(rows: Rows, label: str, limit: int | None, all_turns: bool, *, own_file: bool) -> list[PromptRecord]:
    records: list[PromptRecord] = []
    places: dict[str, str] = {}  # of each id
    for place, row in rows:
        if is_empty(row):
            continue
        try:
            record = to_record(row, len(records) + 1, all_turns)
        except PromptError as error:
            raise PromptError(f"{label}, {place}: {error}") from None
        while record.id in places:
            if own_file:
                raise PromptError(
                    f"{label}, {place}: the id {record.id!r:.60} is also that of {places[record.id]}; "
                    "give each prompt an id of its own, or none of them one"
                )
            record = replace(record, id=f"{record.id}#{len(records) + 1}")  # users cannot edit a data set
        if len(records) == MAX_PROMPTS:
            raise PromptError(f"{label} holds more than {MAX_PROMPTS:,} prompts; set a limit")
        places[record.id] = place
        records.append(record)
        if len(records) == limit:
            break
    if not records:
        raise PromptError(f"{label} holds no prompts")
    return records
