"""Finds what a source names, and makes records of its rows."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from dflash import checks
from dflash.errors import OptionError, PromptError
from dflash.prompts.dataset_rows import NAMED, DataSet, dataset_rows
from dflash.prompts.file_rows import SUFFIXES, file_rows
from dflash.prompts.keys import Rows
from dflash.prompts.prompt_format import PromptFormat
from dflash.prompts.record import PromptRecord
from dflash.prompts.rows import RowReader, is_empty
from dflash.prompts.text import check_encoding

MAX_PROMPTS = 2_000_000
BUILTIN = "builtin"

_BUILTIN_FILES = {
    BUILTIN: Path(__file__).with_name("builtin.jsonl"),
    "builtin-agent": Path(__file__).with_name("builtin_agent.jsonl"),
}

logger = logging.getLogger("dflash")


def load_prompts(
    source: str | os.PathLike[str] | None = None,
    *,
    limit: int | None = None,
    all_turns: bool = False,
    prompt_format: str | None = None,
    encoding: str | None = None,
) -> list[PromptRecord]:
    """Returns the first `limit` prompts of a file, a data set (`NAME[:CONFIG[:SPLIT[:COLUMN]]]`) or the built-in set.

    With `all_turns`, a record's later user turns are its `follow_ups`. `prompt_format`, such as
    `"{context}\\n\\n{input}"`, makes the user message of a row's columns. `encoding` is that of a text file, and is
    detected by default. The list is never empty. Text that reaches no prompt is named in a warning, on the logger
    `dflash`.
    """
    limit = checks.optional_integer("limit", limit, 1)
    template = None if prompt_format is None else PromptFormat(prompt_format)
    columns = template.columns if template else ()
    reader = RowReader(checks.flag("all_turns", all_turns), template)
    found = _locate(source)
    if encoding is not None:
        check_encoding(encoding)
        if found in _BUILTIN_FILES.values() or isinstance(found, DataSet):
            raise OptionError("encoding is for a text file given as prompts, not for a data set or the built-in set")

    if isinstance(found, Path):
        label, is_named_set = str(found), False
        records = _records(file_rows(found, encoding, columns), reader, label, limit, own_file=True)
    else:
        label = f"the data set {source}"
        is_named_set = any((found.path, found.column) == (named.path, named.column) for named in NAMED.values())
        if template and found.column and not is_named_set:
            raise OptionError(f"{label} names a column, and so does prompt_format; leave out one of them")
        records = _records(dataset_rows(found, label, columns), reader, label, limit, own_file=False)
    if reader.unused and not is_named_set:  # a named set has its benchmark's wording
        logger.warning(
            f"warning: {label}: the text in {', '.join(map(repr, reader.unused))} is not used. "
            "To make it part of the prompt, name it in prompt_format (--prompt-format)"
        )
    if reader.unused_in_messages:
        logger.warning(
            f"warning: {label}: the text in a message's {', '.join(map(repr, reader.unused_in_messages))} is not used. "
            "To make it part of the prompt, put it in the message's content"
        )
    return records


def _locate(source: str | os.PathLike[str] | None) -> Path | DataSet:
    if source is None or (isinstance(source, str) and source in _BUILTIN_FILES):
        return _BUILTIN_FILES[source or BUILTIN]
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
        names = ", ".join((*_BUILTIN_FILES, *NAMED))
        raise PromptError(f"there is no file {path}, and it is neither a hub id (owner/name) nor one of {names}")
    return Path(path)


def _spelling(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _records(rows: Rows, reader: RowReader, label: str, limit: int | None, *, own_file: bool) -> list[PromptRecord]:
    records: list[PromptRecord] = []
    places: dict[str, str] = {}  # of each id
    for place, row in rows:
        if is_empty(row):
            continue
        try:
            record = reader.read(row, len(records) + 1)
        except RecursionError:
            raise PromptError(f"{label}, {place}: this is nested too deeply") from None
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
