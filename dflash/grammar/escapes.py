r"""xgrammar's `\x` takes all the hex digits after it. It prints "ée" as `\xe9e`, and reads that as one letter."""

import re

_ESCAPE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|.)", re.DOTALL)


def with_exact_escapes(source: str) -> str:
    """Takes a regex or EBNF."""
    return _ESCAPE.sub(lambda escape: rf"\u00{escape[1]}" if escape[1] else escape[0], source)
