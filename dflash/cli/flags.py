"""What a flag is. Its value is parsed from text by one rule, whether it comes from the shell or from a config file."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash import checks
from dflash.errors import OptionError


@dataclass(frozen=True)
class Kind:
    """`parse` takes the text, and the folder of the config file if it came from one."""

    metavar: str
    expects: str
    parse: Callable[[str, Path | None], Any]


def _switch(text: str, folder: Path | None) -> bool:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if text.lower() not in words:
        raise ValueError(text)
    return words[text.lower()]


def _path(text: str, folder: Path | None) -> Path:
    if not text or "\0" in text:
        raise ValueError(text)
    return (folder or Path()) / os.path.expanduser(text)


def _name_or_path(text: str, folder: Path | None) -> str:
    """In a config file, text that exists in the working folder is a path too: as a name it would be opened there."""
    beside = _path(text, folder)
    is_path = text.startswith(".") or os.path.exists(beside) or os.path.exists(text)
    return os.path.abspath(beside) if folder and is_path else text


TEXT = Kind("TEXT", "text", lambda text, _: text)
INTEGER = Kind("N", "a whole number", lambda text, _: int(text))
NUMBER = Kind("X", "a number", lambda text, _: float(text))
SWITCH = Kind("", "true or false", _switch)
PATH = Kind("PATH", "a path", _path)
NAME_OR_PATH = Kind("NAME_OR_PATH", "a name or a path", _name_or_path)


@dataclass(frozen=True)
class Flag:
    """`--top-k` on the command line, `top_k` in a config file."""

    key: str
    kind: Kind
    help: str
    many: bool = False  # it can be repeated; numbers can also be joined with commas
    none_help: str | None = None  # if set, `--no-...` and a file's `null` give the value None

    @property
    def name(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def negated_name(self) -> str:
        return f"--no-{self.name[2:]}"

    def parse(self, texts: list[str], where: str, folder: Path | None = None) -> Any:
        if self.many and self.kind in (INTEGER, NUMBER):
            texts = [part for text in texts for part in text.split(",")]
        values = []
        for text in texts:
            try:
                values.append(self.kind.parse(text, folder))
            except ValueError:
                advice = f"; {checks.advice_for_none(self.none_help, self.negated_name)}" if self.none_help else ""
                raise OptionError(f"{where} must be {self.kind.expects}, not {text!r:.80}{advice}") from None
        if self.none_help and self.kind is NAME_OR_PATH and checks.means_none(values[0]):
            return None
        return values if self.many else values[0]


def cache_key(name: str) -> str:
    """Returns the flat key of a field of `KvCacheConfig`. The engine has a `dtype` of its own."""
    return "kv_cache_dtype" if name == "dtype" else name
