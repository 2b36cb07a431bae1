"""Which format a file is in: its extension says, and else its content."""

from pathlib import Path

from dflash.errors import PromptError
from dflash.prompts.json_rows import json_rows
from dflash.prompts.rows import Rows, holds_prompt
from dflash.prompts.table_rows import find_header, table_rows
from dflash.prompts.text import read_text

MAX_LINES = 2**23

_JSON = (".json", ".jsonl", ".ndjson")
_TABLE = (".csv", ".tsv", ".tab")
_STRUCTURED = (".yaml", ".yml", ".toml", ".xml", ".html", ".rtf")  # their lines are no prompts
SUFFIXES = (*_JSON, *_TABLE, *_STRUCTURED, ".txt", ".gz", ".parquet", ".xlsx")


def file_rows(path: Path) -> Rows:
    text, label = read_text(path), str(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _STRUCTURED:
        raise PromptError(f"{path}: {suffix} files are not read; save the prompts as JSONL, JSON, CSV, TSV or .txt")
    if text.count("\n") > MAX_LINES:
        raise PromptError(f"{path} has more than {MAX_LINES:,} lines; split it")
    if suffix in (*_JSON, *_TABLE):
        text = _unfenced(text)
    if not text or text.isspace():
        return []
    if suffix in _JSON or _is_json(text, suffix):
        return json_rows(text, label)
    lines = text.split("\n")  # splitlines would also cut at form feeds and U+2028
    header = find_header(lines[:4])  # further down, it is a prompt that looks like a header
    if suffix in _TABLE or (header and (header.known > 1 or (header.separator == "\t" and header.width > 1))):
        return table_rows(lines, label)
    start = header.index + 1 if header and header.width == 1 and not "".join(lines[: header.index]).strip() else 0
    return ((f"line {number}", line.lstrip("\ufeff").rstrip()) for number, line in enumerate(lines[start:], start + 1))


def _unfenced(text: str) -> str:
    """A file that was pasted from a chat keeps its Markdown fence. The lines keep their numbers."""
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        return text.rstrip()[text.index("\n") : -3]
    return text


def _is_json(text: str, suffix: str) -> bool:
    """A prompt may itself start with a bracket, so in a .txt file only an object with a prompt key counts."""
    if not text[:4096].lstrip().startswith(("{", "[")):
        return False
    try:
        _, row = next(json_rows(text, ""), (None, None))
    except PromptError:
        return suffix not in (".txt", *_TABLE) and text[:4096].lstrip("[ \t\n").startswith(("{", '"'))
    return holds_prompt(row) or suffix not in (".txt", *_TABLE)
