"""Chooses the reader for a file, by its extension and else by its content."""

import io
import zipfile
from pathlib import Path

from dflash.errors import OptionError, PromptError
from dflash.prompts.csv_rows import csv_rows, find_csv_header
from dflash.prompts.json_rows import json_rows
from dflash.prompts.keys import PROMPT_KEYS, Rows, has_key
from dflash.prompts.markdown_rows import has_markdown_table, markdown_rows
from dflash.prompts.parquet_rows import parquet_rows
from dflash.prompts.rows import holds_prompt
from dflash.prompts.tables import Header
from dflash.prompts.text import decode, read_bytes
from dflash.prompts.workbook_rows import workbook_rows

MAX_LINES = 2**23

_JSON = (".json", ".jsonl", ".ndjson")
_CSV = (".csv", ".tsv", ".tab")
_MARKDOWN = (".md", ".markdown")
_PARQUET = (".parquet", ".pq")
_UNSUPPORTED = (".yaml", ".yml", ".toml", ".xml", ".html", ".rtf", ".pdf")  # their lines are no prompts
SUFFIXES = (*_JSON, *_CSV, *_MARKDOWN, *_PARQUET, *_UNSUPPORTED, ".txt", ".gz", ".xlsx")


def file_rows(path: Path, encoding: str | None, columns: tuple[str, ...]) -> Rows:
    """Returns the file's rows. `columns` are those that `prompt_format` names, by which a header is then known."""
    data, label = read_bytes(path), str(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNSUPPORTED:
        raise PromptError(f"{path}: {suffix} files are not read; save the prompts as JSONL, JSON, CSV, TSV or .txt")
    if suffix in _PARQUET or zipfile.is_zipfile(io.BytesIO(data)):
        if encoding is not None:
            raise OptionError(f"encoding is for text files, and {path} is not one")
        return parquet_rows(data, label) if suffix in _PARQUET else workbook_rows(data, label, columns)
    return _text_rows(decode(data, label, encoding), label, suffix, columns)


def _text_rows(text: str, label: str, suffix: str, columns: tuple[str, ...]) -> Rows:
    if text.count("\n") > MAX_LINES:
        raise PromptError(f"{label} has more than {MAX_LINES:,} lines; split it")
    if suffix in (*_JSON, *_CSV):
        text = _unfenced(text)
    if not text or text.isspace():
        return []
    if suffix in _JSON or _is_json(text, suffix, columns):
        return json_rows(text, label, columns)
    lines = text.split("\n")  # splitlines would also cut at form feeds and U+2028
    top = lines[:4]  # further down, it is a prompt that looks like a header
    header = find_csv_header(top, columns)
    if suffix in _MARKDOWN:
        is_markdown = has_markdown_table(lines)
    else:
        is_markdown = header is not None and has_markdown_table(lines[header.index : header.index + 2])
    if is_markdown:
        return markdown_rows(lines, label, columns)
    if suffix in _CSV or (header and _is_table(header, columns)):
        return csv_rows(lines, label, columns)
    start = 0
    if header and header.width == 1 and header.has(PROMPT_KEYS) and not "".join(lines[: header.index]).strip():
        start = header.index + 1
    return ((f"line {number}", line.lstrip("\ufeff").rstrip()) for number, line in enumerate(lines[start:], start + 1))


def _is_table(header: Header, columns: tuple[str, ...]) -> bool:
    """Says whether a line of a plain text file is surely a header, and not a prompt with a comma in it."""
    if header.has(set(columns) - {"prompt"}):
        return True
    return header.known > 1 or (header.separator == "\t" and header.width > 1 and header.has(PROMPT_KEYS))


def _unfenced(text: str) -> str:
    """Removes the Markdown fence around a file that was pasted from a chat. The lines keep their numbers."""
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        return text.rstrip()[text.index("\n") : -3]
    return text


def _is_json(text: str, suffix: str, columns: tuple[str, ...]) -> bool:
    """Says whether the text is JSON. A prompt may start with a bracket, so in a .txt file a prompt key must show it."""
    if not text[:4096].lstrip().startswith(("{", "[")):
        return False
    try:
        _, row = next(json_rows(text, "", columns), (None, None))
    except PromptError:
        return suffix not in (".txt", *_CSV) and text[:4096].lstrip("[ \t\n").startswith(("{", '"'))
    return holds_prompt(row) or has_key(row, columns) or suffix not in (".txt", *_CSV)
