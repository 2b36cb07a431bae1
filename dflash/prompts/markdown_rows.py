"""Rows of the tables in a Markdown file."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.tables import Header, find_header, header_hint, named_rows, no_header

logger = logging.getLogger("dflash")


def has_markdown_table(lines: list[str]) -> bool:
    return any(_starts_table(lines, index) for index in range(len(lines)))


def markdown_rows(lines: list[str], label: str, columns: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yields the rows of every table that has a prompt column. A warning names any other text but headings."""
    tables = []
    unread = {index for index, line in enumerate(lines) if line.strip() and not line.startswith(("#", "```"))}
    starts = [index for index in range(len(lines)) if _starts_table(lines, index)]
    for start, following in zip(starts, [*starts[1:], len(lines)], strict=True):
        header = Header.of(start, [cell.strip("*`") for cell in _cells(lines[start])], columns)
        if find_header([[header]], columns):
            body = _body(lines, start, following)
            tables.append((header, body))
            unread -= {start, start + 1, *body}
    if not tables:
        raise PromptError(f"{label}, line {starts[0] + 1}: {no_header(columns)}. {header_hint(columns)}")
    if unread:
        logger.warning(f"warning: {label}: text outside the prompt table is not used, first on line {min(unread) + 1}")
    for header, body in tables:
        yield from named_rows(header, (_row(lines, index, header, label) for index in body), label, columns)


def _starts_table(lines: list[str], index: int) -> bool:
    """Says whether this line is a header, with a rule such as `|---|:-:|` below it."""
    if index + 1 >= len(lines) or "|" not in lines[index] or "|" not in lines[index + 1]:
        return False
    rule = _cells(lines[index + 1])
    is_rule = all(re.fullmatch(r":?-+:?", cell) for cell in rule)
    return is_rule and (index == 0 or "|" not in lines[index - 1] or "--" in lines[index + 1])


def _body(lines: list[str], start: int, following: int) -> list[int]:
    """Returns the indexes of a table's rows. After an empty line, only a line that starts with `|` continues it."""
    body = []
    for index in range(start + 2, following):
        line = lines[index].strip()
        if line.startswith("|") or ("|" in line and lines[index - 1].strip()):
            body.append(index)
        elif line:
            break
    return body


def _row(lines: list[str], index: int, header: Header, label: str) -> tuple[str, list[str]]:
    cells = _cells(lines[index])
    if any(cells[len(header.names) :]):
        raise PromptError(
            f"{label}, line {index + 1}: there are more cells than the header's {len(header.names)}; "
            "write | inside a cell as \\|"
        )
    # Outside a code span, <br> is how a cell breaks its line.
    return f"line {index + 1}", [re.sub(r"(`[^`]*`)|<br ?/?>", lambda match: match[1] or "\n", cell) for cell in cells]


def _cells(line: str) -> list[str]:
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]
