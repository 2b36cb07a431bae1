"""Writes a model's text to a terminal, which must show it and never obey it."""

import os
import sys

# The C0 and C1 control characters start escape sequences, ring the bell or write over a line.
_CONTROLS = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"]
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS}

GREEN, DIM = "32", "2"


def harmless(text: str) -> str:
    """Returns the text with its control characters spelled out, but for newlines and tabs."""
    return text.translate(_VISIBLE)


def wants_colour() -> bool:
    """Follows `NO_COLOR` and `FORCE_COLOR`, and else colours a terminal only."""
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def styled(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if wants_colour() else text
