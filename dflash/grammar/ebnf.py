"""The parts of an answer as EBNF, which xgrammar writes and we tighten. Each function returns a `Format`."""

import json
import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from xgrammar import Grammar

from dflash.grammar.escapes import with_exact_escapes
from dflash.grammar.schema import Schema

Format = dict[str, Any]
"""A node of one of xgrammar's structural tags."""

_ANY_SPACE = r"\[ \\n(?:\\r)?\\t\]\*"
_SPACE, _SPACE_BEFORE_SEPARATOR = re.compile(_ANY_SPACE), re.compile(_ANY_SPACE + ' (?="[,:]")')
_SPACE_RULES = 48  # each takes milliseconds to compile, so the places of a large schema share the last
_LOOKAHEAD = " (="
_INDENTS = [*(" " * width for width in range(0, 25, 2)), *("\t" * width for width in range(1, 7))]
_SPACES = " | ".join(map(json.dumps, ("", " ", *(f"\n{indent}" for indent in _INDENTS))))
# In a string with a length, xgrammar lets in the control characters that JSON forbids.
_LOOSE_CHARACTER, _JSON_CHARACTER = r"[^\"\\\r\n]", r"[^\0-\x1f\"\\]"


def json_value(schema: Schema | bool) -> Format:
    """White space is one space, or a line break and an indent. Given any, a model may never write anything else.

    Each place gets a rule of its own. xgrammar then knows what follows there, and a mask is faster
    than with one shared rule, or with the library's `max_whitespace_cnt`.
    """
    places, rules = count(), []
    for line in str(Grammar.from_json_schema(json.dumps(schema, ensure_ascii=False))).splitlines():
        rule, mark, lookahead = line.replace(_LOOSE_CHARACTER, _JSON_CHARACTER).partition(_LOOKAHEAD)
        rule = _SPACE.sub(
            lambda _: f"space_{min(next(places), _SPACE_RULES - 1)}", _SPACE_BEFORE_SEPARATOR.sub("", rule)
        )
        rules.append(rule + mark + lookahead)
    rules += [f"space_{place} ::= {_SPACES}" for place in range(min(next(places), _SPACE_RULES))]
    return ebnf("\n".join(rules))


def ebnf(rules: str) -> Format:
    return {"type": "grammar", "grammar": with_exact_escapes(rules)}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": with_exact_escapes(pattern)}


def text(value: str) -> Format:
    return {"type": "const_string", "value": value} if value else ebnf('root ::= ""')


def text_without(*tags: str) -> Format:
    return {"type": "any_text", "excludes": list(tags)}


def sequence(*parts: Format) -> Format:
    return {"type": "sequence", "elements": list(parts)}


def one_of(parts: Iterable[Format]) -> Format:
    return {"type": "or", "elements": list(parts)}


def optional(part: Format) -> Format:
    return {"type": "optional", "content": part}


def repeated(part: Format) -> Format:
    return {"type": "star", "content": part}


def between(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
