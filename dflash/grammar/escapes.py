"""Respells characters that xgrammar would misread."""

import re

_ESCAPE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|.)", re.DOTALL)
_IN_PATTERN = re.compile(r"\\(\\)|\\?([^ !#-~])|\\U([0-9A-Fa-f]{8})|\\.")
_ESCAPED_IN_JSON = r"(?:\\u00(?:22|5[cC]|[01].)|\\[0fnrtv])"
_PATTERN_PART = re.compile(rf"({_ESCAPED_IN_JSON}|\[(?:{_ESCAPED_IN_JSON})+\])|\[(?:\\.|[^\]\\])*\]|\\.")


def with_exact_escapes(source: str) -> str:
    r"""xgrammar's `\x` takes all the hex digits after it. It prints "ée" as `\xe9e`, and reads that as one letter."""
    return _ESCAPE.sub(lambda escape: rf"\u00{escape[1]}" if escape[1] else escape[0], source)


def plain_pattern(pattern: str) -> str:
    """xgrammar keeps a string valid JSON only if its pattern is printable ASCII, with no quote or literal backslash."""
    return _IN_PATTERN.sub(_code_point, with_exact_escapes(pattern))


def needs_json_escape(plain: str) -> bool:
    """Tells whether a pattern names a quote, a backslash or a control character alone. xgrammar writes those bare."""
    return any(_PATTERN_PART.findall(plain))


def _code_point(found: re.Match[str]) -> str:
    if not found.lastindex:
        return found[0]
    number = int(found[3], 16) if found[3] else ord(found[found.lastindex])
    return rf"\u{number:04x}" if number <= 0xFFFF else rf"\u{{{number:x}}}"
